//! Bans, of one broker or, where `broker` is `None`, of the whole server.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirmq_engine::Bans;
use weirmq_store::MetadataChange;

use super::rows::{self, BanRow, Target};
use super::{Books, Expiring, hosted_mut};
use crate::error::{Error, Result};
use crate::timestamp::Timestamp;

/// For each broker, and for the server. Each change rebuilds their table.
const MAX_BANS: usize = 50_000;
/// For a broker that an account owns.
const MAX_OWNED_BANS: usize = 1000;

impl Books {
    /// By id.
    pub fn bans(&self, broker: Option<&str>) -> Result<&BTreeMap<String, BanRow>> {
        broker.map_or(Ok(&self.server_bans), |name| Ok(&self.hosted(name)?.bans))
    }

    /// It replaces any ban on the same target.
    pub fn add_ban(
        &mut self,
        broker: Option<&str>,
        target: Target,
        reason: Option<String>,
        expires_at: Option<Timestamp>,
    ) -> Result<BanRow> {
        let id =
            broker.map_or(Ok(rows::WHOLE_SERVER), |name| self.hosted(name).map(|hosted| hosted.row.id))?;
        let (row, bans) = (
            BanRow { broker: id, target, reason, created_at: Timestamp::now(), expires_at },
            self.bans(broker)?,
        );
        let is_owned = broker.is_some_and(|name| self.brokers[name].row.owner.is_some());
        let most = if is_owned { MAX_OWNED_BANS } else { MAX_BANS };
        if bans.len() >= most && !bans.contains_key(&row.id()) {
            return Err(Error::conflict(
                None,
                format_args!("there are {most} bans already; remove some, or ban ranges"),
            ));
        }
        self.directory.commit([rows::put(row.key(), &row)])?;
        self.install_bans(broker, vec![row.clone()]).map(|()| row)
    }

    pub fn remove_ban(&mut self, broker: Option<&str>, id: &str) -> Result<()> {
        let key = self.bans(broker)?.get(id).ok_or(Error::NotFound("ban"))?.key();
        self.directory.commit([MetadataChange::Delete(key)])?;
        self.change_bans(broker, |bans| _ = bans.remove(id))
    }

    pub(super) fn install_bans(&mut self, broker: Option<&str>, rows: Vec<BanRow>) -> Result<()> {
        let expiry = |row: &BanRow| {
            Some((row.expires_at?, Expiring::Ban { broker: broker.map(String::from), id: row.id() }))
        };
        self.expiries.extend(rows.iter().filter_map(expiry));
        self.change_bans(broker, |bans| bans.extend(rows.into_iter().map(|row| (row.id(), row))))
    }

    /// `ids` are by broker. Gives the changes that the directory is yet to get.
    pub(super) fn expire_bans(
        &mut self,
        ids: BTreeMap<Option<String>, Vec<String>>,
        now: Timestamp,
    ) -> Result<Vec<MetadataChange>> {
        let mut changes = Vec::new();
        for (broker, ids) in ids {
            self.change_bans(broker.as_deref(), |bans| {
                for id in ids {
                    if bans.get(&id).is_some_and(|row| row.expires_at.is_some_and(|at| at <= now)) {
                        changes.extend(bans.remove(&id).map(|row| MetadataChange::Delete(row.key())));
                    }
                }
            })?;
        }
        Ok(changes)
    }

    pub(super) fn change_bans(
        &mut self,
        broker: Option<&str>,
        change: impl FnOnce(&mut BTreeMap<String, BanRow>),
    ) -> Result<()> {
        if let Some(name) = broker {
            let hosted = hosted_mut(&mut self.brokers, name)?;
            change(&mut hosted.bans);
            let bans = table(&hosted.bans);
            hosted.broker.change_policy(|policy| policy.bans = bans);
        } else {
            change(&mut self.server_bans);
            let bans = Arc::new(table(&self.server_bans));
            for hosted in self.brokers.values() {
                hosted.broker.change_policy(|policy| policy.server_bans = Arc::clone(&bans));
            }
            self.logins.write().server_bans = bans;
        }
        Ok(())
    }
}

fn table(rows: &BTreeMap<String, BanRow>) -> Bans {
    let mut bans = Bans::default();
    for row in rows.values() {
        match &row.target {
            Target::Address(range) => bans.add_range(*range),
            Target::ClientId(client_id) => bans.add_client_id(client_id),
        }
    }
    bans
}

//! Adding and lifting bans: of one broker or, where `broker` is `None`, of the whole server.

use weirmq_store::MetadataChange;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::rows::{self, BanRow, BanTarget};
use crate::timestamp::Timestamp;

/// For each broker, and for the server. Each change rebuilds their table.
const MAX_BANS: usize = 50_000;
/// For a broker that an account owns.
const MAX_OWNED_BANS: usize = 1000;

impl RegistryWriter<'_> {
    /// It replaces any ban on the same target.
    pub fn add_ban(
        &mut self,
        broker: Option<&str>,
        target: BanTarget,
        reason: Option<String>,
        expires_at: Option<Timestamp>,
    ) -> Result<BanRow> {
        let scope = self.ban_scope(broker)?;
        let row = BanRow { broker: scope, target, reason, created_at: Timestamp::now(), expires_at };
        let is_owned = self.brokers().by_id(scope).is_ok_and(|entry| entry.row().owner.is_some());
        let limit = if is_owned { MAX_OWNED_BANS } else { MAX_BANS };
        let bans = self.bans().of(scope);
        if bans.len() >= limit && !bans.contains_key(&row.id()) {
            let message = format_args!("there are {limit} bans already; remove some, or ban ranges");
            return Err(Error::conflict(None, message));
        }
        self.metadata.commit([rows::put(row.key(), &row)])?;
        self.apply(|state| state.add_bans(scope, [row.clone()]));
        Ok(row)
    }

    pub fn remove_ban(&mut self, broker: Option<&str>, id: &str) -> Result<()> {
        let scope = self.ban_scope(broker)?;
        let row = self.bans().of(scope).get(id).ok_or(Error::NotFound("ban"))?;
        self.metadata.commit([MetadataChange::Delete(row.key())])?;
        self.apply(|state| state.remove_ban(scope, id));
        Ok(())
    }
}

//! The audit log: who has changed what, when, and from where. **Its rows are a stored format.**
//!
//! An entry's id falls as time goes on, so a scan gives the newest first. Indexes list the ids by broker, by
//! account, and by the account that they concern.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::ControlFlow;

use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weirmq_engine::BrokerId;
use weirmq_store::MetadataChange;

use crate::error::Result;
use crate::metadata::Metadata;
use crate::rows::{self, AUDIT};
use crate::secrets::random_text;
use crate::timestamp::Timestamp;

/// Entries that wait in memory, as on a full disk. Further ones are only in the server's log.
const MAX_UNSAVED: usize = 10_000;
/// An account keeps its newest. So no account can push out another's, or fill the disk.
const MAX_PER_ACCOUNT: usize = 100_000;
/// The most entries that one commit deletes. An account's are counted after it has added this many.
const BATCH: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    pub time: Timestamp,
    pub account: String,
    /// The name of the API token, if one was used.
    pub token: Option<String>,
    pub address: IpAddr,
    pub broker: Option<AuditedBroker>,
    /// Another account that it concerns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub about: Option<String>,
    /// It follows the account's name in a sentence.
    pub action: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AuditedBroker {
    pub id: BrokerId,
    pub name: String,
}

/// Some of the log.
pub enum AuditPart {
    All,
    Broker(BrokerId),
    /// What concerns an account, since that was made.
    About {
        name: String,
        since: Timestamp,
    },
    /// What an account has done since it was made, except in the brokers that are `hidden`.
    Account {
        name: String,
        since: Timestamp,
        hidden: BTreeSet<BrokerId>,
    },
}

#[derive(Serialize, Deserialize)]
struct IndexRow {
    broker: Option<BrokerId>,
}

pub struct AuditLog {
    metadata: Metadata,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With their ids, oldest first.
    unsaved: Vec<(String, AuditEntry)>,
    last_nanos: u64,
    /// By account: the entries since its last count.
    added: HashMap<String, usize>,
}

impl AuditLog {
    pub(crate) fn new(metadata: Metadata) -> Self {
        Self { metadata, state: Mutex::default() }
    }

    /// It is durable after [`crate::Registry::save_audit_log`].
    pub fn record(&self, entry: AuditEntry) {
        let mut state = self.state.lock();
        if state.unsaved.len() < MAX_UNSAVED {
            state.last_nanos = nanos(entry.time).max(state.last_nanos + 1);
            // The random end keeps two nodes' ids apart.
            let id = format!("{:016x}{}", !state.last_nanos, random_text(4));
            *state.added.entry_ref(&entry.account).or_default() += 1;
            state.unsaved.push((id, entry));
        }
    }

    pub fn has_unsaved(&self) -> bool {
        !self.state.lock().unsaved.is_empty()
    }

    /// Up to `count` entries with their ids, newest first, that come after the id `after` and are not before `since`.
    pub fn read(
        &self,
        parts: &[AuditPart],
        after: &str,
        since: Timestamp,
        count: usize,
    ) -> Result<Vec<(String, AuditEntry)>> {
        let is_wanted = |(id, entry): &&(String, AuditEntry)| {
            id.as_str() > after && parts.iter().any(|part| part.has(entry))
        };
        // These are read first, so that none is missed by being saved meanwhile.
        let mut unsaved: HashMap<_, _> =
            self.state.lock().unsaved.iter().filter(is_wanted).cloned().collect();
        let mut ids = BTreeSet::from_iter(unsaved.keys().cloned());
        for part in parts {
            ids.extend(self.ids(part, after, since, count)?);
        }
        let mut entries = Vec::new();
        for id in ids.into_iter().take(count) {
            let entry = match unsaved.remove(&id) {
                Some(entry) => Some(entry),
                None => self.entry(&id)?,
            };
            entries.extend(entry.map(|entry| (id, entry)));
        }
        Ok(entries)
    }

    /// The caller holds the registry's writer, as for [`Self::delete_before`].
    pub(crate) fn save(&self) -> Result<()> {
        let entries = self.state.lock().unsaved.clone();
        if entries.is_empty() {
            return Ok(());
        }
        let mut changes = Vec::new();
        for (id, entry) in &entries {
            let index_row = IndexRow { broker: entry.broker.as_ref().map(|broker| broker.id) };
            changes.push(rows::put(entry_key(id), entry));
            changes.extend(index_keys(id, entry).map(|key| rows::put(key, &index_row)));
        }
        self.metadata.commit(changes)?;
        let mut state = self.state.lock();
        state.unsaved.drain(..entries.len());
        let busy = Vec::from_iter(state.added.extract_if(|_, added| *added >= BATCH));
        drop(state);
        busy.iter().try_for_each(|(account, _)| self.keep_newest_of(account, MAX_PER_ACCOUNT))
    }

    /// Deletes a batch of the entries before this time. Gives whether there may be more.
    pub(crate) fn delete_before(&self, time: Timestamp) -> Result<bool> {
        let ids = self.ids(&AuditPart::All, &first_id_before(time), Timestamp::EARLIEST, BATCH)?;
        self.delete(&ids).map(|()| ids.len() == BATCH)
    }

    pub(crate) fn keep_newest_of(&self, account: &str, count: usize) -> Result<()> {
        let part = AuditPart::Account { name: account.into(), since: Timestamp::EARLIEST, hidden: [].into() };
        let ids = self.ids(&part, "", Timestamp::EARLIEST, usize::MAX)?;
        self.delete(ids.get(count..).unwrap_or_default())
    }

    fn delete(&self, ids: &[String]) -> Result<()> {
        let mut keys = Vec::new();
        for id in ids {
            keys.extend(self.entry(id)?.iter().flat_map(|entry| index_keys(id, entry)));
            keys.push(entry_key(id));
        }
        if keys.is_empty() {
            Ok(())
        } else {
            self.metadata.commit(keys.into_iter().map(MetadataChange::Delete))
        }
    }

    fn entry(&self, id: &str) -> Result<Option<AuditEntry>> {
        Ok(self.metadata.read(&entry_key(id))?.pop())
    }

    fn ids(&self, part: &AuditPart, after: &str, since: Timestamp, count: usize) -> Result<Vec<String>> {
        let (prefix, since, hidden) = match part {
            AuditPart::All => (entry_key(""), since, None),
            AuditPart::Broker(id) => (broker_prefix(*id), since, None),
            AuditPart::About { name, since: made } => (about_prefix(name), since.max(*made), None),
            AuditPart::Account { name, since: made, hidden } => {
                (account_prefix(name), since.max(*made), Some(hidden).filter(|hidden| !hidden.is_empty()))
            }
        };
        let end = format!("{prefix}{}", first_id_before(since));
        let start = format!("{prefix}{after}\0").min(end.clone());
        let mut ids = Vec::new();
        self.metadata.local().scan(&start..&end, |key, value| {
            let broker = || serde_json::from_str::<IndexRow>(value).ok()?.broker;
            if !hidden.is_some_and(|hidden| broker().is_some_and(|id| hidden.contains(&id))) {
                ids.push(key[prefix.len()..].to_owned());
            }
            if ids.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(ids)
    }
}

impl AuditPart {
    fn has(&self, entry: &AuditEntry) -> bool {
        let broker = entry.broker.as_ref().map(|broker| broker.id);
        match self {
            Self::All => true,
            Self::Broker(id) => broker == Some(*id),
            Self::About { name, since } => entry.about.as_ref() == Some(name) && entry.time >= *since,
            Self::Account { name, since, hidden } => {
                entry.account == *name
                    && entry.time >= *since
                    && !broker.is_some_and(|id| hidden.contains(&id))
            }
        }
    }
}

fn nanos(time: Timestamp) -> u64 {
    time.0.unix_timestamp_nanos().try_into().unwrap_or_default()
}

/// It sorts after the ids of all entries from this time on, and before those of all earlier ones.
fn first_id_before(time: Timestamp) -> String {
    format!("{:016x}~", !nanos(time))
}

fn entry_key(id: &str) -> String {
    format!("{AUDIT}entry/{id}")
}

fn broker_prefix(id: BrokerId) -> String {
    rows::prefix(&format!("{AUDIT}broker/"), id)
}

fn account_prefix(name: &str) -> String {
    format!("{AUDIT}account/{name}/")
}

fn about_prefix(name: &str) -> String {
    format!("{AUDIT}about/{name}/")
}

fn index_keys(id: &str, entry: &AuditEntry) -> impl Iterator<Item = String> {
    let of_broker = entry.broker.as_ref().map(|broker| broker_prefix(broker.id));
    [account_prefix(&entry.account)]
        .into_iter()
        .chain(of_broker)
        .chain(entry.about.as_deref().map(about_prefix))
        .map(move |prefix| prefix + id)
}

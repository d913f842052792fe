//! The directory as the registry sees it: a server's own, or a node's copy of the cluster's.

use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use weirmq_engine::BrokerId;
use weirmq_store::{MetadataChange, MetadataStore};

use super::Books;
use super::rows::{self, AccountRow, BanRow, BrokerRow, CredentialRow, KeyRow};
use crate::cluster::{Difference, Upstream};
use crate::error::{Error, Result};

/// A row may refer to rows of the kinds before its own.
const KINDS: [&str; 6] =
    [rows::SERVER_KEY, rows::ACCOUNTS, rows::BROKERS, rows::CREDENTIALS, rows::BANS, rows::KEYS];

#[derive(Clone)]
pub struct Rows {
    pub local: Arc<MetadataStore>,
    pub upstream: Option<Arc<dyn Upstream>>,
}

impl From<MetadataStore> for Rows {
    fn from(directory: MetadataStore) -> Self {
        Self { local: Arc::new(directory), upstream: None }
    }
}

impl Deref for Rows {
    type Target = MetadataStore;

    fn deref(&self) -> &MetadataStore {
        &self.local
    }
}

impl Rows {
    /// Makes all the changes durable, or none.
    pub fn commit(&self, changes: impl IntoIterator<Item = MetadataChange>) -> Result<()> {
        match &self.upstream {
            Some(upstream) => upstream.commit(changes.into_iter().collect()),
            None => Ok(self.local.commit(changes)?),
        }
    }
}

impl Books {
    /// Puts into effect what other nodes have changed.
    pub(super) fn absorb_news(&mut self) {
        let Some(upstream) = &self.directory.upstream else { return };
        for commit in upstream.take_news() {
            let of_kind =
                |kind| commit.iter().filter(move |row| row.key.starts_with(kind)).map(move |row| (kind, row));
            let removed = KINDS.into_iter().rev().flat_map(of_kind).filter(|(_, row)| row.new.is_none());
            let set = KINDS.into_iter().flat_map(of_kind).filter(|(_, row)| row.new.is_some());
            for (kind, row) in removed.chain(set) {
                if let Err(error) = self.absorb(kind, row) {
                    tracing::error!("a change from another node is not in force here: {error}");
                }
            }
        }
    }

    /// What expires is forgotten by each node for itself, so a row that is removed may be gone already.
    fn absorb(&mut self, kind: &str, change: &Difference) -> Result<()> {
        let is_set = change.new.is_some();
        match kind {
            rows::SERVER_KEY => self.server = parse(change)?,
            rows::ACCOUNTS => {
                let row: AccountRow = parse(change)?;
                let name = row.name.clone();
                if !is_set {
                    return Ok(_ = self.accounts.remove(&name));
                }
                self.install_account(row);
                for broker in self.account(&name)?.brokers.clone() {
                    self.enforce(&broker)?;
                }
            }
            rows::BROKERS => {
                let row: BrokerRow = parse(change)?;
                let name = row.name.clone();
                match self.brokers.get_mut(&name) {
                    Some(_) if !is_set => _ = self.forget_broker(&name),
                    Some(hosted) => {
                        hosted.row = row;
                        self.enforce(&name)?;
                    }
                    None if is_set => self.host_broker(row).map(|()| self.route_anonymous())?,
                    None => {}
                }
            }
            rows::CREDENTIALS => {
                let row: CredentialRow = parse(change)?;
                let Some(broker) = self.name_of(row.broker)? else { return Ok(()) };
                match self.hosted(&broker)?.credentials.get(&row.username).cloned() {
                    _ if is_set => self.install_credential(&broker, row)?,
                    Some(login) if login.row.id == row.id => self.forget_credential(&broker, &login)?,
                    _ => {}
                }
            }
            rows::BANS => {
                let row: BanRow = parse(change)?;
                let broker = self.name_of(row.broker)?;
                match broker.is_some() || row.broker == rows::WHOLE_SERVER {
                    true if is_set => self.install_bans(broker.as_deref(), vec![row])?,
                    true => self.change_bans(broker.as_deref(), |bans| _ = bans.remove(&row.id()))?,
                    false => {}
                }
            }
            _ => match parse::<KeyRow>(change)? {
                row if is_set => _ = self.install_key(row),
                row => _ = self.forget_keys(&row.account, |key| key.id == row.id),
            },
        }
        Ok(())
    }

    /// `None` if it has been deleted, if only in news that is yet to be absorbed.
    fn name_of(&self, broker: BrokerId) -> Result<Option<String>> {
        Ok(rows::read::<BrokerRow>(&self.directory, &rows::prefix(rows::BROKERS, broker))?
            .pop()
            .map(|row| row.name))
    }
}

/// The new row or, if there is none, the old.
fn parse<T: DeserializeOwned>(Difference { key, old, new }: &Difference) -> Result<T> {
    serde_json::from_str(new.as_ref().or(old.as_ref()).map_or("", String::as_str))
        .map_err(|error| Error::Unreadable { key: key.clone(), why: error.to_string() })
}

//! Putting into effect what other nodes of a cluster have committed.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use weirmq_engine::BrokerId;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::metadata::RowChange;
use crate::rows::{self, AccountRow, BanRow, BrokerRow, CredentialRow, KeyRow};

/// What keys begin with. A row may refer to rows of the kinds before its own.
const KINDS: [&str; 6] =
    [rows::SERVER_KEY, rows::ACCOUNTS, rows::BROKERS, rows::CREDENTIALS, rows::BANS, rows::KEYS];

impl RegistryWriter<'_> {
    pub(super) fn apply_remote_commits(&mut self) {
        for commit in self.metadata.take_remote_commits() {
            let of_kind = |kind| commit.iter().filter(move |change| change.key.starts_with(kind));
            for kind in KINDS.into_iter().rev() {
                for RowChange { key, old, .. } in of_kind(kind).filter(|change| change.new.is_none()) {
                    log_failure(self.apply_deletion(kind, key, old.as_deref().unwrap_or_default()));
                }
            }
            for kind in KINDS {
                for RowChange { key, new, .. } in of_kind(kind) {
                    if let Some(json) = new {
                        log_failure(self.apply_put(kind, key, json));
                    }
                }
            }
        }
    }

    fn apply_put(&mut self, kind: &str, key: &str, json: &str) -> Result<()> {
        match kind {
            rows::SERVER_KEY => {
                let row = parse(key, json)?;
                self.apply(|state| state.set_server(row));
            }
            rows::ACCOUNTS => {
                let row: AccountRow = parse(key, json)?;
                let name = row.name.clone();
                self.apply(|state| {
                    state.set_account(row);
                    state.update_brokers_of(&name);
                });
            }
            rows::BROKERS => {
                let row: BrokerRow = parse(key, json)?;
                if self.brokers().contains(&row.name) {
                    self.apply(|state| state.update_broker(row));
                } else {
                    self.start_broker(row)?;
                }
            }
            rows::CREDENTIALS => {
                let row: CredentialRow = parse(key, json)?;
                if self.is_stored(row.broker)? {
                    self.apply(|state| state.set_credential(row))?;
                }
            }
            rows::BANS => {
                let row: BanRow = parse(key, json)?;
                if row.broker == rows::WHOLE_SERVER || self.is_stored(row.broker)? {
                    self.apply(|state| state.add_bans(row.broker, [row]));
                }
            }
            rows::KEYS => {
                let row = parse(key, json)?;
                self.apply(|state| state.add_key(Arc::new(row)));
            }
            _ => unreachable!("it is one of KINDS"),
        }
        Ok(())
    }

    /// Each node ends for itself what expires, so what a deleted row stood for may be gone already.
    fn apply_deletion(&mut self, kind: &str, key: &str, json: &str) -> Result<()> {
        match kind {
            rows::SERVER_KEY => {}
            rows::ACCOUNTS => {
                let row: AccountRow = parse(key, json)?;
                self.apply(|state| state.remove_account(&row.name));
            }
            rows::BROKERS => {
                let row: BrokerRow = parse(key, json)?;
                self.own.meters.remove(row.id);
                self.apply(|state| state.remove_broker(row.id));
            }
            rows::CREDENTIALS => {
                let row: CredentialRow = parse(key, json)?;
                if self.is_stored(row.broker)? {
                    self.apply(|state| state.remove_credential(&row));
                }
            }
            rows::BANS => {
                let row: BanRow = parse(key, json)?;
                if row.broker == rows::WHOLE_SERVER || self.is_stored(row.broker)? {
                    self.apply(|state| state.remove_ban(row.broker, &row.id()));
                }
            }
            rows::KEYS => {
                let row: KeyRow = parse(key, json)?;
                self.apply(|state| state.remove_keys(&row.account, |key| key.id == row.id));
            }
            _ => unreachable!("it is one of KINDS"),
        }
        Ok(())
    }

    /// False for a broker that has been deleted, if only by a commit that is yet to be applied. Its credentials
    /// and bans then go with it, and not one by one.
    fn is_stored(&self, broker: BrokerId) -> Result<bool> {
        Ok(!self.metadata.read::<BrokerRow>(&rows::prefix(rows::BROKERS, broker))?.is_empty())
    }
}

fn parse<T: DeserializeOwned>(key: &str, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::Unreadable { key: key.into(), why: error.to_string() })
}

fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::error!("a change from another node is not in force here: {error}");
    }
}

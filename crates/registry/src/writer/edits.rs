//! Putting rows into effect: those of a change made here, and those that other nodes have committed.

use std::sync::Arc;

use hashbrown::HashSet;
use weirmq_engine::{BrokerId, CredentialId};
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::rows::{
    self, AccountRow, AcmeRow, AuthenticatorRow, BanRow, BrokerRow, ConnectorRow, CredentialRow, KeyRow,
    PeriodRow, RoleRow, ServerRow,
};

/// A row of any kind. One may refer to rows of the kinds before its own.
pub(crate) enum Row {
    Server(ServerRow),
    Acme(AcmeRow),
    Account(AccountRow),
    /// With its key.
    Usage(String, PeriodRow),
    Broker(BrokerRow),
    Role(RoleRow),
    Authenticator(Box<AuthenticatorRow>),
    Connector(Box<ConnectorRow>),
    Credential(CredentialRow),
    Ban(BanRow),
    Key(KeyRow),
}

/// One row, before and after a commit.
pub(crate) struct Edit {
    pub old: Option<Row>,
    pub new: Option<Row>,
}

impl Row {
    /// `None` for a kind that is not held in memory.
    fn parse(key: &str, json: &str) -> Result<Option<Self>> {
        let parsed = match key.split_inclusive('/').next().unwrap_or_default() {
            rows::SERVER_KEY => serde_json::from_str(json).map(Self::Server),
            rows::ACME_KEY => serde_json::from_str(json).map(Self::Acme),
            rows::ACCOUNTS => serde_json::from_str(json).map(Self::Account),
            rows::BROKERS => serde_json::from_str(json).map(Self::Broker),
            rows::ROLES => serde_json::from_str(json).map(Self::Role),
            rows::AUTHENTICATORS => serde_json::from_str(json).map(Self::Authenticator),
            rows::CONNECTORS => serde_json::from_str(json).map(Self::Connector),
            rows::CREDENTIALS => serde_json::from_str(json).map(Self::Credential),
            rows::BANS => serde_json::from_str(json).map(Self::Ban),
            rows::KEYS => serde_json::from_str(json).map(Self::Key),
            _ => return Ok(None),
        };
        parsed.map(Some).map_err(|error| Error::Unreadable { key: key.into(), why: error.to_string() })
    }

    fn key(&self) -> String {
        match self {
            Self::Server(_) => rows::SERVER_KEY.into(),
            Self::Acme(_) => rows::ACME_KEY.into(),
            Self::Account(row) => row.key(),
            Self::Usage(key, _) => key.clone(),
            Self::Broker(row) => row.key(),
            Self::Role(row) => row.key(),
            Self::Authenticator(row) => row.key(),
            Self::Connector(row) => row.key(),
            Self::Credential(row) => row.key(),
            Self::Ban(row) => row.key(),
            Self::Key(row) => row.key(),
        }
    }

    pub fn put(&self) -> MetadataChange {
        MetadataChange::Put(self.key(), self.to_json())
    }

    pub fn to_json(&self) -> String {
        let json = match self {
            Self::Server(row) => serde_json::to_string(row),
            Self::Acme(row) => serde_json::to_string(row),
            Self::Account(row) => serde_json::to_string(row),
            Self::Usage(_, row) => serde_json::to_string(row),
            Self::Broker(row) => serde_json::to_string(row),
            Self::Role(row) => serde_json::to_string(row),
            Self::Authenticator(row) => serde_json::to_string(row),
            Self::Connector(row) => serde_json::to_string(row),
            Self::Credential(row) => serde_json::to_string(row),
            Self::Ban(row) => serde_json::to_string(row),
            Self::Key(row) => serde_json::to_string(row),
        };
        json.expect("these types always encode")
    }

    fn rank(&self) -> i8 {
        match self {
            Self::Server(_) | Self::Acme(_) | Self::Account(_) | Self::Usage(..) => 1,
            Self::Broker(_) => 2,
            Self::Role(_) => 3,
            Self::Authenticator(_)
            | Self::Connector(_)
            | Self::Credential(_)
            | Self::Ban(_)
            | Self::Key(_) => 4,
        }
    }

    /// The broker that it is part of.
    fn broker(&self) -> Option<BrokerId> {
        match self {
            Self::Role(row) => Some(row.broker),
            Self::Authenticator(row) => Some(row.broker),
            Self::Connector(row) => Some(row.broker),
            Self::Credential(row) => Some(row.broker),
            Self::Ban(row) => Some(row.broker).filter(|scope| *scope != rows::WHOLE_SERVER),
            _ => None,
        }
    }
}

impl Edit {
    pub fn put(row: Row) -> Self {
        Self { old: None, new: Some(row) }
    }

    pub fn delete(row: Row) -> Self {
        Self { old: Some(row), new: None }
    }

    /// Deletions come first, which frees names. But a role goes last, when nothing refers to it any more.
    fn order(&self) -> i8 {
        match (&self.old, &self.new) {
            (_, Some(new)) => new.rank(),
            (Some(Row::Role(_)), None) => i8::MAX,
            (old, None) => old.as_ref().map_or(0, |old| -old.rank()),
        }
    }
}

impl RegistryWriter<'_> {
    /// Makes all the edits durable or none, and puts them into effect.
    pub(super) fn commit(&mut self, edits: Vec<Edit>) -> Result<()> {
        self.commit_after(None, edits)
    }

    /// The same for edits that take access away, which must work on a full disk.
    pub(super) fn commit_revocation(&mut self, edits: Vec<Edit>) -> Result<()> {
        let rewritten = edits.iter().find_map(|edit| edit.new.as_ref());
        self.commit_after(rewritten.map(|row| MetadataChange::Delete(row.key())), edits)
    }

    fn commit_after(&mut self, first: Option<MetadataChange>, edits: Vec<Edit>) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        // A commit that begins with a deletion may use the disk's reserve.
        let puts = edits.iter().filter_map(|edit| edit.new.as_ref()).map(Row::put);
        let deleted = edits.iter().filter(|edit| edit.new.is_none()).filter_map(|edit| edit.old.as_ref());
        let deletions = deleted.map(|row| MetadataChange::Delete(row.key()));
        self.metadata.commit(first.into_iter().chain(puts).chain(deletions))?;
        in_order(edits).try_for_each(|edit| self.apply_edit(edit))
    }

    /// Checks that no two credentials would have one certificate.
    pub(super) fn check_certificates(&self, edits: &[Edit]) -> Result<()> {
        let credential = |row: &Option<Row>| match row {
            Some(Row::Credential(row)) => Some((row.id, row.certificate?)),
            _ => None,
        };
        let replaced: HashSet<CredentialId> =
            edits.iter().filter_map(|edit| Some(credential(&edit.old)?.0)).collect();
        let mut taken = HashSet::new();
        for (_, digest) in edits.iter().filter_map(|edit| credential(&edit.new)) {
            if !taken.insert(digest)
                || self.credentials().holder_of(&digest).is_some_and(|id| !replaced.contains(&id))
            {
                return Err(Error::conflict("certificate", "another credential has this certificate"));
            }
        }
        Ok(())
    }

    pub(super) fn apply_remote_commits(&mut self) {
        let log_failure = |error| tracing::error!("a change from another node is not in force here: {error}");
        for commit in self.metadata.take_remote_commits() {
            let edits = commit.iter().filter_map(|change| {
                let row = Row::parse(&change.key, change.new.as_ref().or(change.old.as_ref())?)
                    .map_err(log_failure)
                    .ok()??;
                Some(if change.new.is_some() { Edit::put(row) } else { Edit::delete(row) })
            });
            for edit in in_order(edits.collect()) {
                let applied = match self.is_of_deleted_broker(&edit) {
                    Ok(false) => self.apply_edit(edit),
                    outcome => outcome.map(drop),
                };
                applied.unwrap_or_else(log_failure);
            }
        }
    }

    /// Also if that broker is deleted only by a commit that is yet to be applied. Its rows then go with it, and not
    /// one by one.
    fn is_of_deleted_broker(&self, edit: &Edit) -> Result<bool> {
        let Some(broker) = edit.new.as_ref().or(edit.old.as_ref()).and_then(Row::broker) else {
            return Ok(false);
        };
        Ok(self.metadata.read::<BrokerRow>(&rows::prefix(rows::BROKERS, broker))?.is_empty())
    }

    fn apply_edit(&mut self, edit: Edit) -> Result<()> {
        match (edit.old, edit.new) {
            (_, Some(new)) => return self.apply_put(new),
            (Some(old), None) => self.apply_deletion(old),
            (None, None) => {}
        }
        Ok(())
    }

    fn apply_put(&mut self, row: Row) -> Result<()> {
        match row {
            Row::Server(row) => self.apply(|state| state.set_server(row)),
            Row::Acme(row) => self.apply(|state| state.set_acme(row)),
            Row::Account(row) => self.apply(|state| {
                let (name, is_suspended) = (row.name.clone(), row.suspended);
                let was_suspended = state.accounts().get(&name).is_ok_and(|old| old.suspended);
                state.set_account(row);
                if is_suspended != was_suspended {
                    state.update_brokers_of(&name);
                }
            }),
            Row::Usage(..) => {}
            Row::Broker(row) if self.brokers().contains(&row.name) => {
                let id = row.id;
                self.apply(|state| state.update_broker(row));
                self.update_terms(id)?;
            }
            Row::Broker(row) => self.start_broker(row)?,
            Row::Role(row) => self.apply(|state| state.set_role(row))?,
            Row::Authenticator(row) => self.apply(|state| state.set_authenticator(*row))?,
            Row::Connector(row) => self.apply(|state| state.set_connector(*row))?,
            Row::Credential(row) => self.apply(|state| state.set_credential(row))?,
            Row::Ban(row) => self.apply(|state| state.add_bans(row.broker, [row])),
            Row::Key(row) => self.apply(|state| state.add_key(Arc::new(row))),
        }
        Ok(())
    }

    /// Each node ends for itself what expires, so what a deleted row stood for may be gone already.
    fn apply_deletion(&mut self, row: Row) {
        match row {
            Row::Server(_) | Row::Acme(_) | Row::Usage(..) => {}
            Row::Account(row) => self.apply(|state| state.remove_account(&row.name)),
            Row::Broker(row) => {
                self.own.meters.retire(row.id);
                self.apply(|state| state.remove_broker(row.id));
            }
            Row::Role(row) => self.apply(|state| state.remove_role(&row)),
            Row::Authenticator(row) => self.apply(|state| state.remove_authenticator(&row)),
            Row::Connector(row) => self.apply(|state| state.remove_connector(&row)),
            Row::Credential(row) => self.apply(|state| state.remove_credential(&row)),
            Row::Ban(row) => self.apply(|state| state.remove_ban(row.broker, &row.id())),
            Row::Key(row) => self.apply(|state| state.remove_keys(&row.account, |key| key.id == row.id)),
        }
    }
}

fn in_order(mut edits: Vec<Edit>) -> impl Iterator<Item = Edit> {
    edits.sort_by_key(Edit::order);
    edits.into_iter()
}

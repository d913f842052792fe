//! Making changes. Each has three steps: check it against the state, commit its rows, apply it to the state.

mod accounts;
mod apply;
mod authenticators;
mod bans;
mod brokers;
mod connectors;
mod credentials;
mod draft;
mod edits;
mod keys;
mod load;
mod members;
mod notices;
mod partitions;
mod roles;
mod usage;

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::{MutexGuard, RwLockUpgradableReadGuard};
use weirmq_engine::Partition;

pub use self::accounts::AccountUpdate;
pub use self::apply::{ApplyOptions, BrokerSpec, Difference};
pub use self::brokers::BrokerUpdate;
pub(crate) use self::credentials::Rehashed;
pub use self::credentials::{CredentialUpdate, DeviceCertificate, IssuedCredential, NewPassword, Pin};
use self::draft::Draft;
use self::edits::{Edit, Row};
pub use self::keys::IssuedKey;
pub use self::members::IssuedInvitation;
pub use self::notices::QuotaNotice;
pub use self::usage::SaveUsage;
use crate::error::Result;
use crate::metadata::Metadata;
use crate::meter::Meters;
use crate::rows::AcmeRow;
use crate::state::RegistryState;
use crate::timestamp::Timestamp;

/// Only one exists at a time, so whatever it has checked stays true until it is dropped.
///
/// It reads the state alongside any number of readers, also while it waits for the disk. Only `apply` keeps
/// them out.
pub struct RegistryWriter<'a> {
    state: RwLockUpgradableReadGuard<'a, RegistryState>,
    own: MutexGuard<'a, WriterState>,
    metadata: &'a Metadata,
}

/// What no reader needs.
pub(crate) struct WriterState {
    /// Where new brokers go, by index of partition. A single server has one.
    partitions: Vec<Arc<Partition>>,
    meters: Meters,
}

/// What becomes of the rows of things that have expired. Of a cluster's nodes, only one deletes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpiredRows {
    Delete,
    Keep,
}

/// Who has chosen a URL, which decides where it may lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Operator,
    Account,
}

impl WriterState {
    pub fn new(partitions: Vec<Arc<Partition>>) -> Self {
        Self { partitions, meters: Meters::default() }
    }
}

impl<'a> RegistryWriter<'a> {
    pub(crate) fn new(
        own: MutexGuard<'a, WriterState>,
        state: RwLockUpgradableReadGuard<'a, RegistryState>,
        metadata: &'a Metadata,
    ) -> Self {
        let mut writer = Self { state, own, metadata };
        writer.apply_remote_commits();
        writer
    }

    /// Changes the state, which readers see whole or not at all. `change` must not touch the disk.
    fn apply<T>(&mut self, change: impl FnOnce(&mut RegistryState) -> T) -> T {
        self.state.with_upgraded(change)
    }

    /// Commits whatever `change` does to a draft of one broker.
    fn change_broker<T>(&mut self, broker: &str, change: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let mut draft = Draft::new(self, self.brokers().get(broker)?.row().clone());
        let outcome = change(&mut draft)?;
        let edits = draft.finish()?;
        self.check_certificates(&edits)?;
        self.commit(edits).map(|()| outcome)
    }

    pub(crate) fn set_acme(&mut self, row: AcmeRow) -> Result<()> {
        self.commit(vec![Edit::put(Row::Acme(row))])
    }

    /// What has expired ends even if its rows cannot be deleted. They then expire again at the next start.
    pub(crate) fn expire(&mut self, now: Timestamp, rows: ExpiredRows) -> Result<()> {
        let deletions = self.apply(|state| state.expire(now));
        if deletions.is_empty() || rows == ExpiredRows::Keep {
            return Ok(());
        }
        self.metadata.commit(deletions)
    }
}

impl Deref for RegistryWriter<'_> {
    type Target = RegistryState;

    fn deref(&self) -> &RegistryState {
        &self.state
    }
}

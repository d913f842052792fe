//! The registry, and the locks by which reading it never waits for the disk.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use weirmq_engine::{Partition, Shard, Time};
use weirmq_store::{Recovered, Store};

use crate::audit::AuditLog;
use crate::error::{Error, Result};
use crate::hosting::Hosting;
use crate::metadata::Metadata;
use crate::names::OPERATOR;
use crate::rows::AcmeRow;
use crate::state::{AuthIndex, RegistryState};
use crate::timestamp::Timestamp;
use crate::writer::{ExpiredRows, IssuedCredential, RegistryWriter, SaveUsage, WriterState};

/// The server's accounts, and its brokers with their credentials, bans and usage.
///
/// Its locks are taken in the order of its fields. None may be taken twice by one thread.
pub struct Registry {
    /// Held for the whole of a change, the write to disk included, so changes are made one at a time.
    writer: Mutex<WriterState>,
    /// Locked exclusively only while a change is applied in memory.
    state: RwLock<RegistryState>,
    /// It has a lock of its own so that workers, which read it, never queue behind a long API request.
    auth_index: Arc<RwLock<AuthIndex>>,
    audit_log: AuditLog,
    metadata: Metadata,
}

impl Registry {
    /// Opens a single server's registry. With it come the shards of the brokers that have anything in the log.
    pub fn open(
        metadata: Metadata,
        partition: &Arc<Partition>,
        hosting: Hosting,
        store: &mut Store,
        recovered: &Recovered,
        now: Time,
    ) -> Result<(Self, Vec<Vec<Shard>>)> {
        let registry = Self::empty(metadata, vec![Arc::clone(partition)], hosting);
        let mut writer = registry.write();
        writer.load(recovered.brokers.keys().copied())?;
        let shards = writer.restore_all(store, recovered, now)?;
        drop(writer);
        Ok((registry, shards))
    }

    /// Opens a node's registry. Every broker starts on `idle`, a partition without a lease.
    pub fn join(
        metadata: &Metadata,
        idle: &Arc<Partition>,
        partitions: usize,
        hosting: &Hosting,
    ) -> Result<Self> {
        loop {
            metadata.fetch()?;
            // All rows are about to be loaded, the changed ones among them.
            metadata.take_remote_commits();
            let registry = Self::empty(metadata.clone(), vec![Arc::clone(idle); partitions], hosting.clone());
            let outcome = registry.write().load([]);
            match outcome {
                Err(Error::Outdated) => {}
                outcome => return outcome.map(|()| registry),
            }
        }
    }

    fn empty(metadata: Metadata, partitions: Vec<Arc<Partition>>, hosting: Hosting) -> Self {
        let auth_index = Arc::default();
        Self {
            writer: Mutex::new(WriterState::new(partitions)),
            state: RwLock::new(RegistryState::new(hosting, &auth_index)),
            auth_index,
            audit_log: AuditLog::new(metadata.clone()),
            metadata,
        }
    }

    /// What is in force. It never waits for the disk, so a change that is still being written is not in it.
    pub fn read(&self) -> RwLockReadGuard<'_, RegistryState> {
        self.state.read()
    }

    /// The sole right to make changes. It waits for the writer before it, and so perhaps for the disk.
    pub fn write(&self) -> RegistryWriter<'_> {
        let own = self.writer.lock();
        RegistryWriter::new(own, self.state.upgradable_read(), &self.metadata)
    }

    pub fn auth_index(&self) -> RwLockReadGuard<'_, AuthIndex> {
        self.auth_index.read()
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn audit_log(&self) -> &AuditLog {
        &self.audit_log
    }

    /// If it fails, the entries stay in memory for the next call.
    pub fn save_audit_log(&self) -> Result<()> {
        self.retry(|_| self.audit_log.save())
    }

    /// Deletes the audit entries and the deleted brokers' hours that are too old. Of a cluster's nodes, one does so.
    pub fn delete_old_records(&self, now: Timestamp) -> Result<()> {
        while self
            .retry(|writer| self.audit_log.delete_before(now.earlier(writer.hosting().audit_max_age)))?
        {
        }
        self.retry(|writer| writer.forget_hours_of_deleted(now))
    }

    pub fn update_acme(&self, change: impl Fn(&mut AcmeRow)) -> Result<()> {
        self.retry(|writer| {
            let mut row = AcmeRow::clone(writer.acme());
            change(&mut row);
            writer.set_acme(row)
        })
    }

    /// In a cluster, puts into effect all that other nodes have changed so far.
    pub fn refresh(&self) -> Result<()> {
        if self.metadata.is_replicated() {
            self.metadata.fetch()?;
            // A new writer begins by applying what has been fetched.
            drop(self.write());
        }
        Ok(())
    }

    /// Applies a reloaded configuration, whole or not at all.
    pub fn configure(&self, hosting: Hosting) -> Result<()> {
        self.retry(|writer| writer.configure(hosting.clone()))
    }

    /// Makes a credential for `default`, unless that has one or this has been done before.
    pub fn issue_first_credential(&self) -> Result<Option<IssuedCredential>> {
        self.retry(|writer| writer.issue_first_credential())
    }

    /// The secret of a new link for the operator to sign in with, unless they have a password.
    pub fn issue_first_link(&self) -> Result<Option<String>> {
        self.retry(|writer| {
            if writer.accounts().get(OPERATOR)?.password.is_some() {
                return Ok(None);
            }
            Ok(Some(writer.issue_link(OPERATOR, false)?.secret))
        })
    }

    /// Ends the credentials, bans and keys whose time is up.
    pub fn expire(&self, rows: ExpiredRows) -> Result<()> {
        self.write().expire(Timestamp::now(), rows)
    }

    /// Reads every broker's meter, and writes what `save` asks for.
    pub fn record_usage(&self, save: SaveUsage) -> Result<()> {
        self.retry(|writer| writer.record_usage(Timestamp::now(), save))
    }

    /// Repeats a change for as long as another node commits first.
    pub(crate) fn retry<T>(&self, change: impl Fn(&mut RegistryWriter) -> Result<T>) -> Result<T> {
        loop {
            match change(&mut self.write()) {
                Err(Error::Outdated) => {}
                outcome => return outcome,
            }
        }
    }
}

//! The metadata store: accounts, brokers, credentials, bans and usage, as JSON under text keys.
//! `docs/formats.md` lists the rows.
//!
//! Unlike the index, it cannot be rebuilt from the log.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use crate::disk::{Disk, RedbBackend, ReserveShare};
use crate::error::{Error, is_out_of_space};
use crate::store::Store;

const NAME: &str = "directory.redb";
const ROWS: TableDefinition<&str, &str> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 4 << 20;

pub struct MetadataStore {
    disk: Arc<dyn Disk>,
    reserve: Option<ReserveAccess>,
    /// A failed write, as on a full disk, leaves a database unusable. It is then opened again when next
    /// needed.
    database: Mutex<Option<Database>>,
}

struct ReserveAccess {
    share: Arc<ReserveShare>,
    /// What a change that deletes nothing must leave of the reserve.
    addition_floor: u64,
}

/// A cluster stores these as JSON, so their names are part of a stored format.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetadataChange {
    Put(String, String),
    Delete(String),
    DeleteRange(Range<String>),
}

impl MetadataStore {
    /// Opens it, checking every page, or starts a new one. [`Store::open`] must have checked the format.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Self, Error> {
        Self::with_reserve(disk, None)
    }

    /// Like [`Self::open`], in a store's data directory. The store's reserve lets it delete on a full disk.
    pub fn open_with_store(store: &Store) -> Result<Self, Error> {
        let log = store.log();
        let reserve = ReserveAccess {
            share: ReserveShare::new(&log.reserve, 0),
            addition_floor: log.layout.addition_floor(),
        };
        Self::with_reserve(Arc::clone(&log.disk), Some(reserve))
    }

    fn with_reserve(disk: Arc<dyn Disk>, reserve: Option<ReserveAccess>) -> Result<Self, Error> {
        let metadata = Self { disk, reserve, database: Mutex::new(None) };
        // Only a new one is written to, so that a server can start on a full disk.
        let tables = metadata.with_database(|database| Ok(database.begin_read()?.list_tables()?.count()))?;
        if tables == 0 {
            metadata.commit([])?;
            metadata.disk.sync_folder("").map_err(metadata.disk.io_error(""))?;
        }
        Ok(metadata)
    }

    /// Makes all the changes durable, or none. Those that begin with a deletion may use all of the reserve.
    pub fn commit(&self, changes: impl IntoIterator<Item = MetadataChange>) -> Result<(), Error> {
        let mut changes = changes.into_iter().peekable();
        self.with_database(|database| {
            if let Some(ReserveAccess { share, addition_floor }) = &self.reserve {
                let is_addition = matches!(changes.peek(), Some(MetadataChange::Put(..)));
                share.set_floor(if is_addition { *addition_floor } else { 0 });
            }
            let mut transaction = database.begin_write()?;
            // Otherwise damage to the last commit would pass for a torn write, and undo a revocation.
            transaction.set_two_phase_commit(true);
            let mut rows = transaction.open_table(ROWS)?;
            for change in changes {
                match change {
                    MetadataChange::Put(key, value) => {
                        rows.insert(&*key, &*value)?;
                    }
                    MetadataChange::Delete(key) => {
                        rows.remove(&*key)?;
                    }
                    MetadataChange::DeleteRange(keys) => {
                        rows.retain_in(&*keys.start..&*keys.end, |_, _| false)?;
                    }
                }
            }
            drop(rows);
            Ok(transaction.commit()?)
        })
    }

    /// Calls `each` with the rows in this range of keys, in order, from one consistent view, until it breaks.
    pub fn scan(
        &self,
        keys: Range<&str>,
        mut each: impl FnMut(&str, &str) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.with_database(|database| {
            for row in database.begin_read()?.open_table(ROWS)?.range(keys)? {
                let (key, value) = row?;
                if each(key.value(), value.value()).is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    fn with_database<T>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, Error> {
        let failed = |error| match error {
            redb::Error::Io(error) if is_out_of_space(&error) => Error::Full(self.disk.path(NAME)),
            error => Error::MetadataStore { path: self.disk.path(NAME), error },
        };
        let mut slot = self.database.lock();
        let database = match slot.take() {
            Some(database) => database,
            None => {
                let file = self.disk.open(NAME, true).map_err(self.disk.io_error(NAME))?;
                let share = self.reserve.as_ref().map(|reserve| Arc::clone(&reserve.share));
                // Opening may write, and must work on a full disk.
                if let Some(share) = &share {
                    share.set_floor(0);
                }
                let mut builder = Database::builder();
                builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
                builder
                    .create_with_backend(RedbBackend::new(file.into(), share))
                    .map_err(|error| failed(error.into()))?
            }
        };
        let outcome = work(&database).map_err(failed)?;
        *slot = Some(database);
        Ok(outcome)
    }
}

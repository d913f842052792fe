//! `index.redb`: the last checkpoint of the [`super::Index`]. It can always be rebuilt from the log.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirmq_engine::journal::encode;

use crate::disk::{Disk, File, RedbBackend, ReserveShare};
use crate::error::{Error, is_out_of_space};
use crate::log::Position;

const NAME: &str = "index.redb";
/// A file with another version is rebuilt, so the tables and rows can change without a new data format.
const SCHEMA_VERSION: u32 = 3;
const CACHE_BYTES: usize = 4 << 20;
/// An index this small is not worth compacting.
const COMPACT_FROM_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Table {
    /// The broker and the pointer of each state record, by its key.
    StateRecords,
    /// The summary of each chunk of copies, by the chunk's key.
    Summaries,
    /// The copies in each chunk, by the chunk's key.
    Chunks,
    /// One row, with the [`CheckpointMeta`].
    Meta,
}

impl Table {
    /// Rows are keyed by a namespace's id and a name within that namespace.
    fn definition(self) -> TableDefinition<'static, (u64, &'static [u8]), &'static [u8]> {
        TableDefinition::new(match self {
            Self::StateRecords => "facts",
            Self::Summaries => "summaries",
            Self::Chunks => "chunks",
            Self::Meta => "meta",
        })
    }
}

/// Which log the rows describe, and up to where.
#[derive(Serialize, Deserialize)]
pub(crate) struct CheckpointMeta {
    schema_version: u32,
    log_id: u64,
    /// Where replay starts. The log was durable up to here, and the rows reflect all entries before it. They
    /// may reflect some later ones too, which can be applied again without harm.
    pub position: Position,
    pub highest_id: u64,
    /// Live bytes, by segment.
    pub live: BTreeMap<u32, u64>,
}

impl CheckpointMeta {
    pub fn new(log_id: u64, position: Position, highest_id: u64, live: BTreeMap<u32, u64>) -> Self {
        Self { schema_version: SCHEMA_VERSION, log_id, position, highest_id, live }
    }
}

/// The rows that one checkpoint changes, encoded. Writing them twice does no harm.
#[derive(Default)]
pub(crate) struct Checkpoint {
    /// By table.
    rows: [Vec<Row>; 4],
    bytes: Vec<u8>,
}

/// Its name is followed by its value in [`Checkpoint::bytes`].
struct Row {
    namespace: u64,
    start: usize,
    name_len: u32,
    value_len: u32,
}

impl Row {
    fn name(&self) -> Range<usize> {
        self.start..self.start + self.name_len as usize
    }

    /// Empty for a row that is removed.
    fn value(&self) -> Range<usize> {
        self.name().end..self.name().end + self.value_len as usize
    }
}

impl Checkpoint {
    pub fn set(&mut self, table: Table, namespace: u64, name: &[u8], value: &impl Serialize) {
        self.push(table, namespace, name, |bytes| encode(value, bytes));
    }

    pub fn remove(&mut self, table: Table, namespace: u64, name: &[u8]) {
        self.push(table, namespace, name, |_| {});
    }

    fn push(&mut self, table: Table, namespace: u64, name: &[u8], add_value: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(name);
        add_value(&mut self.bytes);
        let value_len = (self.bytes.len() - start - name.len()) as u32;
        self.rows[table as usize].push(Row { namespace, start, name_len: name.len() as u32, value_len });
    }

    /// Adds the meta row, and sorts the rows by key. Changes to one row keep their order, so the last
    /// still wins.
    pub fn finish(mut self, meta: &CheckpointMeta) -> Self {
        self.set(Table::Meta, 0, &[], meta);
        for rows in &mut self.rows {
            rows.sort_unstable_by_key(|row| {
                (row.namespace, &self.bytes[row.name()], row.start, row.value_len)
            });
        }
        self
    }

    /// The row, if this checkpoint sets it. It must have been finished.
    pub fn get<T: DeserializeOwned>(
        &self,
        table: Table,
        namespace: u64,
        name: &[u8],
    ) -> Result<Option<T>, Error> {
        let rows = &self.rows[table as usize];
        let key = |row: &Row| (row.namespace, &self.bytes[row.name()]);
        let last = rows[..rows.partition_point(|row| key(row) <= (namespace, name))].last();
        let found = last.filter(|row| key(row) == (namespace, name) && !row.value().is_empty());
        Ok(found.map(|row| decode(&self.bytes[row.value()])).transpose()?)
    }

    /// A generous estimate of what it adds to the index file.
    pub fn disk_bytes(&self) -> u64 {
        (2 * self.bytes.len() + 32 * self.rows.iter().map(Vec::len).sum::<usize>()) as u64
    }
}

/// One thread may write a checkpoint while another reads.
pub(crate) struct IndexFile {
    disk: Arc<dyn Disk>,
    share: Option<Arc<ReserveShare>>,
    /// A failed write, as on a full disk, leaves a database unusable. It is then opened again when next
    /// needed.
    database: Mutex<Option<Arc<Database>>>,
    file: Mutex<Option<Arc<dyn File>>>,
    /// The file's size, and what it was thought to need, after it was last compacted.
    compacted: Mutex<(u64, u64)>,
}

impl IndexFile {
    /// Opens nothing yet. A missing file is created by the first checkpoint.
    pub fn new(disk: &Arc<dyn Disk>, share: Option<Arc<ReserveShare>>) -> Self {
        Self {
            disk: Arc::clone(disk),
            share,
            database: Mutex::default(),
            file: Mutex::default(),
            compacted: Mutex::default(),
        }
    }

    /// Opens the existing file, checking every page, and reads its meta row. Fails unless the file has a
    /// checkpoint of this log, in this program's schema.
    pub fn read_meta(&self, log_id: Option<u64>) -> Result<CheckpointMeta, Error> {
        // Without this check, reading would create a missing file.
        self.disk.open(NAME, false).map_err(self.disk.io_error(NAME))?;
        let meta: Option<CheckpointMeta> = self.get(Table::Meta, 0, &[])?;
        let Some(meta) = meta.filter(|meta| meta.schema_version == SCHEMA_VERSION) else {
            return Err(corrupted("it has no checkpoint that fits").into());
        };
        if Some(meta.log_id) != log_id {
            return Err(corrupted("it belongs to another log").into());
        }
        Ok(meta)
    }

    /// Deletes the file.
    pub fn clear(&self) -> Result<(), Error> {
        *self.database.lock() = None;
        *self.file.lock() = None;
        self.disk.remove_if_exists(NAME)?;
        self.disk.sync_folder("").map_err(self.disk.io_error(""))
    }

    /// The space that it takes on the disk.
    pub fn size(&self) -> u64 {
        self.file.lock().as_ref().and_then(|file| file.allocated().ok()).unwrap_or_default()
    }

    pub fn get<T: DeserializeOwned>(
        &self,
        table: Table,
        namespace: u64,
        name: &[u8],
    ) -> Result<Option<T>, Error> {
        let read = |database: &Database| {
            let table = database.begin_read()?.open_table(table.definition())?;
            table.get((namespace, name))?.map(|value| decode(value.value())).transpose()
        };
        match self.with_database(read) {
            // Another thread's write has failed. The second try opens the database again.
            Err(Error::Index(redb::Error::PreviousIo)) => self.with_database(read),
            outcome => outcome,
        }
    }

    pub fn for_each<T: DeserializeOwned>(
        &self,
        table: Table,
        mut each: impl FnMut(u64, &[u8], T),
    ) -> Result<(), Error> {
        self.with_database(|database| {
            for row in database.begin_read()?.open_table(table.definition())?.iter()? {
                let (key, value) = row?;
                let (namespace, name) = key.value();
                each(namespace, name, decode(value.value())?);
            }
            Ok(())
        })
    }

    /// Writes a checkpoint in one durable transaction.
    pub fn commit(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            for kind in [Table::StateRecords, Table::Summaries, Table::Chunks, Table::Meta] {
                let mut table = transaction.open_table(kind.definition())?;
                for row in &checkpoint.rows[kind as usize] {
                    let key = (row.namespace, &checkpoint.bytes[row.name()]);
                    if row.value().is_empty() {
                        table.remove(key)?;
                    } else {
                        table.insert(key, &checkpoint.bytes[row.value()])?;
                    }
                }
            }
            Ok(transaction.commit()?)
        })
    }

    /// Whether the file is far larger than the `needed` bytes of its rows.
    pub fn is_worth_compacting(&self, needed: u64) -> bool {
        let size = self.size();
        let (size_then, needed_then) = *self.compacted.lock();
        size > COMPACT_FROM_BYTES.max(4 * needed) && (size > 2 * size_then || needed < needed_then / 2)
    }

    /// Shrinks the file, whose rows need about `needed` bytes. Does nothing while another thread is using it.
    pub fn compact(&self, needed: u64) -> Result<(), Error> {
        let mut slot = self.database.lock();
        let outcome = match slot.as_mut().and_then(Arc::get_mut) {
            Some(database) => database.compact(CompactionMode::Balanced).map(drop),
            None => Ok(()),
        };
        *self.compacted.lock() = (self.size(), needed);
        if let Err(error) = outcome {
            *slot = None;
            return Err(self.convert_error(error.into()));
        }
        Ok(())
    }

    fn with_database<T>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, Error> {
        let database = self.database()?;
        work(&database).map_err(|error| {
            self.database.lock().take_if(|current| Arc::ptr_eq(current, &database));
            self.convert_error(error)
        })
    }

    fn database(&self) -> Result<Arc<Database>, Error> {
        let mut slot = self.database.lock();
        if let Some(database) = &*slot {
            return Ok(Arc::clone(database));
        }
        let file: Arc<dyn File> = self.disk.open(NAME, true).map_err(self.disk.io_error(NAME))?.into();
        let is_new = file.size().map_err(self.disk.io_error(NAME))? == 0;
        *self.file.lock() = Some(Arc::clone(&file));
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        let opened = builder.create_with_backend(RedbBackend::new(Arc::clone(&file), self.share.clone()));
        // A half-written new database would not open the next time.
        if is_new && opened.is_err() {
            file.resize(0).map_err(self.disk.io_error(NAME))?;
        }
        let database = opened.map_err(|error| self.convert_error(error.into()))?;
        Ok(Arc::clone(slot.insert(Arc::new(database))))
    }

    fn convert_error(&self, error: redb::Error) -> Error {
        match error {
            redb::Error::Io(error) if is_out_of_space(&error) => Error::Full(self.disk.path(NAME)),
            error => Error::Index(error),
        }
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, redb::Error> {
    postcard::from_bytes(bytes).map_err(|_| corrupted("a row cannot be decoded"))
}

pub(crate) fn corrupted(why: &str) -> redb::Error {
    redb::Error::Corrupted(why.into())
}

//! The index: a checkpoint of [`crate::state::State`], in a `redb` file. It can always be rebuilt.

use std::collections::BTreeMap;
use std::sync::Arc;

use redb::{BackendError, CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirmq_engine::journal::encode;

use crate::{Disk, Error, File, Position};

const NAME: &str = "index.redb";
/// An index with another layout is rebuilt, so this can change without a new data format.
const LAYOUT: u32 = 2;
const CACHE_BYTES: usize = 8 << 20;
/// An index this small is not worth compacting.
const COMPACT_FROM_BYTES: u64 = 2 << 20;

/// Rows are keyed by an owner's number and a name within it.
type Table = TableDefinition<'static, (u64, &'static [u8]), &'static [u8]>;

pub(crate) const FACTS: Table = Table::new("facts");
pub(crate) const SUMMARIES: Table = Table::new("summaries");
pub(crate) const CHUNKS: Table = Table::new("chunks");
const META: Table = Table::new("meta");

/// What the rows reflect.
#[derive(Serialize, Deserialize)]
pub(crate) struct Meta {
    layout: u32,
    pub log_identity: u64,
    /// The log was durable up to here, and the rows hold all entries before it.
    pub position: Position,
    pub highest_id: u64,
    /// Live bytes, by segment.
    pub live: BTreeMap<u32, u64>,
}

impl Meta {
    pub fn new(log_identity: u64, position: Position, highest_id: u64, live: BTreeMap<u32, u64>) -> Self {
        Self { layout: LAYOUT, log_identity, position, highest_id, live }
    }
}

pub(crate) struct Index {
    database: Database,
    file: Arc<dyn File>,
    /// The file's size, and what it was thought to need, after it was last compacted.
    compacted: (u64, u64),
}

impl Index {
    /// Opens an existing index that has a checkpoint, checking every page.
    pub fn open(disk: &dyn Disk) -> Result<(Self, Meta), Error> {
        let index = Self::with_file(disk.open(NAME, false).map_err(disk.fail(NAME))?)?;
        let meta: Option<Meta> = index.get(META, 0, &[])?;
        Ok((
            index,
            meta.filter(|meta| meta.layout == LAYOUT)
                .ok_or_else(|| corrupted("it has no checkpoint that fits"))?,
        ))
    }

    /// Replaces any index with an empty one.
    pub fn create(disk: &dyn Disk) -> Result<Self, Error> {
        Self::remove(disk)?;
        Self::with_file(disk.open(NAME, true).map_err(disk.fail(NAME))?)
    }

    pub fn remove(disk: &dyn Disk) -> Result<(), Error> {
        disk.remove_if_there(NAME)?;
        disk.sync_folder("").map_err(disk.fail(""))
    }

    fn with_file(file: Box<dyn File>) -> Result<Self, Error> {
        let file: Arc<dyn File> = file.into();
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        let database = builder.create_with_backend(Backend(Arc::clone(&file))).map_err(redb::Error::from)?;
        Ok(Self { database, file, compacted: (0, 0) })
    }

    pub fn size(&self) -> u64 {
        self.file.size().unwrap_or_default()
    }

    pub fn get<T: DeserializeOwned>(
        &self,
        table: Table,
        owner: u64,
        name: &[u8],
    ) -> Result<Option<T>, redb::Error> {
        let table = self.database.begin_read()?.open_table(table)?;
        table.get((owner, name))?.map(|value| decode(value.value())).transpose()
    }

    pub fn for_each<T: DeserializeOwned>(
        &self,
        table: Table,
        mut each: impl FnMut(u64, &[u8], T),
    ) -> Result<(), redb::Error> {
        for row in self.database.begin_read()?.open_table(table)?.iter()? {
            let (key, value) = row?;
            let (owner, name) = key.value();
            each(owner, name, decode(value.value())?);
        }
        Ok(())
    }

    /// Writes rows and `meta` in one durable transaction.
    pub fn commit(
        &mut self,
        meta: &Meta,
        write: impl FnOnce([&mut Rows; 3]) -> Result<(), redb::Error>,
    ) -> Result<(), redb::Error> {
        let transaction = self.database.begin_write()?;
        {
            let rows = |table| transaction.open_table(table).map(|table| Rows { table, value: Vec::new() });
            write([&mut rows(FACTS)?, &mut rows(SUMMARIES)?, &mut rows(CHUNKS)?])?;
            rows(META)?.set(0, &[], Some(meta))?;
        }
        Ok(transaction.commit()?)
    }

    /// Shrinks the file if it is far larger than the `needed` bytes of its rows.
    pub fn compact(&mut self, needed: u64) -> Result<(), redb::Error> {
        let (size, (size_then, needed_then)) = (self.size(), self.compacted);
        let may_gain = size > 2 * size_then || needed < needed_then / 2;
        if size > COMPACT_FROM_BYTES.max(4 * needed) && may_gain {
            self.database.compact(CompactionMode::Balanced)?;
            self.compacted = (self.size(), needed);
        }
        Ok(())
    }
}

/// One table, in a transaction.
pub(crate) struct Rows<'t> {
    table: redb::Table<'t, (u64, &'static [u8]), &'static [u8]>,
    value: Vec<u8>,
}

impl Rows<'_> {
    /// Writes a row, or removes it.
    pub fn set(
        &mut self,
        owner: u64,
        name: &[u8],
        value: Option<&impl Serialize>,
    ) -> Result<(), redb::Error> {
        let Some(value) = value else { return Ok(self.table.remove((owner, name)).map(drop)?) };
        self.value.clear();
        encode(value, &mut self.value);
        Ok(self.table.insert((owner, name), &self.value[..]).map(drop)?)
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, redb::Error> {
    postcard::from_bytes(bytes).map_err(|_| corrupted("a row cannot be decoded"))
}

pub(crate) fn corrupted(why: &str) -> redb::Error {
    redb::Error::Corrupted(why.into())
}

#[derive(Debug)]
pub(crate) struct Backend(pub Arc<dyn File>);

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read(offset, out)?)
    }

    fn set_len(&self, size: u64) -> Result<(), BackendError> {
        Ok(self.0.resize(size)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync()?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write(offset, bytes)?)
    }
}

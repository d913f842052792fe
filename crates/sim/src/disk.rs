//! A disk that keeps only the promises that a real one makes.
//!
//! At a power cut, each write since its file's last sync is kept, lost or torn, independently of the
//! others. So is each creation and removal since its folder's last sync.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use weirmq_store::{Disk, File, Space};

/// The unit in which a write is torn.
const SECTOR_BYTES: usize = 512;

/// Clones are the same disk.
#[derive(Clone, Debug, Default)]
pub struct SimDisk(Arc<Mutex<Platter>>);

#[derive(Debug, Default)]
struct Platter {
    names: BTreeMap<String, Inode>,
    durable_names: BTreeMap<String, Inode>,
    faults: Faults,
    /// Goes up when the process ends. Whatever an earlier one still holds stops working.
    process: u64,
}

#[derive(Debug, Default)]
pub struct Faults {
    /// The bytes that all files may take together.
    pub capacity: Option<u64>,
    /// The process dies after this many more changes and syncs.
    pub dies_after: Option<u32>,
    /// Syncs of files whose names start with this fail.
    pub failing_sync: Option<&'static str>,
}

type Inode = Arc<Mutex<Content>>;

#[derive(Debug, Default)]
struct Content {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

#[derive(Debug)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Resize(size) => bytes.resize(*size, 0),
            Self::Write(offset, new) => {
                bytes.resize(bytes.len().max(offset + new.len()), 0);
                bytes[*offset..][..new.len()].copy_from_slice(new);
            }
        }
    }
}

impl SimDisk {
    /// The disk as one process sees it.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Mount { disk: self.clone(), process: self.platter().process })
    }

    pub fn set_faults(&self, faults: Faults) {
        self.platter().faults = faults;
    }

    /// Ends the process. What it wrote stays in the system's cache.
    pub fn kill(&self) {
        let mut platter = self.platter();
        platter.process += 1;
        platter.faults.dies_after = None;
    }

    pub fn cut_power(&self, random: &mut Rng) {
        self.kill();
        let platter = &mut *self.platter();
        let mut names = std::mem::take(&mut platter.durable_names);
        names.retain(|name, _| platter.names.contains_key(name) || random.bool());
        names.extend(std::mem::take(&mut platter.names).into_iter().filter(|_| random.bool()));
        names.values().for_each(|inode| lock(inode).lose_cache(random));
        (platter.durable_names, platter.names) = (names.clone(), names);
    }

    /// The names that start with this, in order.
    pub fn names(&self, start: &str) -> Vec<String> {
        self.platter().names.keys().filter(|name| name.starts_with(start)).cloned().collect()
    }

    /// The bytes of the files whose names start with this.
    pub fn size(&self, start: &str) -> u64 {
        self.platter().size(start)
    }

    pub fn content(&self, name: &str) -> Vec<u8> {
        lock(&self.platter().names[name]).bytes.clone()
    }

    /// Replaces or removes a file behind the store's back.
    pub fn tamper(&self, name: &str, bytes: Option<Vec<u8>>) {
        let platter = &mut *self.platter();
        let Some(bytes) = bytes else {
            platter.durable_names.remove(name);
            return drop(platter.names.remove(name));
        };
        let inode = platter.names.entry(name.into()).or_default();
        *lock(inode) = Content { durable: bytes.clone(), bytes, unsynced: Vec::new() };
        platter.durable_names.insert(name.into(), Arc::clone(inode));
    }

    fn platter(&self) -> MutexGuard<'_, Platter> {
        lock(&self.0)
    }
}

impl Platter {
    fn size(&self, start: &str) -> u64 {
        let files = self.names.iter().filter(|(name, _)| name.starts_with(start));
        files.map(|(_, inode)| lock(inode).bytes.len() as u64).sum()
    }

    fn space(&self) -> Space {
        let used = self.size("");
        Space { used, free: self.faults.capacity.unwrap_or(1 << 30).saturating_sub(used) }
    }
}

impl Content {
    fn lose_cache(&mut self, random: &mut Rng) {
        let kept_percent = [0, 50, 90, 100][random.usize(..4)];
        for change in self.unsynced.drain(..) {
            match change {
                change if random.u8(..100) < kept_percent => change.apply(&mut self.durable),
                Change::Write(mut offset, bytes) if random.bool() => {
                    let (head, rest) = bytes.split_at(bytes.len().min(SECTOR_BYTES - offset % SECTOR_BYTES));
                    for sector in [head].into_iter().chain(rest.chunks(SECTOR_BYTES)) {
                        if random.bool() {
                            Change::Write(offset, sector.into()).apply(&mut self.durable);
                        }
                        offset += sector.len();
                    }
                }
                _ => {}
            }
        }
        self.bytes.clone_from(&self.durable);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

#[derive(Clone, Debug)]
struct Mount {
    disk: SimDisk,
    process: u64,
}

impl Mount {
    fn begin(&self, is_change: bool) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.disk.platter();
        if platter.process != self.process || platter.faults.dies_after == Some(0) {
            return Err(io::Error::other("the simulated process has died"));
        }
        platter.faults.dies_after = platter.faults.dies_after.map(|left| left - u32::from(is_change));
        Ok(platter)
    }
}

fn is_in(folder: &str, name: &str) -> bool {
    name.split_once('/').map_or("", |(folder, _)| folder) == folder
}

impl Disk for Mount {
    fn path(&self, name: &str) -> PathBuf {
        PathBuf::from("data").join(name)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let platter = self.begin(false)?;
        let names = platter.names.keys().filter(|name| is_in(folder, name));
        Ok(names.filter_map(|name| name.rsplit('/').next()).map(String::from).collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        let mut platter = self.begin(create)?;
        if create {
            platter.names.entry(name.into()).or_default();
        }
        let inode = Arc::clone(platter.names.get(name).ok_or(ErrorKind::NotFound)?);
        Ok(Box::new(Handle { mount: self.clone(), name: name.into(), inode }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(self.begin(true)?.names.remove(name).map(drop).ok_or(ErrorKind::NotFound)?)
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let platter = &mut *self.begin(true)?;
        platter.durable_names.retain(|name, _| !is_in(folder, name));
        platter
            .durable_names
            .extend(platter.names.clone().into_iter().filter(|(name, _)| is_in(folder, name)));
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(self.begin(false)?.space())
    }
}

#[derive(Debug)]
struct Handle {
    mount: Mount,
    name: String,
    inode: Inode,
}

impl Handle {
    fn change(&self, change: Change, new_size: u64) -> io::Result<()> {
        let free = self.mount.begin(true)?.space().free;
        let mut content = lock(&self.inode);
        if new_size > content.bytes.len() as u64 + free {
            return Err(ErrorKind::StorageFull.into());
        }
        change.apply(&mut content.bytes);
        content.unsynced.push(change);
        Ok(())
    }
}

impl File for Handle {
    fn size(&self) -> io::Result<u64> {
        self.mount.begin(false).map(|_| lock(&self.inode).bytes.len() as u64)
    }

    fn allocated(&self) -> io::Result<u64> {
        self.size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        drop(self.mount.begin(false)?);
        let (content, start) = (lock(&self.inode), offset as usize);
        out.copy_from_slice(content.bytes.get(start..start + out.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(Change::Write(offset as usize, bytes.into()), offset + bytes.len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.change(Change::Resize(size as usize), size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.resize(size)
    }

    fn sync(&self) -> io::Result<()> {
        if self.mount.begin(true)?.faults.failing_sync.is_some_and(|start| self.name.starts_with(start)) {
            return Err(io::Error::other("Input/output error"));
        }
        let Content { durable, unsynced, .. } = &mut *lock(&self.inode);
        unsynced.drain(..).for_each(|change| change.apply(durable));
        Ok(())
    }
}

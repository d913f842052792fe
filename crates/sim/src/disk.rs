//! A simulated disk, which guarantees no more than a real one does.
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
pub struct SimDisk(Arc<Mutex<DiskState>>);

#[derive(Debug, Default)]
struct DiskState {
    names: BTreeMap<String, Inode>,
    durable_names: BTreeMap<String, Inode>,
    faults: Faults,
    /// The number of the current process. Mounts and open files of an earlier one return errors.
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
        Arc::new(Mount { disk: self.clone(), process: self.state().process })
    }

    pub fn set_faults(&self, faults: Faults) {
        self.state().faults = faults;
    }

    /// Ends the process. What it wrote stays in the system's cache.
    pub fn kill(&self) {
        let mut state = self.state();
        state.process += 1;
        state.faults.dies_after = None;
    }

    pub fn cut_power(&self, random: &mut Rng) {
        self.kill();
        let state = &mut *self.state();
        let mut names = std::mem::take(&mut state.durable_names);
        names.retain(|name, _| state.names.contains_key(name) || random.bool());
        names.extend(std::mem::take(&mut state.names).into_iter().filter(|_| random.bool()));
        for inode in names.values() {
            lock(inode).lose_unsynced(random);
        }
        state.durable_names = names.clone();
        state.names = names;
    }

    /// The names that start with `prefix`, in order.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        self.state().names.keys().filter(|name| name.starts_with(prefix)).cloned().collect()
    }

    /// The bytes of the files whose names start with `prefix`.
    pub fn size(&self, prefix: &str) -> u64 {
        self.state().size(prefix)
    }

    pub fn content(&self, name: &str) -> Vec<u8> {
        lock(&self.state().names[name]).bytes.clone()
    }

    /// Replaces or removes a file without the store's knowledge.
    pub fn overwrite(&self, name: &str, bytes: Option<Vec<u8>>) {
        let state = &mut *self.state();
        let Some(bytes) = bytes else {
            state.durable_names.remove(name);
            state.names.remove(name);
            return;
        };
        let inode = state.names.entry(name.into()).or_default();
        *lock(inode) = Content { durable: bytes.clone(), bytes, unsynced: Vec::new() };
        state.durable_names.insert(name.into(), Arc::clone(inode));
    }

    fn state(&self) -> MutexGuard<'_, DiskState> {
        lock(&self.0)
    }
}

impl DiskState {
    fn size(&self, prefix: &str) -> u64 {
        let files = self.names.iter().filter(|(name, _)| name.starts_with(prefix));
        files.map(|(_, inode)| lock(inode).bytes.len() as u64).sum()
    }

    fn space(&self) -> Space {
        let used = self.size("");
        Space { used, free: self.faults.capacity.unwrap_or(1 << 30).saturating_sub(used) }
    }
}

impl Content {
    fn lose_unsynced(&mut self, random: &mut Rng) {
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

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Change,
}

impl Mount {
    /// Starts an operation, which fails if the process has died. A change counts toward `dies_after`.
    fn begin(&self, access: Access) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.disk.state();
        if state.process != self.process || state.faults.dies_after == Some(0) {
            return Err(io::Error::other("the simulated process has died"));
        }
        if access == Access::Change
            && let Some(left) = &mut state.faults.dies_after
        {
            *left -= 1;
        }
        Ok(state)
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
        let state = self.begin(Access::Read)?;
        let names = state.names.keys().filter(|name| is_in(folder, name));
        Ok(names.filter_map(|name| name.rsplit('/').next()).map(String::from).collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        let mut state = self.begin(if create { Access::Change } else { Access::Read })?;
        if create {
            state.names.entry(name.into()).or_default();
        }
        let inode = Arc::clone(state.names.get(name).ok_or(ErrorKind::NotFound)?);
        Ok(Box::new(OpenFile { mount: self.clone(), name: name.into(), inode }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.begin(Access::Change)?.names.remove(name).ok_or(ErrorKind::NotFound)?;
        Ok(())
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let state = &mut *self.begin(Access::Change)?;
        state.durable_names.retain(|name, _| !is_in(folder, name));
        state.durable_names.extend(state.names.clone().into_iter().filter(|(name, _)| is_in(folder, name)));
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(self.begin(Access::Read)?.space())
    }
}

#[derive(Debug)]
struct OpenFile {
    mount: Mount,
    name: String,
    inode: Inode,
}

impl OpenFile {
    fn change(&self, change: Change, new_size: u64) -> io::Result<()> {
        let free = self.mount.begin(Access::Change)?.space().free;
        let mut content = lock(&self.inode);
        if new_size > content.bytes.len() as u64 + free {
            return Err(ErrorKind::StorageFull.into());
        }
        change.apply(&mut content.bytes);
        content.unsynced.push(change);
        Ok(())
    }
}

impl File for OpenFile {
    fn size(&self) -> io::Result<u64> {
        self.mount.begin(Access::Read).map(|_| lock(&self.inode).bytes.len() as u64)
    }

    fn allocated(&self) -> io::Result<u64> {
        self.size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        drop(self.mount.begin(Access::Read)?);
        let content = lock(&self.inode);
        let start = offset as usize;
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
        if self
            .mount
            .begin(Access::Change)?
            .faults
            .failing_sync
            .is_some_and(|prefix| self.name.starts_with(prefix))
        {
            return Err(io::Error::other("Input/output error"));
        }
        let Content { durable, unsynced, .. } = &mut *lock(&self.inode);
        for change in unsynced.drain(..) {
            change.apply(durable);
        }
        Ok(())
    }
}

//! The log as it stood at one moment, for a backup.

use std::sync::Arc;

use crate::log::format::{FOLDER, segment_name, segment_number};
use crate::{Disk, Error, Store};

/// The log only grows at its end, so a snapshot is a list of lengths. Until it is dropped, the store
/// deletes no segment.
pub struct Snapshot {
    disk: Arc<dyn Disk>,
    segments: Vec<(u32, u32)>,
    _pin: Arc<()>,
}

impl Store {
    /// It holds all that has been acknowledged.
    pub fn snapshot(&mut self) -> Result<Snapshot, Error> {
        self.log.sync()?;
        let numbers = self.log.start().segment..=self.log.end().segment;
        let segments = numbers.map(|number| (number, self.log.size_of(number))).collect();
        Ok(Snapshot { disk: Arc::clone(&self.disk), segments, _pin: Arc::clone(&self.progress.pins) })
    }
}

impl Snapshot {
    /// Each segment's name in the data directory, and its bytes.
    pub fn segments(&self) -> impl Iterator<Item = Result<(String, Vec<u8>), Error>> {
        self.segments.iter().map(|&(number, size)| {
            let (name, mut bytes) = (segment_name(number), vec![0; size as usize]);
            self.disk
                .open(&name, false)
                .and_then(|file| file.read(0, &mut bytes))
                .map_err(self.disk.fail(&name))?;
            Ok((name, bytes))
        })
    }

    /// Whether this is a name that [`Self::segments`] could give.
    pub fn is_segment(name: &str) -> bool {
        let number = name.strip_prefix(FOLDER).and_then(|rest| segment_number(rest.strip_prefix('/')?));
        number.is_some_and(|number| segment_name(number) == name)
    }
}

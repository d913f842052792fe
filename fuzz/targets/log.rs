//! No bytes on disk make the log's reader panic, and whatever a checksum rejects can be repaired.
//!
//! An input is read in two ways: as entries under a valid checksum, and as damage to a valid segment.

#![no_main]

use std::sync::Arc;

use weirmq_engine::journal::{Entries, Entry, HEADER_KEY, encode};
use weirmq_engine::{Broker, BrokerId, Partition, Plan, Policy, QueueId, Time};
use weirmq_sim::SimDisk;
use weirmq_store::{Disk, Error, LogBuilder, Options, Stamp, Store, repair};

const WALL: u64 = 1_800_000_000_000;
const SEGMENT: &str = "log/0000000001.log";

fn write(disk: &Arc<dyn Disk>, records: &[&[u8]]) -> LogBuilder {
    let mut builder =
        LogBuilder::new(Arc::clone(disk), None, None, Stamp { time: Time(WALL), wall: WALL }).unwrap();
    for entries in records {
        builder.add(0, entries).unwrap();
    }
    builder
}

/// A persistent session `a`, whose queue has the id 1.
fn session() -> Vec<u8> {
    let mut entries = Vec::new();
    let value = &[0, 1, b'a', 0, 60, 0];
    encode(
        &Entry::Put { broker: BrokerId::DEFAULT, queue: QueueId(1), key: HEADER_KEY, value },
        &mut entries,
    );
    entries
}

fn read_entries(entries: &[u8]) {
    // Opening a store is slow, and would end at the same error.
    if Entries(entries).any(|entry| entry.is_err()) {
        return;
    }
    let disk: Arc<dyn Disk> = SimDisk::default().mount();
    let partition = Partition::new(1, |_, _| {});
    let Ok((mut store, recovered)) = write(&disk, &[&session(), entries]).open(&partition, WALL) else {
        return;
    };
    for (id, queues) in &recovered.brokers {
        let _ = store.restore(
            &Broker::new(&partition, *id, "fuzzed", Policy::new(Plan::UNLIMITED)),
            queues,
            recovered.now,
        );
    }
    store.export(|_, _| Ok(())).unwrap();
    drop(partition.journal.take());
}

/// Cuts or pads a valid segment to `size` and flips bits in it. It must then open, if need be after a repair.
fn read_damage(size: u8, flips: &[u8]) {
    let disk: Arc<dyn Disk> = SimDisk::default().mount();
    let partition = Partition::new(1, |_, _| {});
    write(&disk, &[&session(), &session()]);
    let file = disk.open(SEGMENT, false).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read(0, &mut bytes).unwrap();
    bytes.resize(size.into(), 0);
    for (byte, flip) in bytes.iter_mut().zip(flips) {
        *byte ^= flip;
    }
    disk.write_whole(SEGMENT, &bytes).unwrap();
    let open = || Store::open(Arc::clone(&disk), Options::default(), &partition, WALL).map(drop);
    match open() {
        Err(Error::Damaged(_)) => repair(&disk, WALL).and_then(|_| open()).unwrap(),
        Err(Error::Newer { .. }) => {}
        outcome => outcome.unwrap(),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [0, size, flips @ ..] => read_damage(*size, flips),
        [_, entries @ ..] => read_entries(entries),
        [] => {}
    }
});

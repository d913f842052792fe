//! Damage, and what a start and a repair make of it.

use weirmq_store::{RepairReport, repair};

use crate::prelude::*;

const COUNT: usize = 200;

fn payloads() -> Vec<String> {
    (0..COUNT).map(|number| format!("{number} {}", "x".repeat(1000))).collect()
}

/// A stopped server with a backlog in several segments, and their names.
fn stopped(how: Stop) -> (Sim, SimDisk, Vec<String>) {
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    sim.absentee("a", "t", 1);
    sim.send("t", 1, &payloads());
    sim.stop(how);
    let disk = sim.world().disk.clone();
    let segments = disk.names("log/");
    assert!(segments.len() > 3);
    (sim, disk, segments)
}

fn edit(disk: &SimDisk, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = disk.content(name);
    change(&mut bytes);
    disk.tamper(name, Some(bytes));
}

/// The start fails and leaves the log as it was. Returns its message.
#[track_caller]
fn refusal(sim: &Sim) -> String {
    let disk = sim.world().disk.clone();
    let log = || disk.names("log/").iter().map(|name| disk.content(name)).collect::<Vec<_>>();
    let before = log();
    let error = sim.world().start(1).unwrap_err().to_string();
    assert!(log() == before);
    error
}

fn mend(sim: &Sim) -> RepairReport {
    let world = sim.world();
    repair(&world.disk.mount(), world.wall).unwrap()
}

#[track_caller]
fn collect(sim: &Sim) -> Vec<String> {
    sim.world().start(2).unwrap();
    sim.resume(hello("a")).drain().into_iter().map(|got| got.text).collect()
}

#[test]
fn a_torn_tail_is_cut_wherever_the_tear_is() {
    for (cut, padding) in [(1, 0), (20, 0), (600, 0), (1100, 0), (600, 600), (600, 5000)] {
        let (sim, disk, segments) = stopped(Stop::Kill);
        edit(&disk, segments.last().unwrap(), |bytes| {
            bytes.truncate(bytes.len() - cut);
            bytes.resize(bytes.len() + padding, 0);
        });
        assert!(mend(&sim).losses.is_empty());
        assert_eq!(collect(&sim), payloads()[..COUNT - 1 - cut / 1100]);
    }
}

#[test]
fn a_flipped_bit_stops_the_start_and_a_repair_loses_only_its_record() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let (sim, disk, segments) = stopped(Stop::Shutdown);
        let name = &segments[1 + round % (segments.len() - 1)];
        // The last record is empty, and its loss is a torn tail. The first few rounds hit the header.
        let at = if round < 6 { round * 5 } else { random.usize(..disk.content(name).len() - 44) };
        edit(&disk, name, |bytes| bytes[at] ^= 1 << random.u8(..8));
        let (damaged, error) = (disk.content(name), refusal(&sim));
        let offset = error.split_once(&format!("{name} is damaged at offset ")).expect(&error).1;
        let offset: usize = offset.split('.').next().unwrap().parse().unwrap();
        assert!((offset..offset + 1200).contains(&at) && error.contains("weirmq repair"), "{error}");

        let report = mend(&sim);
        assert_eq!((report.losses.len(), disk.content(&disk.names("damaged/")[0])), (1, damaged));
        let (got, mut all) = (collect(&sim), payloads());
        all.retain(|text| got.contains(text));
        assert!(got == all && got.len() >= COUNT - 1 && report.messages == got.len() as u64);
    }
}

#[test]
fn a_bit_that_flips_while_the_server_runs_is_never_delivered() {
    let (sim, disk, segments) = stopped(Stop::Shutdown);
    sim.world().start(1).unwrap();
    edit(&disk, &segments[1], |bytes| bytes[30_000..31_200].iter_mut().for_each(|byte| *byte ^= 1));
    let client = sim.resume(hello("a"));
    assert!(payloads().starts_with(&client.held().into_iter().map(|got| got.text).collect::<Vec<_>>()));
    let failure = sim.world().failure.take().unwrap().to_string();
    assert!(failure.contains(&format!("{} is damaged at offset", segments[1])), "{failure}");
}

#[test]
fn a_missing_or_shortened_segment_is_noticed_wherever_it_was() {
    for (index, is_shortened) in (0..4).flat_map(|index| [(index, false), (index, true)]) {
        let (sim, disk, segments) = stopped(Stop::Shutdown);
        let name = &segments[index];
        disk.tamper(name, is_shortened.then(|| disk.content(name)[..5000].into()));
        assert!(refusal(&sim).starts_with(&format!("data/{name} ")));
        let report = mend(&sim);
        assert!(report.losses[0].to_string().contains(name));
        let saved = report.messages + report.ownerless_messages;
        assert!((COUNT as u64 - 65..COUNT as u64).contains(&saved), "{saved}");
        sim.world().start(1).unwrap();
        assert_eq!(sim.ledger().pending, report.messages);
    }
}

#[test]
fn a_log_that_is_gone_is_not_taken_for_a_new_directory() {
    let (sim, disk, segments) = stopped(Stop::Shutdown);
    segments.iter().for_each(|name| disk.tamper(name, None));
    assert!(refusal(&sim).contains("is missing"));
    assert_eq!(mend(&sim).messages, 0);
    sim.world().start(1).unwrap();
}

#[test]
fn an_index_that_is_lost_damaged_or_foreign_is_rebuilt() {
    let foreign = stopped(Stop::Shutdown).1.content("index.redb");
    let flipped = |bytes: Vec<u8>| {
        bytes.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at % 4096 == 600)).collect()
    };
    let ways: [&dyn Fn(Vec<u8>) -> Option<Vec<u8>>; 5] = [
        &|_| None,
        &|_| Some(Vec::new()),
        &|bytes| Some(bytes[..bytes.len() / 2].into()),
        &|bytes| Some(flipped(bytes)),
        &|_| Some(foreign.clone()),
    ];
    for way in ways {
        let (sim, disk, _) = stopped(Stop::Shutdown);
        disk.tamper("index.redb", way(disk.content("index.redb")));
        assert_eq!(collect(&sim), payloads());
    }
}

#[test]
fn a_failed_sync_acknowledges_nothing_and_is_not_tried_again() {
    let (sim, disk, _) = stopped(Stop::Shutdown);
    sim.world().start(1).unwrap();
    let writer = sim.client();
    disk.set_faults(Faults { failing_sync: Some("log/"), ..Faults::default() });
    writer.send_publish(&msg("t", "unsure").qos(1), 1);
    disk.set_faults(Faults::default());
    sim.advance(5.0);
    writer.is_silent();
    assert!(sim.world().failure.take().unwrap().to_string().contains("syncing data/log/"));
    sim.stop(Stop::Kill);
    assert_eq!(collect(&sim), payloads());
}

#[test]
fn a_directory_from_a_newer_version_is_left_alone() {
    let (sim, disk, _) = stopped(Stop::Shutdown);
    disk.tamper("format", Some(b"WeirMQ data format 1000\n".into()));
    let before = disk.size("");
    assert!(refusal(&sim).contains("is in data format 1000"));
    assert!(repair(&disk.mount(), 0).is_err() && disk.size("") == before);
}

#[test]
fn a_clock_that_jumps_moves_no_deadline() {
    const YEAR: i64 = 365 * 86_400_000;
    for (jump, is_running) in [(YEAR, true), (-YEAR, true), (-YEAR, false), (-56 * YEAR, false)] {
        let sim = Sim::new(V5, 1, Plan::UNLIMITED);
        sim.absentee("a", "t", 1);
        sim.send_all([msg("t", "m1").qos(1).expiry(100)]);
        let wall = sim.world().wall;
        sim.world().wall = wall.strict_add_signed(jump);
        if is_running {
            sim.advance(10.0);
        }
        sim.restart(Stop::PowerCut, 0);
        if jump < -YEAR {
            // The machine has no battery for its clock, and has since been told the time.
            sim.world().wall = wall;
            sim.restart(Stop::PowerCut, 0);
        }
        let left = sim.resume(hello("a")).receives_one("m1").number(Property::MessageExpiry);
        assert_eq!(left, Some(if is_running { 90 } else { 100 }));
    }
}

//! Damaged files, and how a start and a repair handle them.

use weirmq_store::{RepairReport, repair};

use crate::prelude::*;

const COUNT: usize = 200;

fn payloads() -> Vec<String> {
    (0..COUNT).map(|number| format!("{number} {}", "x".repeat(1000))).collect()
}

/// A stopped server with a backlog in several segments, and their names.
fn stopped_server(how: Stop) -> (Sim, SimDisk, Vec<String>) {
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    sim.offline_session("a", "t", 1);
    sim.send("t", 1, &payloads());
    sim.stop(how);
    let disk = sim.server().disk.clone();
    let segments = disk.names("log/");
    assert!(segments.len() > 3);
    (sim, disk, segments)
}

fn edit(disk: &SimDisk, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = disk.content(name);
    change(&mut bytes);
    disk.overwrite(name, Some(bytes));
}

/// Asserts that the start fails and leaves the log unchanged. Returns the error message.
#[track_caller]
fn start_error(sim: &Sim) -> String {
    let disk = sim.server().disk.clone();
    let log = || disk.names("log/").iter().map(|name| disk.content(name)).collect::<Vec<_>>();
    let before = log();
    let error = sim.server().start(1).unwrap_err().to_string();
    assert!(log() == before);
    error
}

fn run_repair(sim: &Sim) -> RepairReport {
    let server = sim.server();
    repair(&server.disk.mount(), server.wall).unwrap()
}

#[track_caller]
fn start_and_drain(sim: &Sim) -> Vec<String> {
    sim.server().start(2).unwrap();
    sim.resume(request("a")).drain().into_iter().map(|received| received.text).collect()
}

#[test]
fn a_torn_tail_is_cut_wherever_the_tear_is() {
    for (cut, padding) in [(1, 0), (20, 0), (600, 0), (1100, 0), (600, 600), (600, 5000)] {
        let (sim, disk, segments) = stopped_server(Stop::Kill);
        edit(&disk, segments.last().unwrap(), |bytes| {
            bytes.truncate(bytes.len() - cut);
            bytes.resize(bytes.len() + padding, 0);
        });
        let report = run_repair(&sim);
        assert!(report.losses.is_empty() && report.torn_tail.is_some());
        assert_eq!(start_and_drain(&sim), payloads()[..COUNT - 1 - cut / 1100]);
    }
}

#[test]
fn a_flipped_bit_stops_the_start_and_a_repair_loses_only_its_record() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let (sim, disk, segments) = stopped_server(Stop::Shutdown);
        let name = &segments[1 + round % (segments.len() - 1)];
        // The last record is empty, and its loss is a torn tail. The first few rounds hit the header.
        let at = if round < 6 { round * 5 } else { random.usize(..disk.content(name).len() - 44) };
        edit(&disk, name, |bytes| bytes[at] ^= 1 << random.u8(..8));
        let damaged = disk.content(name);
        let error = start_error(&sim);
        let offset = error.split_once(&format!("{name} is damaged at offset ")).expect(&error).1;
        let offset: usize = offset.split('.').next().unwrap().parse().unwrap();
        assert!((offset..offset + 1200).contains(&at) && error.contains("weirmq repair"), "{error}");

        let report = run_repair(&sim);
        assert_eq!((report.losses.len(), disk.content(&disk.names("damaged/")[0])), (1, damaged));
        let received = start_and_drain(&sim);
        let mut all = payloads();
        all.retain(|text| received.contains(text));
        assert!(received == all && received.len() >= COUNT - 1 && report.messages == received.len() as u64);
        assert!(!report.has_kept_every_record() || received.len() == COUNT);
    }
}

#[test]
fn a_bit_that_flips_while_the_server_runs_is_never_delivered() {
    let (sim, disk, segments) = stopped_server(Stop::Shutdown);
    sim.server().start(1).unwrap();
    edit(&disk, &segments[1], |bytes| bytes[30_000..31_200].iter_mut().for_each(|byte| *byte ^= 1));
    let client = sim.resume(request("a"));
    assert!(
        payloads()
            .starts_with(&client.unacked().into_iter().map(|received| received.text).collect::<Vec<_>>())
    );
    let failure = sim.server().failure.take().unwrap().to_string();
    assert!(failure.contains(&format!("{} is damaged at offset", segments[1])), "{failure}");
}

#[test]
fn a_missing_or_shortened_segment_is_noticed_wherever_it_was() {
    for (index, is_shortened) in (0..4).flat_map(|index| [(index, false), (index, true)]) {
        let (sim, disk, segments) = stopped_server(Stop::Shutdown);
        let name = &segments[index];
        disk.overwrite(name, is_shortened.then(|| disk.content(name)[..5000].into()));
        assert!(start_error(&sim).starts_with(&format!("data/{name} ")));
        let report = run_repair(&sim);
        assert!(report.losses[0].to_string().contains(name) && !report.has_kept_every_record());
        let saved = report.messages + report.orphaned_messages;
        assert!((COUNT as u64 - 65..COUNT as u64).contains(&saved), "{saved}");
        sim.server().start(1).unwrap();
        assert_eq!(sim.ledger().pending, report.messages);
    }
}

#[test]
fn a_log_that_is_gone_is_not_taken_for_a_new_directory() {
    let (sim, disk, segments) = stopped_server(Stop::Shutdown);
    for name in &segments {
        disk.overwrite(name, None);
    }
    assert!(start_error(&sim).contains("is missing"));
    assert_eq!(run_repair(&sim).messages, 0);
    sim.server().start(1).unwrap();
}

#[test]
fn an_index_that_is_lost_damaged_or_foreign_is_rebuilt() {
    let foreign = stopped_server(Stop::Shutdown).1.content("index.redb");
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
        let (sim, disk, _) = stopped_server(Stop::Shutdown);
        disk.overwrite("index.redb", way(disk.content("index.redb")));
        assert_eq!(start_and_drain(&sim), payloads());
    }
}

#[test]
fn a_failed_sync_acknowledges_nothing_and_is_not_tried_again() {
    let (sim, disk, _) = stopped_server(Stop::Shutdown);
    sim.server().start(1).unwrap();
    let writer = sim.client();
    disk.set_faults(Faults { failing_sync: Some("log/"), ..Faults::default() });
    writer.send_publish(&msg("t", "unsure").qos(1), 1);
    disk.set_faults(Faults::default());
    sim.advance(5.0);
    writer.expect_nothing();
    assert!(sim.server().failure.take().unwrap().to_string().contains("syncing data/log/"));
    sim.stop(Stop::Kill);
    assert_eq!(start_and_drain(&sim), payloads());
}

#[test]
fn a_directory_from_a_newer_version_is_left_alone() {
    let (sim, disk, _) = stopped_server(Stop::Shutdown);
    disk.overwrite("format", Some(b"WeirMQ data format 1000\n".into()));
    let before = disk.size("");
    assert!(start_error(&sim).contains("is in data format 1000"));
    assert!(repair(&disk.mount(), 0).is_err() && disk.size("") == before);
}

#[test]
fn a_clock_that_jumps_moves_no_deadline() {
    const YEAR: i64 = 365 * 86_400_000;
    for (jump, is_running) in [(YEAR, true), (-YEAR, true), (-YEAR, false), (-56 * YEAR, false)] {
        let sim = Sim::new(V5, 1, Plan::UNLIMITED);
        sim.offline_session("a", "t", 1);
        sim.send_all([msg("t", "m1").qos(1).expiry(100)]);
        let wall = sim.server().wall;
        sim.server().wall = wall.strict_add_signed(jump);
        if is_running {
            sim.advance(10.0);
        }
        sim.restart(Stop::PowerCut, 0);
        if jump < -YEAR {
            // The machine has no battery for its clock, and has since been told the time.
            sim.server().wall = wall;
            sim.restart(Stop::PowerCut, 0);
        }
        let left = sim.resume(request("a")).receives_one("m1").number(Property::MessageExpiry);
        assert_eq!(left, Some(if is_running { 90 } else { 100 }));
    }
}

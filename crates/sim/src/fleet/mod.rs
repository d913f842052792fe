//! A seeded simulation: random clients against a server that keeps crashing, checked by a model.
//!
//! Nothing acknowledged is lost, QoS 2 never repeats, order holds, no window is overrun, the ledger
//! balances, and the disk space comes back.

mod costly_broker;
mod device;
mod model;

use fastrand::Rng;
use weirmq_engine::{BrokerState, Plan};
use weirmq_store::{Durability, MIN_DISK_BYTES, StorePart};

use self::costly_broker::CostlyBroker;
use self::device::{Device, Role};
use self::model::Model;
use crate::{Faults, Sim, SimDisk, Stop, V5};

const STEPS: usize = 7500;
/// Device 3 speaks MQTT 3.1.1, where a session that starts clean cannot be persistent.
const ROLES: [Role; 7] = [
    Role::Permanent,
    Role::Permanent,
    Role::Persistent,
    Role::Transient,
    Role::Persistent,
    Role::Transient,
    Role::Persistent,
];

/// What differs between runs, besides the order of events.
struct RunConfig {
    /// Large payloads make queues spill to the log.
    largest_payload: usize,
    /// A device that stays connected and rarely acknowledges.
    slow_device: usize,
    /// The disk is small enough to fill.
    may_refuse: bool,
    /// The size of the disk, if that is what fills and not `max_disk`.
    capacity: Option<u64>,
    /// A crash comes about once in this many steps.
    steps_per_crash: usize,
}

impl RunConfig {
    fn new(random: &mut Rng) -> Self {
        Self {
            largest_payload: [200, 4000, 4000, 150_000][random.usize(..4)],
            slow_device: random.usize(..ROLES.len()),
            may_refuse: random.u8(..4) == 0,
            capacity: None,
            steps_per_crash: [150, 600, 3000][random.usize(..3)],
        }
    }

    fn faults(&self, dies_after: Option<u32>) -> Faults {
        Faults { capacity: self.capacity, dies_after, ..Faults::default() }
    }

    fn is_slow(&self, device: usize) -> bool {
        device == self.slow_device
    }

    fn payload_bytes(&self, random: &mut Rng) -> usize {
        let limit = if random.u8(..4) == 0 { self.largest_payload } else { 100 };
        random.usize(..limit)
    }
}

/// Runs the simulation that this seed stands for, and returns how many messages arrived. It panics
/// if a guarantee is broken. `stops` are the ways in which the server may end.
pub fn simulate(seed: u64, durability: Durability, stops: &[Stop]) -> usize {
    let mut random = Rng::with_seed(seed);
    let config = RunConfig::new(&mut random);
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    sim.server().options.durability = durability;
    sim.server().retained_cache = [0, 10_000, 1 << 20][seed as usize % 3];
    sim.server().options.max_disk = config.may_refuse.then_some(MIN_DISK_BYTES);
    let mut fleet = Fleet::new(sim, config, random, stops);
    for _ in 0..STEPS {
        fleet.step();
    }
    fleet.finish();
    fleet.model.arrivals()
}

/// Like [`simulate`], on a limited plan and beside two [`CostlyBroker`]s. The three plans together
/// allow more than the disk has. Returns how many messages arrived, and whether the disk was ever full.
pub fn simulate_with_costly_brokers(seed: u64) -> (usize, bool) {
    let mut random = Rng::with_seed(seed);
    let capacity = random.bool().then_some(MIN_DISK_BYTES);
    let config = RunConfig { may_refuse: true, capacity, ..RunConfig::new(&mut random) };
    let sim = Sim::new(V5, 1, Plan { max_storage: costly_broker::MAX_STORAGE, ..Plan::UNLIMITED });
    sim.stop(Stop::Kill);
    sim.server().disk = SimDisk::default();
    sim.server().disk.set_faults(config.faults(None));
    sim.server().options.max_disk = capacity.is_none().then_some(MIN_DISK_BYTES);
    let mut costly_brokers = [(); 2].map(|()| CostlyBroker::new(&sim));
    let mut fleet = Fleet::new(sim, config, random, &Stop::ALL);
    let mut has_been_full = false;
    for _ in 0..STEPS {
        fleet.step();
        if fleet.random.u8(..3) == 0 {
            costly_brokers[fleet.random.usize(..2)].act(&mut fleet.random);
        }
        let server = fleet.sim.server();
        has_been_full |= server.failure.is_none() && server.store().stats().room < 100_000;
        // The reserve file is left out, because it shrinks only after the log has grown.
        let used = server.disk.size("") - server.disk.size("reserve");
        assert!(used <= MIN_DISK_BYTES, "the data takes {used} bytes");
    }
    fleet.stop_faults();
    for sim in costly_brokers.iter().map(|broker| &broker.sim).chain([&fleet.sim]) {
        assert!(sim.work().is_bounded(), "{:?}", sim.work());
    }
    // Deleting a broker must work however full the disk is.
    for broker in &costly_brokers {
        broker.sim.set_state(BrokerState::Deleted);
    }
    fleet.finish();
    for broker in &costly_brokers {
        broker.sim.delete_broker();
    }
    (fleet.model.arrivals(), has_been_full)
}

struct Fleet<'a> {
    sim: Sim,
    devices: Vec<Device>,
    model: Model,
    config: RunConfig,
    random: Rng,
    stops: &'a [Stop],
}

impl<'a> Fleet<'a> {
    fn new(sim: Sim, config: RunConfig, random: Rng, stops: &'a [Stop]) -> Self {
        let devices = ROLES.into_iter().enumerate().map(|(number, role)| Device::new(number, role)).collect();
        let mut fleet = Self { sim, devices, model: Model::default(), config, random, stops };
        fleet.crash();
        fleet
    }

    fn step(&mut self) {
        let Self { sim, devices, model, config, random, .. } = self;
        let workers = sim.server().workers();
        match random.u8(..124) {
            0..45 => devices[random.usize(..ROLES.len())].act(sim, model, config, random),
            45..85 => {
                sim.server().step(random.usize(..workers));
            }
            85..121 => {
                sim.server().step_store_part(StorePart::ALL[random.usize(..StorePart::ALL.len())]);
            }
            121..123 => sim.server().skip(random.u64(..700)),
            _ => {
                sim.server().run_until_idle();
                let ledger = sim.ledger();
                assert!(ledger.is_balanced(), "{ledger:?}");
                assert!(sim.server().is_charged_in_full());
            }
        }
        let failure = sim.server().failure.as_ref().map(ToString::to_string);
        if let Some(failure) = failure {
            assert!(is_injected(&failure), "{failure}");
            self.crash();
        } else if random.usize(..config.steps_per_crash) == 0 {
            // Most crashes come in the middle of the store's work.
            match random.u32(..40) {
                changes @ 0..30 => sim.server().disk.set_faults(config.faults(Some(changes))),
                _ => self.crash(),
            }
        }
    }

    fn crash(&mut self) {
        let Self { sim, devices, model, config, random, stops } = self;
        loop {
            let mut server = sim.server();
            server.stop(stops[random.usize(..stops.len())], random);
            server.wall += random.u64(..2000);
            if random.u8(..5) == 0 {
                server.disk.overwrite("index.redb", None);
            }
            // The recovery may be cut short too.
            if random.u8(..4) == 0 {
                server.disk.set_faults(config.faults(Some(random.u32(..40))));
            }
            match server.start(random.usize(1..=3)) {
                Ok(()) => break,
                Err(error) => assert!(is_injected(&error.to_string()), "{error}"),
            }
        }
        for device in devices {
            if random.bool() {
                device.read(model, config);
            }
            device.drop_connection(model);
        }
        self.check_retained();
    }

    fn check_retained(&mut self) {
        let probe = self.sim.send_connect(&crate::request("probe"));
        probe.send_subscribe(&[("other/retained/+", 0)], None);
        let publisher =
            |topic: &str| topic.rsplit('/').next().and_then(|level| level.parse().ok()).expect("a number");
        let found = probe
            .unacked()
            .into_iter()
            .map(|received| (publisher(&received.topic), read_payload(&received.text)));
        let found = found.collect();
        // A server that has died again meanwhile could not read what was not cached.
        if !self.sim.server().failure.as_ref().is_some_and(|error| is_injected(&error.to_string())) {
            self.model.check_retained(&found);
        }
        probe.disconnect();
    }

    fn stop_faults(&mut self) {
        loop {
            self.sim.server().disk.set_faults(self.config.faults(None));
            if self.sim.server().failure.is_none() {
                return;
            }
            self.crash();
        }
    }

    /// Lets every device receive its remaining messages, and makes the final checks.
    fn finish(&mut self) {
        self.stop_faults();
        let Self { sim, devices, model, config, random, .. } = self;
        let mut quiet_rounds = 0;
        for _ in 0..100_000 {
            for device in devices.iter_mut() {
                device.catch_up(sim, model, config, random);
            }
            sim.advance(0.1);
            for device in devices.iter_mut() {
                device.read(model, config);
            }
            quiet_rounds = if devices.iter().all(Device::is_idle) { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 50 {
                break;
            }
        }
        assert_eq!(quiet_rounds, 50, "the devices never came to rest");
        model.check_all_delivered();
        let ledger = sim.ledger();
        assert!(ledger.is_balanced() && ledger.pending == 0, "{ledger:?}");
        let log_bytes = sim.server().disk.size("log/") as usize;
        let retained_bytes = ROLES.len() * config.largest_payload;
        assert!(log_bytes <= 2 * retained_bytes + (32 << 10), "the log keeps {log_bytes} bytes");
        self.check_retained();
    }
}

fn is_injected(failure: &str) -> bool {
    failure.contains("the simulated process has died")
}

/// A message's number and length, and padding that depends on both.
fn payload(number: usize, padding: usize) -> String {
    let letter = char::from(b'a' + ((number + padding) % 26) as u8);
    format!("{number} {padding} {}", letter.to_string().repeat(padding))
}

fn read_payload(text: &str) -> usize {
    let mut numbers = text.split(' ').map(|word| word.parse().expect("a number"));
    let (number, padding) = numbers.next().zip(numbers.next()).expect("two numbers");
    assert!(text == payload(number, padding), "message {number} has changed");
    number
}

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

use self::costly_broker::Neighbour;
use self::device::{Device, Role};
use self::model::Model;
use crate::{Faults, Sim, SimDisk, Stop, V5};

const STEPS: usize = 7500;
/// Device 3 speaks MQTT 3.1.1, where a clean session cannot last.
const ROLES: [Role; 7] =
    [Role::Anchor, Role::Anchor, Role::Lasting, Role::Passing, Role::Lasting, Role::Passing, Role::Lasting];

/// What differs between runs, besides the order of events.
struct Setting {
    /// Large payloads make queues spill to the log.
    largest_payload: usize,
    /// A device that stays connected and rarely acknowledges.
    sluggish: usize,
    /// The disk is small enough to fill.
    may_refuse: bool,
    /// The size of the disk, if that is what fills and not `max_disk`.
    capacity: Option<u64>,
    /// A crash comes about once in this many steps.
    steps_per_crash: usize,
}

impl Setting {
    fn new(random: &mut Rng) -> Self {
        Self {
            largest_payload: [200, 4000, 4000, 150_000][random.usize(..4)],
            sluggish: random.usize(..ROLES.len()),
            may_refuse: random.u8(..4) == 0,
            capacity: None,
            steps_per_crash: [150, 600, 3000][random.usize(..3)],
        }
    }

    fn faults(&self, dies_after: Option<u32>) -> Faults {
        Faults { capacity: self.capacity, dies_after, ..Faults::default() }
    }

    fn is_sluggish(&self, device: usize) -> bool {
        device == self.sluggish
    }

    fn payload_bytes(&self, random: &mut Rng) -> usize {
        let limit = if random.u8(..4) == 0 { self.largest_payload } else { 100 };
        random.usize(..limit)
    }
}

/// Runs the simulation that this seed stands for, and returns how many messages arrived. It panics
/// if a promise is broken. `stops` are the ways in which the server may end.
pub fn simulate(seed: u64, durability: Durability, stops: &[Stop]) -> usize {
    let mut random = Rng::with_seed(seed);
    let setting = Setting::new(&mut random);
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    sim.world().options.durability = durability;
    sim.world().options.max_disk = setting.may_refuse.then_some(MIN_DISK_BYTES);
    let mut fleet = Fleet::new(sim, setting, random, stops);
    (0..STEPS).for_each(|_| fleet.step());
    fleet.finish();
    fleet.model.arrivals()
}

/// Like [`simulate`], on a limited plan and beside two brokers that do what is costly. The three plans together
/// allow more than the disk has. Also returns whether the disk has been full.
pub fn simulate_neighbours(seed: u64) -> (usize, bool) {
    let mut random = Rng::with_seed(seed);
    let capacity = random.bool().then_some(MIN_DISK_BYTES);
    let setting = Setting { may_refuse: true, capacity, ..Setting::new(&mut random) };
    let sim = Sim::new(V5, 1, Plan { max_storage: costly_broker::MAX_STORAGE, ..Plan::UNLIMITED });
    sim.stop(Stop::Kill);
    sim.world().disk = SimDisk::default();
    sim.world().disk.set_faults(setting.faults(None));
    sim.world().options.max_disk = capacity.is_none().then_some(MIN_DISK_BYTES);
    let mut neighbours = [(); 2].map(|()| Neighbour::new(&sim));
    let mut fleet = Fleet::new(sim, setting, random, &Stop::ALL);
    let mut has_been_full = false;
    for _ in 0..STEPS {
        fleet.step();
        if fleet.random.u8(..3) == 0 {
            neighbours[fleet.random.usize(..2)].act(&mut fleet.random);
        }
        let world = fleet.sim.world();
        has_been_full |= world.failure.is_none() && world.store().stats().room < 100_000;
        // The reserve gives way a moment after the log has grown into its share.
        let used = world.disk.size("") - world.disk.size("reserve");
        assert!(used <= MIN_DISK_BYTES, "the data takes {used} bytes");
    }
    fleet.stop_faults();
    for sim in neighbours.iter().map(|neighbour| &neighbour.sim).chain([&fleet.sim]) {
        assert!(sim.work().is_bounded(), "{:?}", sim.work());
    }
    // Deleting a broker must work however full the disk is.
    neighbours.iter().for_each(|neighbour| neighbour.sim.set_state(BrokerState::Deleted));
    fleet.finish();
    neighbours.iter().for_each(|neighbour| neighbour.sim.delete_broker());
    (fleet.model.arrivals(), has_been_full)
}

struct Fleet<'a> {
    sim: Sim,
    devices: Vec<Device>,
    model: Model,
    setting: Setting,
    random: Rng,
    stops: &'a [Stop],
}

impl<'a> Fleet<'a> {
    fn new(sim: Sim, setting: Setting, random: Rng, stops: &'a [Stop]) -> Self {
        let devices = ROLES.into_iter().enumerate().map(|(number, role)| Device::new(number, role)).collect();
        let mut fleet = Self { sim, devices, model: Model::default(), setting, random, stops };
        fleet.crash();
        fleet
    }

    fn step(&mut self) {
        let Self { sim, devices, model, setting, random, .. } = self;
        let workers = sim.world().workers();
        match random.u8(..124) {
            0..45 => devices[random.usize(..ROLES.len())].act(sim, model, setting, random),
            45..85 => _ = sim.world().step(random.usize(..workers)),
            85..121 => _ = sim.world().step_store_part(StorePart::ALL[random.usize(..StorePart::ALL.len())]),
            121..123 => sim.world().skip(random.u64(..700)),
            _ => {
                sim.world().settle();
                let ledger = sim.ledger();
                assert!(ledger.is_balanced(), "{ledger:?}");
                assert!(sim.world().is_charged_in_full());
            }
        }
        let failure = sim.world().failure.as_ref().map(ToString::to_string);
        if let Some(failure) = failure {
            assert!(is_injected(&failure), "{failure}");
            self.crash();
        } else if random.usize(..setting.steps_per_crash) == 0 {
            // Most crashes come in the middle of the store's work.
            match random.u32(..40) {
                changes @ 0..30 => sim.world().disk.set_faults(setting.faults(Some(changes))),
                _ => self.crash(),
            }
        }
    }

    fn crash(&mut self) {
        let Self { sim, devices, model, setting, random, stops } = self;
        loop {
            let mut world = sim.world();
            world.stop(stops[random.usize(..stops.len())], random);
            world.wall += random.u64(..2000);
            if random.u8(..5) == 0 {
                world.disk.tamper("index.redb", None);
            }
            // The recovery may be cut short too.
            if random.u8(..4) == 0 {
                world.disk.set_faults(setting.faults(Some(random.u32(..40))));
            }
            match world.start(random.usize(1..=3)) {
                Ok(()) => break,
                Err(error) => assert!(is_injected(&error.to_string()), "{error}"),
            }
        }
        for device in devices {
            if random.bool() {
                device.read(model, setting);
            }
            device.hang_up(model);
        }
        self.check_retained();
    }

    fn check_retained(&mut self) {
        let probe = self.sim.dial(&crate::hello("probe"));
        probe.send_subscribe(&[("other/retained/+", 0)], None);
        let publisher =
            |topic: &str| topic.rsplit('/').next().and_then(|level| level.parse().ok()).expect("a number");
        let found = probe.held().into_iter().map(|got| (publisher(&got.topic), read_payload(&got.text)));
        self.model.check_retained(&found.collect());
        probe.disconnect();
    }

    fn stop_faults(&mut self) {
        loop {
            self.sim.world().disk.set_faults(self.setting.faults(None));
            if self.sim.world().failure.is_none() {
                return;
            }
            self.crash();
        }
    }

    /// Lets every device collect what it is owed.
    fn finish(&mut self) {
        self.stop_faults();
        let Self { sim, devices, model, setting, random, .. } = self;
        let mut quiet_rounds = 0;
        for _ in 0..100_000 {
            devices.iter_mut().for_each(|device| device.catch_up(sim, model, setting, random));
            sim.advance(0.1);
            devices.iter_mut().for_each(|device| device.read(model, setting));
            quiet_rounds = if devices.iter().all(Device::is_at_rest) { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 50 {
                break;
            }
        }
        assert_eq!(quiet_rounds, 50, "the devices never came to rest");
        model.check_nothing_is_owed();
        let ledger = sim.ledger();
        assert!(ledger.is_balanced() && ledger.pending == 0, "{ledger:?}");
        let log_bytes = sim.world().disk.size("log/") as usize;
        let retained_bytes = ROLES.len() * setting.largest_payload;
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

//! The real engine and store on a simulated clock, network and disk, for tests.
//!
//! A scenario is an exchange of packets. After each step the workers run until they are idle.
//! Every client checks the rules that hold for all packets, such as its Receive Maximum, and every
//! scenario ends by checking that the ledger balances and that deleting the broker frees everything.

mod client;
mod disk;
mod fleet;
mod operator;
mod packets;
mod received;
mod server;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

pub use weirmq_codec::Version::{V3_1, V3_1_1, V5};
use weirmq_codec::{PacketType, Version};
use weirmq_engine::{DropReason, Ledger, Plan};

pub use self::client::Client;
pub use self::disk::{Faults, SimDisk};
pub use self::fleet::{simulate, simulate_neighbours};
pub use self::packets::{Hello, Msg, frame, hello, msg, numbered, options};
pub use self::received::{Got, texts};
pub use self::server::{Stop, Work, World};

/// Runs a scenario on MQTT 5.0, with one worker and with several.
pub fn on_v5(scenario: impl Fn(&Sim)) {
    run(&[V5], &Plan::UNLIMITED, scenario);
}

/// Runs a scenario on MQTT 5.0 and 3.1.1, with one worker and with several.
pub fn on_both(scenario: impl Fn(&Sim)) {
    run(&[V5, V3_1_1], &Plan::UNLIMITED, scenario);
}

/// Runs a scenario on MQTT 5.0 for each way of stopping, with one worker and with several.
pub fn on_each_stop(scenario: impl Fn(&Sim, Stop)) {
    for how in Stop::ALL {
        println!("{how:?}");
        on_v5(|sim| scenario(sim, how));
    }
}

pub fn run(versions: &[Version], plan: &Plan, scenario: impl Fn(&Sim)) {
    for &version in versions {
        for workers in [1, 3] {
            println!("MQTT {version} with {workers} worker(s)");
            let sim = Sim::new(version, workers, plan.clone());
            scenario(&sim);
            assert!(sim.ledger().is_balanced(), "{:?}", sim.ledger());
            assert!(sim.world().is_charged_in_full());
            sim.delete_broker();
        }
    }
}

/// One broker of a simulated server, as its clients and its operator see it.
pub struct Sim {
    /// What clients speak unless they say otherwise.
    pub version: Version,
    world: Rc<RefCell<World>>,
    tenant: usize,
}

impl Sim {
    pub fn new(version: Version, workers: usize, plan: Plan) -> Self {
        Self { version, world: Rc::new(RefCell::new(World::new(workers, plan))), tenant: 0 }
    }

    /// Another broker on the same server.
    pub fn add_broker(&self, plan: Plan) -> Self {
        Self { version: self.version, world: Rc::clone(&self.world), tenant: self.world().add_broker(plan) }
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn is_v5(&self) -> bool {
        self.version == V5
    }

    /// A connection on which nothing has been sent.
    pub fn socket(&self) -> Client {
        Client::new(&self.world, self.tenant, self.version, &hello(""))
    }

    /// Sends CONNECT, whatever comes of it.
    pub fn attempt(&self, hello: Hello) -> Client {
        let client = self.dial(&hello);
        self.world().settle();
        client
    }

    /// Sends CONNECT, and does not let the workers run yet.
    pub fn dial(&self, hello: &Hello) -> Client {
        let version = hello.version.unwrap_or(self.version);
        let client = Client::new(&self.world, self.tenant, version, hello);
        self.world().write(client.socket, &hello.to_bytes(version));
        client
    }

    /// An accepted connection.
    #[track_caller]
    pub fn connect(&self, hello: Hello) -> Client {
        let mut client = self.attempt(hello);
        client.connack = client.expect(PacketType::ConnAck);
        assert_eq!(client.connack.code(), 0, "{:?}", client.connack);
        client
    }

    /// An accepted connection with a client id of its own.
    pub fn client(&self) -> Client {
        let number = self.world().connections();
        self.connect(hello(&format!("client-{number}")))
    }

    /// Leaves a lasting session with one subscription, and nobody connected to it.
    pub fn absentee(&self, client_id: &str, filter: &str, options: u8) {
        self.connect(hello(client_id).lasting()).subscribed(filter, options).disconnect();
    }

    /// A connection to a lasting session, which must be there.
    #[track_caller]
    pub fn resume(&self, hello: Hello) -> Client {
        let client = self.connect(hello.lasting());
        assert!(client.connack.session_present, "the session is gone");
        client
    }

    pub fn subscriber(&self, filter: &str, qos: u8) -> Client {
        self.client().subscribed(filter, qos)
    }

    /// Publishes each payload from a new client, which then leaves.
    pub fn send(&self, topic: &str, qos: u8, payloads: &[impl AsRef<str>]) {
        self.send_all(payloads.iter().map(|payload| msg(topic, payload.as_ref()).qos(qos)));
    }

    pub fn send_all(&self, messages: impl IntoIterator<Item = Msg>) {
        let client = self.client();
        messages.into_iter().for_each(|message| _ = client.publish(message));
        client.disconnect();
    }

    pub fn advance(&self, seconds: f64) {
        self.world().advance(Duration::from_secs_f64(seconds));
    }

    /// Stops the server, and starts it after this many seconds with another number of workers.
    pub fn restart(&self, how: Stop, seconds_down: u64) {
        let workers = self.world().workers() % 3 + 1;
        self.stop(how);
        self.world().wall += seconds_down * 1000;
        self.world().start(workers).expect("the data directory opens");
        self.world().settle();
    }

    pub fn stop(&self, how: Stop) {
        assert!(self.ledger().is_balanced(), "{:?}", self.ledger());
        let mut world = self.world();
        let seed = world.connections() as u64;
        world.stop(how, &mut fastrand::Rng::with_seed(seed));
    }

    pub fn ledger(&self) -> Ledger {
        self.world().ledger(self.tenant)
    }

    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.ledger().dropped(reason)
    }
}

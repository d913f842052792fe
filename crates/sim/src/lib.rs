//! The real engine and store on a simulated clock, network and disk, for tests.
//!
//! A scenario is an exchange of packets. After each step the workers run until they are idle.
//! Every client checks the rules that hold for all packets, such as its Receive Maximum, and every
//! scenario ends by checking that the ledger balances and that deleting the broker frees everything.
//!
//! A scenario gets a [`Sim`], which is one broker of a [`Server`]. It builds packets with [`request`] and
//! [`msg`], sends them through a [`Client`], and gets each answer as a [`Received`]. [`simulate`] runs random
//! clients instead.

mod client;
mod disk;
mod fleet;
mod logins;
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
pub use self::fleet::{simulate, simulate_with_costly_brokers};
pub use self::packets::{ConnectBuilder, MessageBuilder, frame, msg, numbered, options, request};
pub use self::received::{Received, texts};
pub use self::server::{Server, Stop, Work};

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
            assert!(sim.server().is_charged_in_full());
            sim.delete_broker();
        }
    }
}

/// One broker of a simulated server, as its clients and its operator see it.
pub struct Sim {
    /// What clients speak unless they say otherwise.
    pub version: Version,
    server: Rc<RefCell<Server>>,
    tenant: usize,
}

impl Sim {
    pub fn new(version: Version, workers: usize, plan: Plan) -> Self {
        Self { version, server: Rc::new(RefCell::new(Server::new(workers, plan))), tenant: 0 }
    }

    /// Another broker on the same server.
    pub fn add_broker(&self, plan: Plan) -> Self {
        Self {
            version: self.version,
            server: Rc::clone(&self.server),
            tenant: self.server().add_broker(plan),
        }
    }

    pub fn server(&self) -> RefMut<'_, Server> {
        self.server.borrow_mut()
    }

    pub fn is_v5(&self) -> bool {
        self.version == V5
    }

    /// A connection on which nothing has been sent.
    pub fn socket(&self) -> Client {
        Client::new(&self.server, self.tenant, self.version, &request(""))
    }

    /// Sends CONNECT and runs the server. The connection may be refused.
    pub fn try_connect(&self, request: ConnectBuilder) -> Client {
        let client = self.send_connect(&request);
        self.server().run_until_idle();
        client
    }

    /// Sends CONNECT, and does not let the workers run yet.
    pub fn send_connect(&self, request: &ConnectBuilder) -> Client {
        let version = request.version.unwrap_or(self.version);
        let client = Client::new(&self.server, self.tenant, version, request);
        self.server().network.write(client.socket, &request.to_bytes(version));
        client
    }

    /// An accepted connection.
    #[track_caller]
    pub fn connect(&self, request: ConnectBuilder) -> Client {
        let mut client = self.try_connect(request);
        client.connack = client.expect(PacketType::ConnAck);
        assert_eq!(client.connack.code(), 0, "{:?}", client.connack);
        client
    }

    /// An accepted connection with a client id of its own.
    pub fn client(&self) -> Client {
        let number = self.server().network.socket_count();
        self.connect(request(&format!("client-{number}")))
    }

    /// Creates a persistent session with one subscription, and disconnects from it.
    pub fn offline_session(&self, client_id: &str, filter: &str, options: u8) {
        self.connect(request(client_id).persistent()).subscribed(filter, options).disconnect();
    }

    /// A connection to a persistent session, which must exist.
    #[track_caller]
    pub fn resume(&self, request: ConnectBuilder) -> Client {
        let client = self.connect(request.persistent());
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

    pub fn send_all(&self, messages: impl IntoIterator<Item = MessageBuilder>) {
        let client = self.client();
        for message in messages {
            client.publish(message);
        }
        client.disconnect();
    }

    pub fn advance(&self, seconds: f64) {
        self.server().advance(Duration::from_secs_f64(seconds));
    }

    /// Stops the server, and starts it after this many seconds with another number of workers.
    pub fn restart(&self, how: Stop, seconds_down: u64) {
        let workers = self.server().workers() % 3 + 1;
        self.stop(how);
        self.server().wall += seconds_down * 1000;
        self.server().start(workers).expect("the data directory opens");
        self.server().run_until_idle();
    }

    pub fn stop(&self, how: Stop) {
        assert!(self.ledger().is_balanced(), "{:?}", self.ledger());
        let mut server = self.server();
        let seed = server.network.socket_count() as u64;
        server.stop(how, &mut fastrand::Rng::with_seed(seed));
    }

    pub fn ledger(&self) -> Ledger {
        self.server().ledger(self.tenant)
    }

    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.ledger().dropped(reason)
    }
}

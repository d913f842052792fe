//! Another broker on the fleet's server, whose clients cause as much work as they can and try to fill
//! the disk.

use fastrand::Rng;
use weirmq_codec::PacketType;
use weirmq_engine::Plan;

use crate::{Client, Sim, msg, request};

pub const MAX_STORAGE: u64 = 4 << 20;
const CLIENTS: usize = 6;
/// The filters that match one topic differ in this many levels.
const WILDCARD_LEVELS: usize = 10;
const LEVELS: usize = 24;

pub struct CostlyBroker {
    pub sim: Sim,
    clients: Vec<Option<Client>>,
}

impl CostlyBroker {
    pub fn new(fleet: &Sim) -> Self {
        let sim = fleet.add_broker(Plan { max_storage: MAX_STORAGE, ..Plan::SERVERLESS });
        Self { sim, clients: (0..CLIENTS).map(|_| None).collect() }
    }

    pub fn act(&mut self, random: &mut Rng) {
        let number = random.usize(..CLIENTS);
        let slot = &mut self.clients[number];
        let Some(client) = slot.as_ref().filter(|client| !client.is_closed()) else {
            let request =
                request(&format!("noisy-{}", random.u8(..20))).will(msg("bulk/will", "gone").qos(1));
            let client =
                self.sim.send_connect(&if number.is_multiple_of(2) { request.persistent() } else { request });
            client.step_manually();
            *slot = Some(client);
            return;
        };
        let qos = random.u8(..2);
        match random.u8(..20) {
            0..3 => {
                let filters = Vec::from_iter((0..100).map(|_| deep_filter(random)));
                client.send_subscribe(&Vec::from_iter(filters.iter().map(|filter| (&**filter, qos))), None);
            }
            3..6 => {
                let filter = ["bulk/#", "$share/g/bulk/#"][random.usize(..2)];
                client.send_subscribe(&[(filter, 1)], None);
            }
            6..9 => {
                for last in 0..10 {
                    let topic = format!("{}{last}", "a/".repeat(LEVELS));
                    client.send_publish(&msg(&topic, "x").qos(qos), client.next_id());
                }
            }
            9..16 => {
                let message =
                    msg(&format!("bulk/{}", random.u8(..)), "x".repeat(random.usize(..100_000))).qos(1);
                client
                    .send_publish(&if random.bool() { message.retain() } else { message }, client.next_id());
            }
            16 => client.stall(random.bool()),
            17 => client.drop_connection(),
            _ => {
                for received in client.packets().iter().filter(|received| received.qos == 1) {
                    client.reply(PacketType::PubAck, received.id, 0);
                }
            }
        }
    }
}

/// A random one of many filters that a search must follow to their last level.
fn deep_filter(random: &mut Rng) -> String {
    let level = |depth| if depth < WILDCARD_LEVELS && random.bool() { "+/" } else { "a/" };
    (0..LEVELS).map(level).chain(["0"]).collect()
}

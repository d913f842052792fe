//! The engine's behaviour, as exchanges of packets. Each scenario names the statements that it checks.

mod access;
mod backlogs;
mod connecting;
mod connectors;
mod corruption;
mod delivery;
mod devices;
mod flow;
mod full_disk;
mod identity;
mod isolation;
mod limits;
mod malformed;
mod messages;
mod operating;
mod plans;
mod queues;
mod quotas;
mod rates;
mod restarts;
mod retained;
mod sessions;
mod sharing;
mod statements;
mod subjects;
mod subscribing;
mod syncing;
mod wills;

mod prelude {
    pub use weirmq_codec::PacketType::*;
    pub use weirmq_codec::{Packet, Property, QoS, Value};
    pub use weirmq_engine::{BrokerState, DropReason, Plan, QueueFull, ReceiveMaximumAction};
    pub use weirmq_sim::options::*;
    pub use weirmq_sim::*;
}

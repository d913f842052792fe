//! The engine's behaviour, as exchanges of packets. Each scenario names the statements that it checks.

mod connecting;
mod delivery;
mod faults;
mod flow;
mod limits;
mod malformed;
mod messages;
mod restarts;
mod retained;
mod sessions;
mod sharing;
mod space;
mod statements;
mod subscribing;
mod syncing;
mod wills;

mod prelude {
    pub use weirmq_codec::PacketType::*;
    pub use weirmq_codec::{Packet, Property, Value};
    pub use weirmq_engine::{DropReason, Plan};
    pub use weirmq_sim::options::*;
    pub use weirmq_sim::*;
}

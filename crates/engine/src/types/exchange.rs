//! The state of a QoS 1 or 2 message that has been sent. **These types are stored in the log.**

use serde::{Deserialize, Serialize};

/// The open exchange of a message in flight to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flight {
    pub packet_id: u16,
    pub stage: Stage,
}

/// How far an exchange has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Awaits PUBACK.
    AtLeastOnce,
    /// Awaits PUBREC.
    ExactlyOnce,
    /// Awaits PUBCOMP.
    Released,
}

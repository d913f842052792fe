//! What every session and group of a shard works with.

use std::collections::VecDeque;
use std::sync::Arc;

use weirmq_codec::PropertyList;

use crate::journal::{MessageId, Scribe};
use crate::mail::Post;
use crate::message::Delivery;
use crate::time::Timers;
use crate::{Broker, Cause, Ledger, LinkId, Output, Plan, Time, Token};
use crate::{DropReason, QueueId};

/// The work that one call into a shard may do: a unit for each packet, copy, or 64 bytes moved.
/// It comes to about 50 microseconds, which is how finely brokers can take turns.
pub(crate) const FUEL: isize = 4096;
const BYTES_PER_FUEL: usize = 64;

pub(crate) struct Context {
    pub broker: Arc<Broker>,
    pub plan: Plan,
    pub worker: u8,
    pub now: Time,
    pub fuel: isize,
    pub ledger: Ledger,
    pub timers: Timers,
    pub post: Post,
    pub scribe: Scribe,
    /// What the heads of all queues hold.
    pub head_bytes: usize,
    pub events: VecDeque<Event>,
    /// Connections with output for the end of the round.
    pub dirty: VecDeque<LinkId>,
    pub replays_started: u64,
    /// Scratch space for the properties of one outgoing PUBLISH.
    pub own_properties: PropertyList,
}

impl Context {
    /// Charges for one step that moved this many bytes.
    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.fuel -= 1 + (bytes / BYTES_PER_FUEL) as isize;
    }

    #[inline]
    pub fn has_fuel(&self) -> bool {
        self.fuel > 0
    }

    #[inline]
    pub fn new_message_id(&self) -> MessageId {
        self.broker.host.new_message_id(self.worker)
    }

    /// Accounts for a copy that will not be sent, in the ledger and in the log.
    pub fn drop_copy(&mut self, queue: QueueId, delivery: &Delivery, reason: DropReason) {
        self.scribe.done(queue, delivery.logged_id());
        self.ledger.count_dropped(reason, 1);
    }
}

/// Something that a connection's owner must do at once.
#[derive(Debug)]
pub enum Event {
    /// Write its output now: there is too much to keep until the round ends.
    Flush(Token),
    /// Its input is wanted again, after [`crate::Flow::Hold`].
    Read(Token),
    /// The engine is done with it. Write what is left and close it.
    Close { token: Token, output: Output, cause: Cause },
}

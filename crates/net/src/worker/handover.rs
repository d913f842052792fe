//! Letting go of the brokers of a cluster's partition.

use std::sync::{Arc, mpsc};

use weirmq_engine::{Busy, DisconnectReason, Output, Partition};

use super::{Attached, State, Turn, Worker};

/// Whoever has sent a command waits until every clone of this has been dropped.
pub(crate) type Pending = mpsc::Sender<()>;

impl Worker {
    /// Disconnects the clients of a host whose lease is closing. Its lanes go once their last answers have left.
    pub(super) fn release(&mut self, host: &Arc<Partition>, pending: &Pending) {
        let lanes = self.lanes.iter().filter(|(_, lane)| Arc::ptr_eq(lane.shard.broker().partition(), host));
        let lanes: Vec<_> = lanes.map(|(index, _)| index as u32).collect();
        for &lane in &lanes {
            self.lanes[lane as usize].leaving = Some(pending.clone());
            self.wake_lane(lane);
        }
        if host.lease.holds(self.now) {
            for token in self.tokens_where(|state| is_in(state, &lanes)) {
                self.shut_out(token, DisconnectReason::HandedOver);
            }
        }
    }

    /// Drops every lane whose lease has lapsed, with all that it has yet to read or send.
    #[cold]
    pub(super) fn abandon_lapsed(&mut self) {
        let lanes =
            self.lanes.iter().filter(|(_, lane)| !lane.shard.broker().partition().lease.holds(self.now));
        let lanes: Vec<_> = lanes.map(|(index, _)| index as u32).collect();
        for token in self.tokens_where(|state| is_in(state, &lanes)) {
            let output = match self.take_state(token) {
                State::Attached(Attached { lane, link, .. }) => self.lanes[lane as usize]
                    .shard
                    .final_disconnect(link, DisconnectReason::LeaseLapsed)
                    .into(),
                State::Admitted(_, admitted) => {
                    admitted.candidate.hello.capabilities.encode_refusal(&Busy::BrokerMoving.into()).into()
                }
                _ => Output::default(),
            };
            self.close(token, output);
        }
        self.turns.retain(|turn| !matches!(turn, Turn::Lane(lane) if lanes.binary_search(lane).is_ok()));
        lanes.into_iter().for_each(|lane| self.remove_lane(lane));
    }
}

/// `lanes` are in order.
fn is_in(state: &State, lanes: &[u32]) -> bool {
    matches!(state, State::Attached(Attached { lane, .. }) | State::Admitted(lane, _) if lanes.binary_search(lane).is_ok())
}

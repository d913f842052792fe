//! Taking up, on a new connection, the exchanges that the last one left open.
//!
//! A message in flight is only a reference to the log, so its bytes have to be read back first.

use weirmq_codec::QoS;

use super::Session;
use crate::DropReason;
use crate::connection::Sending;
use crate::context::Context;
use crate::journal::{ReadKind, ReadResponse};
use crate::queue::head_budget;
use crate::session::in_flight::Stage;
use crate::types::message::{DeliveryOptions, MessageCow};

/// The most messages to read back at once.
const RESENDS_PER_REQUEST: usize = 1024;

impl Session {
    /// Repeats each unanswered PUBREL, and lines up each unanswered PUBLISH.
    pub(super) fn start_resending(&mut self, cx: &mut Context) {
        cx.spend(self.window.len() * 256);
        for (packet_id, stage) in self.window.in_order() {
            if stage == Stage::Released {
                self.window.mark_sent(packet_id, cx.now);
                self.link()
                    .release(packet_id, cx)
                    .expect("a new connection has room for a window of PUBRELs");
            } else {
                self.waiting().resends.push_back(packet_id);
            }
        }
    }

    /// Deals with the first resend. Returns `false` if it has to wait for the store.
    pub(super) fn resend(&mut self, cx: &mut Context) -> bool {
        let (Some(link), Some(waiting)) = (&mut self.link, &mut self.waiting) else { return false };
        let Some(&packet_id) = waiting.resends.front() else { return false };
        // The client may have acknowledged it since, from its memory of the last connection.
        let Some(entry) = self.window.get(packet_id).filter(|entry| entry.needs_resend) else {
            return waiting.resends.pop_front().is_some();
        };
        let Some(kept) = self.window.kept(entry) else {
            if !std::mem::replace(&mut waiting.awaits_resends, true) {
                let entries = waiting.resends.iter().filter_map(|&packet_id| self.window.get(packet_id));
                let ids = entries
                    .filter(|entry| self.window.kept(entry).is_none())
                    .map(|entry| entry.logged)
                    .take(RESENDS_PER_REQUEST);
                cx.journal.request(
                    self.address,
                    ReadKind::InFlight { ids: ids.collect(), bytes: head_budget(cx) / 4 },
                    u64::MAX,
                );
            }
            return false;
        };
        waiting.resends.pop_front();
        let sending = Sending { packet_id, dup: true, one_off: false };
        let draft = MessageCow::of(&kept.delivery.message);
        // It may first have been sent at a lower QoS than its copy has, under a plan's `max_qos`.
        let qos = if entry.stage == Stage::AtLeastOnce { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        let terms = DeliveryOptions { qos, ..kept.delivery.terms.clone() };
        self.access.iter().for_each(|access| cx.spend(access.cost(draft.view.topic)));
        if self.access.as_ref().is_some_and(|access| !access.may_receive(draft.view.topic)) {
            self.finish(packet_id, entry.stage, Some(DropReason::NotAuthorized), cx);
        } else if link.publish(&draft, &terms, sending, cx) {
            self.window.mark_sent(packet_id, cx.now);
        } else {
            self.finish(packet_id, entry.stage, Some(DropReason::TooLarge), cx);
        }
        true
    }

    /// Takes messages back from the store, for resending or for the queue.
    pub fn handle_reply(&mut self, reply: ReadResponse, cx: &mut Context) {
        let Some(waiting) = &mut self.waiting else { return };
        if let ReadResponse::InFlight(fetched) = reply {
            waiting.awaits_resends = false;
            for found in fetched.into_iter().filter(|_| self.link.is_some()) {
                if let Some(flight) = found.copy.flight {
                    self.window.lend(flight.packet_id, found.into_delivery());
                }
            }
        } else {
            waiting.queue.handle_reply(reply, cx);
            let sweep_at = waiting.queue.sweep_at();
            self.schedule_by(sweep_at, cx);
        }
        self.pump(cx);
    }
}

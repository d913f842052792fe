//! Continuing, on a new connection, the exchanges that the last one left open.
//!
//! A message in flight is only a reference to the log, so its bytes have to be read back first.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use weirmq_codec::QoS;

use super::{ConnectedSession, InFlightWindow, Session};
use crate::connection::SendOptions;
use crate::context::Context;
use crate::journal::{ReadKind, ReadResponse};
use crate::observe::DropReason;
use crate::queue::head_budget;
use crate::types::{Delivery, Flight, MessageCow, QueueHandle, Stage};

/// The most messages to read back at once.
const RESENDS_PER_REQUEST: usize = 1024;

/// The messages that were in flight when the last connection ended, and have yet to be sent again.
#[derive(Default)]
pub(super) struct Resends {
    packet_ids: VecDeque<u16>,
    /// The store has yet to answer a request for the first of them.
    is_requested: bool,
}

impl Resends {
    pub fn first(&self) -> Option<u16> {
        self.packet_ids.front().copied()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.packet_ids.capacity() * size_of::<u16>()
    }

    pub fn clear(&mut self) {
        self.packet_ids = VecDeque::new();
    }

    /// Asks the store for the next messages, unless it has been asked already.
    fn request(&mut self, session: QueueHandle, in_flight: &InFlightWindow, cx: &mut Context) {
        if self.is_requested {
            return;
        }
        self.is_requested = true;
        let entries = self.packet_ids.iter().filter_map(|&packet_id| in_flight.get(packet_id));
        let missing = entries.filter(|entry| in_flight.kept_message(entry).is_none());
        let ids = missing.map(|entry| entry.logged_id()).take(RESENDS_PER_REQUEST).collect();
        let bytes = head_budget(cx) / 4;
        cx.journal.request(session, ReadKind::InFlight { ids, bytes }, u64::MAX);
    }
}

impl ConnectedSession<'_> {
    /// Repeats each unanswered PUBREL, and puts each unanswered PUBLISH in the backlog.
    pub(super) fn start_resending(&mut self, cx: &mut Context) {
        cx.budget.consume(self.in_flight.len() * 256);
        for Flight { packet_id, stage } in self.in_flight.in_order() {
            if stage == Stage::Released {
                self.in_flight.mark_sent(packet_id, cx.now);
                self.connection()
                    .writer
                    .pubrel(packet_id, cx)
                    .expect("a new connection has room for a window of PUBRELs");
            } else {
                self.ensure_backlog().resends.packet_ids.push_back(packet_id);
            }
        }
    }

    /// Deals with the first resend. It breaks if that has to wait for the store.
    pub(super) fn resend_first(&mut self, cx: &mut Context) -> ControlFlow<()> {
        let Session { backlog: Some(backlog), in_flight, handle, .. } = &mut **self else {
            return ControlFlow::Break(());
        };
        let resends = &mut backlog.resends;
        let Some(packet_id) = resends.first() else { return ControlFlow::Break(()) };
        // The client may have acknowledged it since, from its own record of the last connection.
        let Some(entry) = in_flight.get(packet_id).filter(|entry| entry.needs_resend()) else {
            resends.packet_ids.pop_front();
            return ControlFlow::Continue(());
        };
        let Some(kept) = in_flight.kept_message(entry) else {
            resends.request(*handle, in_flight, cx);
            return ControlFlow::Break(());
        };
        resends.packet_ids.pop_front();
        let stage = entry.stage();
        let Delivery { message, mut options } = kept.delivery.clone();
        // It may first have been sent at a lower QoS than its copy has, under a plan's `max_qos`.
        options.qos = if stage == Stage::AtLeastOnce { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        let send = SendOptions { packet_id, dup: true, skip_alias: false };
        if !self.may_receive(message.view().topic, &mut cx.budget) {
            self.finish_exchange(packet_id, stage, Some(DropReason::NotAuthorized), cx);
        } else if self.connection().writer.publish(&MessageCow::from_owned(&message), &options, send, cx) {
            self.in_flight.mark_sent(packet_id, cx.now);
        } else {
            self.finish_exchange(packet_id, stage, Some(DropReason::TooLarge), cx);
        }
        ControlFlow::Continue(())
    }
}

impl Session {
    /// Takes messages back from the store, for resending, for a replay or for the queue.
    pub fn handle_response(&mut self, response: ReadResponse, cx: &mut Context) {
        let Some(backlog) = &mut self.backlog else { return };
        match response {
            ReadResponse::InFlight(fetched) => {
                backlog.resends.is_requested = false;
                for found in fetched {
                    if self.connection.is_some()
                        && let Some(flight) = found.copy.flight
                    {
                        self.in_flight.keep_for_resend(flight.packet_id, found.into_delivery());
                    }
                }
            }
            ReadResponse::Retained { found, is_deferred } => {
                backlog.replays.handle_response(found, is_deferred, self.connection.is_some(), cx.now);
            }
            ReadResponse::Tail { .. } => backlog.queue.handle_response(response, cx),
        }
        let deadline = backlog.deadline();
        self.schedule_by(deadline, &mut cx.timers);
        self.resume_sending(cx);
    }
}

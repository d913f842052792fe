//! SUBSCRIBE and UNSUBSCRIBE. A packet with many filters is worked through over several calls.

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{ReasonCode, RetainHandling, Subscribe, Unsubscribe};

use super::PacketHandler;
use crate::connection::FilterRequest;
use crate::observe::{HistoryEvent, RefusedTopic, clip};
use crate::routing::Grant;
use crate::session::is_system_filter;
use crate::types::{DisconnectReason, Event, Refusal};

/// Finding that it must wait for a search, and coming back, costs about as much as moving this many bytes.
const WAIT_BYTES: usize = 4096;

/// A subscription that has been granted.
struct Granted {
    code: ReasonCode,
    /// Its Retain Handling asks for the retained messages to be sent.
    gets_retained: bool,
}

impl PacketHandler<'_> {
    pub(super) fn handle_subscribe(&mut self, packet: &Subscribe) -> Result<(), DisconnectReason> {
        if let Some((text, _)) =
            packet.filters.iter().find(|(text, options)| options.no_local && text.starts_with("$share/"))
        {
            self.client.session().record(HistoryEvent::NoLocalOnShared(clip(text.as_bytes())), self.cx.now);
            return Err(DisconnectReason::Protocol("No Local is not allowed on a shared subscription"));
        }
        self.continue_filter_request(FilterRequest::subscribe(packet)?)
    }

    pub(super) fn handle_unsubscribe(&mut self, packet: &Unsubscribe) -> Result<(), DisconnectReason> {
        self.continue_filter_request(FilterRequest::unsubscribe(packet)?)
    }

    /// Deals with one filter, and with more while the work budget lasts. The rest is left with the connection.
    pub(super) fn continue_filter_request(
        &mut self,
        mut request: FilterRequest,
    ) -> Result<(), DisconnectReason> {
        if request.wait_for_searches(&self.cx.broker.search_permits) {
            self.cx.budget.consume(WAIT_BYTES);
        } else {
            self.cx.budget.consume_step();
            self.handle_next_filter(&mut request);
            while request.current().is_some() && !self.cx.budget.is_exhausted() {
                self.handle_next_filter(&mut request);
            }
        }
        if request.current().is_none() {
            return self.answer_filter_request(request);
        }
        self.client.connection().input.suspend_filter_request(request);
        Ok(())
    }

    fn handle_next_filter(&mut self, request: &mut FilterRequest) {
        let Some((text, grant)) = request.current() else { return };
        self.cx.budget.consume(128 + 8 * text.len());
        let outcome = match grant.map(|grant| self.subscribe(text, grant)) {
            None => self.unsubscribe(text),
            Some(Ok(Granted { code, gets_retained })) => {
                if gets_retained && is_system_filter(text) {
                    request.send_system_topics_for_current();
                }
                Ok(code)
            }
            Some(Err(refusal)) => {
                let event = HistoryEvent::SubscriptionRefused(RefusedTopic::new(text.as_bytes(), &refusal));
                self.client.session().record(event, self.cx.now);
                Err(refusal)
            }
        };
        if outcome.is_err() {
            self.cx.budget.consume(1024);
        }
        request.advance(outcome);
    }

    fn subscribe(&mut self, text: &str, mut grant: Grant) -> Result<Granted, Refusal> {
        let filter = Filter::parse(text)?;
        topic::check_characters(text)?;
        let is_bridge = self.client.connection().negotiated().is_bridge;
        let requested_qos = grant.options.qos;
        grant.options.qos = requested_qos.min(self.cx.plan.max_qos);
        grant.options.no_local |= is_bridge && !filter.is_shared();
        grant.options.retain_as_published |= is_bridge;
        let mut subscriber = self.client.subscriber(self.cx);
        subscriber.check_filter(filter)?;
        subscriber.check_room(text, grant)?;

        let mut session = self.client.session();
        if grant.options.qos < requested_qos {
            session.record(
                HistoryEvent::SubscriptionLowered(clip(text.as_bytes()), requested_qos, grant.options.qos),
                self.cx.now,
            );
        }
        let handling = grant.options.retain_handling;
        let is_new = session.subscriptions().get(text).is_none();
        if handling == RetainHandling::IfNew && is_new && !filter.is_shared() && session.is_new_each_time() {
            session.record(HistoryEvent::RetainHandlingWithoutEffect(clip(text.as_bytes())), self.cx.now);
        }
        self.client.subscriber(self.cx).subscribe(text, filter, grant);
        if is_system_filter(text) {
            self.client.session().schedule_system_topics(self.cx);
        }
        let gets_retained =
            if handling == RetainHandling::IfNew { is_new } else { handling != RetainHandling::Never };
        Ok(Granted { code: ReasonCode(grant.options.qos as u8), gets_retained })
    }

    fn unsubscribe(&mut self, text: &str) -> Result<ReasonCode, Refusal> {
        Filter::parse(text)?;
        let existed = self.client.subscriber(self.cx).unsubscribe(text);
        Ok(if existed { ReasonCode::SUCCESS } else { ReasonCode::NO_SUBSCRIPTION_EXISTED })
    }

    fn answer_filter_request(&mut self, request: FilterRequest) -> Result<(), DisconnectReason> {
        let mut session = self.client.session();
        if session.is_persistent() {
            session.connection().writer.hold_until_synced(&mut self.cx.journal);
        }
        session
            .connection()
            .writer
            .answer(self.cx, |capabilities, out| request.append_answer(capabilities, out))?;
        session.send_system_topics(&request.into_system_filters(), true, self.cx);
        session.resume_sending(self.cx);
        self.cx.effects.push_event(Event::FlushSubscribeAck(self.client.id().token));
        Ok(())
    }
}

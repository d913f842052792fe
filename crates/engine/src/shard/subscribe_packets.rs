//! SUBSCRIBE and UNSUBSCRIBE. A packet with many filters is worked through over several calls.

use std::collections::{BTreeSet, VecDeque};

use weirmq_codec::topic::Filter;
use weirmq_codec::{
    Packet, PacketType, Property, ReasonCode, RetainHandling, SubAck, Subscribe, SubscriptionOptions,
    Unsubscribe,
};

use super::Shard;
use crate::observe::history::clip;
use crate::routing::matcher::Turn;
use crate::routing::routes::Grant;
use crate::session::is_system;
use crate::{DisconnectReason, HistoryEvent, Refusal, RefusedTopic};

/// In one packet. They are all parsed at once, and wait in memory.
const MAX_FILTERS: usize = 65_535;
/// Finding that it must wait for a search, and coming back, costs about as much as moving this many bytes.
const WAIT_BYTES: usize = 4096;

pub(crate) struct Filtering {
    /// SUBACK or UNSUBACK.
    answer: PacketType,
    packet_id: u16,
    subscription_id: u32,
    /// All its filters, one after another, and where the next begins.
    texts: String,
    next: usize,
    /// The length of each filter that is left. Options are for a SUBSCRIBE.
    left: VecDeque<(u16, Option<SubscriptionOptions>)>,
    /// Held while it waits for a suspended search.
    turn: Option<Turn>,
    codes: Vec<ReasonCode>,
    /// It explains the first that failed.
    reason: String,
    /// Subscriptions that are due their `$SYS` topics.
    system: BTreeSet<Box<str>>,
}

impl Filtering {
    fn new<'a>(
        answer: PacketType,
        packet_id: u16,
        filters: impl ExactSizeIterator<Item = (&'a str, Option<SubscriptionOptions>)>,
    ) -> Result<Self, DisconnectReason> {
        if filters.len() > MAX_FILTERS {
            return Err(DisconnectReason::TooManyFilters(MAX_FILTERS));
        }
        let mut texts = String::new();
        let left = filters.map(|(text, options)| {
            texts.push_str(text);
            (text.len() as u16, options)
        });
        let left = left.collect();
        Ok(Self {
            answer,
            packet_id,
            subscription_id: 0,
            texts,
            next: 0,
            left,
            turn: None,
            codes: Vec::new(),
            reason: String::new(),
            system: BTreeSet::new(),
        })
    }

    pub(crate) fn memory(&self) -> usize {
        let lists =
            self.left.capacity() * size_of::<(u16, Option<SubscriptionOptions>)>() + self.codes.capacity();
        size_of::<Self>() + self.texts.capacity() + lists + self.system.len() * 96
    }
}

impl Shard {
    pub(super) fn handle_subscribe(&mut self, slot: u32, packet: &Subscribe) -> Result<(), DisconnectReason> {
        if let Some((text, _)) =
            packet.filters.iter().find(|(text, options)| options.no_local && text.starts_with("$share/"))
        {
            self.queues[slot].note(HistoryEvent::NoLocalOnShared(clip(text.as_bytes())), self.cx.now);
            return Err(DisconnectReason::Protocol("No Local is not allowed on a shared subscription"));
        }
        let filters = packet.filters.iter().map(|&(text, options)| (text, Some(options)));
        let subscription_id = packet.properties.number(Property::SubscriptionId).unwrap_or(0);
        self.work_through(
            slot,
            Filtering { subscription_id, ..Filtering::new(PacketType::SubAck, packet.packet_id, filters)? },
        )
    }

    pub(super) fn handle_unsubscribe(
        &mut self,
        slot: u32,
        packet: &Unsubscribe,
    ) -> Result<(), DisconnectReason> {
        let filters = packet.filters.iter().map(|&text| (text, None));
        self.work_through(slot, Filtering::new(PacketType::UnsubAck, packet.packet_id, filters)?)
    }

    /// Deals with one filter, and with more while there is fuel. The rest is left with the connection.
    pub(super) fn work_through(&mut self, slot: u32, mut work: Filtering) -> Result<(), DisconnectReason> {
        work.turn = self.cx.broker.route_turns.wait_to_change();
        self.cx.spend(if work.turn.is_some() { WAIT_BYTES } else { 0 });
        while work.turn.is_none()
            && let Some((length, options)) = work.left.pop_front()
        {
            let text = &work.texts[work.next..][..length.into()];
            work.next += text.len();
            self.cx.spend(128 + 8 * text.len());
            let outcome = match options {
                Some(options) => self.subscribe_to(
                    slot,
                    text,
                    Grant { options, id: work.subscription_id },
                    &mut work.system,
                ),
                None => parse(text).map(|_| match self.unsubscribe(slot, text) {
                    true => ReasonCode::SUCCESS,
                    false => ReasonCode::NO_SUBSCRIPTION_EXISTED,
                }),
            };
            let code = outcome.unwrap_or_else(|refusal| {
                self.cx.spend(1024);
                if options.is_some() {
                    self.queues[slot].note(
                        HistoryEvent::SubscriptionRefused(RefusedTopic::new(text.as_bytes(), &refusal)),
                        self.cx.now,
                    );
                }
                if work.reason.is_empty() {
                    work.reason = format!("filter {}: {}", work.codes.len() + 1, refusal.reason);
                }
                refusal.code
            });
            work.codes.push(code);
            if !self.cx.has_fuel() {
                break;
            }
        }
        if work.left.is_empty() {
            return self.answer_filters(slot, work);
        }
        self.queues[slot].link().filtering = Some(Box::new(work));
        Ok(())
    }

    fn subscribe_to(
        &mut self,
        slot: u32,
        text: &str,
        mut grant: Grant,
        system: &mut BTreeSet<Box<str>>,
    ) -> Result<ReasonCode, Refusal> {
        let (filter, bridge) = (parse(text)?, self.queues[slot].link().bridge);
        self.check_filter(slot, filter)?;
        let asked = grant.options.qos;
        grant.options.qos = asked.min(self.cx.plan.max_qos);
        grant.options.no_local |= bridge && !filter.is_shared();
        grant.options.retain_as_published |= bridge;
        self.check_room(slot, text, grant)?;
        let (session, now) = (&mut self.queues[slot], self.cx.now);
        if grant.options.qos < asked {
            session.note(
                HistoryEvent::SubscriptionLowered(clip(text.as_bytes()), asked, grant.options.qos),
                now,
            );
        }
        let is_due = match grant.options.retain_handling {
            RetainHandling::IfNew => !session.subscriptions.contains_key(text),
            handling => handling != RetainHandling::Never,
        };
        if is_due
            && grant.options.retain_handling == RetainHandling::IfNew
            && !filter.is_shared()
            && session.is_new_each_time()
        {
            session.note(HistoryEvent::RetainHandlingWithoutEffect(clip(text.as_bytes())), now);
        }
        system.extend((is_due && is_system(text)).then(|| text.into()));
        self.subscribe(slot, text, filter, grant);
        if is_system(text) {
            self.queues[slot].schedule_system(&mut self.cx);
        }
        Ok(ReasonCode(grant.options.qos as u8))
    }

    fn answer_filters(&mut self, slot: u32, work: Filtering) -> Result<(), DisconnectReason> {
        let (session, kind, packet_id) = (&mut self.queues[slot], work.answer, work.packet_id);
        if session.is_persistent() {
            session.link().hold_output(&mut self.cx);
        }
        session.link().answer(&mut self.cx, |dialect, out| {
            dialect.explain(out, &work.reason, |properties| {
                Packet::SubAck(SubAck { kind, packet_id, properties, codes: work.codes.clone() })
            })
        })?;
        session.send_system(&Vec::from_iter(work.system), true, &mut self.cx);
        session.pump(&mut self.cx);
        Ok(())
    }
}

fn parse(text: &str) -> Result<Filter<'_>, Refusal> {
    Filter::parse(text).map_err(|error| Refusal::new(ReasonCode::TOPIC_FILTER_INVALID, error))
}

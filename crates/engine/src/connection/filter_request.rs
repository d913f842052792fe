//! A SUBSCRIBE or UNSUBSCRIBE that is being worked through. One with many filters takes several calls.

use std::collections::{BTreeSet, VecDeque};

use weirmq_codec::{
    Packet, PacketType, Property, ReasonCode, SubAck, Subscribe, SubscriptionOptions, Unsubscribe,
};

use super::ClientCapabilities;
use crate::routing::{Grant, Permit, SearchPermits};
use crate::types::{DisconnectReason, Refusal};

/// In one packet. They are all parsed at once, and wait in memory.
const MAX_FILTERS: usize = 65_535;

pub(crate) struct FilterRequest {
    /// SUBACK or UNSUBACK.
    answer_type: PacketType,
    packet_id: u16,
    subscription_id: u32,
    /// All its filters, one after another.
    text: String,
    /// Where the next filter begins in `text`.
    offset: usize,
    /// The length of each filter that is left. Only a SUBSCRIBE has options.
    left: VecDeque<(u16, Option<SubscriptionOptions>)>,
    /// Held while it waits for a suspended search.
    permit: Option<Permit>,
    codes: Vec<ReasonCode>,
    /// Explains the first filter that was refused.
    reason: String,
    /// The new subscriptions that are due their `$SYS` topics.
    system_filters: BTreeSet<Box<str>>,
}

impl FilterRequest {
    pub fn subscribe(packet: &Subscribe) -> Result<Self, DisconnectReason> {
        let filters = packet.filters.iter().map(|&(filter, options)| (filter, Some(options)));
        let subscription_id = packet.properties.number(Property::SubscriptionId).unwrap_or(0);
        Ok(Self { subscription_id, ..Self::new(PacketType::SubAck, packet.packet_id, filters)? })
    }

    pub fn unsubscribe(packet: &Unsubscribe) -> Result<Self, DisconnectReason> {
        Self::new(PacketType::UnsubAck, packet.packet_id, packet.filters.iter().map(|&filter| (filter, None)))
    }

    fn new<'a>(
        answer_type: PacketType,
        packet_id: u16,
        filters: impl ExactSizeIterator<Item = (&'a str, Option<SubscriptionOptions>)>,
    ) -> Result<Self, DisconnectReason> {
        if filters.len() > MAX_FILTERS {
            return Err(DisconnectReason::TooManyFilters(MAX_FILTERS));
        }
        let mut text = String::new();
        let mut left = VecDeque::with_capacity(filters.len());
        for (filter, options) in filters {
            text.push_str(filter);
            left.push_back((filter.len() as u16, options));
        }
        Ok(Self {
            answer_type,
            packet_id,
            subscription_id: 0,
            text,
            offset: 0,
            left,
            permit: None,
            codes: Vec::new(),
            reason: String::new(),
            system_filters: BTreeSet::new(),
        })
    }

    pub(super) fn memory(&self) -> usize {
        let lists =
            self.left.capacity() * size_of::<(u16, Option<SubscriptionOptions>)>() + self.codes.capacity();
        size_of::<Self>() + self.text.capacity() + lists + self.system_filters.len() * 96
    }

    /// Returns `true` if it must wait before it changes the routes. It then holds a permit until it asks again.
    pub fn wait_for_searches(&mut self, permits: &SearchPermits) -> bool {
        self.permit = permits.wait_to_change();
        self.permit.is_some()
    }

    /// The filter to deal with next, and what it asks for if this is a SUBSCRIBE.
    pub fn current(&self) -> Option<(&str, Option<Grant>)> {
        let &(length, options) = self.left.front()?;
        let grant = options.map(|options| Grant { options, id: self.subscription_id });
        Some((&self.text[self.offset..][..length.into()], grant))
    }

    /// Has the `$SYS` topics that the current filter matches sent after the SUBACK.
    pub fn send_system_topics_for_current(&mut self) {
        if let Some((filter, _)) = self.current() {
            self.system_filters.insert(filter.into());
        }
    }

    /// Records the outcome of the current filter, and moves to the next.
    pub fn advance(&mut self, outcome: Result<ReasonCode, Refusal>) {
        if let Some((length, _)) = self.left.pop_front() {
            self.offset += usize::from(length);
        }
        if let Err(refusal) = &outcome
            && self.reason.is_empty()
        {
            self.reason = format!("filter {}: {refusal}", self.codes.len() + 1);
        }
        self.codes.push(outcome.unwrap_or_else(|refusal| refusal.code()));
    }

    /// Appends the SUBACK or UNSUBACK. Returns `false` if it is too large for the client.
    pub fn append_answer(&self, capabilities: ClientCapabilities, out: &mut Vec<u8>) -> bool {
        capabilities.append_with_reason(out, &self.reason, |properties| {
            Packet::SubAck(SubAck {
                kind: self.answer_type,
                packet_id: self.packet_id,
                properties,
                codes: self.codes.clone(),
            })
        })
    }

    pub fn into_system_filters(self) -> Vec<Box<str>> {
        self.system_filters.into_iter().collect()
    }
}

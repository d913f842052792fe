//! What a client has sent and the shard has not yet acted on.

use std::mem::take;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use weirmq_codec::Frame;

use super::{FilterRequest, InboundAliases};
use crate::routing::TopicSearch;
use crate::types::{DisconnectReason, Time};

/// How far past a paused PUBLISH to read, in search of acknowledgements and pings.
pub(crate) const READ_AHEAD_BYTES: usize = 64 << 10;

pub(crate) struct Input {
    buffer: BytesMut,
    state: InputState,
    last_received: Time,
    /// The search for the recipients of the PUBLISH at the start of the buffer.
    search: TopicSearch,
    /// A SUBSCRIBE or UNSUBSCRIBE that was too long for one call. It comes before the buffer.
    filter_request: Option<Box<FilterRequest>>,
    aliases: Option<Box<InboundAliases>>,
    /// Nothing will follow what is in the buffer.
    has_ended: bool,
    /// The packet at the start of the buffer has been tried before, and has had to wait.
    is_retry: bool,
    /// That packet has waited until the store had reported the sizes of all queues.
    has_waited_for_sizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputState {
    /// Packets are handled as they arrive. At most part of one is stored.
    Open,
    /// It is stored behind the shard's other work, and a `ShardMessage::ResumeInput` is on its way.
    Queued,
    /// It is stored, and begins with a packet that must wait. This many bytes have been searched for packets
    /// that may overtake that one.
    Paused { searched: u32 },
}

impl Input {
    pub(super) fn new(now: Time) -> Self {
        Self {
            buffer: BytesMut::new(),
            state: InputState::Open,
            last_received: now,
            search: TopicSearch::default(),
            filter_request: None,
            aliases: None,
            has_ended: false,
            is_retry: false,
            has_waited_for_sizes: false,
        }
    }

    /// The heap memory that it holds. A suspended search has its own charge.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.buffer.capacity()
            + self.aliases.as_ref().map_or(0, |aliases| aliases.memory())
            + self.filter_request.as_ref().map_or(0, |request| request.memory())
    }

    #[inline]
    pub fn state(&self) -> InputState {
        self.state
    }

    #[inline]
    pub fn set_state(&mut self, state: InputState) {
        self.state = state;
    }

    /// Pauses at the packet that the buffer begins with.
    pub fn pause(&mut self) {
        self.state = InputState::Paused { searched: 0 };
        self.is_retry = true;
    }

    #[inline]
    pub fn take_is_retry(&mut self) -> bool {
        take(&mut self.is_retry)
    }

    pub(super) fn last_received(&self) -> Time {
        self.last_received
    }

    #[inline]
    pub fn restart_keep_alive(&mut self, now: Time) {
        self.last_received = now;
    }

    pub fn end(&mut self) {
        self.has_ended = true;
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// Adds to the buffer. That doubles as it fills, but not far past the end of the packet that it begins with.
    pub fn store(&mut self, bytes: &[u8]) {
        let length = self.buffer.len() + bytes.len();
        if length > self.buffer.capacity() {
            let capacity = match Frame::declared_size(&self.buffer) {
                Ok(Some(size)) if size >= length => (size + READ_AHEAD_BYTES.min(size / 8)).min(2 * length),
                _ => length + length / 8,
            };
            let mut grown = Vec::from(take(&mut self.buffer));
            grown.reserve_exact(capacity - grown.len());
            self.buffer = Bytes::from(grown).into();
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// Takes the buffer out, to parse it while the session is borrowed. [`Self::put_back`] returns what is left.
    pub fn take_buffer(&mut self) -> BytesMut {
        take(&mut self.buffer)
    }

    #[inline]
    pub fn put_back(&mut self, rest: BytesMut) {
        debug_assert!(self.buffer.is_empty());
        self.buffer = rest;
    }

    /// Keeps an unfinished search for when its PUBLISH is tried again.
    pub fn suspend_search(&mut self, search: TopicSearch) {
        self.search = search;
        self.is_retry = true;
    }

    #[inline]
    pub fn take_search(&mut self) -> TopicSearch {
        take(&mut self.search)
    }

    pub fn suspend_filter_request(&mut self, request: FilterRequest) {
        self.filter_request = Some(Box::new(request));
    }

    #[inline]
    pub fn has_filter_request(&self) -> bool {
        self.filter_request.is_some()
    }

    #[inline]
    pub fn take_filter_request(&mut self) -> Option<Box<FilterRequest>> {
        self.filter_request.take()
    }

    pub fn set_has_waited_for_sizes(&mut self, has_waited: bool) {
        self.has_waited_for_sizes = has_waited;
    }

    pub fn take_has_waited_for_sizes(&mut self) -> bool {
        take(&mut self.has_waited_for_sizes)
    }

    /// See [`InboundAliases::resolve`].
    pub fn resolve_alias(
        &mut self,
        alias: u16,
        topic: &[u8],
        limit: u16,
    ) -> Result<Arc<[u8]>, DisconnectReason> {
        self.aliases.get_or_insert_default().resolve(alias, topic, limit)
    }

    pub(super) fn topic_of_alias(&self, alias: u32) -> Option<&[u8]> {
        self.aliases.as_ref()?.get(alias)
    }
}

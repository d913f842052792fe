//! Application messages: borrowed while they pass straight through, owned once they have to wait.

use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;
use triomphe::HeaderSlice;
use weirmq_codec::topic::{self, DisallowedCharacter};
use weirmq_codec::{Properties, QoS};

use super::{Charge, Gauge, MessageId, Time, block_bytes};

/// What a message's allocation holds besides its bytes.
const OVERHEAD_BYTES: usize = 24;
static ZEROS: [u8; 1024] = [0; 1024];
/// From this size, recipients share one copy of a message's bytes. Below it, copying is cheaper.
pub(crate) const SHARE_FROM_BYTES: usize = 8 << 10;

/// What is known of a message besides its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub qos: QoS,
    pub retain: bool,
    /// The last time at which its delivery may start.
    pub expires: Time,
    /// Its QoS 1 and 2 copies have reserved places in the broker's `QueueLengths`.
    pub is_reserved: bool,
    /// [`MessageId::NONE`] unless it has been logged, for any recipient.
    pub id: MessageId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageRef<'a> {
    pub envelope: Envelope,
    pub topic: &'a [u8],
    /// Only the properties that are forwarded unchanged: not the expiry, and no topic alias.
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
}

impl Envelope {
    /// For a message that never expires and has not been logged.
    #[inline]
    pub(crate) fn new(qos: QoS, retain: bool) -> Self {
        Self { qos, retain, expires: Time::NEVER, is_reserved: false, id: MessageId::NONE }
    }
}

impl MessageRef<'_> {
    #[inline]
    pub fn size(&self) -> usize {
        self.topic.len() + self.properties.as_bytes().len() + self.payload.len()
    }

    /// Only a message in the log of an earlier release can have a [`DisallowedCharacter`].
    pub(crate) fn has_disallowed_character(&self) -> bool {
        (!topic::is_simple(self.topic)
            && DisallowedCharacter::find(&String::from_utf8_lossy(self.topic)).is_some())
            || self.properties.check_characters().is_err()
    }

    /// Appends topic, properties and payload to `body`, and returns where they are.
    #[inline]
    pub(crate) fn pack(&self, body: &mut Vec<u8>) -> Layout {
        body.extend_from_slice(self.topic);
        body.extend_from_slice(self.properties.as_bytes());
        body.extend_from_slice(self.payload);
        self.layout()
    }

    #[inline]
    fn layout(&self) -> Layout {
        let topic_end = self.topic.len() as u32;
        Layout { topic_end, properties_end: topic_end + self.properties.as_bytes().len() as u32 }
    }

    /// With a gauge, its bytes are charged there for as long as they are held.
    pub(crate) fn to_message(self, gauge: Option<&Arc<Gauge>>) -> Message {
        let charge = gauge.map(|gauge| Charge::of(block_bytes(OVERHEAD_BYTES + self.size()), gauge));
        let layout = self.layout();
        // The `Arc` needs initial bytes. For a small message, copying zeros is faster than an iterator.
        let mut body = match ZEROS.get(..self.size()) {
            Some(zeros) => triomphe::Arc::from_header_and_slice(charge, zeros),
            None => triomphe::Arc::from_header_and_iter(charge, std::iter::repeat_n(0, self.size())),
        };
        let bytes = &mut triomphe::Arc::get_mut(&mut body).expect("it has just been made").slice;
        let (head, payload) = bytes.split_at_mut(layout.properties_end as usize);
        let (topic, properties) = head.split_at_mut(layout.topic_end as usize);
        topic.copy_from_slice(self.topic);
        properties.copy_from_slice(self.properties.as_bytes());
        payload.copy_from_slice(self.payload);
        Message { envelope: self.envelope, layout, body: Packed(body) }
    }
}

/// Where the parts of a packed message end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    topic_end: u32,
    properties_end: u32,
}

impl Layout {
    #[inline]
    pub fn unpack(self, envelope: Envelope, body: &[u8]) -> MessageRef<'_> {
        let (head, payload) = body.split_at(self.properties_end as usize);
        let (topic, properties) = head.split_at(self.topic_end as usize);
        MessageRef { envelope, topic, properties: Properties::from_checked(properties), payload }
    }
}

/// An owned message. Clones share one body.
#[derive(Clone, Debug)]
pub struct Message {
    pub envelope: Envelope,
    layout: Layout,
    body: Packed,
}

/// Topic, properties and payload, in one allocation with their reference count and their charge.
#[derive(Clone)]
struct Packed(triomphe::Arc<HeaderSlice<Option<Charge>, [u8]>>);

impl AsRef<[u8]> for Packed {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.0.slice
    }
}

impl std::fmt::Debug for Packed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_ref().escape_ascii().to_string().fmt(f)
    }
}

impl Message {
    #[inline]
    pub fn view(&self) -> MessageRef<'_> {
        self.layout.unpack(self.envelope, self.body.as_ref())
    }

    pub fn size(&self) -> usize {
        self.body.as_ref().len()
    }

    /// Whether it has a clone.
    pub(crate) fn is_shared(&self) -> bool {
        !self.body.0.is_unique()
    }

    /// The last `length` bytes of the body, without copying them.
    pub(crate) fn tail(&self, length: usize) -> Bytes {
        Bytes::from_owner(self.body.clone()).slice(self.size() - length..)
    }
}

/// A retained message that has been read from the log or the cache.
pub struct RetainedMessage {
    pub message: Message,
    /// The client id that published it.
    pub publisher: Arc<str>,
    pub stored_at: Time,
    /// The version that was asked for. If the topic has changed since, the message may be a later one.
    pub(crate) version: u64,
}

/// A message on its way to recipients. It stays borrowed until one of them keeps it, and is then copied once.
pub(crate) struct MessageCow<'a> {
    pub view: MessageRef<'a>,
    original: Option<&'a Message>,
    copy: OnceCell<Message>,
}

impl<'a> MessageCow<'a> {
    #[inline]
    pub fn borrowed(view: MessageRef<'a>) -> Self {
        Self { view, original: None, copy: OnceCell::new() }
    }

    #[inline]
    pub fn from_owned(message: &'a Message) -> Self {
        Self { original: Some(message), ..Self::borrowed(message.view()) }
    }

    /// For a recipient that is probably the only one to keep it. A small message is then not shared, which saves
    /// counting references.
    #[inline]
    pub fn to_owned_for_one(&self, gauge: &Arc<Gauge>) -> Message {
        if self.original.is_none() && self.view.size() <= 256 {
            self.view.to_message(Some(gauge))
        } else {
            self.to_owned(gauge).clone()
        }
    }

    pub fn to_owned(&self, gauge: &Arc<Gauge>) -> &Message {
        self.original.unwrap_or_else(|| self.copy.get_or_init(|| self.view.to_message(Some(gauge))))
    }
}

/// How one recipient gets a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeliveryOptions {
    pub qos: QoS,
    pub retain: bool,
    /// The log has a copy for this recipient's own queue.
    pub is_logged: bool,
    pub ids: SubscriptionIds,
}

impl DeliveryOptions {
    /// Lowers what a subscription grants to what the message was published with.
    #[inline]
    pub(crate) fn for_message(&self, envelope: &Envelope) -> Self {
        let qos = self.qos.min(envelope.qos);
        let is_logged = self.is_logged && qos.needs_ack();
        Self { qos, retain: self.retain && envelope.retain, is_logged, ids: self.ids.clone() }
    }

    /// The id of this recipient's copy in the log, or [`MessageId::NONE`].
    #[inline]
    pub(crate) fn logged_id(&self, envelope: &Envelope) -> MessageId {
        if self.is_logged { envelope.id } else { MessageId::NONE }
    }
}

/// The identifiers of the subscriptions that a message matched.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SubscriptionIds {
    #[default]
    None,
    One(u32),
    Many(Arc<Vec<u32>>),
}

impl SubscriptionIds {
    #[inline]
    pub fn as_slice(&self) -> &[u32] {
        match self {
            Self::None => &[],
            Self::One(id) => std::slice::from_ref(id),
            Self::Many(ids) => ids,
        }
    }

    #[inline]
    pub fn memory(&self) -> usize {
        if let Self::Many(ids) = self { 48 + size_of_val(&ids[..]) } else { 0 }
    }

    pub fn push(&mut self, id: u32) {
        match self {
            Self::None => *self = Self::One(id),
            Self::One(first) => *self = Self::Many(Arc::new(vec![*first, id])),
            Self::Many(ids) => Arc::make_mut(ids).push(id),
        }
    }
}

/// One copy of a message, waiting for its recipient.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub message: Message,
    pub options: DeliveryOptions,
}

impl Delivery {
    pub fn logged_id(&self) -> MessageId {
        self.options.logged_id(&self.message.envelope)
    }

    /// About the memory that it holds, as if it shared none.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.message.size() + self.options.ids.memory()
    }
}

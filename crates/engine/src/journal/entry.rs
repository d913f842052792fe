//! The entries of the log, in the postcard encoding. **This is a stored format:** see
//! `docs/formats.md` before changing a type here or in `state.rs`.
//!
//! The log holds two kinds of data. *State records* are keyed values that belong to a queue or to a broker.
//! *Copies* are a queue's references to messages. A queue is a session or a shared group.

use serde::{Deserialize, Serialize};
use weirmq_codec::{Properties, QoS};

use crate::types::{
    BrokerId, DeliveryOptions, Envelope, Flight, MessageId, MessageRef, QueueId, SubscriptionIds, Time,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry<'a> {
    /// Followed by its [`Body`].
    Message {
        broker: BrokerId,
        id: MessageId,
        /// It is also the state record under [`super::retained_key`] of its topic.
        is_retained: bool,
        /// [`StoredCopy`] values, one after another.
        #[serde(with = "serde_bytes")]
        copies: &'a [u8],
    },
    /// A copy has been sent, or its exchange has moved on.
    Sent { queue: QueueId, id: MessageId, flight: Flight },
    /// A copy has been delivered or dropped.
    Done { queue: QueueId, id: MessageId },
    /// Sets a state record of a queue, or of the broker if `queue` is [`QueueId::NONE`].
    Put {
        broker: BrokerId,
        queue: QueueId,
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes")]
        value: &'a [u8],
    },
    Delete {
        broker: BrokerId,
        queue: QueueId,
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
    },
    /// Deletes a queue with all its state records and copies.
    End { queue: QueueId },
}

/// A message, without its recipients.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Body<'a> {
    #[serde(with = "qos")]
    pub qos: QoS,
    pub retain: bool,
    pub expires: Option<Time>,
    /// Set only if it was logged as the retained message of its topic.
    #[serde(borrow)]
    pub origin: Option<Origin<'a>>,
    #[serde(with = "serde_bytes")]
    pub topic: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub properties: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub payload: &'a [u8],
}

/// Who set a retained message, and when.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin<'a> {
    pub client_id: &'a str,
    pub at: Time,
}

impl<'a> Body<'a> {
    #[inline]
    pub(crate) fn new(message: &MessageRef<'a>, origin: Option<Origin<'a>>) -> Self {
        let MessageRef { envelope: Envelope { qos, retain, expires, .. }, topic, properties, payload } =
            *message;
        let expires = (expires != Time::NEVER).then_some(expires);
        Self { qos, retain, expires, origin, topic, properties: properties.as_bytes(), payload }
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self, Undecodable> {
        Ok(postcard::from_bytes(bytes)?)
    }

    pub(crate) fn decode_retained(bytes: &'a [u8]) -> Result<(Self, Origin<'a>), Undecodable> {
        let body = Self::decode(bytes)?;
        Ok((body, body.origin.ok_or(postcard::Error::DeserializeBadEncoding)?))
    }

    pub fn view(&self, id: MessageId) -> MessageRef<'a> {
        let envelope = Envelope {
            expires: self.expires.unwrap_or(Time::NEVER),
            id,
            ..Envelope::new(self.qos, self.retain)
        };
        MessageRef {
            envelope,
            topic: self.topic,
            properties: Properties::from_checked(self.properties),
            payload: self.payload,
        }
    }
}

/// One recipient of a logged message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCopy {
    pub queue: QueueId,
    /// This and `retain` are the most that the recipient gets. The message may lower them.
    #[serde(with = "qos")]
    pub qos: QoS,
    pub retain: bool,
    pub subscription_ids: SubscriptionIds,
    pub flight: Option<Flight>,
}

impl StoredCopy {
    pub(crate) fn new(queue: QueueId, options: &DeliveryOptions, flight: Option<Flight>) -> Self {
        Self {
            queue,
            qos: options.qos,
            retain: options.retain,
            subscription_ids: options.ids.clone(),
            flight,
        }
    }

    /// The first of some encoded copies, and the rest.
    #[inline]
    pub fn split_first(copies: &[u8]) -> Result<(Self, &[u8]), Undecodable> {
        Ok(postcard::take_from_bytes(copies)?)
    }

    /// The copies of an [`Entry::Message`].
    pub fn all(mut copies: &[u8]) -> impl Iterator<Item = Result<Self, Undecodable>> {
        std::iter::from_fn(move || {
            if copies.is_empty() {
                return None;
            }
            // After an error nothing is left, which ends the iteration.
            let encoded = std::mem::take(&mut copies);
            Some(Self::split_first(encoded).map(|(copy, rest)| {
                copies = rest;
                copy
            }))
        })
    }
}

/// Bytes that passed their checksum and still make no sense.
#[derive(Debug, thiserror::Error)]
#[error("an entry cannot be decoded ({0})")]
pub struct Undecodable(#[from] postcard::Error);

/// Reads entries one after another. With each comes its body, if it has one, decoded and as bytes.
pub struct Entries<'a>(pub &'a [u8]);

impl<'a> Iterator for Entries<'a> {
    type Item = Result<(Entry<'a>, Option<(Body<'a>, &'a [u8])>), Undecodable>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        // After an error nothing is left, which ends the iteration.
        let bytes = std::mem::take(&mut self.0);
        let mut read = || {
            let (entry, rest) = postcard::take_from_bytes(bytes)?;
            let Entry::Message { .. } = entry else {
                self.0 = rest;
                return Ok((entry, None));
            };
            let (body, after) = postcard::take_from_bytes(rest)?;
            self.0 = after;
            Ok((entry, Some((body, &rest[..rest.len() - after.len()]))))
        };
        Some(read())
    }
}

/// Appends a value in the log's encoding.
#[inline]
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::serialize_with_flavor(value, Append(out)).expect("these types always encode");
}

struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// A QoS is stored as its number.
mod qos {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};
    use weirmq_codec::QoS;

    pub fn serialize<S: Serializer>(qos: &QoS, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(*qos as u8)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QoS, D::Error> {
        QoS::new(u8::deserialize(deserializer)?).ok_or_else(|| D::Error::custom("not a QoS"))
    }
}

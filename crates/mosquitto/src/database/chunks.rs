//! The chunks. Each is a C struct with its padding, followed by texts. Numbers of 64 bits are in the byte order of
//! Mosquitto's machine, which is taken to be little-endian, and the others are big-endian.

use weirmq_codec::{DecodeError, Properties, Property, QoS, SubscriptionOptions};

pub struct Message<'a> {
    pub(super) id: u64,
    /// In seconds since 1970.
    pub expires_at: Option<u64>,
    pub qos: QoS,
    pub retain: bool,
    /// Its publisher's client id.
    pub source: &'a str,
    pub topic: &'a str,
    pub payload: &'a [u8],
    /// Mosquitto keeps some that the specification forbids.
    pub properties: Result<Properties<'a>, DecodeError>,
}

pub struct Client {
    pub id: String,
    pub username: Option<String>,
    /// The username may be that of the session before it, and this one may have none.
    pub is_username_uncertain: bool,
    /// Of its last listener. Some versions store none for a client that is offline.
    pub port: Option<u16>,
    /// In seconds.
    pub expiry_interval: u32,
    /// In seconds since 1970.
    pub expires_at: Option<u64>,
}

pub struct Subscription {
    pub filter: String,
    pub options: SubscriptionOptions,
    /// Or 0.
    pub identifier: u32,
}

/// A session's reference to a message.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub exchange: Exchange,
    pub packet_id: u16,
    pub qos: QoS,
    pub retain: bool,
    pub subscription_id: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Exchange {
    Queued,
    /// It awaits PUBACK or PUBREC.
    Sent,
    /// It awaits PUBCOMP.
    Released,
    /// The client has published it at QoS 2. Mosquitto would pass it on only at the PUBREL.
    Received,
    /// The client has published it, and has had no answer, so it will do so again.
    Unanswered,
}

/// What a session's chunk had in the two fields that Mosquitto 2.0.11 does not clear between chunks. If the next session
/// has no username or no listener, its chunk has the same name, and the same number with its bytes exchanged.
#[derive(Default)]
pub(super) struct LastClient {
    username: Vec<u8>,
    username_len: u16,
    port: u16,
}

/// The largest Subscription Identifier.
const MAX_IDENTIFIER: u32 = (1 << 28) - 1;

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, length: impl TryInto<usize>) -> Option<&'a [u8]> {
        self.0.split_off(..length.try_into().ok()?)
    }

    fn text(&mut self, length: u16) -> Option<&'a str> {
        str::from_utf8(self.bytes(length)?).ok()
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn properties(self) -> Result<Properties<'a>, DecodeError> {
        if self.0.is_empty() { Ok(Properties::NONE) } else { Properties::of_publish(self.0) }
    }
}

pub(super) fn is_final(chunk: &[u8]) -> Option<bool> {
    let [.., is_final, id_bytes] = Fields(chunk).array::<10>()?;
    (id_bytes == 8).then_some(is_final != 0)
}

pub(super) fn retained_id(chunk: &[u8]) -> Option<u64> {
    chunk.try_into().ok().map(u64::from_le_bytes)
}

impl<'a> Message<'a> {
    pub(super) fn parse(chunk: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(chunk);
        let (id, expires_at, payload_len) = (fields.u64()?, fields.u64()?, fields.u32()?);
        let (_packet_id, source_len, username_len) = (fields.u16()?, fields.u16()?, fields.u16()?);
        let (topic_len, _port, [qos, retain]) = (fields.u16()?, fields.u16()?, fields.array()?);
        let (source, _username) = (fields.text(source_len)?, fields.bytes(username_len)?);
        Some(Self {
            id,
            expires_at: Some(expires_at).filter(|at| *at != 0),
            qos: QoS::new(qos)?,
            retain: retain != 0,
            source,
            topic: fields.text(topic_len).filter(|topic| !topic.is_empty())?,
            payload: fields.bytes(payload_len)?,
            properties: fields.properties(),
        })
    }
}

impl Client {
    pub(super) fn parse(chunk: &[u8], version: u32, last: &mut LastClient) -> Option<Self> {
        let mut fields = Fields(chunk);
        let (expires_at, expiry_interval) = (fields.u64()?, fields.u32()?);
        let (_last_packet_id, id_len) = (fields.u16()?, fields.u16()?);
        let (port, username_len) = if version > 5 { (fields.u16()?, fields.u16()?) } else { (0, 0) };
        // There is none on x86 with 32 bits.
        let padding = fields.0.len().checked_sub(usize::from(id_len) + usize::from(username_len));
        fields.bytes(padding.filter(|bytes| matches!(bytes, 0 | 4))?)?;
        let id = fields.text(id_len).filter(|id| !id.is_empty())?.into();
        let username = fields.bytes(username_len)?.split(|byte| *byte == 0).next()?;
        let is_username_uncertain = username_len != 0
            && username_len == last.username_len.swap_bytes()
            && (username.starts_with(&last.username) || last.username.starts_with(username));
        let is_port_known = port != 0 && port != last.port.swap_bytes();
        *last = LastClient { username: username.into(), username_len, port };
        Some(Self {
            id,
            username: (!username.is_empty()).then(|| String::from_utf8_lossy(username).into()),
            is_username_uncertain,
            port: is_port_known.then_some(port),
            expiry_interval,
            expires_at: Some(expires_at).filter(|at| *at != 0),
        })
    }
}

impl Subscription {
    /// With its client id.
    pub(super) fn parse(chunk: &[u8]) -> Option<(&[u8], Self)> {
        let mut fields = Fields(chunk);
        let (identifier, id_len, filter_len) = (fields.u32()?, fields.u16()?, fields.u16()?);
        let [qos, flags, _, _] = fields.array()?;
        let options = SubscriptionOptions { qos: QoS::new(qos)?, ..SubscriptionOptions::from_byte(flags)? };
        let (client_id, filter) = (fields.bytes(id_len)?, fields.text(filter_len)?.into());
        (fields.0.is_empty() && identifier <= MAX_IDENTIFIER)
            .then_some((client_id, Self { filter, options, identifier }))
    }
}

impl Delivery {
    /// With its client id and its message's id.
    pub(super) fn parse(chunk: &[u8]) -> Option<(&[u8], u64, Self)> {
        let mut fields = Fields(chunk);
        let (id, packet_id, id_len) = (fields.u64()?, fields.u16()?, fields.u16()?);
        let [qos, state, retain_and_dup, direction] = fields.array()?;
        let was_sent_before = retain_and_dup & 0x0F != 0;
        // The direction is 0 from the client, and 1 to it. The states are those of `enum mosquitto_msg_state`.
        let exchange = match (direction, state) {
            (0, 7 | 10) => Exchange::Received,
            (0, 0..=11) => Exchange::Unanswered,
            (1, 6 | 9) => Exchange::Released,
            (1, 3 | 5) => Exchange::Sent,
            (1, 0..=11) if was_sent_before => Exchange::Sent,
            (1, 0..=11) => Exchange::Queued,
            _ => return None,
        };
        let client_id = fields.bytes(id_len)?;
        let subscription_id = fields.properties().ok()?.number(Property::SubscriptionId);
        let delivery = Self {
            exchange,
            packet_id,
            qos: QoS::new(qos)?,
            retain: retain_and_dup >> 4 != 0,
            subscription_id,
        };
        Some((client_id, id, delivery))
    }
}

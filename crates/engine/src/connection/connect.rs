//! A client's CONNECT, checked and waiting for a broker to admit it.

use weirmq_codec::{
    Connect, DecodeError, Frame, PacketType, Properties, Property, PropertyList, ReasonCode, Version, topic,
};

use crate::CredentialId;
use crate::types::memory::block_bytes;
use crate::types::message::{Envelope, Message, MessageRef};
use crate::{ClientCapabilities, Refusal};

/// The most that is read from a client before it is admitted. It fits the largest will payload
/// together with a long token as the password.
pub const MAX_CONNECT_BYTES: usize = 128 << 10;
pub const MAX_CLIENT_ID_BYTES: usize = 1024;

pub struct ConnectRequest {
    pub dialect: ClientCapabilities,
    /// Empty until [`Self::assign_client_id`] if the client left the choice to the server.
    pub client_id: String,
    /// `None` for an anonymous client, which an empty username also means.
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
    /// For whoever admits the client to set.
    pub credential: CredentialId,
    /// The bytes of its CONNECT.
    pub(crate) size: usize,
    pub(crate) id_was_assigned: bool,
    pub(crate) bridge: bool,
    pub(crate) clean_start: bool,
    pub(crate) keep_alive: u16,
    /// In seconds; `u32::MAX` is for ever.
    pub(crate) session_expiry: u32,
    pub(crate) receive_maximum: u16,
    pub(crate) topic_alias_maximum: u16,
    pub(crate) will: Option<Box<Will>>,
}

/// A message to publish when a client is gone.
#[derive(Clone, Debug)]
pub struct Will {
    pub message: Message,
    /// In seconds from its publication.
    pub message_expiry: Option<u32>,
    /// In seconds from the end of the connection.
    pub delay: u32,
    /// Of its connection. It sets how long the client has to come back after a restart.
    pub keep_alive: u16,
}

impl ConnectRequest {
    /// Reads the start of a connection. Gives the CONNECT and its length once all of it is there,
    /// or a refusal and the dialect to say it in.
    pub fn parse(stream: &[u8]) -> Result<Option<(Self, usize)>, (ClientCapabilities, Refusal)> {
        let refuse = |version: Option<Version>, refusal| {
            (ClientCapabilities::new(version.unwrap_or(Version::V3_1_1), Properties::NONE), refusal)
        };
        if stream.first().is_some_and(|&byte| PacketType::of(byte) != PacketType::Connect) {
            return Err(refuse(
                None,
                Refusal::new(ReasonCode::PROTOCOL_ERROR, "the first packet is not CONNECT"),
            ));
        }
        let undecodable = |error| refuse(Connect::peek_version(stream), refusal_for(error));
        let Some(frame) = Frame::split(stream, MAX_CONNECT_BYTES).map_err(undecodable)? else {
            return Ok(None);
        };
        let connect = Connect::decode(frame).map_err(undecodable)?;
        let dialect = ClientCapabilities::new(connect.version, connect.properties);
        check(&connect).map_err(|refusal| (dialect, refusal))?;
        Ok(Some((Self::new(&connect, dialect, frame.bytes().len()), frame.bytes().len())))
    }

    /// Gives a client that sent no id one of 23 characters. Whoever knows an id can take over its
    /// session, so `random` must be hard to guess.
    pub fn assign_client_id(&mut self, random: u128) {
        self.assign(format!("auto{:019x}", random >> 52));
    }

    /// Gives a client that sent no id this one.
    pub fn assign(&mut self, client_id: String) {
        (self.client_id, self.id_was_assigned) = (client_id, true);
    }

    fn new(connect: &Connect, dialect: ClientCapabilities, size: usize) -> Self {
        let number = |property| connect.properties.number(property);
        let lasts_for_ever = connect.version != Version::V5 && !connect.clean_start;
        Self {
            dialect,
            client_id: connect.client_id.into(),
            username: connect.username.filter(|name| !name.is_empty()).map(String::from),
            password: connect.password.map(Vec::from),
            credential: CredentialId::ANONYMOUS,
            size,
            id_was_assigned: false,
            bridge: connect.bridge,
            clean_start: connect.clean_start,
            keep_alive: connect.keep_alive,
            session_expiry: if lasts_for_ever {
                u32::MAX
            } else {
                number(Property::SessionExpiry).unwrap_or(0)
            },
            receive_maximum: number(Property::ReceiveMaximum).map_or(u16::MAX, |count| count as u16),
            topic_alias_maximum: number(Property::TopicAliasMaximum).map_or(0, |count| count as u16),
            will: connect.will.map(|will| Box::new(Will::new(will, connect.keep_alive))),
        }
    }
}

impl Will {
    pub(crate) fn memory(&self) -> usize {
        size_of::<Self>() + block_bytes(32 + self.message.size())
    }

    fn new(will: weirmq_codec::Will, keep_alive: u16) -> Self {
        let is_forwarded = |property| !matches!(property, Property::WillDelay | Property::MessageExpiry);
        let forwarded: PropertyList = will.properties.iter().filter(|pair| is_forwarded(pair.0)).collect();
        let message = MessageRef {
            envelope: Envelope::new(will.qos, will.retain),
            topic: will.topic.as_bytes(),
            properties: forwarded.properties(),
            payload: will.payload,
        };
        Self {
            message: message.to_message(None),
            keep_alive,
            message_expiry: will.properties.number(Property::MessageExpiry),
            delay: will.properties.number(Property::WillDelay).unwrap_or(0),
        }
    }
}

fn refusal_for(error: DecodeError) -> Refusal {
    match error {
        DecodeError::TooLarge { bytes, limit } => Refusal::new(
            ReasonCode::PACKET_TOO_LARGE,
            format_args!("a CONNECT of {bytes} bytes is over the limit of {limit}"),
        ),
        // This is some other protocol, which would make nothing of a CONNACK.
        DecodeError::ProtocolName => Refusal::new(ReasonCode::PROTOCOL_ERROR, error),
        _ => Refusal::new(error.reason_code(), error),
    }
}

fn check(connect: &Connect) -> Result<(), Refusal> {
    let bad_id = |reason| Err(Refusal::new(ReasonCode::CLIENT_ID_NOT_VALID, reason));
    let may_be_assigned = match connect.version {
        Version::V3_1 => false,
        Version::V3_1_1 => connect.clean_start,
        Version::V5 => true,
    };
    if connect.client_id.is_empty() && !may_be_assigned {
        return bad_id(format_args!("an empty client id needs MQTT 5, or 3.1.1 with a clean session"));
    }
    if connect.client_id.len() > MAX_CLIENT_ID_BYTES {
        return bad_id(format_args!("the client id is longer than {MAX_CLIENT_ID_BYTES} bytes"));
    }
    if connect.client_id.contains(char::is_control) {
        return bad_id(format_args!("the client id holds a control character"));
    }
    if connect.username.is_some_and(|name| name.contains(char::is_control)) {
        return Err(Refusal::new(
            ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            "the username holds a control character",
        ));
    }
    if connect.properties.get(Property::AuthenticationMethod).is_some() {
        let reason = "enhanced authentication is not offered; leave out the Authentication Method";
        return Err(Refusal::new(ReasonCode::BAD_AUTHENTICATION_METHOD, reason));
    }
    if connect.will.is_some_and(|will| topic::is_reserved(will.topic.as_bytes())) {
        return Err(Refusal::reserved_topic());
    }
    Ok(())
}

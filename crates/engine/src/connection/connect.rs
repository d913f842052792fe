//! A client's CONNECT, checked and waiting for a broker to admit it.

use weirmq_codec::{
    Connect, ConnectNames, DecodeError, Frame, PacketType, Properties, Property, PropertyList, Version, topic,
};

use super::ClientCapabilities;
use crate::policy::{Login, Principal};
use crate::types::{CredentialId, Envelope, MAX_CLIENT_ID_BYTES, Message, MessageRef, Refusal, block_bytes};

/// The most that is read from a client before it is admitted. It fits the largest will payload
/// together with a long token as the password.
pub const MAX_CONNECT_BYTES: usize = 128 << 10;

/// The names of the one Authentication Method, in any case. The longer ones are those of Azure Event Grid's devices.
const JWT_METHODS: [&str; 3] = ["JWT", "OAUTH2-JWT", "CUSTOM-JWT"];

pub struct ConnectRequest {
    pub capabilities: ClientCapabilities,
    /// Empty until [`Self::assign_client_id`] if the client left the choice to the server.
    pub client_id: String,
    /// `None` for an anonymous client, which an empty username also means.
    pub username: Option<String>,
    /// With an Authentication Method, any Authentication Data takes its place.
    pub password: Option<Vec<u8>>,
    /// If it has one, it must log in with a JWT, and may renew that with AUTH.
    pub authentication_method: Option<Box<str>>,
    pub(crate) login: Login,
    /// The bytes of its CONNECT.
    pub(crate) size: usize,
    pub(crate) id_was_assigned: bool,
    id_is_random: bool,
    pub(crate) is_bridge: bool,
    pub(crate) clean_start: bool,
    pub(crate) keep_alive: u16,
    /// In seconds; `u32::MAX` is for ever.
    pub(crate) session_expiry: u32,
    pub(crate) receive_maximum: u16,
    pub(crate) topic_alias_maximum: u16,
    pub(crate) will: Option<Box<Will>>,
    /// The topic of a will that has been left out, because that topic is reserved. It is not set for a bridge's state.
    pub(crate) reserved_will_topic: Option<Box<str>>,
}

/// A message to publish when a client is gone.
#[derive(Clone, Debug)]
pub(crate) struct Will {
    pub message: Message,
    /// In seconds from its publication.
    pub message_expiry: Option<u32>,
    /// In seconds from the end of the connection.
    pub delay: u32,
    /// The keep alive of its connection, which sets how long the client has to come back after a restart.
    pub keep_alive: u16,
}

impl ConnectRequest {
    /// Reads the start of a connection. Returns the CONNECT and its length once all of it is there,
    /// or a refusal with what is known of how to encode that.
    pub fn parse(stream: &[u8]) -> Result<Option<(Self, usize)>, (ClientCapabilities, Refusal)> {
        let refuse = |version: Option<Version>, refusal| {
            (ClientCapabilities::new(version.unwrap_or(Version::V3_1_1), Properties::NONE), refusal)
        };
        if stream.first().is_some_and(|&byte| PacketType::of(byte) != PacketType::Connect) {
            return Err(refuse(None, Refusal::NotConnect));
        }
        let undecodable = |error| refuse(Connect::peek_version(stream), refusal_for(error));
        let Some(frame) = Frame::split(stream, MAX_CONNECT_BYTES).map_err(undecodable)? else {
            return Ok(None);
        };
        let connect = Connect::decode(frame).map_err(undecodable)?;
        let capabilities = ClientCapabilities::new(connect.version, connect.properties);
        check(&connect).map_err(|refusal| (capabilities, refusal))?;
        let size = frame.bytes().len();
        Ok(Some((Self::new(&connect, capabilities, size), size)))
    }

    /// For a connector, which resumes its session with MQTT 5.0 and takes `receive_maximum` messages at a time.
    pub fn for_connector(id: CredentialId, client_id: &str, receive_maximum: u16) -> Self {
        let connect = Connect { clean_start: false, keep_alive: 0, ..Connect::new(Version::V5, client_id) };
        Self {
            login: Login { principal: Principal::Connector(id), ..Login::ANONYMOUS },
            session_expiry: u32::MAX,
            receive_maximum,
            ..Self::new(&connect, ClientCapabilities::new(Version::V5, Properties::NONE), 0)
        }
    }

    /// Gives a client that sent no id one of 23 characters. Whoever knows an id can take over its
    /// session, so `random` must be hard to guess.
    pub fn assign_client_id(&mut self, random: u128) {
        self.assign(format!("auto{:019x}", random >> 52));
        self.id_is_random = true;
    }

    /// Gives a client that sent no id this one.
    pub fn assign(&mut self, client_id: String) {
        self.client_id = client_id;
        self.id_was_assigned = true;
    }

    /// Its client id is empty if the server has made one up, as that would identify it to no one.
    pub fn names(&self) -> ConnectNames<'_> {
        ConnectNames {
            client_id: if self.id_is_random { "" } else { &self.client_id },
            username: self.username.as_deref(),
            password: self.password.as_deref(),
        }
    }

    /// Records who the client has proved to be. A subject's name replaces its username, which nothing has checked.
    pub fn set_login(&mut self, login: Login) {
        if let Some(subject) = login.principal.subject() {
            self.username = Some(subject.name.to_string());
        }
        self.login = login;
    }

    pub fn has_keep_alive(&self) -> bool {
        self.keep_alive > 0
    }

    fn new(connect: &Connect, capabilities: ClientCapabilities, size: usize) -> Self {
        let number = |property| connect.properties.number(property);
        let reserved_will = connect.will.filter(|will| topic::is_reserved(will.topic.as_bytes()));
        let will = connect.will.filter(|_| reserved_will.is_none());
        let never_expires = connect.version != Version::V5 && !connect.clean_start;
        Self {
            capabilities,
            client_id: connect.client_id.into(),
            username: connect.username.filter(|name| !name.is_empty()).map(String::from),
            password: connect
                .properties
                .binary(Property::AuthenticationData)
                .or(connect.password)
                .map(Vec::from),
            authentication_method: connect.properties.text(Property::AuthenticationMethod).map(Box::from),
            login: Login::ANONYMOUS,
            size,
            id_was_assigned: false,
            id_is_random: false,
            is_bridge: connect.bridge,
            clean_start: connect.clean_start,
            keep_alive: connect.keep_alive,
            session_expiry: if never_expires {
                u32::MAX
            } else {
                number(Property::SessionExpiry).unwrap_or(0)
            },
            receive_maximum: number(Property::ReceiveMaximum).map_or(u16::MAX, |count| count as u16),
            topic_alias_maximum: number(Property::TopicAliasMaximum).map_or(0, |count| count as u16),
            will: will.map(|will| Box::new(Will::new(will, connect.keep_alive))),
            reserved_will_topic: reserved_will
                .filter(|will| !topic::is_bridge_state(will.topic.as_bytes()))
                .map(|will| will.topic.into()),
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
        DecodeError::TooLarge { bytes, limit } => Refusal::ConnectTooLarge { bytes, limit },
        DecodeError::ProtocolName => Refusal::NotMqtt,
        // The only topic in a CONNECT is its will's.
        DecodeError::Topic(_) => invalid_will(error),
        _ => Refusal::InvalidConnect { code: error.reason_code().0, text: error.to_string().into() },
    }
}

fn invalid_will(error: DecodeError) -> Refusal {
    Refusal::InvalidWill { code: error.reason_code().0, text: error.to_string().into() }
}

fn check(connect: &Connect) -> Result<(), Refusal> {
    let id_may_be_assigned = match connect.version {
        Version::V3_1 => false,
        Version::V3_1_1 => connect.clean_start,
        Version::V5 => true,
    };
    if connect.client_id.is_empty() && !id_may_be_assigned {
        return Err(Refusal::EmptyClientId);
    }
    if connect.client_id.len() > MAX_CLIENT_ID_BYTES {
        return Err(Refusal::ClientIdTooLong);
    }
    if connect.client_id.contains(char::is_control) {
        return Err(Refusal::ControlCharacterInClientId);
    }
    if connect.username.is_some_and(|name| name.contains(char::is_control)) {
        return Err(Refusal::ControlCharacterInUsername);
    }
    if let Some(method) = connect.properties.text(Property::AuthenticationMethod)
        && !JWT_METHODS.iter().any(|name| name.eq_ignore_ascii_case(method))
    {
        return Err(Refusal::AuthenticationMethod);
    }
    if let Some(will) = connect.will {
        topic::check_characters(will.topic).map_err(|error| invalid_will(DecodeError::Topic(error)))?;
        will.properties.check_characters().map_err(invalid_will)?;
    }
    Ok(())
}

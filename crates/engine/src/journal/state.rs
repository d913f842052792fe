//! The keys and values of state records. **This is a stored format,** like `entry.rs`.

use serde::{Deserialize, Serialize};

use super::{Body, Undecodable, encode};
use crate::policy::Principal;
use crate::types::{CredentialId, QueueId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum StateKey<'a> {
    /// For a queue: a [`Header`], which for a session is [`Owned`]. A queue exists in the log while it has one.
    Header,
    /// For a session, by filter: a [`StoredSubscription`].
    Subscription(&'a str),
    /// For a session, by filter: the cursor of an unfinished replay of retained messages, as bytes.
    Replay(&'a str),
    /// For a session: the packet id of a QoS 2 publish that awaits its PUBREL. It has no value.
    Received(u16),
    /// For a broker, by client id: an [`Owned`] [`StoredWill`].
    Will(&'a str),
    /// For a broker, by topic: a [`Body`].
    Retained(#[serde(with = "serde_bytes")] &'a [u8]),
}

/// [`StateKey::Header`], encoded.
pub const HEADER_KEY: &[u8] = &[0];

pub fn is_retained_key(key: &[u8]) -> bool {
    matches!(postcard::from_bytes(key), Ok(StateKey::Retained(_)))
}

/// The key of the retained message on a topic.
pub fn retained_key(topic: &[u8]) -> Vec<u8> {
    let mut key = Vec::with_capacity(topic.len() + 4);
    encode(&StateKey::Retained(topic), &mut key);
    key
}

/// A value that names a credential or an authenticator, followed by the whole principal where that id does not
/// say it all. Format 1 had only the value.
pub(crate) struct Owned<'a, T>(pub T, pub &'a Principal);

impl<T: Serialize> Serialize for Owned<'_, T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self(value, Principal::Credential(_)) => value.serialize(serializer),
            Self(value, principal) => (value, principal).serialize(serializer),
        }
    }
}

/// Reads what [`Owned`] has written. The principal is `None` where it is just the credential in the value.
pub(crate) fn decode_owned<'a, T: Deserialize<'a>>(
    bytes: &'a [u8],
) -> Result<(T, Option<Principal>), Undecodable> {
    let (value, rest) = postcard::take_from_bytes(bytes)?;
    let principal = if rest.is_empty() { None } else { Some(postcard::from_bytes(rest)?) };
    Ok((value, principal))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Header<'a> {
    Session {
        client_id: &'a str,
        credential: CredentialId,
        /// In seconds. With 0, the session is in the log only because its backlog is, and a restart ends it.
        expiry: u32,
        /// `None` while it is connected.
        left_at: Option<Time>,
    },
    Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredSubscription {
    /// As in an MQTT 5.0 SUBSCRIBE.
    pub options: u8,
    pub id: u32,
    /// Its shared group, or [`QueueId::NONE`].
    pub group: QueueId,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredWill<'a> {
    pub credential: CredentialId,
    pub keep_alive: u16,
    pub delay: u32,
    /// Its client was lost while the server ran, and it is waiting out its delay.
    pub is_triggered: bool,
    pub message_expiry: Option<u32>,
    #[serde(borrow)]
    pub body: Body<'a>,
}

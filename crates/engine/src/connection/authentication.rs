//! How long a connection's login lasts, and its renewal by AUTH (MQTT 5.0, section 4.12.1).

use std::sync::Arc;

use weirmq_codec::{PacketType, Property, PropertyList, ReasonCode, Status};

use super::ConnectRequest;
use crate::policy::Login;
use crate::types::{DisconnectReason, Time, block_bytes};

pub(crate) struct Authentication {
    /// See [`Login::generation`].
    generation: u32,
    /// Only for a login that expires, or that can be renewed.
    term: Option<Box<Term>>,
}

struct Term {
    expires_at: Time,
    /// The Authentication Method of its CONNECT.
    method: Option<Box<str>>,
    /// A new token that is being checked.
    pending: Option<Arc<[u8]>>,
}

impl Authentication {
    pub(super) fn new(request: &ConnectRequest, now: Time) -> Self {
        let expires_at = expiry(&request.login, now);
        let method = request.authentication_method.clone();
        let has_term = expires_at != Time::NEVER || method.is_some();
        let term = has_term.then(|| Box::new(Term { expires_at, method, pending: None }));
        Self { generation: request.login.generation, term }
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn expires_at(&self) -> Time {
        self.term.as_ref().map_or(Time::NEVER, |term| term.expires_at)
    }

    /// The heap memory that it holds.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        let Some(term) = &self.term else { return 0 };
        block_bytes(size_of::<Term>()) + term.pending.as_ref().map_or(0, |token| token.len())
    }

    /// Takes a client's AUTH, and returns the token in it.
    pub fn begin_renewal(&mut self, auth: Status) -> Result<Arc<[u8]>, DisconnectReason> {
        let Some(Term { method: Some(method), pending, .. }) = self.term.as_deref_mut() else {
            return Err(DisconnectReason::Unexpected(PacketType::Auth));
        };
        if auth.code != ReasonCode::REAUTHENTICATE {
            return Err(DisconnectReason::Protocol("AUTH must have the reason code 0x19 (Re-authenticate)"));
        }
        if auth.properties.text(Property::AuthenticationMethod) != Some(method) {
            return Err(DisconnectReason::Protocol(
                "AUTH must have the Authentication Method of the CONNECT",
            ));
        }
        if pending.is_some() {
            return Err(DisconnectReason::Protocol("a second AUTH has come before the answer to the first"));
        }
        let token = auth.properties.binary(Property::AuthenticationData).unwrap_or_default();
        Ok(Arc::clone(pending.insert(token.into())))
    }

    /// Whether this is what [`Self::begin_renewal`] has returned, and it has had no answer.
    pub fn awaits(&self, token: &Arc<[u8]>) -> bool {
        self.term.as_ref().and_then(|term| term.pending.as_ref()).is_some_and(|own| Arc::ptr_eq(own, token))
    }

    /// Takes on a new login, and returns the properties of the AUTH that confirms it.
    pub fn finish_renewal(&mut self, login: &Login, now: Time) -> PropertyList {
        let mut properties = PropertyList::default();
        self.generation = login.generation;
        if let Some(Term { expires_at, method: Some(method), pending }) = self.term.as_deref_mut() {
            *expires_at = expiry(login, now);
            *pending = None;
            properties.push(Property::AuthenticationMethod, &**method);
        }
        properties
    }
}

fn expiry(login: &Login, now: Time) -> Time {
    login.lifetime.map_or(Time::NEVER, |lifetime| now + lifetime)
}

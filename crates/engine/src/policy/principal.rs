//! Who a client is. **[`Principal`] is part of a stored format:** see `docs/formats.md`.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::RuleList;
use crate::types::{CredentialId, block_bytes};

/// Whose a session or a will is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Principal {
    /// A credential's client, or an anonymous one.
    Credential(CredentialId),
    /// A credential's client that has left the `@broker` out of its username. So does its `%u`.
    UnqualifiedCredential(CredentialId),
    Subject(Arc<Subject>),
    Connector(CredentialId),
    /// An anonymous client that has the rules of the role with this name.
    AnonymousWithRole(Arc<String>),
}

/// A client that an authenticator has admitted, and that has no record of its own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Subject {
    pub authenticator: CredentialId,
    /// What `%u` stands for.
    pub name: Arc<str>,
    /// From its token or from the hook. They take the place of the authenticator's role.
    pub rules: Option<RuleList>,
    /// Its certificate and those of its CAs. Revoking any of them disconnects it.
    pub certificates: Box<[CertificateId]>,
}

/// A hash of a certificate's issuer and serial number, by which a CRL names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CertificateId(pub [u8; 16]);

/// The outcome of a successful authentication.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Login {
    pub principal: Principal,
    /// That of the credential or authenticator when it was checked. It goes up with each change of what is
    /// accepted, which so ends the connections from before.
    pub generation: u32,
    /// How long the connection may last, unless it re-authenticates.
    pub lifetime: Option<Duration>,
}

impl Principal {
    pub const ANONYMOUS: Self = Self::Credential(CredentialId::ANONYMOUS);

    /// The id of its credential, authenticator or connector.
    pub fn id(&self) -> CredentialId {
        match self {
            Self::Credential(id) | Self::UnqualifiedCredential(id) | Self::Connector(id) => *id,
            Self::Subject(subject) => subject.authenticator,
            Self::AnonymousWithRole(_) => CredentialId::ANONYMOUS,
        }
    }

    pub fn subject(&self) -> Option<&Subject> {
        match self {
            Self::Subject(subject) => Some(subject),
            _ => None,
        }
    }

    #[inline]
    pub fn is_connector(&self) -> bool {
        matches!(self, Self::Connector(_))
    }

    /// Whether both are one owner of sessions. A renewed token or certificate makes no other owner.
    pub(crate) fn is_same_owner(&self, other: &Self) -> bool {
        self.id() == other.id()
            && self.subject().map(|subject| &subject.name) == other.subject().map(|subject| &subject.name)
    }

    /// The heap memory that it holds.
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.subject().map_or(0, Subject::memory)
    }
}

impl Subject {
    fn memory(&self) -> usize {
        let rules = self.rules.iter().flat_map(|rules| rules.iter()).map(|rule| rule.memory());
        block_bytes(16 + size_of::<Self>())
            + block_bytes(16 + self.name.len())
            + size_of_val(&*self.certificates)
            + rules.sum::<usize>()
    }
}

impl Login {
    pub const ANONYMOUS: Self = Self { principal: Principal::ANONYMOUS, generation: 0, lifetime: None };
}

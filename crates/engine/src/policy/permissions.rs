//! Who may be in a broker, and on what terms. It can change while the broker runs.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;
use weirmq_codec::ReasonCode;

use crate::{CredentialId, Plan, Refusal, Rules};

#[derive(Clone)]
pub struct Policy {
    pub plan: Plan,
    pub state: BrokerState,
    /// A credential that is not here has been revoked.
    pub(crate) passes: HashMap<CredentialId, Permissions>,
    /// Whether any listener sends anonymous clients here. If none does, their sessions pass on.
    pub admits_anonymous: bool,
    pub bans: Bans,
    pub server_bans: Arc<Bans>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerState {
    Open,
    Suspended,
    /// Its shards let go of everything.
    Deleted,
}

/// What a credential lets its clients do.
#[derive(Clone, Debug, Default)]
pub struct Permissions {
    /// With `None`, everything is allowed.
    pub rules: Option<Arc<Rules>>,
    pub max_in_flight: Option<u16>,
    pub pinned_client_id: Option<Arc<str>>,
    pub is_expired: bool,
}

/// Why a client may not be in a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DenyReason {
    #[error("the broker has been deleted")]
    Deleted,
    #[error("the credential has been revoked")]
    Revoked,
    #[error("this client id or address is banned")]
    Banned,
    #[error("the broker is suspended")]
    Suspended,
    #[error("the credential has expired")]
    Expired,
    #[error("the credential is pinned to another client id")]
    Pinned,
}

impl Policy {
    pub fn new(plan: Plan) -> Self {
        let (passes, bans, server_bans) = Default::default();
        Self { plan, state: BrokerState::Open, passes, admits_anonymous: true, bans, server_bans }
    }

    pub fn set_permissions(&mut self, credential: CredentialId, pass: Permissions) {
        self.passes.insert(credential, pass);
    }

    pub fn revoke(&mut self, credential: CredentialId) {
        self.passes.remove(&credential);
    }

    /// The terms on which this client may be connected.
    pub(crate) fn authorize(&self, who: ClientIdentity) -> Result<Permissions, DenyReason> {
        let pass = self.authorize_will(who)?;
        match &pass.pinned_client_id {
            _ if self.state == BrokerState::Suspended => Err(DenyReason::Suspended),
            _ if pass.is_expired => Err(DenyReason::Expired),
            Some(pinned) if **pinned != *who.client_id => Err(DenyReason::Pinned),
            _ => Ok(pass),
        }
    }

    /// The terms on which this client's will may be published.
    pub(crate) fn authorize_will(&self, who: ClientIdentity) -> Result<Permissions, DenyReason> {
        let pass = match self.passes.get(&who.credential) {
            _ if self.state == BrokerState::Deleted => return Err(DenyReason::Deleted),
            Some(pass) => pass.clone(),
            None if who.credential == CredentialId::ANONYMOUS => Permissions::default(),
            None => return Err(DenyReason::Revoked),
        };
        let is_banned =
            [&self.bans, &self.server_bans].iter().any(|bans| bans.cover(who.client_id, who.address));
        if is_banned { Err(DenyReason::Banned) } else { Ok(pass) }
    }

    /// Whether this credential could still come back for the session of this client id.
    pub(crate) fn has_claim(&self, credential: CredentialId, client_id: &str) -> bool {
        match self.passes.get(&credential) {
            Some(pass) => {
                !pass.is_expired && pass.pinned_client_id.as_deref().is_none_or(|id| id == client_id)
            }
            None => credential == CredentialId::ANONYMOUS && self.admits_anonymous,
        }
    }
}

/// A client, as a policy sees it.
#[derive(Clone, Copy)]
pub(crate) struct ClientIdentity<'a> {
    pub credential: CredentialId,
    pub client_id: &'a str,
    /// Unknown for one that has not connected since the server started.
    pub address: Option<IpAddr>,
}

impl DenyReason {
    pub(crate) fn disconnect_code(self) -> ReasonCode {
        match self {
            Self::Revoked | Self::Expired | Self::Pinned => ReasonCode::NOT_AUTHORIZED,
            Self::Deleted | Self::Banned | Self::Suspended => ReasonCode::ADMINISTRATIVE_ACTION,
        }
    }
}

impl From<DenyReason> for Refusal {
    fn from(bar: DenyReason) -> Self {
        let code = match bar {
            DenyReason::Revoked | DenyReason::Expired => ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            DenyReason::Deleted | DenyReason::Pinned => ReasonCode::NOT_AUTHORIZED,
            DenyReason::Banned | DenyReason::Suspended => ReasonCode::BANNED,
        };
        Self::new(code, bar)
    }
}

/// Client ids and address ranges that are kept out.
#[derive(Clone, Default)]
pub struct Bans {
    client_ids: HashSet<Box<str>>,
    ranges: HashSet<IpNet>,
    /// Those of `ranges`, so that an address takes one look-up for each.
    prefix_lengths: BTreeSet<u8>,
}

impl Bans {
    pub fn add_client_id(&mut self, client_id: &str) {
        self.client_ids.insert(client_id.into());
    }

    pub fn add_range(&mut self, range: IpNet) {
        self.ranges.insert(range.trunc());
        self.prefix_lengths.insert(range.prefix_len());
    }

    pub fn cover(&self, client_id: &str, address: Option<IpAddr>) -> bool {
        let around = |length: &u8| IpNet::new(address?, *length).ok().map(|range| range.trunc());
        self.client_ids.contains(client_id)
            || self.prefix_lengths.iter().filter_map(around).any(|range| self.ranges.contains(&range))
    }
}

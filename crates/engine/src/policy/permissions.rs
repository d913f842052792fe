//! Who may connect to a broker, and with what permissions. All of it can change while the broker runs.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashMap;

use super::{Access, Bans, Plan, Rules};
use crate::types::{CredentialId, DenyReason};

#[derive(Clone)]
pub struct Policy {
    pub plan: Plan,
    pub state: BrokerState,
    /// A credential that is not here has been revoked.
    credentials: HashMap<CredentialId, Permissions>,
    pub bans: Bans,
    pub server_bans: Arc<Bans>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerState {
    Open,
    Suspended,
    /// Its shards end every session and free everything.
    Deleted,
}

/// What a credential lets its clients do.
#[derive(Clone, Debug, Default)]
pub struct Permissions {
    pub username: Arc<str>,
    /// With `None`, everything is allowed.
    pub rules: Option<Arc<Rules>>,
    pub max_in_flight: Option<u16>,
    pub pinned_client_id: Option<Arc<str>>,
    pub is_expired: bool,
    /// Any other credential may take over its client ids, and starts with a new session unless it yields too.
    pub yields_sessions: bool,
}

/// What a policy needs to know of a client.
#[derive(Clone, Copy)]
pub(crate) struct ClientIdentity<'a> {
    pub credential: CredentialId,
    pub client_id: &'a str,
    /// `None` if the client has not connected since the server started.
    pub address: Option<IpAddr>,
}

impl Policy {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            state: BrokerState::Open,
            credentials: HashMap::new(),
            bans: Bans::default(),
            server_bans: Arc::default(),
        }
    }

    pub fn set_permissions(&mut self, credential: CredentialId, permissions: Permissions) {
        self.credentials.insert(credential, permissions);
    }

    pub fn revoke(&mut self, credential: CredentialId) {
        self.credentials.remove(&credential);
    }

    pub(crate) fn has_credential(&self, credential: CredentialId) -> bool {
        credential == CredentialId::ANONYMOUS || self.credentials.contains_key(&credential)
    }

    /// Decides whether this client may be connected.
    pub(crate) fn authorize(&self, client: ClientIdentity) -> Result<Permissions, DenyReason> {
        let permissions = self.authorize_will(client)?;
        if self.state == BrokerState::Suspended {
            Err(DenyReason::Suspended)
        } else if permissions.is_expired {
            Err(DenyReason::Expired)
        } else if !permissions.allows_client_id(client.client_id) {
            Err(DenyReason::Pinned)
        } else {
            Ok(permissions)
        }
    }

    /// Decides whether this client's will may be published. A suspension or an expiry does not prevent that.
    pub(crate) fn authorize_will(&self, client: ClientIdentity) -> Result<Permissions, DenyReason> {
        if self.state == BrokerState::Deleted {
            return Err(DenyReason::Deleted);
        }
        let permissions = match self.credentials.get(&client.credential) {
            Some(permissions) => permissions.clone(),
            None if client.credential == CredentialId::ANONYMOUS => Permissions::default(),
            None => return Err(DenyReason::Revoked),
        };
        let is_banned =
            [&self.bans, &self.server_bans].iter().any(|bans| bans.cover(client.client_id, client.address));
        if is_banned { Err(DenyReason::Banned) } else { Ok(permissions) }
    }

    /// The username of a credential that could still connect with this client id, and so keeps its session from
    /// others. An anonymous session is kept from nobody, so a device still has its session after it is given a password.
    pub(crate) fn owner_that_can_return(&self, credential: CredentialId, client_id: &str) -> Option<&str> {
        let permissions = self.credentials.get(&credential)?;
        let can_return = !permissions.is_expired && permissions.allows_client_id(client_id);
        (can_return && !permissions.yields_sessions).then_some(&permissions.username)
    }

    /// A session that yields was made to try something out, so a device must not inherit its subscriptions.
    pub(crate) fn discards_session(&self, owner: CredentialId, newcomer: CredentialId) -> bool {
        let yields = |id| self.credentials.get(&id).is_some_and(|permissions| permissions.yields_sessions);
        yields(owner) && !yields(newcomer)
    }
}

impl Permissions {
    fn allows_client_id(&self, client_id: &str) -> bool {
        self.pinned_client_id.as_deref().is_none_or(|pinned| pinned == client_id)
    }

    /// For a single check. A session keeps an [`Access`] instead.
    pub(crate) fn may_publish(&self, client_id: &str, topic: &[u8]) -> bool {
        self.rules.clone().is_none_or(|rules| Access::new(rules, client_id.into()).may_publish(topic))
    }
}

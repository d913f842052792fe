//! Who may connect to a broker, and with what permissions. All of it can change while the broker runs.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::{
    Access, Bans, CertificateId, ConnectorSession, Plan, Principal, PublishFlags, RuleList, Rules, Subject,
};
use crate::types::{CONNECTOR_PREFIX, CredentialId, DenyReason};

#[derive(Clone)]
pub struct Policy {
    pub plan: Plan,
    pub state: BrokerState,
    /// A credential that is not here has been revoked.
    credentials: HashMap<CredentialId, Permissions>,
    authenticators: HashMap<CredentialId, SubjectPermissions>,
    /// By name. A role that is not here allows nothing.
    roles: HashMap<Arc<str>, RuleList>,
    /// It is another allocation after each change, once a shard has taken it.
    pub(crate) connectors: Arc<HashMap<CredentialId, ConnectorSession>>,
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
    /// They come before those of the role. With neither, everything is allowed.
    pub rules: Option<RuleList>,
    pub role: Option<Arc<str>>,
    pub max_in_flight: Option<u16>,
    pub pinned_client_id: Option<Arc<str>>,
    /// See [`super::Login::generation`].
    pub generation: u32,
    pub is_expired: bool,
    /// Any other credential may take over its client ids, and starts with a new session unless it yields too.
    pub yields_sessions: bool,
}

/// What an authenticator lets its subjects do.
#[derive(Clone, Debug, Default)]
pub struct SubjectPermissions {
    /// For subjects without rules of their own. With `None`, those are allowed everything.
    pub role: Option<Arc<str>>,
    /// The roles that some subjects have in place of that, by their names.
    pub subject_roles: HashMap<Arc<str>, Arc<str>>,
    /// A subject's client id must be its name.
    pub is_pinned: bool,
    /// See [`super::Login::generation`].
    pub generation: u32,
    pub revoked: Arc<HashSet<CertificateId>>,
}

/// What a policy needs to know of a client.
#[derive(Clone, Copy)]
pub(crate) struct ClientIdentity<'a> {
    pub principal: &'a Principal,
    /// That of its login. `None` if it is not connected, and so would log in anew.
    pub generation: Option<u32>,
    pub client_id: &'a str,
    /// `None` if the client has not connected since the server started.
    pub address: Option<IpAddr>,
}

/// What one client may do.
#[derive(Default)]
pub(crate) struct Authorization {
    /// With `None`, everything is allowed.
    pub rules: Option<Rules>,
    pub max_in_flight: Option<u16>,
}

/// Changing it.
impl Policy {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            state: BrokerState::Open,
            credentials: HashMap::new(),
            authenticators: HashMap::new(),
            roles: HashMap::new(),
            connectors: Arc::default(),
            bans: Bans::default(),
            server_bans: Arc::default(),
        }
    }

    pub fn set_permissions(&mut self, credential: CredentialId, permissions: Permissions) {
        self.credentials.insert(credential, permissions);
    }

    pub fn set_authenticator(&mut self, id: CredentialId, permissions: SubjectPermissions) {
        self.authenticators.insert(id, permissions);
    }

    /// Removes a credential or an authenticator.
    pub fn revoke(&mut self, id: CredentialId) {
        self.credentials.remove(&id);
        self.authenticators.remove(&id);
    }

    pub fn set_connector(&mut self, id: CredentialId, session: ConnectorSession) {
        Arc::make_mut(&mut self.connectors).insert(id, session);
    }

    /// Its session ends, with all that it has queued.
    pub fn remove_connector(&mut self, id: CredentialId) {
        Arc::make_mut(&mut self.connectors).remove(&id);
    }

    pub fn set_role(&mut self, name: &str, rules: RuleList) {
        self.roles.insert(name.into(), rules);
    }

    pub fn remove_role(&mut self, name: &str) {
        self.roles.remove(name);
    }
}

/// Deciding.
impl Policy {
    /// That of a credential or an authenticator, if the broker has it.
    pub(crate) fn generation(&self, id: CredentialId) -> Option<u32> {
        let of_credential = self.credentials.get(&id).map(|permissions| permissions.generation);
        let of_authenticator = || self.authenticators.get(&id).map(|permissions| permissions.generation);
        of_credential.or_else(of_authenticator).or((id == CredentialId::ANONYMOUS).then_some(0))
    }

    /// `None` for an anonymous client, and for a credential that has been revoked.
    pub(crate) fn username<'a>(&'a self, principal: &'a Principal) -> Option<&'a str> {
        if let Some(subject) = principal.subject() {
            return Some(&subject.name);
        }
        let id = Some(principal.id()).filter(|id| *id != CredentialId::ANONYMOUS)?;
        Some(&self.credentials.get(&id)?.username)
    }

    /// Decides whether this client may be connected.
    pub(crate) fn authorize(&self, client: ClientIdentity) -> Result<Authorization, DenyReason> {
        let authorization = self.authorize_will(client)?;
        if self.state == BrokerState::Suspended {
            return Err(DenyReason::Suspended);
        }
        if client.principal.is_connector() {
            return Ok(authorization);
        }
        if client.client_id.starts_with(CONNECTOR_PREFIX) {
            return Err(DenyReason::ReservedClientId);
        }
        self.check_client_id(client.principal, client.client_id)?;
        if client.generation.is_some() && client.generation != self.generation(client.principal.id()) {
            return Err(match client.principal.subject() {
                Some(_) => DenyReason::AuthenticatorChanged,
                None => DenyReason::SecretChanged,
            });
        }
        Ok(authorization)
    }

    /// Decides whether this client's will may be published. A suspension, an expiry or a new password does not
    /// prevent that.
    pub(crate) fn authorize_will(&self, client: ClientIdentity) -> Result<Authorization, DenyReason> {
        if self.state == BrokerState::Deleted {
            return Err(DenyReason::Deleted);
        }
        let authorization = match client.principal {
            Principal::Subject(subject) => self.authorize_subject(subject)?,
            // Neither access rules nor bans apply to it.
            Principal::Connector(id) if self.connectors.contains_key(id) => {
                return Ok(Authorization::default());
            }
            Principal::Connector(_) => return Err(DenyReason::ConnectorDeleted),
            Principal::AnonymousWithRole(role) => {
                Authorization { rules: self.rules(Arc::default(), None, Some(role)), max_in_flight: None }
            }
            principal => self.authorize_credential(principal)?,
        };
        let is_banned =
            [&self.bans, &self.server_bans].iter().any(|bans| bans.cover(client.client_id, client.address));
        if is_banned { Err(DenyReason::Banned) } else { Ok(authorization) }
    }

    fn authorize_credential(&self, principal: &Principal) -> Result<Authorization, DenyReason> {
        let permissions = match self.credentials.get(&principal.id()) {
            Some(permissions) => permissions,
            None if principal.id() == CredentialId::ANONYMOUS => return Ok(Authorization::default()),
            None => return Err(DenyReason::Revoked),
        };
        let username = match (principal, permissions.username.rsplit_once('@')) {
            (Principal::UnqualifiedCredential(_), Some((name, _broker))) => name.into(),
            _ => Arc::clone(&permissions.username),
        };
        let rules = self.rules(username, permissions.rules.clone(), permissions.role.as_deref());
        Ok(Authorization { rules, max_in_flight: permissions.max_in_flight })
    }

    fn authorize_subject(&self, subject: &Subject) -> Result<Authorization, DenyReason> {
        let permissions =
            self.authenticators.get(&subject.authenticator).ok_or(DenyReason::AuthenticatorRemoved)?;
        if subject.certificates.iter().any(|id| permissions.revoked.contains(id)) {
            return Err(DenyReason::CertificateRevoked);
        }
        let role = permissions.subject_roles.get(&subject.name).or(permissions.role.as_ref());
        let role = role.map(|role| &**role).filter(|_| subject.rules.is_none());
        let rules = self.rules(Arc::clone(&subject.name), subject.rules.clone(), role);
        Ok(Authorization { rules, max_in_flight: None })
    }

    fn rules(&self, username: Arc<str>, own: Option<RuleList>, role: Option<&str>) -> Option<Rules> {
        let role = role.map(|name| self.roles.get(name).cloned().unwrap_or_default());
        (own.is_some() || role.is_some()).then_some(Rules { username, own, role })
    }

    /// Checks that a principal which the broker has may log in with this client id.
    fn check_client_id(&self, principal: &Principal, client_id: &str) -> Result<(), DenyReason> {
        if let Some(subject) = principal.subject() {
            let is_pinned = self.authenticators.get(&subject.authenticator).is_some_and(|own| own.is_pinned);
            return if is_pinned && *subject.name != *client_id {
                Err(DenyReason::PinnedToSubject)
            } else {
                Ok(())
            };
        }
        match self.credentials.get(&principal.id()) {
            Some(permissions) if permissions.is_expired => Err(DenyReason::Expired),
            Some(Permissions { pinned_client_id: Some(pinned), .. }) if **pinned != *client_id => {
                Err(DenyReason::Pinned)
            }
            _ => Ok(()),
        }
    }

    /// The name of a principal that could still connect with this client id, and so keeps its session from
    /// others. An anonymous session is kept from nobody, so a device still has its session after it is given a password.
    pub(crate) fn owner_that_can_return<'a>(
        &'a self,
        owner: &'a Principal,
        client_id: &str,
    ) -> Option<&'a str> {
        self.check_client_id(owner, client_id).ok()?;
        if let Some(subject) = owner.subject() {
            return self.authenticators.contains_key(&subject.authenticator).then_some(&subject.name);
        }
        let permissions = self.credentials.get(&owner.id())?;
        (owner.id() != CredentialId::ANONYMOUS && !permissions.yields_sessions)
            .then_some(&permissions.username)
    }

    /// A session that yields was made to try something out, so a device must not inherit its subscriptions.
    pub(crate) fn discards_session(&self, owner: CredentialId, newcomer: CredentialId) -> bool {
        let yields = |id| self.credentials.get(&id).is_some_and(|permissions| permissions.yields_sessions);
        yields(owner) && !yields(newcomer)
    }
}

impl Authorization {
    /// For a single check. A session keeps an [`Access`] instead.
    pub fn may_publish(&self, client_id: &str, topic: &[u8], flags: PublishFlags) -> bool {
        self.rules.clone().is_none_or(|rules| Access::new(rules, client_id.into()).may_publish(topic, flags))
    }
}

//! Whose each of Mosquitto's sessions is here.

use std::collections::HashMap;
use std::sync::Arc;

use weirmq_engine::{BrokerId, CONNECTOR_PREFIX, CredentialId, Principal, Subject};
use weirmq_mosquitto::database::Client;
use weirmq_registry::{DEFAULT_BROKER, RegistryState};

use super::listeners::Listener;
use super::logins::Logins;

pub struct Owners<'a> {
    pub registry: &'a RegistryState,
    pub listeners: &'a [Listener],
    pub logins: &'a Logins,
    /// The names of the connectors, by the client ids of their bridges' sessions.
    pub bridge_names: HashMap<String, String>,
}

impl Owners<'_> {
    /// With the session's client id here.
    pub fn of(&self, client: &Client) -> (String, Principal) {
        let connectors = self.registry.connectors().of(BrokerId::DEFAULT);
        if let Some(entry) = self.bridge_names.get(&client.id).and_then(|name| connectors.get(name)) {
            return (format!("{CONNECTOR_PREFIX}{}", entry.row.name), Principal::Connector(entry.row.id));
        }
        // Any login may take over an anonymous session, and its own rules then apply. So no device is locked out.
        if client.is_username_uncertain {
            return (client.id.clone(), Principal::ANONYMOUS);
        }
        let listeners =
            self.listeners.iter().filter(|one| client.port.is_none_or(|port| port == one.url.port));
        let mut candidates =
            Vec::from_iter(listeners.filter_map(|one| self.on_listener(one, client.username.as_deref())));
        candidates.dedup_by_key(|principal| match principal {
            Principal::AnonymousWithRole(role) => (CredentialId::ANONYMOUS, Some(Arc::clone(role))),
            other => (other.id(), None),
        });
        let owner = <[_; 1]>::try_from(candidates).map_or(Principal::ANONYMOUS, |[only]| only);
        (client.id.clone(), owner)
    }

    /// `None` if it would be refused there.
    fn on_listener(&self, listener: &Listener, username: Option<&str>) -> Option<Principal> {
        let group = &self.logins.groups[listener.group?];
        if let Some(name) = &group.authenticator {
            let authenticator = self.registry.authenticators().of(BrokerId::DEFAULT).get(name)?.row().id;
            let subject =
                Subject { authenticator, name: username?.into(), rules: None, certificates: Box::default() };
            return Some(Principal::Subject(Arc::new(subject)));
        }
        if listener.takes_any_username() || (username.is_none() && listener.admits_anonymous()) {
            return Some(
                group
                    .anonymous_role
                    .clone()
                    .map(Arc::new)
                    .map_or(Principal::ANONYMOUS, Principal::AnonymousWithRole),
            );
        }
        let row = self.registry.credential(DEFAULT_BROKER, username?).ok()?.row();
        row.role
            .as_ref()
            .is_none_or(|role| group.roles.contains(role))
            .then_some(Principal::Credential(row.id))
    }
}

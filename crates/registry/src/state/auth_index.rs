//! What is looked up when a client connects or a request comes.

use std::sync::{Arc, LazyLock, OnceLock};

use aws_lc_rs::hmac;
use hashbrown::{HashMap, HashSet};
use weirmq_engine::{Bans, Broker, BrokerId};

use crate::authenticators::Authenticator;
use crate::hosting::{Hosting, ListenerAccess};
use crate::names::{DEFAULT_BROKER, qualify};
use crate::rows::{AuthenticatorType, CredentialRow, KeyRow};
use crate::secrets::{Digest, HashedPassword, random_secret};

/// It never leaves memory, and neither do the tags made with it.
static MEMORY_KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, random_secret().as_bytes()));

/// The other parts of the state keep it up to date. Its lock is held only for a look-up or a single update.
#[derive(Default)]
pub struct AuthIndex {
    /// By broker, and then by whole username.
    credentials: HashMap<BrokerId, HashMap<String, Arc<Credential>>>,
    credentials_by_certificate: HashMap<Digest, Arc<Credential>>,
    /// How many credentials have a chosen password.
    chosen_passwords: usize,
    brokers_by_name: HashMap<String, Arc<Broker>>,
    brokers_by_id: HashMap<BrokerId, Arc<Broker>>,
    /// For the brokers that have any, in the order of their names.
    authenticators: HashMap<BrokerId, Authenticators>,
    /// The brokers that have an x509 authenticator.
    with_cas: HashSet<BrokerId>,
    listeners: Vec<ListenerAccess>,
    broker_domain: Option<String>,
    server_bans: Arc<Bans>,
    keys: HashMap<Digest, Arc<KeyRow>>,
}

pub(crate) type Authenticators = Arc<[Arc<Authenticator>]>;

/// A credential's row, and the broker that its clients join.
pub struct Credential {
    row: CredentialRow,
    broker: Arc<Broker>,
    /// The tag of a chosen password, once a client has given it. A fleet that shares it costs one slow hash.
    verified_password: OnceLock<Box<hmac::Tag>>,
}

impl AuthIndex {
    pub fn broker(&self, name: &str) -> Option<&Arc<Broker>> {
        self.brokers_by_name.get(name)
    }

    pub fn broker_by_id(&self, id: BrokerId) -> Option<&Arc<Broker>> {
        self.brokers_by_id.get(&id)
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers_by_id.values()
    }

    /// It may have expired a moment ago.
    pub fn key(&self, digest: &Digest) -> Option<&Arc<KeyRow>> {
        self.keys.get(digest)
    }

    /// Whether a listener without `client_ca` has any use for the certificate of a client with this TLS server name.
    pub fn wants_certificate(&self, listener: usize, server_name: Option<&str>) -> bool {
        match self.chosen_broker_name(listener, server_name) {
            Some(name) => self.broker(name).is_some_and(|broker| self.with_cas.contains(&broker.id())),
            None => !self.with_cas.is_empty(),
        }
    }

    /// The broker that the listener or the TLS server name chooses. It may not exist.
    pub(crate) fn chosen_broker_name<'a>(
        &'a self,
        listener: usize,
        server_name: Option<&'a str>,
    ) -> Option<&'a str> {
        let in_server_name = || {
            let (label, domain) = server_name?.trim_end_matches('.').split_once('.')?;
            (Some(domain) == self.broker_domain.as_deref()).then_some(label)
        };
        self.listeners[listener].broker.as_deref().or_else(in_server_name)
    }

    /// The broker after the `@` of a username.
    pub(crate) fn broker_named_in(&self, username: &str) -> Option<&Arc<Broker>> {
        self.broker(username.rsplit_once('@')?.1)
    }

    pub(crate) fn default_broker(&self) -> &Arc<Broker> {
        self.broker(DEFAULT_BROKER).expect("it always exists")
    }

    pub(crate) fn listener(&self, listener: usize) -> &ListenerAccess {
        &self.listeners[listener]
    }

    pub(crate) fn anonymous_broker(&self, listener: usize) -> Option<&Arc<Broker>> {
        self.broker(self.listeners[listener].anonymous.as_ref()?)
    }

    /// The username may be given with or without its `@broker`.
    pub(crate) fn credential(&self, broker: &Broker, username: &str) -> Option<&Arc<Credential>> {
        self.credentials.get(&broker.id())?.get(&*qualify(username, broker.name()))
    }

    pub(crate) fn authenticators(&self, broker: BrokerId) -> Option<&Authenticators> {
        self.authenticators.get(&broker)
    }

    pub(crate) fn credential_of_certificate(&self, digest: &Digest) -> Option<&Arc<Credential>> {
        self.credentials_by_certificate.get(digest)
    }

    pub(crate) fn has_chosen_passwords(&self) -> bool {
        self.chosen_passwords > 0
    }

    pub(crate) fn server_bans(&self) -> &Arc<Bans> {
        &self.server_bans
    }

    pub(super) fn set_server_bans(&mut self, bans: Arc<Bans>) {
        self.server_bans = bans;
    }

    pub(super) fn set_listeners(&mut self, hosting: &Hosting) {
        self.listeners.clone_from(&hosting.listeners);
        self.broker_domain.clone_from(&hosting.broker_domain);
    }

    pub(super) fn set_authenticators(&mut self, broker: BrokerId, all: Authenticators) {
        self.with_cas.remove(&broker);
        self.authenticators.remove(&broker);
        if all.iter().any(|one| one.row().settings.kind == AuthenticatorType::X509) {
            self.with_cas.insert(broker);
        }
        if !all.is_empty() {
            self.authenticators.insert(broker, all);
        }
    }

    pub(super) fn add_key(&mut self, key: &Arc<KeyRow>) {
        self.keys.insert(key.digest, Arc::clone(key));
    }

    pub(super) fn remove_key(&mut self, key: &KeyRow) {
        self.keys.remove(&key.digest);
    }

    pub(super) fn add_broker(&mut self, name: &str, broker: &Arc<Broker>) {
        self.brokers_by_name.insert(name.into(), Arc::clone(broker));
        self.brokers_by_id.insert(broker.id(), Arc::clone(broker));
    }

    pub(super) fn remove_broker(&mut self, name: &str) {
        if let Some(broker) = self.brokers_by_name.remove(name) {
            self.brokers_by_id.remove(&broker.id());
        }
    }

    pub(super) fn add_credential(&mut self, credential: &Arc<Credential>) {
        let row = &credential.row;
        let old = self
            .credentials
            .entry(row.broker)
            .or_default()
            .insert(row.username.clone(), Arc::clone(credential));
        if let Some(old) = old {
            self.unindex(&old);
        }
        self.chosen_passwords += usize::from(credential.has_chosen_password());
        if let Some(digest) = row.certificate {
            self.credentials_by_certificate.insert(digest, Arc::clone(credential));
        }
    }

    pub(super) fn remove_credential(&mut self, row: &CredentialRow) {
        let Some(own) = self.credentials.get_mut(&row.broker) else { return };
        let Some(old) = own.remove(&row.username) else { return };
        if own.is_empty() {
            self.credentials.remove(&row.broker);
        }
        self.unindex(&old);
    }

    fn unindex(&mut self, old: &Arc<Credential>) {
        self.chosen_passwords -= usize::from(old.has_chosen_password());
        // One commit may have moved its certificate to another credential.
        if let Some(digest) = &old.row.certificate
            && self.credential_of_certificate(digest).is_some_and(|holder| Arc::ptr_eq(holder, old))
        {
            self.credentials_by_certificate.remove(digest);
        }
    }
}

impl Credential {
    pub(super) fn new(row: CredentialRow, broker: &Arc<Broker>) -> Self {
        Self { row, broker: Arc::clone(broker), verified_password: OnceLock::new() }
    }

    /// The same credential with a changed row or broker.
    pub(super) fn successor(&self, row: CredentialRow, broker: &Arc<Broker>) -> Self {
        let has_same_password = row.password == self.row.password;
        let verified_password =
            if has_same_password { self.verified_password.clone() } else { OnceLock::new() };
        Self { row, broker: Arc::clone(broker), verified_password }
    }

    pub fn row(&self) -> &CredentialRow {
        &self.row
    }

    pub(crate) fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    pub(crate) fn has_chosen_password(&self) -> bool {
        self.row.password.as_ref().is_some_and(HashedPassword::is_slow)
    }

    /// Checks a password if that takes no slow hash.
    pub(crate) fn check_quickly(&self, password: &[u8]) -> QuickCheck {
        let is_right = match (&self.row.password, self.verified_password.get()) {
            (Some(hashed), None) if hashed.is_slow() => return QuickCheck::NeedsHash,
            (Some(_), Some(tag)) => hmac::verify(&MEMORY_KEY, password, (**tag).as_ref()).is_ok(),
            (Some(hashed), None) => hashed.is_of(password),
            (None, _) => false,
        };
        if is_right { QuickCheck::Right } else { QuickCheck::Wrong }
    }

    /// Whether this is its password. It may take a slow hash.
    pub fn check(&self, password: &[u8]) -> bool {
        match self.check_quickly(password) {
            QuickCheck::Right => true,
            QuickCheck::Wrong => false,
            QuickCheck::NeedsHash => {
                let is_right = self.row.password.as_ref().is_some_and(|hashed| hashed.is_of(password));
                if is_right {
                    self.verified_password.get_or_init(|| Box::new(hmac::sign(&MEMORY_KEY, password)));
                }
                is_right
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QuickCheck {
    Right,
    Wrong,
    NeedsHash,
}

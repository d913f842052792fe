//! What is looked up when a client connects or a request comes.

use std::sync::{Arc, LazyLock, OnceLock};

use aws_lc_rs::hmac;
use hashbrown::HashMap;
use weirmq_engine::{Bans, Broker, BrokerId};
use weirmq_net::OriginPolicy;

use crate::rows::{CredentialRow, KeyRow};
use crate::secrets::{Digest, HashedPassword, random_secret};

/// It never leaves memory, and neither do the tags made with it.
static MEMORY_KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, random_secret().as_bytes()));

/// The other parts of the state keep it up to date. Its lock is held only for a look-up or a single update.
#[derive(Default)]
pub struct AuthIndex {
    credentials_by_username: HashMap<String, Arc<Credential>>,
    credentials_by_certificate: HashMap<Digest, Arc<Credential>>,
    /// How many credentials have a chosen password.
    chosen_passwords: usize,
    brokers_by_name: HashMap<String, Arc<Broker>>,
    brokers_by_id: HashMap<BrokerId, Arc<Broker>>,
    /// By listener.
    anonymous_brokers: Vec<Option<Arc<Broker>>>,
    /// By listener.
    origins: Vec<OriginPolicy>,
    server_bans: Arc<Bans>,
    keys: HashMap<Digest, Arc<KeyRow>>,
}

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

    /// The broker after the `@` of a username.
    pub(crate) fn broker_named_in(&self, username: &str) -> Option<&Arc<Broker>> {
        self.broker(username.rsplit_once('@')?.1)
    }

    pub(crate) fn anonymous_broker(&self, listener: usize) -> Option<&Arc<Broker>> {
        self.anonymous_brokers[listener].as_ref()
    }

    pub(crate) fn origin_policy(&self, listener: usize) -> &OriginPolicy {
        &self.origins[listener]
    }

    pub(crate) fn credential(&self, username: &str) -> Option<&Arc<Credential>> {
        self.credentials_by_username.get(username)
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

    pub(super) fn set_listeners(
        &mut self,
        anonymous_brokers: Vec<Option<Arc<Broker>>>,
        origins: &[OriginPolicy],
    ) {
        self.anonymous_brokers = anonymous_brokers;
        self.origins = origins.into();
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
        let old =
            self.credentials_by_username.insert(credential.row.username.clone(), Arc::clone(credential));
        self.chosen_passwords += usize::from(credential.has_chosen_password());
        self.uncount(old);
        if let Some(digest) = credential.row.certificate {
            self.credentials_by_certificate.insert(digest, Arc::clone(credential));
        }
    }

    pub(super) fn remove_credential(&mut self, row: &CredentialRow) {
        let old = self.credentials_by_username.remove(&row.username);
        self.uncount(old);
        if let Some(digest) = &row.certificate {
            self.credentials_by_certificate.remove(digest);
        }
    }

    fn uncount(&mut self, removed: Option<Arc<Credential>>) {
        self.chosen_passwords -= usize::from(removed.is_some_and(|removed| removed.has_chosen_password()));
        debug_assert!(self.chosen_passwords <= self.credentials_by_username.len());
    }
}

impl Credential {
    pub(super) fn new(row: CredentialRow, broker: &Arc<Broker>) -> Self {
        Self { row, broker: Arc::clone(broker), verified_password: OnceLock::new() }
    }

    /// The same credential with a changed row or broker. A credential's password never changes.
    pub(super) fn successor(&self, row: CredentialRow, broker: &Arc<Broker>) -> Self {
        Self { row, broker: Arc::clone(broker), verified_password: self.verified_password.clone() }
    }

    pub fn row(&self) -> &CredentialRow {
        &self.row
    }

    pub(crate) fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    pub(crate) fn has_chosen_password(&self) -> bool {
        matches!(self.row.password, Some(HashedPassword::Argon2(_)))
    }

    /// Checks a password if that takes no slow hash.
    pub(crate) fn check_quickly(&self, password: &[u8]) -> QuickCheck {
        let is_right = match (&self.row.password, self.verified_password.get()) {
            (Some(HashedPassword::Argon2(_)), None) => return QuickCheck::NeedsHash,
            (Some(HashedPassword::Argon2(_)), Some(tag)) => {
                hmac::verify(&MEMORY_KEY, password, (**tag).as_ref()).is_ok()
            }
            (Some(hashed), _) => hashed.is_of(password),
            (None, _) => false,
        };
        if is_right { QuickCheck::Right } else { QuickCheck::Wrong }
    }

    /// Whether this is its password. It may take a slow hash.
    pub(crate) fn check(&self, password: &[u8]) -> bool {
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

//! What is looked up when a client connects or a request comes. Its lock never waits for the disk.

use std::sync::{Arc, LazyLock, OnceLock};

use aws_lc_rs::hmac;
use hashbrown::HashMap;
use weirmq_engine::{Bans, Broker, BrokerId};
use weirmq_net::OriginPolicy;

use super::rows::{CredentialRow, KeyRow};
use crate::secrets::{Digest, Hashed, random_secret};

/// It never leaves memory, and neither do the tags made with it.
static MEMORY_KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, random_secret().as_bytes()));

#[derive(Default)]
pub struct Logins {
    pub by_username: HashMap<String, Arc<Login>>,
    pub by_certificate: HashMap<Digest, Arc<Login>>,
    /// By name.
    pub brokers: HashMap<String, Arc<Broker>>,
    pub brokers_by_id: HashMap<BrokerId, Arc<Broker>>,
    /// By listener.
    pub anonymous: Vec<Option<Arc<Broker>>>,
    /// By listener.
    pub origins: Vec<OriginPolicy>,
    /// How many credentials have one.
    pub chosen_passwords: usize,
    pub server_bans: Arc<Bans>,
    pub keys: HashMap<Digest, Arc<KeyRow>>,
}

pub struct Login {
    pub row: CredentialRow,
    pub broker: Arc<Broker>,
    /// A chosen password, once it has been seen. A fleet that shares it then costs one slow hash.
    pub(super) known: OnceLock<Box<hmac::Tag>>,
}

impl Logins {
    /// The broker after the `@` of a username.
    pub fn broker_named_in(&self, username: &str) -> Option<&Arc<Broker>> {
        self.brokers.get(username.rsplit_once('@')?.1)
    }

    pub(super) fn add_broker(&mut self, name: &str, broker: &Arc<Broker>) {
        self.brokers.insert(name.into(), Arc::clone(broker));
        self.brokers_by_id.insert(broker.id(), Arc::clone(broker));
    }

    pub(super) fn remove_broker(&mut self, name: &str) {
        self.brokers.remove(name).map(|broker| self.brokers_by_id.remove(&broker.id()));
    }

    pub(super) fn add(&mut self, login: &Arc<Login>) {
        let old = self.by_username.insert(login.row.username.clone(), Arc::clone(login));
        self.chosen_passwords += usize::from(login.has_chosen_password());
        self.chosen_passwords -= usize::from(old.is_some_and(|old| old.has_chosen_password()));
        self.by_certificate.extend(login.row.certificate.map(|digest| (digest, Arc::clone(login))));
    }

    pub(super) fn remove(&mut self, row: &CredentialRow) {
        let old = self.by_username.remove(&row.username);
        self.chosen_passwords -= usize::from(old.is_some_and(|old| old.has_chosen_password()));
        row.certificate.inspect(|digest| _ = self.by_certificate.remove(digest));
    }
}

impl Login {
    pub fn has_chosen_password(&self) -> bool {
        matches!(self.row.password, Some(Hashed::Argon2(_)))
    }

    /// Whether this is its password, if that can be told at once.
    pub fn check_quickly(&self, password: &[u8]) -> Option<bool> {
        match &self.row.password {
            Some(Hashed::Argon2(_)) => {
                Some(hmac::verify(&MEMORY_KEY, password, (**self.known.get()?).as_ref()).is_ok())
            }
            hashed => Some(hashed.as_ref().is_some_and(|hashed| hashed.is_of(password))),
        }
    }

    pub fn check(&self, password: &[u8]) -> bool {
        self.check_quickly(password).unwrap_or_else(|| {
            let is_right = self.row.password.as_ref().is_some_and(|hashed| hashed.is_of(password));
            if is_right {
                self.known.get_or_init(|| Box::new(hmac::sign(&MEMORY_KEY, password)));
            }
            is_right
        })
    }
}

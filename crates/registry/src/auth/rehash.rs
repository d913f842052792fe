//! Replacing weak imported hashes, once a client has given the password. No login waits for that.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

use crate::Registry;
use crate::secrets::{FLEET_PASSWORDS, HashedPassword};
use crate::state::Credential;
use crate::writer::Rehashed;

/// The most in one commit.
const BATCH: usize = 1000;

type Known = (Arc<Credential>, String);

pub(super) struct Rehasher(Sender<Known>);

impl Rehasher {
    pub fn start(registry: &Arc<Registry>) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let registry = Arc::downgrade(registry);
        std::thread::Builder::new().name("rehash".into()).spawn(move || run(&receiver, &registry))?;
        Ok(Self(sender))
    }

    /// `password` has been found right by the hash, which happens about once for each credential.
    pub fn offer(&self, credential: &Arc<Credential>, password: &[u8]) {
        // What follows a NUL may differ at the next login, and would then count.
        if let Some(HashedPassword::Mosquitto(_)) = credential.row().password
            && let Some(password) = str::from_utf8(password).ok().filter(|text| !text.contains('\0'))
        {
            let _ = self.0.send((Arc::clone(credential), password.into()));
        }
    }
}

fn run(receiver: &Receiver<Known>, registry: &Weak<Registry>) {
    while let (Ok(first), Some(registry)) = (receiver.recv(), registry.upgrade()) {
        let mut by_broker: BTreeMap<String, Vec<Rehashed>> = BTreeMap::new();
        for (credential, password) in std::iter::once(first).chain(receiver.try_iter()).take(BATCH) {
            let row = credential.row();
            let is_fleet = registry.read().credentials().of(row.broker).len() > FLEET_PASSWORDS;
            if let Some(old) = &row.password
                && let Some(new) = old.strengthened(&password, is_fleet)
            {
                let rehashed = Rehashed { username: row.username.clone(), old: old.clone(), new };
                by_broker.entry(credential.broker().name().into()).or_default().push(rehashed);
            }
        }
        for (broker, all) in by_broker {
            if let Err(error) = registry.retry(|writer| writer.replace_hashes(&broker, &all)) {
                tracing::warn!("{} imported password hashes of the broker {broker} stay: {error}", all.len());
            }
        }
    }
}

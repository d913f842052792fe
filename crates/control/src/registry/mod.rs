//! The server's brokers, with their credentials, bans and usage.
//!
//! A change is made durable in the directory first, and only then takes effect.

mod bans;
mod brokers;
mod credentials;
mod logins;
pub(crate) mod rows;
mod start;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use weirmq_engine::{Broker, CredentialId, Host, Partings, Plan, Totals};
use weirmq_store::Directory;

pub use self::credentials::Issued;
pub(crate) use self::credentials::{Secret, Terms};
pub(crate) use self::logins::{Login, Logins};
use self::rows::{BanRow, BrokerRow, ServerRow};
use self::usage::Meter;
use crate::error::{Error, Result};
use crate::moment::Moment;

/// What the configuration says about brokers.
#[derive(Clone, Debug, PartialEq)]
pub struct Hosting {
    /// The built-in ones included.
    pub plans: BTreeMap<String, Plan>,
    pub default_plan: Option<String>,
    /// By listener: the broker that anonymous clients join.
    pub anonymous: Vec<Option<String>>,
}

pub struct Registry {
    /// Held across writes to the disk, so no worker may wait for it.
    books: Mutex<Books>,
    logins: Arc<RwLock<Logins>>,
}

pub(crate) struct Books {
    host: Arc<Host>,
    pub directory: Arc<Directory>,
    pub hosting: Hosting,
    pub server: ServerRow,
    /// By name.
    pub brokers: BTreeMap<String, Hosted>,
    /// By id.
    server_bans: BTreeMap<String, BanRow>,
    logins: Arc<RwLock<Logins>>,
    /// An entry may be out of date, so what it names is looked at before it is acted on.
    expiries: BTreeSet<(Moment, Expiring)>,
    /// What deleted brokers had counted, so that the server's counters never go down.
    pub retired: (Totals, Partings),
}

pub(crate) struct Hosted {
    pub row: BrokerRow,
    /// The name of the plan in force. For `default`, the configuration may overrule the row.
    pub plan: String,
    pub broker: Arc<Broker>,
    /// By username.
    pub credentials: BTreeMap<String, Arc<Login>>,
    pub usernames: HashMap<CredentialId, String>,
    bans: BTreeMap<String, BanRow>,
    meter: Meter,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Expiring {
    Credential { broker: String, username: String },
    Ban { broker: Option<String>, id: String },
}

impl Expiring {
    fn broker(&self) -> Option<&str> {
        match self {
            Self::Credential { broker, .. } => Some(broker),
            Self::Ban { broker, .. } => broker.as_deref(),
        }
    }
}

impl Registry {
    /// It may wait for the disk.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    pub(crate) fn logins(&self) -> &Arc<RwLock<Logins>> {
        &self.logins
    }

    /// Takes on a reloaded configuration, whole or not at all.
    pub fn configure(&self, hosting: Hosting) -> Result<()> {
        self.lock().configure(hosting)
    }

    pub fn has_broker(&self, name: &str) -> bool {
        self.lock().brokers.contains_key(name)
    }

    /// Makes a credential for `default`, unless that has one or this has been done before.
    pub fn first_credential(&self) -> Result<Option<Issued>> {
        self.lock().first_credential()
    }

    /// Ends the credentials and bans whose time is up.
    pub fn expire(&self) -> Result<()> {
        let (mut books, now) = (self.lock(), Moment::now());
        let mut bans: BTreeMap<_, Vec<_>> = BTreeMap::new();
        while books.expiries.first().is_some_and(|(at, _)| *at <= now) {
            match books.expiries.pop_first().expect("there is a first").1 {
                Expiring::Credential { broker, username } => books.expire_credential(&broker, &username, now),
                Expiring::Ban { broker, id } => bans.entry(broker).or_default().push(id),
            }
        }
        books.expire_bans(bans, now)
    }

    /// Reads every broker's meter. With `save`, it also writes what has changed.
    pub fn meter(&self, save: bool) -> Result<()> {
        self.lock().meter(Moment::now(), save)
    }
}

impl Books {
    pub fn hosted(&self, name: &str) -> Result<&Hosted> {
        self.brokers.get(name).ok_or(Error::NotFound("broker"))
    }
}

fn hosted_mut<'a>(brokers: &'a mut BTreeMap<String, Hosted>, name: &str) -> Result<&'a mut Hosted> {
    brokers.get_mut(name).ok_or(Error::NotFound("broker"))
}

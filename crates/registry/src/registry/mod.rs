//! The server's accounts, and its brokers with their credentials, bans and usage.
//!
//! A change is made durable in the directory first, and only then takes effect.

mod accounts;
mod bans;
mod brokers;
mod copy;
mod credentials;
mod keys;
mod logins;
mod partitions;
pub mod rows;
mod start;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use weirmq_engine::{Broker, CredentialId, DisconnectCounts, Partition, Plan, Totals};
use weirmq_net::OriginPolicy;

pub use self::accounts::AccountRules;
pub use self::accounts::{Account, AccountTerms};
pub use self::copy::Rows;
pub use self::credentials::Issued;
pub use self::credentials::{Secret, Terms};
pub use self::logins::{Login, Logins};
use self::rows::{BanRow, BrokerRow, ServerRow};
use self::usage::Meter;
pub use self::usage::Saving;
use crate::cluster::Upstream;
use crate::error::{Error, Result};
use crate::timestamp::Timestamp;

/// What the configuration says about brokers.
#[derive(Clone, Debug, PartialEq)]
pub struct Hosting {
    /// The built-in ones included.
    pub plans: BTreeMap<String, Plan>,
    pub default_plan: Option<String>,
    /// By listener, with the HTTP port last: the broker that anonymous clients join.
    pub anonymous: Vec<Option<String>>,
    /// In the same order: the web pages that may connect without a password.
    pub origins: Vec<OriginPolicy>,
    pub accounts: AccountRules,
}

pub struct Registry {
    /// Held across writes to the disk, so no worker may wait for it.
    books: Mutex<Books>,
    logins: Arc<RwLock<Logins>>,
    upstream: Option<Arc<dyn Upstream>>,
}

pub struct Books {
    /// By partition. A single server has one.
    hosts: Vec<Arc<Partition>>,
    pub directory: Rows,
    pub hosting: Hosting,
    pub server: ServerRow,
    /// By name.
    pub brokers: BTreeMap<String, Hosted>,
    /// By name.
    pub accounts: BTreeMap<String, Account>,
    /// By id.
    server_bans: BTreeMap<String, BanRow>,
    logins: Arc<RwLock<Logins>>,
    /// An entry may be out of date, so what it names is looked at before it is acted on.
    expiries: BTreeSet<(Timestamp, Expiring)>,
    /// What deleted brokers had counted, so that the server's counters never go down.
    pub retired: (Totals, DisconnectCounts),
}

pub struct Hosted {
    pub row: BrokerRow,
    /// The name of the plan in force. For `default`, the configuration may overrule the row.
    pub plan: String,
    /// By itself, or with its owner.
    pub is_suspended: bool,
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
    Key { account: String, id: String },
}

impl Expiring {
    fn broker(&self) -> Option<&str> {
        match self {
            Self::Credential { broker, .. } => Some(broker),
            Self::Ban { broker, .. } => broker.as_deref(),
            Self::Key { .. } => None,
        }
    }
}

impl Registry {
    /// It may wait for the disk.
    pub fn lock(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        books.absorb_news();
        books
    }

    /// In a cluster, takes on all that other nodes have changed so far.
    pub fn refresh(&self) -> Result<()> {
        self.upstream.as_ref().map_or(Ok(()), |upstream| upstream.fetch().map(|()| drop(self.lock())))
    }

    /// Makes a change that can be made again if another node has come first.
    fn insist<T>(&self, change: impl Fn(&mut Books) -> Result<T>) -> Result<T> {
        loop {
            match change(&mut self.lock()) {
                Err(Error::Outdated) => {}
                outcome => return outcome,
            }
        }
    }

    pub fn logins(&self) -> &Arc<RwLock<Logins>> {
        &self.logins
    }

    /// Takes on a reloaded configuration, whole or not at all.
    pub fn configure(&self, hosting: Hosting) -> Result<()> {
        self.insist(|books| books.configure(hosting.clone()))
    }

    pub fn has_broker(&self, name: &str) -> bool {
        self.lock().brokers.contains_key(name)
    }

    /// Makes a credential for `default`, unless that has one or this has been done before.
    pub fn first_credential(&self) -> Result<Option<Issued>> {
        self.insist(Books::first_credential)
    }

    /// The secret of a new link for the operator to sign in with, unless they have a password.
    pub fn first_link(&self) -> Result<Option<String>> {
        self.insist(|books| {
            let is_needed = books.account(crate::OPERATOR)?.row.password.is_none();
            is_needed.then(|| Ok(books.issue_link(crate::OPERATOR, false)?.0)).transpose()
        })
    }

    /// Ends the credentials, bans and keys whose time is up. With `delete`, their rows go too.
    pub fn expire(&self, delete: bool) -> Result<()> {
        let (mut books, now) = (self.lock(), Timestamp::now());
        let (mut bans, mut changes) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        while books.expiries.first().is_some_and(|(at, _)| *at <= now) {
            match books.expiries.pop_first().expect("there is a first").1 {
                Expiring::Credential { broker, username } => {
                    changes.extend(books.expire_credential(&broker, &username, now))
                }
                Expiring::Ban { broker, id } => bans.entry(broker).or_default().push(id),
                Expiring::Key { account, id } => {
                    changes.extend(books.forget_keys(&account, |key| key.id == id))
                }
            }
        }
        changes.extend(books.expire_bans(bans, now)?);
        // They have ended even if this fails, and their rows then expire again at the next start.
        if changes.is_empty() || !delete { Ok(()) } else { books.directory.commit(changes) }
    }

    /// Reads every broker's meter, and writes what `saving` asks for.
    pub fn meter(&self, saving: Saving) -> Result<()> {
        self.insist(|books| books.meter(Timestamp::now(), saving))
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

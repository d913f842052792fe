//! What is in force, in memory. Nothing here touches the disk.
//!
//! Each part keeps one kind of thing, with its indexes. What spans several parts is in this file.

mod access;
mod accounts;
mod auth_index;
mod bans;
mod brokers;
mod by_broker;
mod connectors;
mod credentials;
mod expiries;
mod keys;

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::RwLock;
use weirmq_connectors::Connector;
use weirmq_engine::{Broker, BrokerId, BrokerState, ExampleTopics, Partition, Plan, Policy, Rules};
use weirmq_store::MetadataChange;

pub use self::access::Access;
use self::accounts::Accounts;
pub use self::auth_index::{AuthIndex, Credential};
pub(crate) use self::auth_index::{Authenticators, QuickCheck};
use self::bans::Bans;
use self::brokers::Brokers;
pub use self::brokers::{BrokerEntry, RetiredCounts};
use self::by_broker::ByBroker;
pub use self::connectors::ConnectorEntry;
use self::credentials::Credentials;
use self::keys::Keys;
use crate::authenticators::Authenticator;
use crate::error::Result;
use crate::hosting::Hosting;
use crate::names::qualify;
use crate::rows::{
    AccountRow, AcmeRow, AuthenticatorRow, BanRow, BrokerRow, ConnectorRow, CredentialRow, KeyRow, Owner,
    RoleRow, ServerRow, Terms, WHOLE_SERVER,
};
use crate::rules;
use crate::timestamp::Timestamp;

pub struct RegistryState {
    hosting: Hosting,
    server: ServerRow,
    acme: Arc<AcmeRow>,
    accounts: Accounts,
    keys: Keys,
    brokers: Brokers,
    roles: ByBroker<RoleRow>,
    authenticators: ByBroker<Arc<Authenticator>>,
    connectors: ByBroker<ConnectorEntry>,
    credentials: Credentials,
    bans: Bans,
    auth_index: Arc<RwLock<AuthIndex>>,
}

impl RegistryState {
    pub(crate) fn new(hosting: Hosting, auth_index: &Arc<RwLock<AuthIndex>>) -> Self {
        Self {
            hosting,
            server: ServerRow::default(),
            acme: Arc::default(),
            accounts: Accounts::new(),
            keys: Keys::new(auth_index),
            brokers: Brokers::new(auth_index),
            roles: ByBroker::new("role"),
            authenticators: ByBroker::new("authenticator"),
            connectors: ByBroker::new("connector"),
            credentials: Credentials::new(auth_index),
            bans: Bans::default(),
            auth_index: Arc::clone(auth_index),
        }
    }

    pub fn hosting(&self) -> &Hosting {
        &self.hosting
    }

    pub fn server(&self) -> &ServerRow {
        &self.server
    }

    pub fn acme(&self) -> &Arc<AcmeRow> {
        &self.acme
    }

    pub fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn brokers(&self) -> &Brokers {
        &self.brokers
    }

    pub fn roles(&self) -> &ByBroker<RoleRow> {
        &self.roles
    }

    pub fn authenticators(&self) -> &ByBroker<Arc<Authenticator>> {
        &self.authenticators
    }

    pub fn connectors(&self) -> &ByBroker<ConnectorEntry> {
        &self.connectors
    }

    /// Those whose brokers run on this node and are not suspended, each with its broker.
    pub fn connectors_to_run(&self) -> impl Iterator<Item = (&Arc<Broker>, &Arc<Connector>)> {
        self.connectors.all().filter_map(|ConnectorEntry { row, connector }| {
            let entry = self.brokers.by_id(row.broker).ok()?;
            (entry.broker().partition().lease.is_open() && !entry.is_suspended())
                .then_some((entry.broker(), connector))
        })
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// The username may be given with or without its `@broker`.
    pub fn credential(&self, broker: &str, username: &str) -> Result<&Arc<Credential>> {
        self.credentials.get(self.brokers.get(broker)?.id(), &qualify(username, broker))
    }

    /// For a client with the credential's whole username and its `client_id`.
    pub fn example_topics(&self, row: &CredentialRow) -> Result<ExampleTopics> {
        let role = row
            .role
            .as_ref()
            .map(|name| rules::compile(&self.roles.get(row.broker, name)?.acl))
            .transpose()?;
        let own = row.acl.as_deref().map(rules::compile).transpose()?;
        let rules = (own.is_some() || role.is_some()).then(|| Rules {
            username: row.username.as_str().into(),
            own,
            role,
        });
        Ok(ExampleTopics::new(rules, &row.client_id))
    }

    /// The id under which a broker's bans are kept or, for `None`, those of the whole server.
    pub fn ban_scope(&self, broker: Option<&str>) -> Result<BrokerId> {
        broker.map_or(Ok(WHOLE_SERVER), |name| Ok(self.brokers.get(name)?.id()))
    }

    /// The plan and owner to which a broker's usage is put down.
    pub(crate) fn terms_of(&self, row: &BrokerRow) -> Terms {
        let account = row.owner.as_ref().and_then(|name| self.accounts.get(name).ok());
        Terms {
            plan: self.hosting.plan_name(row).into(),
            owner: account
                .map(|account| Owner { name: account.name.clone(), created_at: account.created_at }),
        }
    }

    /// An entry for a new broker, which is not in force until [`Self::add_broker`].
    pub(crate) fn prepare_broker(&self, row: BrokerRow, partition: &Arc<Partition>) -> BrokerEntry {
        let (plan, state) = self.plan_and_state(&row);
        let mut policy = Policy::new(plan);
        policy.state = state;
        policy.server_bans = Arc::clone(self.auth_index.read().server_bans());
        let broker = Broker::new(partition, row.id, &row.name, policy);
        let plan_name = self.hosting.plan_name(&row).to_owned();
        BrokerEntry::new(row, plan_name, state, broker)
    }

    /// Another node may have put a broker on a plan that this node's configuration lacks.
    fn plan_and_state(&self, row: &BrokerRow) -> (Plan, BrokerState) {
        let name = self.hosting.plan_name(row);
        let Some(plan) = self.hosting.plans.get(name) else {
            tracing::error!(
                "the broker {} is suspended whenever this node runs it. Add [plans.{name}] here, and reload",
                row.name
            );
            return (Plan::UNLIMITED, BrokerState::Suspended);
        };
        let owner = row.owner.as_ref().and_then(|name| self.accounts.get(name).ok());
        let is_suspended = row.suspended || owner.is_some_and(|owner| owner.suspended);
        (plan.clone(), if is_suspended { BrokerState::Suspended } else { BrokerState::Open })
    }
}

/// Putting into effect what the metadata store has. Each `set_` takes a row that is new or changed.
impl RegistryState {
    pub(crate) fn set_server(&mut self, row: ServerRow) {
        self.server = row;
    }

    pub(crate) fn set_acme(&mut self, row: AcmeRow) {
        self.acme = Arc::new(row);
    }

    /// It must have the plan of every broker.
    pub(crate) fn set_hosting(&mut self, hosting: Hosting) {
        let old = std::mem::replace(&mut self.hosting, hosting);
        self.brokers.apply_hosting(&old, &self.hosting);
        // These were suspended for want of a plan, which the configuration now has.
        let entries = self.brokers.all().values();
        let had_no_plan =
            entries.filter(|entry| entry.is_suspended() && !old.plans.contains_key(entry.plan()));
        for row in Vec::from_iter(had_no_plan.map(|entry| entry.row().clone())) {
            self.update_broker(row);
        }
        self.auth_index.write().set_listeners(&self.hosting);
    }

    pub(crate) fn set_account(&mut self, row: AccountRow) {
        self.accounts.insert(row);
    }

    /// Suspends or resumes an account's brokers, according to its row.
    pub(crate) fn update_brokers_of(&mut self, account: &str) {
        for row in Vec::from_iter(self.brokers.owned_by(account).map(|entry| entry.row().clone())) {
            self.update_broker(row);
        }
    }

    /// Its brokers must have been removed.
    pub(crate) fn remove_account(&mut self, name: &str) {
        self.keys.remove(name, |_| true);
        self.accounts.remove(name);
    }

    pub(crate) fn add_key(&mut self, key: Arc<KeyRow>) {
        if self.accounts.get(&key.account).is_ok() {
            self.keys.insert(key);
        }
    }

    pub(crate) fn remove_keys(&mut self, account: &str, picks: impl Fn(&KeyRow) -> bool) {
        self.keys.remove(account, picks);
    }

    pub(crate) fn add_broker(&mut self, entry: BrokerEntry) {
        self.brokers.insert(entry);
    }

    /// Brings an existing broker's policy into line with its row and its owner's.
    pub(crate) fn update_broker(&mut self, row: BrokerRow) {
        let (plan, state) = self.plan_and_state(&row);
        let plan_name = self.hosting.plan_name(&row).to_owned();
        self.brokers.update(row, plan_name, plan, state);
    }

    /// Puts `broker` in the place of the one with the same id, which was on another partition.
    pub(crate) fn replace_broker(&mut self, broker: &Arc<Broker>) {
        self.brokers.replace(broker);
        self.credentials.move_to(broker);
    }

    pub(crate) fn remove_broker(&mut self, id: BrokerId) {
        self.brokers.remove(id);
        self.credentials.remove_broker(id);
        self.roles.remove_broker(id);
        self.authenticators.remove_broker(id);
        self.index_authenticators(id);
        self.connectors.remove_broker(id);
        self.bans.remove_broker(id);
    }

    pub(crate) fn set_role(&mut self, row: RoleRow) -> Result<()> {
        let rules = rules::compile(&row.acl)?;
        self.brokers.by_id(row.broker)?.broker().change_policy(|policy| policy.set_role(&row.name, rules));
        self.roles.insert(row.broker, row.name.clone(), row);
        Ok(())
    }

    pub(crate) fn remove_role(&mut self, row: &RoleRow) {
        if let (Some(_), Ok(entry)) =
            (self.roles.remove(row.broker, &row.name), self.brokers.by_id(row.broker))
        {
            entry.broker().change_policy(|policy| policy.remove_role(&row.name));
        }
    }

    pub(crate) fn set_authenticator(&mut self, row: AuthenticatorRow) -> Result<()> {
        let (broker, id, name) = (row.broker, row.id, row.name.clone());
        let old = self.authenticators.of(broker).get(&name).cloned();
        let new = Arc::new(Authenticator::new(row, old.as_deref())?);
        self.brokers.by_id(broker)?.broker().change_policy(|policy| {
            if let Some(old) = &old {
                policy.revoke(old.row().id);
            }
            policy.set_authenticator(id, new.permissions());
        });
        self.authenticators.insert(broker, name, new);
        self.index_authenticators(broker);
        Ok(())
    }

    pub(crate) fn remove_authenticator(&mut self, row: &AuthenticatorRow) {
        if let (Some(old), Ok(entry)) =
            (self.authenticators.remove(row.broker, &row.name), self.brokers.by_id(row.broker))
        {
            entry.broker().change_policy(|policy| policy.revoke(old.row().id));
            self.index_authenticators(row.broker);
        }
    }

    pub(crate) fn set_connector(&mut self, row: ConnectorRow) -> Result<()> {
        let entry = ConnectorEntry::new(row)?;
        let ConnectorRow { broker, id, ref name, .. } = entry.row;
        let old_id = self.connectors.of(broker).get(name).map(|old| old.row.id);
        self.brokers.by_id(broker)?.broker().change_policy(|policy| {
            if let Some(old_id) = old_id {
                policy.remove_connector(old_id);
            }
            policy.set_connector(id, entry.connector.session().clone());
        });
        self.connectors.insert(broker, name.clone(), entry);
        Ok(())
    }

    pub(crate) fn remove_connector(&mut self, row: &ConnectorRow) {
        if let (Some(old), Ok(entry)) =
            (self.connectors.remove(row.broker, &row.name), self.brokers.by_id(row.broker))
        {
            entry.broker().change_policy(|policy| policy.remove_connector(old.row.id));
        }
    }

    pub(crate) fn set_credential(&mut self, row: CredentialRow) -> Result<()> {
        self.credentials.insert(self.brokers.by_id(row.broker)?.broker(), row)
    }

    pub(crate) fn remove_credential(&mut self, row: &CredentialRow) {
        self.credentials.remove(row);
    }

    /// All the rows are of this scope.
    pub(crate) fn add_bans(&mut self, scope: BrokerId, rows: impl IntoIterator<Item = BanRow>) {
        for row in rows {
            self.bans.insert(row);
        }
        self.enforce_bans(scope);
    }

    pub(crate) fn remove_ban(&mut self, scope: BrokerId, id: &str) {
        self.bans.remove(scope, id);
        self.enforce_bans(scope);
    }

    /// Ends what has expired, and gives the changes that delete its rows.
    pub(crate) fn expire(&mut self, now: Timestamp) -> Vec<MetadataChange> {
        let mut keys = self.credentials.expire(now);
        keys.extend(self.keys.expire(now));
        let bans = self.bans.expire(now);
        keys.extend(bans.iter().map(BanRow::key));
        for scope in BTreeSet::from_iter(bans.iter().map(|row| row.broker)) {
            self.enforce_bans(scope);
        }
        keys.into_iter().map(MetadataChange::Delete).collect()
    }

    fn enforce_bans(&self, scope: BrokerId) {
        let table = self.bans.table(scope);
        if scope == WHOLE_SERVER {
            let table = Arc::new(table);
            for entry in self.brokers.all().values() {
                entry.broker().change_policy(|policy| policy.server_bans = Arc::clone(&table));
            }
            self.auth_index.write().set_server_bans(table);
        } else if let Ok(entry) = self.brokers.by_id(scope) {
            entry.broker().change_policy(|policy| policy.bans = table);
        }
    }

    fn index_authenticators(&self, broker: BrokerId) {
        let all = self.authenticators.of(broker).values().cloned().collect();
        self.auth_index.write().set_authenticators(broker, all);
    }
}

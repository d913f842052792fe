//! Loading the state at a start, and applying a configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use weirmq_engine::BrokerId;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::hosting::Hosting;
use crate::names::{DEFAULT_BROKER, SANDBOX_BROKER};
use crate::rows::{
    self, AuthenticatorRow, BanRow, BrokerRow, ConnectorRow, CredentialRow, RoleRow, ServerRow,
};

impl RegistryWriter<'_> {
    /// Fills an empty state. `in_log` are the brokers that have anything in the log, in ascending order.
    pub(crate) fn load(&mut self, in_log: impl IntoIterator<Item = BrokerId>) -> Result<()> {
        let server = self.metadata.read(rows::SERVER_KEY)?.pop().unwrap_or_default();
        self.apply(|state| state.set_server(server));
        let acme = self.metadata.read(rows::ACME_KEY)?.pop().unwrap_or_default();
        self.apply(|state| state.set_acme(acme));
        for row in self.metadata.read(rows::ACCOUNTS)? {
            self.apply(|state| state.set_account(row));
        }
        for row in self.metadata.read(rows::KEYS)? {
            self.apply(|state| state.add_key(Arc::new(row)));
        }
        let mut brokers: Vec<BrokerRow> = self.metadata.read(rows::BROKERS)?;
        brokers.extend(self.add_missing_brokers(in_log)?);
        for row in brokers {
            self.hosting().check_has_plan_of(&row)?;
            self.start_broker(row)?;
        }
        for row in self.metadata.read::<RoleRow>(rows::ROLES)? {
            self.check_broker_exists(row.broker, row.key())?;
            self.apply(|state| state.set_role(row))?;
        }
        for row in self.metadata.read::<AuthenticatorRow>(rows::AUTHENTICATORS)? {
            self.check_broker_exists(row.broker, row.key())?;
            self.apply(|state| state.set_authenticator(row))?;
        }
        for row in self.metadata.read::<ConnectorRow>(rows::CONNECTORS)? {
            self.check_broker_exists(row.broker, row.key())?;
            self.apply(|state| state.set_connector(row))?;
        }
        for row in self.metadata.read::<CredentialRow>(rows::CREDENTIALS)? {
            self.check_broker_exists(row.broker, row.key())?;
            self.apply(|state| state.set_credential(row))?;
        }
        let mut bans: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for row in self.metadata.read::<BanRow>(rows::BANS)? {
            if row.broker != rows::WHOLE_SERVER {
                self.check_broker_exists(row.broker, row.key())?;
            }
            bans.entry(row.broker).or_default().push(row);
        }
        for (scope, rows) in bans {
            self.apply(|state| state.add_bans(scope, rows));
        }
        self.configure(self.hosting().clone())
    }

    pub(crate) fn configure(&mut self, hosting: Hosting) -> Result<()> {
        for entry in self.brokers().all().values() {
            hosting.check_has_plan_of(entry.row())?;
        }
        if hosting.admits_anonymous(SANDBOX_BROKER) && !self.brokers().contains(SANDBOX_BROKER) {
            self.create_broker(SANDBOX_BROKER, None, None)?;
            tracing::info!("made the broker {SANDBOX_BROKER}, for anonymous clients");
        }
        self.apply(|state| state.set_hosting(hosting));
        // The configuration may overrule the plan of this broker alone.
        self.update_terms(BrokerId::DEFAULT)?;
        self.warn_about_listeners();
        Ok(())
    }

    /// Writes rows for `default` at the first start, and for brokers that only the log knows. Gives those rows.
    fn add_missing_brokers(&mut self, in_log: impl IntoIterator<Item = BrokerId>) -> Result<Vec<BrokerRow>> {
        let last_id = self.server().last_broker_id;
        let mut missing = Vec::new();
        if last_id == 0 {
            missing.push(BrokerRow::new(BrokerId::DEFAULT, DEFAULT_BROKER, "unlimited"));
        }
        for id in in_log.into_iter().filter(|id| id.0 > last_id.max(BrokerId::DEFAULT.0)) {
            let name = format!("recovered-{}", id.0);
            tracing::warn!(
                "the log holds a broker that directory.redb does not know, so that file has been lost or replaced. \
                 Its sessions and messages are kept as the suspended broker {name}, without credentials"
            );
            missing.push(BrokerRow { suspended: true, ..BrokerRow::new(id, &name, "unlimited") });
        }
        if let Some(newest) = missing.last() {
            let server = ServerRow { last_broker_id: newest.id.0, ..*self.server() };
            self.metadata.commit(missing.iter().map(BrokerRow::put).chain([server.put()]))?;
            self.apply(|state| state.set_server(server));
        }
        Ok(missing)
    }

    /// `key` is of a row that refers to the broker.
    fn check_broker_exists(&self, broker: BrokerId, key: String) -> Result<()> {
        match self.brokers().by_id(broker) {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::Unreadable { key, why: "its broker is missing".into() }),
        }
    }

    fn warn_about_listeners(&self) {
        let listeners = &self.hosting().listeners;
        for name in BTreeSet::from_iter(listeners.iter().flat_map(|listener| &listener.broker)) {
            if !self.brokers().contains(name) {
                tracing::warn!(
                    "a listener refuses all clients until its broker exists: weirmq broker create {name}"
                );
            }
        }
        for listener in listeners {
            if let (Some(broker), Some(role)) = (&listener.anonymous, &listener.logins.anonymous_role)
                && self.brokers().get(broker).is_ok_and(|entry| self.roles().get(entry.id(), role).is_err())
            {
                tracing::warn!(
                    "anonymous clients may do nothing until their role exists: weirmq role set {role}"
                );
            }
        }
        for name in BTreeSet::from_iter(listeners.iter().flat_map(|listener| &listener.anonymous)) {
            match self.brokers().get(name) {
                Err(_) => tracing::warn!(
                    "a listener refuses anonymous clients until its broker exists: weirmq broker create {name}"
                ),
                Ok(entry) if name != DEFAULT_BROKER && entry.plan() == "unlimited" => tracing::warn!(
                    "anonymous clients have no limits in the broker {name}. To set some: weirmq broker update {name} --plan sandbox"
                ),
                Ok(entry) if let Some(owner) = &entry.row().owner => {
                    tracing::warn!("anonymous clients join the broker {name}, which the account {owner} owns")
                }
                Ok(_) => {}
            }
        }
    }
}

//! Making, changing and deleting brokers.

use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId};
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::metadata::partition_of;
use crate::meter::Meter;
use crate::names::{DEFAULT_BROKER, OPERATOR, check_name};
use crate::rows::{self, AccountRow, BrokerRow, KeyPurpose, KeyRow, Period, ServerRow};
use crate::state::BrokerEntry;
use crate::timestamp::Timestamp;

impl RegistryWriter<'_> {
    /// Makes a broker for the operator, whatever its owner's limits.
    pub fn create_broker(
        &mut self,
        name: &str,
        plan: Option<&str>,
        owner: Option<&str>,
    ) -> Result<&BrokerEntry> {
        let owner = owner.map(|owner| self.accounts().get(owner).cloned()).transpose()?;
        self.create_broker_with_owner(name, plan, owner)
    }

    /// Makes a broker that an account has asked for, and so within that account's limits.
    pub fn create_own_broker(
        &mut self,
        account: &str,
        name: &str,
        plan: Option<&str>,
    ) -> Result<&BrokerEntry> {
        let row = self.accounts().get(account)?;
        if !self.is_free_for_accounts(name) {
            return Err(name_taken());
        }
        let plans = self.hosting().plans_of(row);
        if plans.is_empty() {
            let fix = "this account has no plan to make a broker on; ask the operator for one";
            return Err(Error::Forbidden(fix.into()));
        }
        let limit = self.hosting().max_brokers_of(row);
        if self.brokers().owned_by(account).count() >= limit as usize {
            let fix = "delete one, or ask the operator for more";
            return Err(Error::Forbidden(format!(
                "the number of brokers of this account is limited to {limit}; {fix}"
            )));
        }
        if plan.is_some_and(|plan| !plans.iter().any(|allowed| allowed == plan)) {
            let plans = plans.join(", ");
            return Err(Error::Forbidden(format!("this account may choose only from the plans {plans}")));
        }
        self.create_broker(name, plan, Some(account))
    }

    /// The owner's row is written with the broker's, so it may be a new one.
    pub(super) fn create_broker_with_owner(
        &mut self,
        name: &str,
        plan: Option<&str>,
        mut owner: Option<AccountRow>,
    ) -> Result<&BrokerEntry> {
        let plan = plan.map_or_else(|| self.default_plan(name, owner.as_ref()), String::from);
        check_name(name).map_err(|fix| Error::invalid("name", fix))?;
        self.hosting().check_plan_name("plan", &plan)?;
        if self.brokers().contains(name) {
            return Err(name_taken());
        }
        let server = ServerRow { last_broker_id: self.server().last_broker_id + 1, ..*self.server() };
        let row = BrokerRow {
            id: BrokerId(server.last_broker_id),
            name: name.into(),
            plan,
            suspended: false,
            created_at: Timestamp::now(),
            owner: owner.as_ref().map(|owner| owner.name.clone()),
        };
        let mut changes = vec![row.put(), server.put()];
        if let Some(owner) = &mut owner {
            // Otherwise deleting a broker and making it again would reset its monthly traffic.
            owner.carried.retain(|month| month.start == row.created_at.start_of_month());
            owner.carried.sort_by_key(|month| month.bytes_in + month.bytes_out);
            if let Some(month) = owner.carried.pop() {
                changes.push(rows::put(Period::Month.key(row.id, month.start), &month));
            }
            changes.push(rows::put(owner.key(), owner));
        }
        self.metadata.commit(changes)?;
        self.apply(|state| {
            state.set_server(server);
            if let Some(owner) = owner {
                state.set_account(owner);
            }
        });
        self.start_broker(row)?;
        self.brokers().get(name)
    }

    pub fn update_broker(
        &mut self,
        name: &str,
        plan: Option<&str>,
        suspended: Option<bool>,
    ) -> Result<&BrokerEntry> {
        let mut row = self.brokers().get(name)?.row().clone();
        if let Some(plan) = plan {
            self.hosting().check_plan_name("plan", plan)?;
            if name == DEFAULT_BROKER && self.hosting().default_plan.is_some() {
                let message = "[default_broker] in the configuration sets this plan; change it there";
                return Err(Error::conflict("plan", message));
            }
            row.plan = plan.into();
        }
        row.suspended = suspended.unwrap_or(row.suspended);
        self.metadata.commit([row.put()])?;
        self.apply(|state| state.update_broker(row));
        self.brokers().get(name)
    }

    /// Its shards go on to free what they hold. Its owner's row keeps what it has used this month.
    pub fn delete_broker(&mut self, name: &str) -> Result<Arc<Broker>> {
        let entry = self.brokers().get(name)?;
        if name == DEFAULT_BROKER {
            return Err(Error::conflict(None, "the broker default cannot be deleted, only suspended"));
        }
        let broker = Arc::clone(entry.broker());
        let mut owner =
            entry.row().owner.as_ref().map(|owner| self.accounts().get(owner).cloned()).transpose()?;
        let kinds = [rows::BROKERS, rows::CREDENTIALS, rows::BANS, rows::USAGE];
        let ranges = kinds.map(|kind| rows::range_under(&rows::prefix(kind, broker.id())));
        let mut changes = Vec::from(ranges.map(MetadataChange::DeleteRange));
        let mut token_holders = vec![OPERATOR.to_owned()];
        if let Some(owner) = &mut owner {
            owner.carried.push(self.present_usage(name, Period::Month, Timestamp::now())?);
            changes.push(rows::put(owner.key(), owner));
            token_holders.push(owner.name.clone());
        }
        // A token for it must not reach a later broker of the same name.
        let is_its_token = |key: &KeyRow| matches!(&key.purpose, KeyPurpose::Token { broker: Some(scope), .. } if scope == name);
        for holder in &token_holders {
            changes.extend(self.key_deletions(holder, is_its_token));
        }
        self.metadata.commit(changes)?;
        self.own.meters.remove(broker.id());
        self.apply(|state| {
            for holder in &token_holders {
                state.remove_keys(holder, is_its_token);
            }
            if let Some(owner) = owner {
                state.set_account(owner);
            }
            state.remove_broker(broker.id());
        });
        Ok(broker)
    }

    /// Starts to serve a broker that is in the metadata store.
    pub(super) fn start_broker(&mut self, row: BrokerRow) -> Result<()> {
        let partition = &self.own.partitions[partition_of(row.id, self.own.partitions.len())];
        let entry = self.prepare_broker(row, partition);
        let meter = Meter::open(self.metadata, entry.broker(), Timestamp::now())?;
        self.own.meters.insert(meter);
        self.apply(|state| state.add_broker(entry));
        Ok(())
    }

    /// Whether an account may give a broker this name.
    pub(super) fn is_free_for_accounts(&self, name: &str) -> bool {
        !(self.brokers().contains(name) || self.hosting().is_public(name) || name.starts_with("recovered-"))
    }

    /// For a new broker for which none has been asked.
    fn default_plan(&self, broker: &str, owner: Option<&AccountRow>) -> String {
        match owner {
            Some(owner) => {
                self.hosting().plans_of(owner).into_iter().next().unwrap_or_else(|| "serverless".into())
            }
            None if self.hosting().is_public(broker) => "sandbox".into(),
            None => "unlimited".into(),
        }
    }
}

fn name_taken() -> Error {
    Error::conflict("name", "a broker with this name exists")
}

//! Making, changing and deleting brokers.

use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId, BrokerState, Plan, Policy};
use weirmq_store::MetadataChange;

use super::rows::{self, AccountRow, BrokerRow, KeyRow, Period, Purpose, ServerRow};
use super::start::{admits_anonymous, plan_name};
use super::usage::Meter;
use super::{Account, Books, Hosted, hosted_mut};
use crate::cluster::partition_of;
use crate::error::{Error, Result};
use crate::timestamp::Timestamp;
use crate::{DEFAULT_BROKER, OPERATOR, SANDBOX_BROKER, check_name};

impl Books {
    /// Without a plan it has its owner's first. The operator's own is unlimited, unless strangers will be
    /// let into it.
    pub fn create_broker(&mut self, name: &str, plan: Option<&str>, owner: Option<&str>) -> Result<&Hosted> {
        let owner = owner.map(|name| Ok::<_, Error>(self.account(name)?.row.clone())).transpose()?;
        self.create_broker_for(name, plan, owner)
    }

    /// The owner's row is written with the broker's, so it may be a new one.
    pub(super) fn create_broker_for(
        &mut self,
        name: &str,
        plan: Option<&str>,
        mut owner: Option<AccountRow>,
    ) -> Result<&Hosted> {
        let usual = match &owner {
            Some(owner) => self.plans_of(owner).into_iter().next().unwrap_or_else(|| "serverless".into()),
            None => if self.is_public(name) { "sandbox" } else { "unlimited" }.into(),
        };
        let plan = plan.unwrap_or(&usual);
        check_name(name).map_err(|cure| Error::invalid("name", cure))?;
        self.check_plan_name("plan", plan)?;
        if self.brokers.contains_key(name) {
            return Err(name_taken());
        }
        let server = ServerRow { last_broker_id: self.server.last_broker_id + 1, ..self.server };
        let (id, now) = (BrokerId(server.last_broker_id), Timestamp::now());
        let row = BrokerRow {
            id,
            name: name.into(),
            plan: plan.into(),
            suspended: false,
            created_at: now,
            owner: owner.as_ref().map(|owner| owner.name.clone()),
        };
        let mut changes = vec![row.put(), rows::put(rows::SERVER_KEY.into(), &server)];
        if let Some(owner) = &mut owner {
            owner.carried.retain(|month| month.start == now.start_of_month());
            owner.carried.sort_by_key(|month| month.bytes_in + month.bytes_out);
            changes.extend(
                owner.carried.pop().map(|month| rows::put(Period::Month.key(id, month.start), &month)),
            );
            changes.push(rows::put(owner.key(), owner));
        }
        self.directory.commit(changes)?;
        self.server = server;
        owner.into_iter().for_each(|owner| self.install_account(owner));
        self.host_broker(row)?;
        self.route_anonymous();
        self.hosted(name)
    }

    /// Whether anonymous clients are, or are likely to be, sent to a broker of this name.
    pub(super) fn is_public(&self, name: &str) -> bool {
        name == SANDBOX_BROKER || self.hosting.anonymous.iter().flatten().any(|open| open == name)
    }

    pub fn change_broker(
        &mut self,
        name: &str,
        plan: Option<&str>,
        suspended: Option<bool>,
    ) -> Result<&Hosted> {
        let mut row = self.hosted(name)?.row.clone();
        if let Some(plan) = plan {
            self.check_plan_name("plan", plan)?;
            if name == DEFAULT_BROKER && self.hosting.default_plan.is_some() {
                return Err(Error::conflict(
                    "plan",
                    "[default_broker] in the configuration sets this plan; change it there",
                ));
            }
            row.plan = plan.into();
        }
        row.suspended = suspended.unwrap_or(row.suspended);
        self.directory.commit([row.put()])?;
        hosted_mut(&mut self.brokers, name)?.row = row;
        self.enforce(name)
    }

    /// Brings a broker's policy into line with its row and its owner's.
    pub(super) fn enforce(&mut self, name: &str) -> Result<&Hosted> {
        let (plan, is_suspended) = self.terms_of(&self.hosted(name)?.row);
        let hosted = hosted_mut(&mut self.brokers, name)?;
        (hosted.plan, hosted.is_suspended) = (plan_name(&hosted.row, &self.hosting).into(), is_suspended);
        hosted.broker.change_policy(|policy| (policy.plan, policy.state) = (plan, state(is_suspended)));
        Ok(hosted)
    }

    /// Its shards go on to free what they hold. Its owner keeps what it has used this month.
    pub fn delete_broker(&mut self, name: &str) -> Result<Arc<Broker>> {
        let BrokerRow { id, owner, .. } = self.hosted(name)?.row.clone();
        if name == DEFAULT_BROKER {
            return Err(Error::conflict(None, "the broker default cannot be deleted, only suspended"));
        }
        let mut owner = owner.map(|name| Ok::<_, Error>(self.account(&name)?.row.clone())).transpose()?;
        if let Some(owner) = &mut owner {
            owner.carried.push(self.present_usage(name, Period::Month, Timestamp::now())?);
        }
        let kinds = [rows::BROKERS, rows::CREDENTIALS, rows::BANS, rows::USAGE];
        let mut changes =
            Vec::from(kinds.map(|kind| MetadataChange::DeleteRange(rows::under(&rows::prefix(kind, id)))));
        changes.extend(owner.iter().map(|owner| rows::put(owner.key(), owner)));
        // A token for it must not reach a later broker of the same name.
        let is_for_it = |key: &KeyRow| matches!(&key.purpose, Purpose::Token { broker: Some(broker), .. } if broker == name);
        let holders = Vec::from_iter(owner.iter().map(|owner| owner.name.clone()).chain([OPERATOR.into()]));
        changes.extend(holders.iter().flat_map(|holder| self.key_deletions(holder, is_for_it)));
        self.directory.commit(changes)?;
        holders.iter().for_each(|holder| _ = self.forget_keys(holder, is_for_it));
        owner.into_iter().for_each(|owner| self.install_account(owner));
        Ok(self.forget_broker(name))
    }

    pub(super) fn forget_broker(&mut self, name: &str) -> Arc<Broker> {
        let hosted = self.brokers.remove(name).expect("the caller has found it");
        self.owner_mut(&hosted.row).map(|owner| owner.brokers.remove(name));
        hosted.broker.change_policy(|policy| policy.state = BrokerState::Deleted);
        hosted.credentials.values().for_each(|login| self.logins.write().remove(&login.row));
        self.logins.write().remove_broker(name);
        self.retired.0 = [self.retired.0, hosted.broker.totals()].into_iter().sum();
        self.retired.1.add(&hosted.broker.disconnect_counts());
        self.expiries.retain(|(_, expiring)| expiring.broker() != Some(name));
        self.route_anonymous();
        hosted.broker
    }

    /// Starts to serve a broker that is in the directory.
    pub(super) fn host_broker(&mut self, row: BrokerRow) -> Result<()> {
        let plan = plan_name(&row, &self.hosting).to_owned();
        let (limits, is_suspended) = self.terms_of(&row);
        let mut policy = Policy::new(limits);
        (policy.state, policy.admits_anonymous) =
            (state(is_suspended), admits_anonymous(&row, &self.hosting));
        policy.server_bans = Arc::clone(&self.logins.read().server_bans);
        let broker = Broker::new(&self.hosts[partition_of(row.id, self.hosts.len())], row.id, policy);
        let meter = Meter::open(&self.directory, &broker, Timestamp::now())?;
        self.logins.write().add_broker(&row.name, &broker);
        self.owner_mut(&row).map(|owner| owner.brokers.insert(row.name.clone()));
        let (credentials, usernames, bans) = Default::default();
        self.brokers.insert(
            row.name.clone(),
            Hosted { row, plan, is_suspended, broker, credentials, usernames, bans, meter },
        );
        Ok(())
    }

    fn owner_mut(&mut self, row: &BrokerRow) -> Option<&mut Account> {
        self.accounts.get_mut(row.owner.as_ref()?)
    }

    /// Its plan, and whether it is suspended. Another node may have put it on a plan that this one lacks.
    fn terms_of(&self, row: &BrokerRow) -> (Plan, bool) {
        let (broker, name) = (&row.name, plan_name(row, &self.hosting));
        let Some(plan) = self.hosting.plans.get(name) else {
            tracing::error!(
                "the broker {broker} is suspended whenever this node runs it. Add [plans.{name}] here, and reload"
            );
            return (Plan::UNLIMITED, true);
        };
        (plan.clone(), self.is_suspended(row))
    }

    fn is_suspended(&self, row: &BrokerRow) -> bool {
        row.suspended
            || row
                .owner
                .as_ref()
                .and_then(|name| self.accounts.get(name))
                .is_some_and(|owner| owner.row.suspended)
    }

    pub(super) fn check_plan_name(&self, field: &str, plan: &str) -> Result<()> {
        if self.hosting.plans.contains_key(plan) {
            return Ok(());
        }
        let names: Vec<_> = self.hosting.plans.keys().map(String::as_str).collect();
        Err(Error::invalid(field, format_args!("there is no such plan; choose from {}", names.join(", "))))
    }
}

pub(super) fn name_taken() -> Error {
    Error::conflict("name", "a broker with this name exists")
}

fn state(is_suspended: bool) -> BrokerState {
    if is_suspended { BrokerState::Suspended } else { BrokerState::Open }
}

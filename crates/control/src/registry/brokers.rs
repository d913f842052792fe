//! Making, changing and deleting brokers.

use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId, Policy, State};
use weirmq_store::Change;

use super::rows::{self, BrokerRow, ServerRow};
use super::start::{admits_anonymous, plan_name};
use super::usage::Meter;
use super::{Books, Hosted, hosted_mut};
use crate::error::{Error, Result};
use crate::moment::Moment;
use crate::{DEFAULT_BROKER, SANDBOX_BROKER, check_name};

impl Books {
    /// Without a plan it is unlimited, unless strangers will be let into it.
    pub fn create_broker(&mut self, name: &str, plan: Option<&str>) -> Result<&Hosted> {
        let is_public =
            name == SANDBOX_BROKER || self.hosting.anonymous.iter().flatten().any(|open| open == name);
        let plan = plan.unwrap_or(if is_public { "sandbox" } else { "unlimited" });
        check_name(name).map_err(|cure| Error::invalid("name", cure))?;
        self.check_plan_name(plan)?;
        if self.brokers.contains_key(name) {
            return Err(Error::conflict("name", "a broker with this name exists"));
        }
        let server = ServerRow { last_broker_id: self.server.last_broker_id + 1, ..self.server };
        let id = BrokerId(server.last_broker_id);
        let row = BrokerRow {
            id,
            name: name.into(),
            plan: plan.into(),
            suspended: false,
            created_at: Moment::now(),
        };
        self.directory.commit([row.put(), rows::put(rows::SERVER_KEY.into(), &server)])?;
        self.server = server;
        self.host_broker(row)?;
        self.route_anonymous();
        self.hosted(name)
    }

    pub fn change_broker(
        &mut self,
        name: &str,
        plan: Option<&str>,
        suspended: Option<bool>,
    ) -> Result<&Hosted> {
        let mut row = self.hosted(name)?.row.clone();
        if let Some(plan) = plan {
            self.check_plan_name(plan)?;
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
        let hosted = hosted_mut(&mut self.brokers, name)?;
        (hosted.plan, hosted.row) = (plan_name(&row, &self.hosting).into(), row);
        let plan = self.hosting.plans[&hosted.plan].clone();
        hosted.broker.change_policy(|policy| (policy.plan, policy.state) = (plan, state(&hosted.row)));
        Ok(hosted)
    }

    /// Its shards go on to free what they hold.
    pub fn delete_broker(&mut self, name: &str) -> Result<Arc<Broker>> {
        let id = self.hosted(name)?.row.id;
        if name == DEFAULT_BROKER {
            return Err(Error::conflict(None, "the broker default cannot be deleted, only suspended"));
        }
        let kinds = [rows::BROKERS, rows::CREDENTIALS, rows::BANS, rows::USAGE];
        self.directory.commit(kinds.map(|kind| Change::DeleteRange(rows::under(&rows::prefix(kind, id)))))?;
        let hosted = self.brokers.remove(name).expect("it has just been found");
        hosted.broker.change_policy(|policy| policy.state = State::Deleted);
        hosted.credentials.values().for_each(|login| self.logins.write().remove(&login.row));
        self.logins.write().brokers.remove(name);
        self.retired.0 = [self.retired.0, hosted.broker.totals()].into_iter().sum();
        self.retired.1.add(&hosted.broker.partings());
        self.expiries.retain(|(_, expiring)| expiring.broker() != Some(name));
        self.route_anonymous();
        Ok(hosted.broker)
    }

    /// Starts to serve a broker that is in the directory, and whose plan exists.
    pub(super) fn host_broker(&mut self, row: BrokerRow) -> Result<()> {
        let plan = plan_name(&row, &self.hosting).to_owned();
        let mut policy = Policy::new(self.hosting.plans[&plan].clone());
        (policy.state, policy.admits_anonymous) = (state(&row), admits_anonymous(&row, &self.hosting));
        policy.server_bans = Arc::clone(&self.logins.read().server_bans);
        let broker = Broker::new(&self.host, row.id, policy);
        let meter = Meter::open(&self.directory, &broker, Moment::now())?;
        self.logins.write().brokers.insert(row.name.clone(), Arc::clone(&broker));
        let (credentials, usernames, bans) = Default::default();
        self.brokers
            .insert(row.name.clone(), Hosted { row, plan, broker, credentials, usernames, bans, meter });
        Ok(())
    }

    fn check_plan_name(&self, plan: &str) -> Result<()> {
        if self.hosting.plans.contains_key(plan) {
            return Ok(());
        }
        let names: Vec<_> = self.hosting.plans.keys().map(String::as_str).collect();
        Err(Error::invalid("plan", format_args!("there is no such plan; choose from {}", names.join(", "))))
    }
}

fn state(row: &BrokerRow) -> State {
    if row.suspended { State::Suspended } else { State::Open }
}

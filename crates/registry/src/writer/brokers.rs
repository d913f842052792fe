//! Making, changing and deleting brokers.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId};
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use super::edits::{Edit, Row};
use crate::error::{Error, Result};
use crate::metadata::partition_of;
use crate::meter::Meter;
use crate::names::{DEFAULT_BROKER, OPERATOR, check_name};
use crate::rows::{self, AccountRow, BrokerRow, DeletedBrokerRow, KeyRow, Period, PeriodRow, ServerRow};
use crate::state::{BrokerEntry, RegistryState};
use crate::timestamp::Timestamp;

/// What the operator can change of a broker. `None` leaves a field as it is.
pub struct BrokerUpdate {
    pub plan: Option<String>,
    pub suspended: Option<bool>,
    /// The former owner loses all access.
    pub owner: Option<String>,
}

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
        self.commit_new_broker(|new| new.add_own(account, name, plan))
    }

    /// The owner's row is written with the broker's, so it may be a new one.
    pub(super) fn create_broker_with_owner(
        &mut self,
        name: &str,
        plan: Option<&str>,
        owner: Option<AccountRow>,
    ) -> Result<&BrokerEntry> {
        self.commit_new_broker(|new| new.add(name, plan, owner))
    }

    fn commit_new_broker(
        &mut self,
        add: impl FnOnce(&mut NewBrokers) -> Result<BrokerRow>,
    ) -> Result<&BrokerEntry> {
        let mut new = NewBrokers::new(self);
        let row = add(&mut new)?;
        let id = row.id;
        let mut edits = new.finish();
        edits.push(Edit::put(Row::Broker(row)));
        self.commit(edits)?;
        self.brokers().by_id(id)
    }

    pub(super) fn with_plan(&self, row: &BrokerRow, plan: &str) -> Result<BrokerRow> {
        self.hosting().check_plan_name("plan", plan)?;
        if row.name == DEFAULT_BROKER && self.hosting().default_plan.is_some() {
            let message = "[default_broker] in the configuration sets this plan; change it there";
            return Err(Error::conflict("plan", message));
        }
        Ok(BrokerRow { plan: plan.into(), ..row.clone() })
    }

    pub fn update_broker(&mut self, name: &str, update: BrokerUpdate) -> Result<()> {
        let mut row = self.brokers().get(name)?.row().clone();
        if let Some(plan) = &update.plan {
            row = self.with_plan(&row, plan)?;
        }
        if let Some(owner) = &update.owner {
            if name == DEFAULT_BROKER && owner != OPERATOR {
                return Err(Error::conflict(
                    "owner",
                    "the broker default is the operator's; give it members",
                ));
            }
            row = self.with_owner(row, owner)?;
        }
        row.suspended = update.suspended.unwrap_or(row.suspended);
        self.commit_team(row)
    }

    /// Its shards go on to free what they hold. Its usage stays, and this month's also counts against its owner's
    /// next broker.
    pub fn delete_broker(&mut self, name: &str) -> Result<Arc<Broker>> {
        let entry = self.brokers().get(name)?;
        if name == DEFAULT_BROKER {
            return Err(Error::conflict(None, "the broker default cannot be deleted, only suspended"));
        }
        let broker = Arc::clone(entry.broker());
        let row = entry.row().clone();
        let mut owner = row.owner.as_ref().map(|owner| self.accounts().get(owner).cloned()).transpose()?;
        let kinds = [
            rows::BROKERS,
            rows::ROLES,
            rows::AUTHENTICATORS,
            rows::CONNECTORS,
            rows::CREDENTIALS,
            rows::BANS,
        ];
        let ranges = kinds.map(|kind| rows::range_under(&rows::prefix(kind, broker.id())));
        let mut changes = Vec::from(ranges.map(MetadataChange::DeleteRange));
        let now = Timestamp::now();
        changes.extend(self.usage_upgrades(&row)?.iter().flat_map(|edit| &edit.new).map(Row::put));
        let meter = self.own.meters.get_mut(row.id);
        let month = meter.present(self.metadata, Period::Month, now)?;
        changes.extend(meter.unsaved_changes());
        if let Some(owner) = &mut owner {
            owner.carried.push(month.total);
            changes.push(rows::put(owner.key(), owner));
        }
        let owners = row.former_owners.iter().chain(&row.owner).cloned().collect();
        let deleted = DeletedBrokerRow { id: row.id, name: name.into(), owners, deleted_at: now };
        changes.push(rows::put(deleted.key(), &deleted));
        // A token for it must not reach a later broker of the same name.
        let is_its_token = |key: &KeyRow| key.is_token_for(name);
        let token_holders = Vec::from_iter(row.members.into_keys().chain(row.owner).chain([OPERATOR.into()]));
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
        let terms = self.terms_of(&row);
        let entry = self.prepare_broker(row, partition);
        let meter = Meter::open(self.metadata, entry.broker(), terms, entry.row().created_at)?;
        self.own.meters.insert(meter);
        self.apply(|state| state.add_broker(entry));
        Ok(())
    }
}

/// Brokers that are to be made in one commit.
pub(super) struct NewBrokers<'a> {
    state: &'a RegistryState,
    server: ServerRow,
    /// By name, each with the number of its new brokers.
    owners: BTreeMap<String, (AccountRow, usize)>,
    first_months: Vec<Row>,
}

impl<'a> NewBrokers<'a> {
    pub fn new(state: &'a RegistryState) -> Self {
        Self { state, server: state.server().clone(), owners: BTreeMap::new(), first_months: Vec::new() }
    }

    /// Adds one that an account has asked for, and so within that account's limits.
    pub fn add_own(&mut self, account: &str, name: &str, plan: Option<&str>) -> Result<BrokerRow> {
        let hosting = self.state.hosting();
        let row = self.state.accounts().get(account)?;
        if !is_free_for_accounts(self.state, name) {
            return Err(name_taken());
        }
        let plans = hosting.plans_of(row);
        if plans.is_empty() {
            let fix = "this account has no plan to make a broker on; ask the operator for one";
            return Err(Error::Forbidden(fix.into()));
        }
        let limit = hosting.max_brokers_of(row);
        let added = self.owners.get(account).map_or(0, |(_, count)| *count);
        if self.state.brokers().owned_by(account).count() + added >= limit as usize {
            let fix = "delete one, or ask the operator for more";
            return Err(Error::Forbidden(format!(
                "the number of brokers of this account is limited to {limit}; {fix}"
            )));
        }
        if plan.is_some_and(|plan| !plans.iter().any(|allowed| allowed == plan)) {
            let plans = plans.join(", ");
            return Err(Error::Forbidden(format!("this account may choose only from the plans {plans}")));
        }
        self.add(name, plan, Some(row.clone()))
    }

    /// Adds one whatever its owner's limits. The caller commits the row that it gets.
    pub fn add(&mut self, name: &str, plan: Option<&str>, owner: Option<AccountRow>) -> Result<BrokerRow> {
        let plan = plan.map_or_else(|| self.default_plan(name, owner.as_ref()), String::from);
        check_name(name).map_err(|fix| Error::invalid("name", fix))?;
        self.state.hosting().check_plan_name("plan", &plan)?;
        if self.state.brokers().contains(name) {
            return Err(name_taken());
        }
        self.server.last_broker_id += 1;
        let row = BrokerRow {
            owner: owner.as_ref().map(|owner| owner.name.clone()),
            ..BrokerRow::new(BrokerId(self.server.last_broker_id), name, &plan)
        };
        if let Some(owner) = owner {
            let (owner, count) = self.owners.entry(owner.name.clone()).or_insert((owner, 0));
            *count += 1;
            // Otherwise deleting a broker and making it again would reset its monthly traffic.
            owner.carried.retain(|month| month.start == row.created_at.start_of_month());
            owner.carried.sort_by_key(|month| month.traffic());
            if let Some(month) = owner.carried.pop() {
                let key = Period::Month.key(row.id, month.start);
                self.first_months.push(Row::Usage(key, PeriodRow::starting_from(month)));
            }
        }
        Ok(row)
    }

    /// The edits that go with the brokers' own rows.
    pub fn finish(self) -> Vec<Edit> {
        if self.server.last_broker_id == self.state.server().last_broker_id {
            return Vec::new();
        }
        let owners = self.owners.into_values().map(|(owner, _)| Row::Account(owner));
        [Row::Server(self.server)].into_iter().chain(owners).chain(self.first_months).map(Edit::put).collect()
    }

    /// For a new broker for which none has been asked.
    fn default_plan(&self, broker: &str, owner: Option<&AccountRow>) -> String {
        let hosting = self.state.hosting();
        match owner {
            Some(owner) => hosting.plans_of(owner).into_iter().next().unwrap_or_else(|| "serverless".into()),
            None if hosting.is_public(broker) => "sandbox".into(),
            None => "unlimited".into(),
        }
    }
}

/// Whether an account may give a broker this name. One that a listener names would get that listener's clients.
pub(super) fn is_free_for_accounts(state: &RegistryState, name: &str) -> bool {
    let hosting = state.hosting();
    !(state.brokers().contains(name)
        || hosting.is_public(name)
        || hosting.has_own_listener(name)
        || name.starts_with("recovered-"))
}

fn name_taken() -> Error {
    Error::conflict("name", "a broker with this name exists")
}

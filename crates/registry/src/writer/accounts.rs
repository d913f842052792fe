//! Making, changing and deleting accounts.

use std::sync::Arc;

use weirmq_engine::Broker;
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use super::brokers::is_free_for_accounts;
use crate::error::{Error, Result};
use crate::names::OPERATOR;
use crate::rows::{self, AccountRow, KeyPurpose, KeyRow};
use crate::secrets::{HashedPassword, random_text};

/// How much of an account's name goes into the name of its first broker.
const BROKER_STEM_CHARS: usize = 24;

/// What the operator can change of an account. `None` leaves a field as it is.
#[derive(Default)]
pub struct AccountUpdate {
    pub suspended: Option<bool>,
    pub max_brokers: Option<Option<u32>>,
    pub plans: Option<Option<Vec<String>>>,
}

impl RegistryWriter<'_> {
    /// Makes an account that has no password and no broker.
    pub fn create_account(&mut self, name: &str, update: AccountUpdate) -> Result<()> {
        self.accounts().check_name_is_free(name)?;
        let row = self.updated_account(AccountRow::new(name, None), update)?;
        self.save_account(row, |_| false)
    }

    /// Makes an account and, if it may have one, its first broker: both or neither. Gives the broker's name.
    pub fn sign_up(&mut self, name: &str, password: HashedPassword) -> Result<Option<String>> {
        self.accounts().check_name_is_free(name)?;
        let row = AccountRow::new(name, Some(password));
        if self.hosting().max_brokers_of(&row) == 0 || self.hosting().plans_of(&row).is_empty() {
            self.save_account(row, |_| false)?;
            return Ok(None);
        }
        let start = name.split('@').next().unwrap_or_default().chars().take(BROKER_STEM_CHARS);
        let stem: String = start.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let mut broker = stem.clone();
        while !is_free_for_accounts(self, &broker) {
            broker = format!("{}-{}", stem.replace("recovered", "broker"), random_text(5));
        }
        self.create_broker_with_owner(&broker, None, Some(row))?;
        Ok(Some(broker))
    }

    /// Gives its brokers, whose shards go on to end their connections if it is suspended.
    pub fn update_account(&mut self, name: &str, update: AccountUpdate) -> Result<Vec<Arc<Broker>>> {
        let row = self.updated_account(self.tenant(name)?.clone(), update)?;
        let is_suspended = row.suspended;
        self.commit_account(&row, |_| is_suspended)?;
        self.apply(|state| {
            state.remove_keys(name, |_| is_suspended);
            state.set_account(row);
            state.update_brokers_of(name);
        });
        Ok(self.brokers().owned_by(name).map(|entry| Arc::clone(entry.broker())).collect())
    }

    /// Ends its sign-ins and links. Without a new password, its tokens end too.
    pub fn set_password(&mut self, name: &str, password: Option<HashedPassword>) -> Result<()> {
        let is_reset = password.is_none();
        let row = AccountRow { password, ..self.accounts().get(name)?.clone() };
        self.save_account(row, |key| is_reset || !matches!(key.purpose, KeyPurpose::Token { .. }))
    }

    /// Gives its brokers. They are deleted first, so that a crash leaves none without its owner.
    pub fn delete_account(&mut self, name: &str) -> Result<Vec<Arc<Broker>>> {
        let deletion = MetadataChange::Delete(self.tenant(name)?.key());
        let owned = Vec::from_iter(self.brokers().owned_by(name).map(|entry| entry.row().name.clone()));
        let brokers = owned.iter().map(|broker| self.delete_broker(broker)).collect::<Result<_>>()?;
        let mut changes = self.key_deletions(name, |_| true);
        changes.push(deletion);
        self.metadata.commit(changes)?;
        self.apply(|state| state.remove_account(name));
        Ok(brokers)
    }

    /// The keys that `ends` picks end in the same commit.
    fn save_account(&mut self, row: AccountRow, ends: impl Fn(&KeyRow) -> bool) -> Result<()> {
        self.commit_account(&row, &ends)?;
        self.apply(|state| {
            state.remove_keys(&row.name, ends);
            state.set_account(row);
        });
        Ok(())
    }

    fn commit_account(&self, row: &AccountRow, ends: impl Fn(&KeyRow) -> bool) -> Result<()> {
        let mut changes = self.key_deletions(&row.name, ends);
        changes.push(rows::put(row.key(), row));
        self.metadata.commit(changes)
    }

    /// Any account but the operator's.
    fn tenant(&self, name: &str) -> Result<&AccountRow> {
        if name == OPERATOR {
            return Err(Error::conflict(
                None,
                "the operator's account cannot be limited, suspended or deleted",
            ));
        }
        self.accounts().get(name)
    }

    fn updated_account(&self, old: AccountRow, update: AccountUpdate) -> Result<AccountRow> {
        if let Some(Some(plans)) = &update.plans {
            for plan in plans {
                self.hosting().check_plan_name("plans", plan)?;
            }
        }
        Ok(AccountRow {
            suspended: update.suspended.unwrap_or(old.suspended),
            max_brokers: update.max_brokers.unwrap_or(old.max_brokers),
            plans: update.plans.unwrap_or(old.plans),
            ..old
        })
    }
}

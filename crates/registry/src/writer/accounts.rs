//! Making, changing and deleting accounts.

use std::sync::Arc;

use weirmq_engine::Broker;
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use super::brokers::is_free_for_accounts;
use super::edits::{Edit, Row};
use crate::error::{Error, Result};
use crate::names::OPERATOR;
use crate::rows::{self, AccountRow, KeyPurpose, KeyRow, SsoIdentity};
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
    pub fn sign_up(&mut self, row: AccountRow) -> Result<Option<String>> {
        let name = row.name.clone();
        self.accounts().check_name_is_free(&name)?;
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

    /// Makes an account as a member of the broker to which it is invited.
    pub fn sign_up_invited(&mut self, row: AccountRow, invitation: &str) -> Result<()> {
        self.accounts().check_name_is_free(&row.name)?;
        let broker = self.row_after_accepting(invitation, &row.name)?;
        self.commit(vec![Edit::put(Row::Account(row)), Edit::put(Row::Broker(broker))])
    }

    /// Gives its brokers, whose shards go on to end their connections if it is suspended.
    pub fn update_account(&mut self, name: &str, update: AccountUpdate) -> Result<Vec<Arc<Broker>>> {
        let row = self.updated_account(self.tenant(name)?.clone(), update)?;
        let is_suspended = row.suspended;
        let mut brokers = if is_suspended { self.end_access_as_member(name, false)? } else { Vec::new() };
        self.commit_account(&row, |_| is_suspended)?;
        self.apply(|state| {
            state.remove_keys(name, |_| is_suspended);
            state.set_account(row);
            state.update_brokers_of(name);
        });
        brokers.extend(self.brokers().owned_by(name).map(|entry| Arc::clone(entry.broker())));
        Ok(brokers)
    }

    /// Ends all its keys but its tokens.
    pub fn set_password(&mut self, name: &str, password: HashedPassword) -> Result<()> {
        let row = AccountRow { password: Some(password), ..self.accounts().get(name)?.clone() };
        self.save_account(row, |key| !matches!(key.purpose, KeyPurpose::Token { .. }))
    }

    /// Ends every way into an account, as an intruder may have added any of them.
    pub(super) fn lock_out(&mut self, name: &str) -> Result<()> {
        let row = AccountRow { password: None, email: None, sso: None, ..self.accounts().get(name)?.clone() };
        self.save_account(row, |_| true)
    }

    /// `address` must have been verified. The links that have been mailed so far end.
    pub fn set_email(&mut self, name: &str, address: Option<String>) -> Result<()> {
        let row = AccountRow { email: address, ..self.accounts().get(name)?.clone() };
        self.save_account(row, |key| {
            matches!(key.purpose, KeyPurpose::PasswordReset | KeyPurpose::EmailVerification { .. })
        })
    }

    pub fn set_sso_identity(&mut self, name: &str, identity: Option<SsoIdentity>) -> Result<()> {
        let holder = identity.as_ref().and_then(|identity| self.accounts().with_identity(identity));
        if holder.is_some_and(|holder| holder.name != name) {
            return Err(Error::conflict(None, "this identity is connected to another account"));
        }
        let row = AccountRow { sso: identity, ..self.accounts().get(name)?.clone() };
        if row.sso.is_none() && row.password.is_none() {
            return Err(Error::conflict(None, "set a password first, or you could not sign in again"));
        }
        self.save_account(row, |key| matches!(key.purpose, KeyPurpose::SsoConnection))
    }

    /// Gives its brokers. They are deleted first, so that a crash leaves none without its owner.
    pub fn delete_account(&mut self, name: &str) -> Result<Vec<Arc<Broker>>> {
        let deletion = MetadataChange::Delete(self.tenant(name)?.key());
        let owned = Vec::from_iter(self.brokers().owned_by(name).map(|entry| entry.row().name.clone()));
        let mut brokers = self.end_access_as_member(name, true)?;
        for broker in owned {
            brokers.push(self.delete_broker(&broker)?);
        }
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

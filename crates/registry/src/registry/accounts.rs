//! Accounts, and what each may own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use weirmq_engine::Broker;
use weirmq_store::MetadataChange;

use super::brokers::name_taken;
use super::rows::{self, AccountRow, KeyRow, Purpose};
use super::{Books, Hosted};
use crate::OPERATOR;
use crate::error::{Error, Result};
use crate::secrets::{Hashed, random_text};

/// Of a broker's name that is made from an account's.
const STEM_BYTES: usize = 24;

/// What `[accounts]` in the configuration says.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountRules {
    pub sign_up: bool,
    pub invite_code: Option<String>,
    /// `u32::MAX` is no limit.
    pub max_brokers: u32,
    /// A new broker has the first, unless another is asked for.
    pub plans: Vec<String>,
}

impl Default for AccountRules {
    fn default() -> Self {
        Self { sign_up: false, invite_code: None, max_brokers: 3, plans: vec!["serverless".into()] }
    }
}

pub struct Account {
    pub row: AccountRow,
    /// By id.
    pub keys: BTreeMap<String, Arc<KeyRow>>,
    pub brokers: BTreeSet<String>,
}

/// What the operator can change of an account.
#[derive(Default)]
pub struct AccountTerms {
    pub suspended: Option<bool>,
    pub max_brokers: Option<Option<u32>>,
    pub plans: Option<Option<Vec<String>>>,
}

impl Books {
    pub fn account(&self, name: &str) -> Result<&Account> {
        self.accounts.get(name).ok_or(Error::NotFound("account"))
    }

    pub fn max_brokers_of(&self, account: &AccountRow) -> u32 {
        let usual = if account.name == OPERATOR { u32::MAX } else { self.hosting.accounts.max_brokers };
        account.max_brokers.unwrap_or(usual)
    }

    /// Those that it may choose from, as far as they still exist.
    pub fn plans_of(&self, account: &AccountRow) -> Vec<String> {
        if account.name == OPERATOR {
            return self.hosting.plans.keys().cloned().collect();
        }
        let named = account.plans.as_ref().unwrap_or(&self.hosting.accounts.plans);
        named.iter().filter(|plan| self.hosting.plans.contains_key(*plan)).cloned().collect()
    }

    pub fn check_account_is_new(&self, name: &str) -> Result<()> {
        match self.accounts.contains_key(name) {
            true => Err(Error::conflict("name", "an account with this name exists")),
            false => Ok(()),
        }
    }

    /// It has no password and no broker.
    pub fn create_account(&mut self, name: &str, terms: AccountTerms) -> Result<()> {
        self.check_account_is_new(name)?;
        self.save_account(self.apply(terms, AccountRow::new(name, None))?, |_| false)
    }

    /// Makes an account and, if it may have one, its first broker: both or neither.
    pub fn sign_up(&mut self, name: &str, password: Hashed) -> Result<Option<String>> {
        self.check_account_is_new(name)?;
        let row = AccountRow::new(name, Some(password));
        if self.max_brokers_of(&row) == 0 || self.plans_of(&row).is_empty() {
            return self.save_account(row, |_| false).map(|()| None);
        }
        let start = name.split('@').next().unwrap_or_default().chars().take(STEM_BYTES);
        let stem: String = start.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let mut broker = stem.clone();
        while !self.is_free(&broker) {
            broker = format!("{}-{}", stem.replace("recovered", "broker"), random_text(5));
        }
        self.create_broker_for(&broker, None, Some(row))?;
        Ok(Some(broker))
    }

    /// Makes a broker at an account's own wish, and so within its limits.
    pub fn claim_broker(&mut self, account: &str, name: &str, plan: Option<&str>) -> Result<&Hosted> {
        let Account { row, brokers, .. } = self.account(account)?;
        let (most, plans) = (self.max_brokers_of(row), self.plans_of(row));
        if !self.is_free(name) {
            return Err(name_taken());
        }
        if brokers.len() >= most as usize || plans.is_empty() {
            let most = if plans.is_empty() { 0 } else { most };
            let cure = "delete one, or ask the operator for more";
            return Err(Error::Forbidden(format!(
                "the number of brokers of this account is limited to {most}; {cure}"
            )));
        }
        if plan.is_some_and(|plan| !plans.iter().any(|allowed| allowed == plan)) {
            return Err(Error::Forbidden(format!(
                "this account may choose only from the plans {}",
                plans.join(", ")
            )));
        }
        self.create_broker(name, plan, Some(account))
    }

    /// Whether an account may give a broker this name.
    fn is_free(&self, name: &str) -> bool {
        !(self.brokers.contains_key(name) || self.is_public(name) || name.starts_with("recovered-"))
    }

    /// Gives its brokers, whose shards go on to end their connections if it is suspended.
    pub fn change_account(&mut self, name: &str, terms: AccountTerms) -> Result<Vec<Arc<Broker>>> {
        let row = self.apply(terms, self.customer(name)?.row.clone())?;
        let is_suspended = row.suspended;
        self.save_account(row, |_| is_suspended)?;
        let names = self.account(name)?.brokers.clone();
        names.iter().map(|name| Ok(Arc::clone(&self.enforce(name)?.broker))).collect()
    }

    /// Ends its sign-ins and links. Without a new password, its tokens end too.
    pub fn set_password(&mut self, name: &str, password: Option<Hashed>) -> Result<()> {
        let is_reset = password.is_none();
        let row = AccountRow { password, ..self.account(name)?.row.clone() };
        self.save_account(row, |key| is_reset || !matches!(key.purpose, Purpose::Token { .. }))
    }

    /// Its brokers go first, so that a crash leaves none without its owner.
    pub fn delete_account(&mut self, name: &str) -> Result<Vec<Arc<Broker>>> {
        let Account { row, brokers, .. } = self.customer(name)?;
        let (deletion, names) = (MetadataChange::Delete(row.key()), brokers.clone());
        let brokers = names.iter().map(|name| self.delete_broker(name)).collect::<Result<_>>()?;
        self.directory.commit(self.key_deletions(name, |_| true).chain([deletion]))?;
        self.forget_keys(name, |_| true);
        self.accounts.remove(name);
        Ok(brokers)
    }

    pub(super) fn load_accounts(&mut self) -> Result<()> {
        // The operator's row is written only once it has a password, so that a server can start on a full disk.
        self.install_account(AccountRow::new(OPERATOR, None));
        rows::read(&self.directory, rows::ACCOUNTS)?.into_iter().for_each(|row| self.install_account(row));
        rows::read(&self.directory, rows::KEYS)?.into_iter().for_each(|row| _ = self.install_key(row));
        Ok(())
    }

    /// Takes on a row that is in the directory, new or changed.
    pub(super) fn install_account(&mut self, row: AccountRow) {
        let old = self.accounts.remove(&row.name).map(|old| (old.keys, old.brokers));
        let (keys, brokers) = old.unwrap_or_default();
        self.accounts.insert(row.name.clone(), Account { row, keys, brokers });
    }

    /// The keys that `ends` picks are deleted in the same write.
    fn save_account(&mut self, row: AccountRow, ends: impl Fn(&KeyRow) -> bool) -> Result<()> {
        self.directory.commit(self.key_deletions(&row.name, &ends).chain([rows::put(row.key(), &row)]))?;
        self.forget_keys(&row.name, ends);
        self.install_account(row);
        Ok(())
    }

    fn customer(&self, name: &str) -> Result<&Account> {
        match name {
            OPERATOR => {
                Err(Error::conflict(None, "the operator's account cannot be limited, suspended or deleted"))
            }
            _ => self.account(name),
        }
    }

    fn apply(&self, terms: AccountTerms, old: AccountRow) -> Result<AccountRow> {
        terms.plans.iter().flatten().flatten().try_for_each(|plan| self.check_plan_name("plans", plan))?;
        Ok(AccountRow {
            suspended: terms.suspended.unwrap_or(old.suspended),
            max_brokers: terms.max_brokers.unwrap_or(old.max_brokers),
            plans: terms.plans.unwrap_or(old.plans),
            ..old
        })
    }
}

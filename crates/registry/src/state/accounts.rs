//! The accounts.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::names::OPERATOR;
use crate::rows::{AccountRow, SsoIdentity};

pub struct Accounts {
    by_name: BTreeMap<String, AccountRow>,
}

impl Accounts {
    /// The operator's row is written only once it has a password, so that a server can start on a full disk.
    pub(super) fn new() -> Self {
        Self { by_name: [(OPERATOR.into(), AccountRow::new(OPERATOR, None))].into() }
    }

    /// By name.
    pub fn all(&self) -> &BTreeMap<String, AccountRow> {
        &self.by_name
    }

    pub fn get(&self, name: &str) -> Result<&AccountRow> {
        self.by_name.get(name).ok_or(Error::NotFound("account"))
    }

    pub fn with_identity(&self, identity: &SsoIdentity) -> Option<&AccountRow> {
        self.by_name.values().find(|row| row.sso.as_ref() == Some(identity))
    }

    pub fn check_name_is_free(&self, name: &str) -> Result<()> {
        if self.by_name.contains_key(name) {
            return Err(Error::conflict("name", "an account with this name exists"));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, row: AccountRow) {
        self.by_name.insert(row.name.clone(), row);
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.by_name.remove(name);
    }
}

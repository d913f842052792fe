//! Making, changing and deleting roles.

use super::RegistryWriter;
use super::draft::Draft;
use crate::error::{Error, Result};
use crate::names::check_item_name;
use crate::rows::{RoleRow, RuleRow};
use crate::rules;
use crate::timestamp::Timestamp;

impl RegistryWriter<'_> {
    pub fn set_role(&mut self, broker: &str, name: &str, acl: Vec<RuleRow>) -> Result<()> {
        self.change_broker(broker, |draft| draft.set_role(name, acl))
    }

    /// Fails while a credential or an authenticator has it.
    pub fn delete_role(&mut self, broker: &str, name: &str) -> Result<()> {
        self.change_broker(broker, |draft| {
            draft.roles.get(name).ok_or(Error::NotFound("role"))?;
            draft.roles.remove(name);
            Ok(())
        })
    }
}

impl Draft<'_> {
    pub fn set_role(&mut self, name: &str, acl: Vec<RuleRow>) -> Result<()> {
        check_item_name(name)?;
        rules::compile(&acl)?;
        let created_at = self.roles.get(name).map_or_else(Timestamp::now, |old| old.created_at);
        self.roles.set(name, RoleRow { broker: self.broker.id, name: name.into(), acl, created_at });
        Ok(())
    }
}

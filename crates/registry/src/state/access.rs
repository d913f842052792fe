//! What an account may do with a broker.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::names::OPERATOR;
use crate::rows::{BrokerRow, MemberRole};

/// Each includes those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    #[default]
    Viewer,
    Admin,
    Owner,
}

impl From<MemberRole> for Access {
    fn from(role: MemberRole) -> Self {
        match role {
            MemberRole::Viewer => Self::Viewer,
            MemberRole::Admin => Self::Admin,
        }
    }
}

impl BrokerRow {
    /// The operator may do all that an owner may.
    pub fn access_of(&self, account: &str) -> Option<Access> {
        if account == OPERATOR || self.is_owned_by(account) {
            return Some(Access::Owner);
        }
        self.members.get(account).map(|member| member.role.into())
    }
}

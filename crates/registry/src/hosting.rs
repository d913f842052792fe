//! What the configuration says about brokers and accounts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use weirmq_engine::{BrokerId, Plan};
use weirmq_net::OriginPolicy;

use crate::error::{Error, Result};
use crate::names::{OPERATOR, SANDBOX_BROKER};
use crate::rows::{AccountRow, BrokerRow};

#[derive(Clone, Debug, PartialEq)]
pub struct Hosting {
    /// By name, the built-in ones included.
    pub plans: BTreeMap<String, Plan>,
    /// Overrules the stored plan of the broker `default`.
    pub default_plan: Option<String>,
    /// With the HTTP port last.
    pub listeners: Vec<ListenerAccess>,
    /// In lower case. The TLS server name `NAME.` and this chooses the broker `NAME`.
    pub broker_domain: Option<String>,
    /// The ranges that accounts' authenticators may reach besides public addresses.
    pub egress_allow: Vec<IpNet>,
    pub accounts: AccountRules,
    pub audit_max_age: Duration,
}

/// Whom one listener admits.
#[derive(Clone, Debug, PartialEq)]
pub struct ListenerAccess {
    /// The broker of all its clients.
    pub broker: Option<String>,
    /// The broker that anonymous clients join.
    pub anonymous: Option<String>,
    pub logins: LoginRules,
    /// The web pages that may connect without a password.
    pub origins: OriginPolicy,
}

/// How one listener treats logins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoginRules {
    /// Without one, anonymous clients may do everything in their broker.
    pub anonymous_role: Option<Arc<String>>,
    pub unknown_users: UnknownUsers,
    /// If given, only the credentials and authenticators with one of these roles count here.
    pub roles: Option<Arc<BTreeSet<String>>>,
    pub username_as_client_id: bool,
}

/// What happens to a username that no credential has.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UnknownUsers {
    #[default]
    Refuse,
    Anonymous,
}

impl LoginRules {
    pub fn admits_role(&self, role: Option<&String>) -> bool {
        self.roles.as_ref().is_none_or(|roles| role.is_some_and(|role| roles.contains(role)))
    }
}

/// What `[accounts]` in the configuration says.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountRules {
    pub sign_up: bool,
    pub invite_code: Option<String>,
    /// `u32::MAX` is no limit.
    pub max_brokers: u32,
    /// A new broker has the first, unless another is asked for.
    pub plans: Vec<String>,
    /// How people reach the operator.
    pub contact: Option<String>,
}

impl Default for AccountRules {
    fn default() -> Self {
        Self {
            sign_up: false,
            invite_code: None,
            max_brokers: 3,
            plans: vec!["serverless".into()],
            contact: None,
        }
    }
}

impl Hosting {
    pub fn max_brokers_of(&self, account: &AccountRow) -> u32 {
        let default = if account.name == OPERATOR { u32::MAX } else { self.accounts.max_brokers };
        account.max_brokers.unwrap_or(default)
    }

    /// The plans that an account may choose from, as far as they still exist.
    pub fn plans_of(&self, account: &AccountRow) -> Vec<String> {
        if account.name == OPERATOR {
            return self.plans.keys().cloned().collect();
        }
        let allowed = account.plans.as_ref().unwrap_or(&self.accounts.plans);
        allowed.iter().filter(|plan| self.plans.contains_key(*plan)).cloned().collect()
    }

    /// The name of the plan in force for a broker.
    pub(crate) fn plan_name<'a>(&'a self, broker: &'a BrokerRow) -> &'a str {
        match &self.default_plan {
            Some(plan) if broker.id == BrokerId::DEFAULT => plan,
            _ => &broker.plan,
        }
    }

    pub(crate) fn admits_anonymous(&self, broker: &str) -> bool {
        self.listeners.iter().any(|listener| listener.anonymous.as_deref() == Some(broker))
    }

    /// Whether a listener sends all its clients to a broker of this name.
    pub(crate) fn has_own_listener(&self, broker: &str) -> bool {
        self.listeners.iter().any(|listener| listener.broker.as_deref() == Some(broker))
    }

    /// Whether anonymous clients are, or are likely to be, sent to a broker of this name.
    pub(crate) fn is_public(&self, broker: &str) -> bool {
        broker == SANDBOX_BROKER || self.admits_anonymous(broker)
    }

    /// Checks a plan that a request names in `field`.
    pub(crate) fn check_plan_name(&self, field: &str, plan: &str) -> Result<()> {
        if self.plans.contains_key(plan) {
            return Ok(());
        }
        let names: Vec<_> = self.plans.keys().map(String::as_str).collect();
        Err(Error::invalid(field, format_args!("there is no such plan; choose from {}", names.join(", "))))
    }

    /// Checks that the configuration has the plan of an existing broker.
    pub(crate) fn check_has_plan_of(&self, row: &BrokerRow) -> Result<()> {
        let broker = &row.name;
        let plan = self.plan_name(row);
        if self.plans.contains_key(plan) {
            return Ok(());
        }
        let message = format_args!(
            "the broker {broker} is on the plan {plan}, which the configuration lacks. Keep [plans.{plan}] until \
             `weirmq broker update {broker} --plan OTHER` has moved it"
        );
        Err(Error::conflict(None, message))
    }
}

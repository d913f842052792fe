//! What a broker allows: its plan, and who may connect, publish and subscribe.

mod acl;
mod bans;
mod connectors;
mod permissions;
mod plan;
mod principal;
mod rate;

pub(crate) use self::acl::{Access, PublishFlags};
pub use self::acl::{Action, Effect, ExampleTopics, Rule, RuleError, RuleList, Rules};
pub use self::bans::Bans;
pub use self::connectors::{ConnectorSession, QueuedQos0};
pub(crate) use self::permissions::{Authorization, ClientIdentity};
pub use self::permissions::{BrokerState, Permissions, Policy, SubjectPermissions};
pub(crate) use self::plan::ActivePlan;
pub use self::plan::{OutsideRules, Plan, QueueFull, ReceiveMaximumAction};
pub use self::principal::{CertificateId, Login, Principal, Subject};
pub(crate) use self::rate::Throttle;
pub use self::rate::{Rate, Schedule};

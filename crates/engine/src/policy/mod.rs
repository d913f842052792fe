//! What a broker allows: its plan, and who may connect, publish and subscribe.

mod acl;
mod bans;
mod permissions;
mod plan;
mod rate;

pub(crate) use self::acl::Access;
pub use self::acl::{Action, Effect, ExampleTopics, Rule, RuleError, Rules};
pub use self::bans::Bans;
pub(crate) use self::permissions::ClientIdentity;
pub use self::permissions::{BrokerState, Permissions, Policy};
pub(crate) use self::plan::ActivePlan;
pub use self::plan::{Plan, QueueFull, ReceiveMaximumAction};
pub(crate) use self::rate::Throttle;
pub use self::rate::{Rate, Schedule};

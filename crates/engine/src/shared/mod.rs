//! Shared subscriptions. The session's side of one is in `session/membership.rs`.

mod former_members;
mod group;
mod members;

use self::former_members::FormerMembers;
pub(crate) use self::group::Group;
use self::members::{Assignment, Members};

//! policy

pub(crate) mod acl;
pub(crate) mod permissions;
pub(crate) mod plan;
pub(crate) mod rate;

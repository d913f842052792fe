//! Who may connect.

pub(crate) mod auth;
pub(crate) mod limits;
pub(crate) mod origin;

//! types

pub(crate) mod disconnect;
pub(crate) mod memory;
pub(crate) mod message;
pub(crate) mod output;
pub(crate) mod quota;
pub(crate) mod time;

//! observe

pub(crate) mod archive;
pub(crate) mod history;
pub(crate) mod ledger;
pub(crate) mod recent;
pub(crate) mod totals;
pub(crate) mod trace;

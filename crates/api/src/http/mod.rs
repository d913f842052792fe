//! HTTP itself: connections, reading requests, paging and errors.

pub mod extract;
pub mod listener;
pub mod page;
pub mod problem;

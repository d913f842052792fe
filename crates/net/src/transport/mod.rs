//! Sockets and the layers on them.

pub(crate) mod certificates;
pub(crate) mod listener;
pub(crate) mod stream;

//! The numbers by which a worker knows its sockets and its broker tasks.
//!
//! A client's poll token is the engine's `Token` for it, which is its index in the connection table.

pub(super) const WAKER: mio::Token = mio::Token(usize::MAX);
/// All listeners share one token.
pub(super) const LISTENERS: mio::Token = mio::Token(usize::MAX - 1);

/// The index of a broker task in the scheduler. It is reused once the task has been removed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TaskId(pub u32);

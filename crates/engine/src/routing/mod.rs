//! From a topic to its subscribers, and from a filter to its retained messages.

mod arena;
mod matcher;
mod recipients;
mod retained;
mod routes;
mod suspended;
mod trie;

use self::arena::Arena;
pub(crate) use self::matcher::Matcher;
pub(crate) use self::recipients::{CopySet, Recipient, Recipients};
pub use self::retained::{Cursor, RetainedEntry};
pub(crate) use self::retained::{CursorStep, Retained};
pub(crate) use self::routes::{Grant, GroupEntry, MemberCounts, Persistence, Route, Routes};
pub use self::suspended::TopicSearch;
pub(crate) use self::suspended::{Permit, SearchPermits, SuspendedSearch};
pub(crate) use self::trie::TrieHandle;
use self::trie::{SearchState, Trie};

//! The interface between the engine and the store.
//!
//! Shards write [`Entry`] values and [`ReadRequest`]s into their partition's [`Journal`], each through
//! its own `JournalWriter`. The store takes them in [`Batch`]es, makes them durable and confirms that.
//! It then indexes them, and sends each request's response to the shard that asked.
//!
//! A shard submits to the journal before it sends anything to another shard or to a client. So the log
//! has every cause before its effect, whichever workers they happened on.

mod batch;
mod entry;
mod import;
mod pending;
mod read;
mod recovered;
mod state;
mod storage;
mod writer;

use self::batch::Submission;
pub use self::batch::{Batch, Confirmation, Settlement, Urgency};
pub use self::entry::{Body, Entries, Entry, Origin, StoredCopy, Undecodable, encode};
pub use self::import::{ImportedSession, Importer};
pub(crate) use self::pending::Growth;
pub use self::pending::{DiskRoom, Journal};
pub(crate) use self::read::Requester;
pub use self::read::{Fetched, IdRanges, ReadKind, ReadRequest, ReadResponse, WantedRetained};
pub use self::recovered::{RecoveredQueue, StateRecord};
pub use self::state::{HEADER_KEY, is_retained_key, retained_key};
pub(crate) use self::state::{Header, Owned, StateKey, StoredSubscription, StoredWill, decode_owned};
pub use self::storage::StoredSize;
use self::storage::Unindexed;
pub(crate) use self::storage::{STORED_OVERHEAD_BYTES, Storage};
pub(crate) use self::writer::{JournalWriter, SubmissionSeq, SyncWaiter};
pub use crate::types::{Flight, MessageId};

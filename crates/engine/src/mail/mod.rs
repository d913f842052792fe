//! How the shards of one broker give each other work.
//!
//! A shard puts [`ShardMessage`]s in its [`Outbox`], which hands them to the other shards' [`Mailboxes`] in
//! batches. It also sends messages to itself, to continue work that did not fit into one call.

mod batch;
mod credit;
mod mailbox;
mod messages;
mod outbox;

pub(crate) use self::batch::{DeliveryBatch, WIDE_RECIPIENTS};
pub(crate) use self::credit::{Credit, MAX_SHARED_MESSAGES};
use self::mailbox::KEPT_CAPACITY;
pub(crate) use self::mailbox::Mailboxes;
pub(crate) use self::messages::{GroupMessage, MemberOffer, ShardMessage, SharedMessage, SharedTag};
pub(crate) use self::outbox::Outbox;

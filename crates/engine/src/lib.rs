//! Sessions, flow control, routing, retained messages and shared groups. No I/O and no clock.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A [`Broker`] holds what all workers share: the subscriptions and the retained messages. Each
//! worker that serves it has a [`Shard`] with the sessions that live there. Bytes and the time go
//! into a shard, and bytes and events come out; its documentation gives the calling order.
//! What must last goes to the store through the [`journal`].

mod aliases;
mod broker;
mod cause;
mod context;
mod credit;
mod dialect;
mod group;
mod hello;
mod holds;
pub mod journal;
mod ledger;
mod link;
mod mail;
mod message;
mod output;
mod plan;
mod queue;
mod retained;
mod routes;
mod session;
mod shard;
mod time;
mod trie;
mod window;

pub use broker::{Broker, BrokerId, CredentialId, Host, MAX_WORKERS, QueueId};
pub use cause::Cause;
pub use context::Event;
pub use dialect::{Dialect, Refusal};
pub use hello::{Hello, MAX_CONNECT_BYTES};
pub use ledger::{DropReason, Ledger};
pub use link::Token;
pub use message::{Message, SubscriptionIds};
pub use output::{Output, Sendable};
pub use plan::Plan;
pub use shard::{Flow, LinkId, Shard};
pub use time::Time;
pub use window::Stage;

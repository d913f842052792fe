//! Sessions, flow control, routing, retained messages and shared groups. No I/O and no clock.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A [`Broker`] holds what all workers share: the subscriptions and the retained messages. Each
//! worker that serves it has a [`Shard`] with the sessions that live there. Bytes and the time go
//! into a shard, and bytes and events come out; its documentation gives the calling order.
//! What must last goes to the store through the [`journal`].

mod access;
mod adaptive_window;
mod aliases;
mod archive;
mod arena;
mod broker;
mod cause;
mod context;
mod credit;
mod depths;
mod dialect;
mod group;
mod hello;
mod history;
mod holds;
mod host;
pub mod journal;
mod lease;
mod ledger;
mod link;
mod mail;
mod matcher;
mod memory;
mod message;
mod output;
mod plan;
mod policy;
mod queue;
mod quota;
mod rate;
mod recent;
mod retained;
mod routes;
mod seats;
mod session;
mod shard;
mod shares;
mod storage;
mod time;
mod totals;
mod trace;
mod trie;
mod window;

pub use access::{Action, Effect, Rule, RuleError, Rules};
pub use adaptive_window::INITIAL_WINDOW;
pub use broker::{Broker, BrokerId, CredentialId, QueueId};
pub use cause::Cause;
pub use context::Event;
pub use dialect::{Dialect, Refusal};
pub use hello::{Hello, MAX_CLIENT_ID_BYTES, MAX_CONNECT_BYTES};
pub use history::{Claim, Denial, Greeting, History, Note, RateKey, Rebuff, Record};
pub use host::{Host, IdSpace, MAX_WORKERS};
pub use lease::Lease;
pub use ledger::{DropReason, Drops, Ledger};
pub use link::Token;
pub use matcher::TopicSearch;
pub use memory::{Charge, Gauge, Holdings, Memory, block_bytes, table_bytes};
pub use message::{Message, SubscriptionIds};
pub use output::{Output, Sendable};
pub use plan::{Excess, Plan, QueueFull};
pub use policy::{Bans, Bar, Pass, Policy, State};
pub use quota::Quota;
pub use rate::{Rate, Schedule};
pub use recent::RecentTopic;
pub use retained::{Cursor, RetainedMessage};
pub use seats::address_key;
pub use shard::{
    ClientRef, ClientView, ConnectionView, Flow, GroupView, LinkId, MAX_WATCHERS, MemberView, Publication,
    QueueFill, QueueName, Restoration, SessionView, Shard,
};
pub use storage::StoredSize;
pub use time::Time;
pub use totals::{Partings, Totals, Traffic};
pub use trace::{TraceEvent, TraceKind, Watcher};
pub use window::Stage;

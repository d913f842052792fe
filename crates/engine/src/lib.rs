//! Sessions, flow control, routing, retained messages and shared groups. No I/O and no clock.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A [`Broker`] holds what all workers share: the subscriptions and the retained messages. Each
//! worker that serves it has a [`Shard`] with the sessions that live there. Bytes and the time go
//! into a shard, and bytes and events come out; its documentation gives the calling order.
//! What must last goes to the store through the [`journal`].

mod broker;
mod connection;
mod context;
pub mod journal;
mod mail;
mod observe;
mod policy;
mod queue;
mod routing;
mod session;
mod shard;
mod shared;
mod types;

pub use broker::counts::address_key;
pub use broker::lease::Lease;
pub use broker::partition::{IdSpace, MAX_WORKERS, Partition};
pub use broker::{Broker, BrokerId, CredentialId, QueueId};
pub use connection::Token;
pub use connection::capabilities::{ClientCapabilities, Refusal};
pub use connection::connect::{ConnectRequest, MAX_CLIENT_ID_BYTES, MAX_CONNECT_BYTES};
pub use connection::send_window::INITIAL_WINDOW;
pub use context::Event;
pub use journal::storage::StoredSize;
pub use observe::history::{
    ClaimedIdentity, ConnectionParams, History, HistoryEvent, HistoryRecord, RateKey, RefusedConnect,
    RefusedTopic,
};
pub use observe::ledger::{DropReason, Drops, Ledger};
pub use observe::recent::RecentTopic;
pub use observe::totals::{DisconnectCounts, Totals, Traffic};
pub use observe::trace::{TraceEvent, TraceKind, Watcher};
pub use policy::acl::{Action, Effect, Rule, RuleError, Rules};
pub use policy::permissions::{Bans, BrokerState, DenyReason, Permissions, Policy};
pub use policy::plan::{Plan, QueueFull, ReceiveMaximumAction};
pub use policy::rate::{Rate, Schedule};
pub use routing::matcher::TopicSearch;
pub use routing::retained::{Cursor, RetainedMessage};
pub use session::in_flight::Stage;
pub use shard::{
    ClientRef, ClientView, ConnectionId, ConnectionView, Flow, GroupView, MAX_WATCHERS, MemberView,
    Publication, QueueFill, QueueName, Recovery, SessionView, Shard,
};
pub use types::disconnect::DisconnectReason;
pub use types::memory::{Charge, Gauge, Memory, ResourceUsage, block_bytes, table_bytes};
pub use types::message::{Message, SubscriptionIds};
pub use types::output::{Output, Sendable};
pub use types::quota::Quota;
pub use types::time::Time;

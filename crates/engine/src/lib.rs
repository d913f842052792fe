//! Sessions, flow control, routing, retained messages and shared groups. It does no I/O and reads no clock.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A [`Broker`] holds what all workers share: the subscriptions and the retained messages. Each
//! worker that serves it has a [`Shard`] with the sessions that live there. Bytes and the time go
//! into a shard, and bytes and events come out; its documentation gives the calling order.
//! What must survive a restart goes to the store through the [`journal`].
//!
//! Each module imports only those above it in this table. A test checks that.
//!
//! | Module | Contents |
//! |---|---|
//! | `types` | Ids, time, messages, the work budget, memory charges, and the reasons for refusing or disconnecting |
//! | `policy` | Plans, principals, access rules, permissions, bans, rates, and connectors' subscriptions |
//! | `journal` | Entries and read requests on their way to the store, and what recovery gets back |
//! | `routing` | The subscription trie, the search for a topic's recipients, and retained messages |
//! | `observe` | The ledger, traffic totals, client histories, traces and forecasts |
//! | `mail` | Messages between the shards of one broker |
//! | `broker` | What the shards of a broker share, and the partition that it runs in |
//! | `context` | The services that a shard lends to its sessions and groups |
//! | `queue` | Messages that wait for one session or shared group |
//! | `connection` | One client's CONNECT, input and output |
//! | `shared` | Shared subscriptions |
//! | `session` | One client's session state |
//! | `shard` | The entry points |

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

pub use broker::{Broker, IdSpace, Lease, Partition, ResourceUsage, address_key, free_retained_caches};
pub use connection::{ClientCapabilities, ConnectRequest, INITIAL_WINDOW, MAX_CONNECT_BYTES};
pub use journal::StoredSize;
pub use observe::{
    ClaimedIdentity, ConnectionParams, DropReason, Drops, Forecast, History, HistoryEvent, HistoryRecord,
    Ledger, MAX_WATCHERS, RateKey, ReasonCounts, RecentTopic, RefusedConnect, RefusedTopic, TooManyWatchers,
    Totals, TraceEvent, TraceKind, Traffic, TrialMessage, WaitReason, Watcher,
};
pub use policy::{
    Action, Bans, BrokerState, CertificateId, ConnectorSession, Effect, ExampleTopics, Login, OutsideRules,
    Permissions, Plan, Policy, Principal, QueueFull, QueuedQos0, Rate, ReceiveMaximumAction, Rule, RuleError,
    RuleList, Rules, Schedule, Subject, SubjectPermissions,
};
pub use routing::{Cursor, RetainedEntry, TopicSearch};
pub use shard::{
    Admin, ClientRef, ClientView, ConnectionView, Flow, GroupRef, GroupView, KickOutcome, MemberView,
    Publication, QueueFill, QueueName, Recovery, SessionView, Shard, ShardView,
};
pub use types::{
    BrokerId, Busy, CONNECTOR_PREFIX, Charge, Clock, CompactMap, ConnectionId, CredentialId, DenyReason,
    DisconnectReason, Empty, Event, Gauge, HandshakeFailure, LazyBox, MAX_CLIENT_ID_BYTES, MAX_WORKERS,
    Memory, Message, Output, Progress, Provenance, QueueId, Quota, Reauthentication, Refusal, Rejection,
    RejectionCause, RetainedMessage, Sendable, Stage, SubscriptionIds, Time, Token, block_bytes, table_bytes,
};

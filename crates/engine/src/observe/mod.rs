//! What the engine records so that an operator can see what happened to a client or a message.

mod accounting;
mod archive;
mod forecast;
mod history;
mod ledger;
mod recent;
mod totals;
mod trace;

pub(crate) use self::accounting::{Accounting, QueueLabel};
pub(crate) use self::archive::Archive;
pub use self::forecast::{Forecast, TrialMessage, WaitReason};
use self::history::HISTORY_TIME;
pub(crate) use self::history::clip;
pub use self::history::{
    ClaimedIdentity, ConnectionParams, History, HistoryEvent, HistoryRecord, RateKey, RefusedConnect,
    RefusedTopic,
};
pub use self::ledger::{DropReason, Drops, Ledger};
pub use self::recent::RecentTopic;
pub(crate) use self::recent::RecentTopics;
pub(crate) use self::totals::{LOAD_MINUTES, ShardReport};
pub use self::totals::{ReasonCounts, Totals, Traffic};
pub(crate) use self::trace::Tracer;
pub use self::trace::{MAX_WATCHERS, TooManyWatchers, TraceEvent, TraceKind, Watcher};

use weirmq_engine::Busy;

use crate::FORMAT_VERSION;

/// Each message says what happened, and what to do unless waiting is enough.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It may pass by itself.
    #[error("NATS has not {deed}: {why}")]
    Unanswered { deed: String, why: String },
    /// It passes once the operator has put it right.
    #[error("nothing persistent is acknowledged: {0}")]
    SyncUnverified(String),
    /// It will not pass.
    #[error("{0}")]
    Unfit(String),
    #[error("another node has written to the stream {0} first")]
    Overtaken(String),
    #[error(
        "the stream {stream} lacks its message {sequence}. Repair NATS's replicas, or restore a backup into a new cluster"
    )]
    Missing { stream: String, sequence: u64 },
    #[error(
        "the stream {stream} holds something that is not WeirMQ's at {sequence}. Nothing else may publish to `weirmq.>`"
    )]
    Foreign { stream: String, sequence: u64 },
    #[error(
        "the cluster is in format {0}, and this program reads up to format {FORMAT_VERSION}. Run the newer WeirMQ"
    )]
    Newer(u32),
    #[error("this node's lease has ended")]
    Lapsed,
    #[error(transparent)]
    Store(#[from] weirmq_store::Error),
    #[error(transparent)]
    Registry(#[from] weirmq_registry::Error),
}

impl Error {
    pub(crate) fn unanswered(deed: impl ToString, why: impl ToString) -> Self {
        Self::Unanswered { deed: deed.to_string(), why: why.to_string() }
    }

    /// Whether the same may work a little later.
    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Unanswered { .. }
                | Self::SyncUnverified(_)
                | Self::Overtaken(_)
                | Self::Registry(weirmq_registry::Error::Unavailable(_))
        )
    }
}

impl From<Error> for weirmq_registry::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Registry(error) => error,
            Error::Store(error) => error.into(),
            Error::SyncUnverified(_) => Self::Unavailable(Busy::SyncUnverified.to_string()),
            error if error.may_pass() || matches!(error, Error::Lapsed) => {
                Self::Unavailable(error.to_string())
            }
            error => weirmq_store::Error::Unreplicated(error.to_string()).into(),
        }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

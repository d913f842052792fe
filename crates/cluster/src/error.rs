use bytesize::ByteSize;
use weirmq_engine::Busy;

use crate::FORMAT_VERSION;

/// Each message says what happened, and what to do unless waiting is enough.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It may go away by itself.
    #[error("NATS has not {action}: {why}")]
    Unanswered { action: String, why: String },
    #[error("the storage of NATS is full ({0}). Raise max_file_store, or the limit of the NATS account")]
    NatsFull(String),
    /// It goes away once the operator has put it right.
    #[error("nothing persistent is acknowledged: {0}")]
    SyncUnverified(String),
    /// NATS, or the settings for it, cannot be used as they are.
    #[error("{0}")]
    Unusable(String),
    #[error("another node has written to the stream {0} first")]
    WriteConflict(String),
    #[error("the stream {0} does not exist")]
    NoStream(String),
    /// With the whole message.
    #[error("{0}")]
    DataLost(String),
    #[error("this node has {room} of disk for it, and it needs about {needed}")]
    NoDiskRoom { needed: ByteSize, room: ByteSize },
    #[error(
        "the stream {stream} lacks its message {sequence}. Repair NATS's replicas, or restore a backup into a new cluster"
    )]
    MissingMessage { stream: String, sequence: u64 },
    #[error(
        "the stream {stream} holds something that is not WeirMQ's at {sequence}. Nothing else may publish to `weirmq.>`"
    )]
    ForeignMessage { stream: String, sequence: u64 },
    #[error(
        "the cluster is in format {0}, and this program reads up to format {FORMAT_VERSION}. Run the newer WeirMQ"
    )]
    NewerFormat(u32),
    #[error("this node is out of touch with the cluster")]
    LeaseLapsed,
    #[error(transparent)]
    Store(#[from] weirmq_store::Error),
    #[error(transparent)]
    Registry(#[from] weirmq_registry::Error),
}

impl Error {
    pub(crate) fn unanswered(action: impl ToString, why: impl ToString) -> Self {
        Self::Unanswered { action: action.to_string(), why: why.to_string() }
    }

    /// Whether the same may work a little later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unanswered { .. }
                | Self::NatsFull(_)
                | Self::SyncUnverified(_)
                | Self::WriteConflict(_)
                | Self::Registry(weirmq_registry::Error::Unavailable(_))
        )
    }
}

impl From<Error> for weirmq_registry::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Registry(error) => error,
            Error::Store(error) => error.into(),
            Error::NatsFull(_) => weirmq_store::Error::StreamsFull(error.to_string()).into(),
            Error::SyncUnverified(_) => Self::Unavailable(Busy::SyncUnverified.to_string()),
            error if error.is_transient() || matches!(error, Error::LeaseLapsed) => {
                Self::Unavailable(error.to_string())
            }
            error => weirmq_store::Error::Unreplicated(error.to_string()).into(),
        }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

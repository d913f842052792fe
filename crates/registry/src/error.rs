use weirmq_connectors::InvalidSetting;

/// Why a change to the registry was not made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such {0}")]
    NotFound(&'static str),
    /// The request is valid in itself, but conflicts with the present state.
    #[error("{message}")]
    Conflict { field: Option<&'static str>, message: String },
    /// An account has asked for more than it is allowed.
    #[error("{0}")]
    Forbidden(String),
    #[error("{field}: {message}")]
    Invalid { field: String, message: String },
    #[error("another node has just changed the metadata store; try again")]
    Outdated,
    /// The cluster cannot do it just now.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Store(#[from] weirmq_store::Error),
    #[error(
        "the row {key:?} of the metadata store cannot be read ({why}). Restore the data directory from a backup"
    )]
    Unreadable { key: String, why: String },
}

impl Error {
    pub fn invalid(field: impl ToString, message: impl ToString) -> Self {
        Self::Invalid { field: field.to_string(), message: message.to_string() }
    }

    /// The same error, about a member of the object at `path`.
    pub fn within(self, path: &str) -> Self {
        match self {
            Self::Invalid { field, message } => Self::Invalid { field: format!("{path}.{field}"), message },
            Self::Conflict { .. } | Self::NotFound(_) => Self::invalid(path, self),
            Self::Forbidden(message) => Self::Forbidden(format!("{path}: {message}")),
            other => other,
        }
    }

    pub fn conflict(field: impl Into<Option<&'static str>>, message: impl ToString) -> Self {
        Self::Conflict { field: field.into(), message: message.to_string() }
    }
}

impl From<InvalidSetting> for Error {
    fn from(InvalidSetting { field, message }: InvalidSetting) -> Self {
        Self::Invalid { field, message }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

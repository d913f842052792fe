//! Sharing out the process's file descriptors.

use std::io;
use std::sync::{Arc, OnceLock};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors that no connection may take, so that the log and local commands can always open theirs.
const SPARE_FILES: usize = 16;

/// The descriptors that MQTT connections and outbound connections may have.
#[derive(Default)]
pub struct FdBudget {
    /// Each permit holds a clone, so the strong count is one more than the number in use.
    in_use: Arc<()>,
    limit: OnceLock<usize>,
}

/// Counts as one open descriptor until it is dropped.
pub struct FdPermit {
    _in_use: Arc<()>,
}

impl FdBudget {
    /// Allows as many as fit within the limit on open files, beside those open now. Until then, none are.
    pub fn set_from_file_limit(&self) {
        let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count);
        self.limit.get_or_init(|| file_limit().saturating_sub(open + SPARE_FILES + http_connection_limit()));
    }

    pub fn acquire(&self) -> io::Result<FdPermit> {
        if self.limit.get().is_some_and(|&limit| Arc::strong_count(&self.in_use) <= limit) {
            Ok(FdPermit { _in_use: Arc::clone(&self.in_use) })
        } else {
            Err(io::Error::other("the limit on open files has been reached"))
        }
    }
}

/// The descriptors that are set aside for HTTP, so that neither kind of client can crowd out the other.
pub fn http_connection_limit() -> usize {
    (file_limit() / 32).clamp(4, 4096)
}

fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Raises the limit on open files, and so on connections, as far as this process may.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "the limit on open files stays as it is");
    }
}

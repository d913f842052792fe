//! HTTP itself: connections, reading requests, paging and errors.

pub mod extract;
pub mod listener;
pub mod page;
pub mod precondition;
pub mod problem;

use self::problem::{ApiResult, Problem};

/// Runs work on a thread that may block. It is finished even if the client hangs up.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::internal)?
}

//! The HTTP routes.

use std::io;

use axum::Router;
use axum::routing::get;

/// Serves on a non-blocking socket until the future is dropped.
pub async fn serve(socket: std::net::TcpListener) -> io::Result<()> {
    let routes = Router::new().route("/healthz", get(async || "ok\n"));
    axum::serve(tokio::net::TcpListener::from_std(socket)?, routes).await
}

//! The portal's files.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};

use crate::Api;
use crate::http::problem::{ApiResult, Problem};

/// Nothing inline, and nothing from elsewhere. Only the browser client's WebSocket may lead to other hosts.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self' ws: wss:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
/// The names of the files in this folder change with their content.
const HASHED_ASSETS: &str = "assets/";

/// Finds a file by its path, which has no slash at its start.
pub type PortalFiles = fn(&str) -> Option<&'static [u8]>;

/// Answers what no route has. The portal's script tells its pages apart, so they are all one file.
pub(crate) async fn serve(
    State(api): State<Arc<Api>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let has = |name, word| {
        headers.get(name).and_then(|value| value.to_str().ok()).is_some_and(|text| text.contains(word))
    };
    let path = uri.path().trim_start_matches('/');
    let is_page = !(path.starts_with("api/") || path.starts_with(HASHED_ASSETS))
        && (path.is_empty() || has(header::ACCEPT, "html"));
    let path = if is_page && (api.portal)(path).is_none() { "index.html" } else { path };
    let Some(plain) = (api.portal)(path).filter(|_| method == Method::GET || method == Method::HEAD) else {
        return Err(Problem::new(StatusCode::NOT_FOUND, "there is no such route; see /api/v1/openapi.json"));
    };
    let packed = (api.portal)(&format!("{path}.gz")).filter(|_| has(header::ACCEPT_ENCODING, "gzip"));
    let kind = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("txt") => "text/plain; charset=utf-8",
        _ => "application/octet-stream",
    };
    let fields = [
        (header::CONTENT_TYPE, kind),
        (
            header::CACHE_CONTROL,
            if path.starts_with(HASHED_ASSETS) { "max-age=31536000, immutable" } else { "no-cache" },
        ),
        (header::VARY, "accept, accept-encoding"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::REFERRER_POLICY, "same-origin"),
    ];
    Ok((fields, packed.map(|_| [(header::CONTENT_ENCODING, "gzip")]), packed.unwrap_or(plain))
        .into_response())
}

//! Answering a CA's HTTP-01 challenges (RFC 8555, section 8.3).

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Redirect;
use axum::routing::get;
use weirmq_registry::Error;

use crate::Api;
use crate::http::blocking;
use crate::http::extract::Path;
use crate::http::problem::ApiResult;

pub const PATH: &str = "/.well-known/acme-challenge/{token}";

pub fn router(api: &Arc<Api>) -> Router {
    let to_portal = async |State(api): State<Arc<Api>>| Redirect::temporary(&api.site.read().url);
    Router::new().route(PATH, get(answer)).fallback(to_portal).with_state(Arc::clone(api))
}

/// The answer follows from the token and the ACME account's public key, so every node has it without being told of
/// an order. It is of use only to the holder of that account's private key.
pub async fn answer(State(api): State<Arc<Api>>, Path(token): Path<String>) -> ApiResult<String> {
    let is_base64url = token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if !(is_base64url && api.site.read().has_acme) {
        return Err(Error::NotFound("challenge").into());
    }
    blocking(move || {
        let account = || api.registry.read().acme().account.clone();
        if account().is_none() {
            // Another node may have made it a moment ago.
            api.registry.refresh()?;
        }
        Ok(format!("{token}.{}", account().ok_or(Error::NotFound("challenge"))?.thumbprint))
    })
    .await
}

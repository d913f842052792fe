//! Who is calling. Every route but the open ones passes through here.

pub mod caller;
pub mod cookies;
pub mod passwords;
pub mod throttles;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use weirmq_registry::rows::KeyPurpose;
use weirmq_registry::{Access, Digest};

use self::caller::Caller;
use crate::Api;
use crate::cluster::Forwarded;
use crate::http::problem::{ApiResult, Problem};

/// A shorter token might be guessed, so an address that has failed too often may not try it.
const SAFE_TOKEN_BYTES: usize = 24;

/// The operator's token.
pub struct OperatorToken {
    digest: Digest,
    is_short: bool,
}

impl OperatorToken {
    pub fn new(text: &str) -> Self {
        let is_short = text.len() < SAFE_TOKEN_BYTES;
        if is_short {
            tracing::warn!(
                "the operator's token is short enough to be guessed; use at least {SAFE_TOKEN_BYTES} random characters"
            );
        }
        Self { digest: Digest::of(text.as_bytes()), is_short }
    }
}

/// An extension of each request: the other end of its connection.
#[derive(Clone, Copy)]
pub struct PeerAddress(pub SocketAddr);

/// An extension of each request over HTTPS: the server name that its client has sent.
#[derive(Clone)]
pub(crate) struct ServerName(pub Option<Box<str>>);

/// Where a request comes from. Behind a trusted proxy, that is the client that the proxy names.
#[derive(Clone, Copy)]
pub(crate) struct ClientAddress(pub IpAddr);

impl FromRequestParts<Arc<Api>> for ClientAddress {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> ApiResult<Self> {
        Ok(Self(client_address(api, &parts.extensions, &parts.headers).ip()))
    }
}

/// The [`ClientAddress`] of a request, with a port.
pub(crate) fn client_address(api: &Api, extensions: &Extensions, headers: &HeaderMap) -> SocketAddr {
    let PeerAddress(peer) = *extensions.get().expect("the listener names the peer");
    weirmq_net::forwarded_client(peer, headers, |address| api.is_trusted_proxy(address))
}

/// Finds the caller. Where the path names a broker to which they lack the access, the request ends here.
pub(crate) async fn authenticate(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let (mut parts, body) = request.into_parts();
    let mut caller = match parts.headers.get(header::AUTHORIZATION) {
        _ if parts.extensions.get::<Forwarded>().is_some_and(|by| by.has_operator_token) => {
            Caller::new(&api, address, None)
        }
        Some(value) if let Some(token) = bearer(value.to_str().unwrap_or_default()) => {
            by_token(&api, token, address)?
        }
        _ => by_cookie(&api, &parts, address)?,
    };
    if !parts.method.is_safe() {
        caller.require_write_access()?;
    }
    let params = RawPathParams::from_request_parts(&mut parts, &()).await;
    let params = params.map_err(|no| Problem::new(no.status(), no.body_text()))?;
    let broker = params.iter().find(|(name, _)| *name == "broker").map(|(_, value)| value.into());
    caller.set_broker(broker, if parts.method.is_safe() { Access::Viewer } else { Access::Admin });
    if !caller.is_operator() {
        api.throttles.count_request(caller.account(), &parts, api.now())?;
        // Any read checks the caller's access to that broker.
        caller.read(|_, _| Ok(())).await?;
    }
    parts.extensions.insert(caller);
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// For the routes that are about the server as a whole.
pub(crate) async fn require_operator(caller: Caller, request: Request, next: Next) -> ApiResult<Response> {
    caller.require_operator("use this route")?;
    Ok(next.run(request).await)
}

fn bearer(value: &str) -> Option<&str> {
    value
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim())
}

fn by_token(api: &Arc<Api>, given: &str, address: IpAddr) -> ApiResult<Caller> {
    if let Some(key) = api.find_key(given).filter(|key| matches!(key.purpose, KeyPurpose::Token { .. })) {
        return Ok(Caller::new(api, address, Some(&key)));
    }
    let may_try = !(api.token.is_short && api.has_failed_too_often(address));
    if may_try && api.token.digest.is_of(given.as_bytes()) {
        return Ok(Caller::new(api, address, None));
    }
    api.count_failure(address)?;
    Err(Problem::new(StatusCode::UNAUTHORIZED, "the token is wrong, has expired or has been revoked"))
}

fn by_cookie(api: &Arc<Api>, parts: &Parts, address: IpAddr) -> ApiResult<Caller> {
    let fix = "sign in, or send a token as `Authorization: Bearer TOKEN`";
    let key =
        cookies::sign_in(api, &parts.headers).ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, fix))?;
    cookies::check_is_from_portal(api, &parts.method, &parts.headers)?;
    cookies::check_account(&key, &parts.headers)?;
    Ok(Caller::new(api, address, Some(&key)))
}

//! Who is calling. Every route but the open ones passes through here.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use weirmq_engine::address_key;
use weirmq_net::Rates;

use super::Api;
use super::problem::{Answer, Problem};
use super::shards::Shards;
use crate::registry::Books;
use crate::secrets::Digest;

/// A shorter token might be guessed, so an address that has failed too often may not try it.
const SAFE_TOKEN_BYTES: usize = 24;

/// The operator's token.
pub struct Token {
    digest: Digest,
    is_short: bool,
    failures: Mutex<Rates<IpAddr>>,
}

impl Token {
    pub fn new(text: &str) -> Self {
        let is_short = text.len() < SAFE_TOKEN_BYTES;
        if is_short {
            tracing::warn!(
                "the operator's token is short enough to be guessed; use at least {SAFE_TOKEN_BYTES} random characters"
            );
        }
        Self { digest: Digest::of(text.as_bytes()), is_short, failures: Mutex::default() }
    }
}

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub IpAddr);

/// Proof that the caller is the operator, and a handler's only way to the brokers.
#[derive(Clone)]
pub(super) struct Operator {
    pub api: Arc<Api>,
    address: IpAddr,
}

pub(super) async fn authenticate(
    State(api): State<Arc<Api>>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let Peer(peer) = *request.extensions().get().expect("the listener names the peer");
    let address = client_address(peer, request.headers(), |address| api.is_trusted_proxy(address));
    let words =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, given)) = words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        return Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "send the operator's token as `Authorization: Bearer TOKEN`",
        ));
    };
    check(&api, given.trim(), address)?;
    request.extensions_mut().insert(Operator { api, address });
    Ok(next.run(request).await)
}

fn check(api: &Api, given: &str, address: IpAddr) -> Answer<()> {
    let (limit, now) = (api.guard.limits().failed_logins_per_minute, api.now());
    let (token, key) = (&api.token, address_key(address));
    let mut failures = token.failures.lock();
    if !(token.is_short && failures.is_spent(&key, limit, now)) && token.digest.is_of(given.as_bytes()) {
        return Ok(());
    }
    if failures.book(key, limit, now, now).is_some() {
        return Err(Problem::new(StatusCode::UNAUTHORIZED, "the token is wrong"));
    }
    api.guard.warn(address, "failed_logins_per_minute", now);
    let detail =
        format_args!("this address is over {limit} wrong tokens a minute (failed_logins_per_minute)");
    Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, detail))
}

/// Follows `X-Forwarded-For` from the right, for as long as a trusted proxy wrote it.
fn client_address(peer: IpAddr, headers: &HeaderMap, is_trusted: impl Fn(IpAddr) -> bool) -> IpAddr {
    let lines = headers.get_all("x-forwarded-for");
    let hops = lines.iter().rev().flat_map(|line| line.to_str().unwrap_or_default().rsplit(','));
    let mut hops = hops.map_while(|hop| hop.trim().parse::<IpAddr>().ok());
    let mut address = peer;
    while is_trusted(address)
        && let Some(hop) = hops.next()
    {
        address = hop.to_canonical();
    }
    address
}

impl<S: Send + Sync> FromRequestParts<S> for Operator {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        parts
            .extensions
            .remove()
            .ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "this route needs the operator's token"))
    }
}

impl Operator {
    /// Works on the registry, on a thread that may wait for the disk. The work is finished, and so
    /// logged, even if the caller hangs up.
    pub async fn with_books<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Books, &Self) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let operator = self.clone();
        blocking(move || work(&mut operator.api.registry.lock(), &operator)).await
    }

    pub async fn shards(&self, broker: &str) -> Answer<Shards> {
        let name = broker.to_owned();
        let broker = self.with_books(move |books, _| Ok(Arc::clone(&books.hosted(&name)?.broker))).await?;
        Ok(Shards { remote: self.api.remote.clone(), broker })
    }

    /// Records what the operator has done. Text of theirs in it must be written with `{:?}`.
    pub fn log(&self, action: impl Display) {
        tracing::info!(target: super::ACTION_LOG, "the operator at {} {action}", self.address);
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::internal)?
}

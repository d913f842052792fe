//! What a caller may see, and a handler's only way to the brokers.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use weirmq_engine::Broker;
use weirmq_registry::registry::Books;
use weirmq_registry::registry::rows::{BrokerRow, KeyRow, Purpose};
use weirmq_registry::{Error, OPERATOR};

use crate::Api;
use crate::http::problem::{Answer, Problem};
use crate::shards::Shards;

#[derive(Clone)]
pub(crate) struct Caller {
    pub api: Arc<Api>,
    pub address: IpAddr,
    pub account: String,
    /// `None` for the operator's own token.
    pub key: Option<Arc<KeyRow>>,
    /// The one that the path names, unless the caller may see all.
    pub broker: Option<String>,
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "this route needs a token"))
    }
}

impl Caller {
    pub fn new(api: &Arc<Api>, address: IpAddr, key: Option<&Arc<KeyRow>>) -> Self {
        let account = key.map_or(OPERATOR, |key| &key.account).into();
        Self { api: Arc::clone(api), address, account, key: key.cloned(), broker: None }
    }

    /// The one broker that its token is for.
    pub fn scope(&self) -> Option<&str> {
        match &self.key.as_ref()?.purpose {
            Purpose::Token { broker, .. } => broker.as_deref(),
            Purpose::Link | Purpose::SignIn { .. } => None,
        }
    }

    pub fn is_operator(&self) -> bool {
        self.account == OPERATOR && self.scope().is_none()
    }

    pub fn may_see(&self, broker: &BrokerRow) -> bool {
        self.scope().is_none_or(|name| name == broker.name)
            && (self.account == OPERATOR || broker.owner.as_ref() == Some(&self.account))
    }

    /// Whether its key has not been ended since the request began.
    pub fn is_current(&self) -> bool {
        self.key.as_ref().is_none_or(|key| self.api.registry.logins().read().keys.contains_key(&key.digest))
    }

    pub fn require_operator(&self, deed: &str) -> Answer<()> {
        forbid_unless(self.is_operator(), format_args!("only the operator may {deed}"))
    }

    pub fn require_whole_account(&self, deed: &str) -> Answer<()> {
        forbid_unless(self.scope().is_none(), format_args!("a token for one broker cannot {deed}"))
    }

    /// A leaked token must not be able to entrench itself.
    pub fn require_person(&self, deed: &str) -> Answer<()> {
        let is_token = self.key.as_ref().is_some_and(|key| matches!(key.purpose, Purpose::Token { .. }));
        forbid_unless(!is_token, format_args!("a token cannot {deed}; sign in to the portal"))
    }

    /// Works on the registry, on a thread that may wait for the disk. The work is finished, and so
    /// logged, even if the caller hangs up.
    ///
    /// Their rights are checked again under the same lock, as a slow request can outlast their key, or
    /// their broker, whose name someone else may then take.
    pub async fn with_books<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Books, &Self) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let caller = self.clone();
        blocking(move || {
            let mut books = caller.api.registry.lock();
            if !caller.is_current() {
                return Err(Problem::new(StatusCode::UNAUTHORIZED, "this sign-in or token has ended"));
            }
            if let Some(name) = &caller.broker
                && !caller.may_see(&books.hosted(name)?.row)
            {
                return Err(Error::NotFound("broker").into());
            }
            work(&mut books, &caller)
        })
        .await
    }

    pub async fn shards(&self, broker: &str) -> Answer<Shards> {
        let name = broker.to_owned();
        let broker = self.with_books(move |books, _| Ok(Arc::clone(&books.hosted(&name)?.broker))).await?;
        Ok(Shards { remote: self.api.remote.clone(), broker })
    }

    /// Waits until what has been changed of these brokers has reached every session.
    pub async fn reviewed(&self, brokers: impl IntoIterator<Item = Arc<Broker>>) {
        for broker in brokers {
            Shards { broker, remote: self.api.remote.clone() }.reviewed().await;
        }
    }

    /// Records what the caller has done. Text of theirs in it must be written with `{:?}`.
    pub fn log(&self, action: impl Display) {
        let Self { account, address, .. } = self;
        if account == OPERATOR {
            tracing::info!(target: crate::ACTION_LOG, "the operator at {address} {action}");
        } else {
            tracing::info!("the account {account} at {address} {action}");
        }
    }
}

fn forbid_unless(is_allowed: bool, detail: impl Display) -> Answer<()> {
    if is_allowed { Ok(()) } else { Err(Problem::new(StatusCode::FORBIDDEN, detail)) }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::internal)?
}

//! What a caller may see, and a handler's only way to the brokers.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use weirmq_registry::rows::{BrokerRow, KeyPurpose, KeyRow};
use weirmq_registry::{Author, Error, OPERATOR, RegistryState, RegistryWriter};

use crate::Api;
use crate::http::blocking;
use crate::http::problem::{ApiResult, Problem};
use crate::shards::Shards;

#[derive(Clone)]
pub(crate) struct Caller {
    api: Arc<Api>,
    address: IpAddr,
    account: String,
    key: Option<Arc<KeyRow>>,
    /// A broker that the request is about, and that the caller must be allowed to see.
    broker: Option<String>,
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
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

    pub fn api(&self) -> &Arc<Api> {
        &self.api
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub fn account(&self) -> &str {
        &self.account
    }

    /// `None` for the operator's own token.
    pub fn key(&self) -> Option<&KeyRow> {
        self.key.as_deref()
    }

    /// From now on, [`Self::read`] and [`Self::write`] fail unless the caller may see this broker.
    pub fn set_broker(&mut self, broker: Option<String>) {
        self.broker = broker;
    }

    /// The one broker that its token is for.
    pub fn scope(&self) -> Option<&str> {
        match &self.key.as_ref()?.purpose {
            KeyPurpose::Token { broker, .. } => broker.as_deref(),
            KeyPurpose::Link | KeyPurpose::SignIn { .. } => None,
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
        self.key.as_ref().is_none_or(|key| self.api.registry.auth_index().key(&key.digest).is_some())
    }

    pub fn require_operator(&self, action: &str) -> ApiResult<()> {
        forbid_unless(self.is_operator(), format_args!("only the operator may {action}"))
    }

    pub fn require_whole_account(&self, action: &str) -> ApiResult<()> {
        forbid_unless(self.scope().is_none(), format_args!("a token for one broker cannot {action}"))
    }

    pub fn require_write_access(&self) -> ApiResult<()> {
        let is_read_only =
            self.key().is_some_and(|key| matches!(key.purpose, KeyPurpose::Token { read_only: true, .. }));
        forbid_unless(!is_read_only, "this token is read-only")
    }

    /// Where the URLs that it configures may lead.
    pub fn author(&self) -> Author {
        if self.is_operator() { Author::Operator } else { Author::Account }
    }

    /// For actions by which a leaked API token could gain access that outlasts it.
    pub fn forbid_api_token(&self, action: &str) -> ApiResult<()> {
        let is_token = self.key.as_ref().is_some_and(|key| matches!(key.purpose, KeyPurpose::Token { .. }));
        forbid_unless(!is_token, format_args!("a token cannot {action}; sign in to the portal"))
    }

    /// Reads the registry. It never waits for the disk, but may take long, so it has a thread of its own.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&RegistryState, &Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let caller = self.clone();
        blocking(move || {
            let registry = caller.api.registry.read();
            caller.check_access(&registry)?;
            work(&registry, &caller)
        })
        .await
    }

    /// Changes the registry. The work is finished, and so logged, even if the caller hangs up.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut RegistryWriter, &Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let caller = self.clone();
        blocking(move || {
            let mut registry = caller.api.registry.write();
            caller.check_access(&registry)?;
            work(&mut registry, &caller)
        })
        .await
    }

    /// It is checked at each use of the registry, under the same lock. A slow request can outlast the caller's
    /// key, or their broker, whose name someone else may then take.
    fn check_access(&self, registry: &RegistryState) -> ApiResult<()> {
        if !self.is_current() {
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "this sign-in or token has ended"));
        }
        if let Some(name) = &self.broker
            && !self.may_see(registry.brokers().get(name)?.row())
        {
            return Err(Error::NotFound("broker").into());
        }
        Ok(())
    }

    /// Like [`Self::write`]. It returns once the change has reached the broker's sessions on this node.
    pub async fn change_policy<T: Send + 'static>(
        &self,
        broker: &str,
        work: impl FnOnce(&mut RegistryWriter, &Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let shards = self.shards(broker).await?;
        let outcome = self.write(work).await?;
        shards.wait_for_policy().await;
        Ok(outcome)
    }

    pub async fn shards(&self, broker: &str) -> ApiResult<Shards> {
        let name = broker.to_owned();
        let broker =
            self.read(move |registry, _| Ok(Arc::clone(registry.brokers().get(&name)?.broker()))).await?;
        Ok(Shards::new(&self.api.workers, broker))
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

fn forbid_unless(is_allowed: bool, detail: impl Display) -> ApiResult<()> {
    if is_allowed { Ok(()) } else { Err(Problem::new(StatusCode::FORBIDDEN, detail)) }
}

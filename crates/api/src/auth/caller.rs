//! What a caller may see, and a handler's only way to the brokers.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use weirmq_registry::rows::{BrokerRow, KeyPurpose, KeyRow};
use weirmq_registry::{
    Access, AuditEntry, AuditedBroker, Author, Error, OPERATOR, RegistryState, RegistryWriter, Timestamp,
};

use crate::Api;
use crate::http::blocking;
use crate::http::problem::{ApiResult, Problem};
use crate::shards::Shards;

/// A longer one is cut. It may hold a client id or a filter.
const MAX_ACTION_BYTES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Caller {
    api: Arc<Api>,
    address: IpAddr,
    account: String,
    key: Option<Arc<KeyRow>>,
    /// A broker that the request is about, and the access to it that the request needs.
    broker: Option<(String, Access)>,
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

    /// For the holder of an account, who has proved that in another way than by a key.
    pub fn of_account(api: &Arc<Api>, address: IpAddr, account: &str) -> Self {
        Self { account: account.into(), ..Self::new(api, address, None) }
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

    /// From now on, [`Self::read`] and [`Self::write`] fail unless the caller has this access to this broker.
    pub fn set_broker(&mut self, broker: Option<String>, needed: Access) {
        self.broker = broker.map(|name| (name, needed));
    }

    /// The one broker that its token is for.
    pub fn scope(&self) -> Option<&str> {
        match &self.key.as_ref()?.purpose {
            KeyPurpose::Token { broker, .. } => broker.as_deref(),
            _ => None,
        }
    }

    pub fn is_operator(&self) -> bool {
        self.account == OPERATOR && self.scope().is_none()
    }

    pub fn access_to(&self, broker: &BrokerRow) -> Option<Access> {
        broker.access_of(&self.account).filter(|_| self.scope().is_none_or(|name| name == broker.name))
    }

    pub fn may_see(&self, broker: &BrokerRow) -> bool {
        self.access_to(broker).is_some()
    }

    /// To a caller who may not see it, the broker does not exist.
    pub fn require_access(&self, broker: &BrokerRow, needed: Access) -> ApiResult<()> {
        let held = self.access_to(broker).ok_or(Error::NotFound("broker"))?;
        let why = match held {
            Access::Viewer => "a viewer can change nothing, and publish nothing",
            Access::Admin | Access::Owner => "only the broker's owner may do this",
        };
        forbid_unless(held >= needed, why)
    }

    /// Whether its key has not been ended since the request began.
    fn is_current(&self) -> bool {
        self.key.as_ref().is_none_or(|key| self.api.registry.auth_index().key(&key.digest).is_some())
    }

    /// For a request that goes on: whether its key has ended, or its broker is no longer for it to see. The broker's
    /// deletion does not count.
    pub async fn has_lost_access(&self) -> bool {
        let name = self.broker.as_ref().map(|(name, _)| name.clone());
        let caller = Self { broker: None, ..self.clone() };
        let is_hidden = caller.read(move |registry, caller| {
            let entry = name.and_then(|name| registry.brokers().get(&name).ok());
            Ok(entry.is_some_and(|entry| !caller.may_see(entry.row())))
        });
        is_hidden.await.unwrap_or(true)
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
        let Some((name, needed)) = &self.broker else { return Ok(()) };
        self.require_access(registry.brokers().get(name)?.row(), *needed)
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

    /// Records a change in the audit log, under the broker that the request is about. Text of the caller's in it must
    /// be written with `{:?}`.
    pub fn audit(&self, action: impl Display) {
        let broker = self.broker.as_ref().and_then(|(name, _)| {
            let id = self.api.registry.auth_index().broker(name)?.id();
            Some(AuditedBroker { id, name: name.clone() })
        });
        self.record(broker, None, action.to_string());
    }

    /// The same for a broker that the path does not name, or that is gone.
    pub fn audit_in(&self, broker: &BrokerRow, action: impl Display) {
        self.audit_about(None, Some(broker), action);
    }

    /// The same for a change that the account `about` is to see, even if it can no longer see the broker.
    pub fn audit_about(&self, about: Option<&str>, broker: Option<&BrokerRow>, action: impl Display) {
        let broker = broker.map(|row| AuditedBroker { id: row.id, name: row.name.clone() });
        self.record(broker, about.map(String::from), action.to_string());
    }

    fn record(&self, broker: Option<AuditedBroker>, about: Option<String>, mut action: String) {
        action.truncate(action.floor_char_boundary(MAX_ACTION_BYTES));
        self.log(&action);
        let token = self.key().and_then(|key| match &key.purpose {
            KeyPurpose::Token { name, .. } => Some(name.clone()),
            _ => None,
        });
        let (account, address) = (self.account.clone(), self.address);
        let entry = AuditEntry { time: Timestamp::now(), account, token, address, broker, about, action };
        self.api.registry.audit_log().record(entry);
    }

    /// Records what the caller has done in the server's log alone.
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

//! An account's API tokens.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{KeyPurpose, KeyRow};
use weirmq_registry::{Access, Error, IssuedKey, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_tokens, create_token)).routes(routes!(revoke_token))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Token)]
struct TokenView {
    id: String,
    name: String,
    /// With `null`, it reaches all the account's brokers.
    broker: Option<String>,
    read_only: bool,
    /// In the answer that makes it, and never again.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
}

impl TokenView {
    fn new(key: &KeyRow) -> Option<Self> {
        let KeyPurpose::Token { name, broker, read_only } = &key.purpose else { return None };
        Some(Self {
            id: key.id.clone(),
            name: name.clone(),
            broker: broker.clone(),
            read_only: *read_only,
            token: None,
            created_at: key.created_at,
            expires_at: key.expires_at,
        })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewToken {
    /// A note on what it is for.
    name: Option<String>,
    /// It can then change nothing and publish nothing, as suits Prometheus.
    read_only: Option<bool>,
    /// The one broker that it is to reach.
    broker: Option<String>,
    expires_at: Option<Timestamp>,
    /// In seconds from now.
    expires_in: Option<u64>,
}

/// List the caller's tokens, oldest first
#[utoipa::path(get, path = "/api/v1/account/tokens", params(Paging), responses((status = OK, body = Page<TokenView>)))]
async fn list_tokens(caller: Caller, Query(paging): Query<Paging>) -> ApiResult<Json<Page<TokenView>>> {
    caller.forbid_api_token("list tokens")?;
    let listed = caller.read(move |registry, caller| {
        let mut pager = paging.pager()?;
        for token in registry.keys().of(caller.account()).filter_map(TokenView::new) {
            pager.offer(token.created_at.seconds(), &token.id.clone(), || token);
        }
        Ok(Json(pager.finish()))
    });
    listed.await
}

/// Make a token
#[utoipa::path(post, path = "/api/v1/account/tokens", request_body = NewToken, responses((status = CREATED, body = TokenView)))]
async fn create_token(
    mut caller: Caller,
    Body(new): Body<NewToken>,
) -> ApiResult<(StatusCode, Json<TokenView>)> {
    caller.forbid_api_token("make tokens")?;
    let expires_at = Timestamp::expiry(new.expires_at, new.expires_in)?;
    caller.set_broker(new.broker.clone(), Access::Viewer);
    let made = caller.write(move |registry, caller| {
        let IssuedKey { secret, key } = registry.issue_token(
            caller.account(),
            new.name.unwrap_or_else(|| "unnamed".into()),
            new.broker,
            new.read_only == Some(true),
            expires_at,
        )?;
        let view = TokenView::new(&key).expect("it is a token");
        caller.audit(format_args!("created the token {:?}", view.name));
        Ok((StatusCode::CREATED, Json(TokenView { token: Some(secret), ..view })))
    });
    made.await
}

/// Revoke a token
#[utoipa::path(delete, path = "/api/v1/account/tokens/{id}", responses((status = NO_CONTENT)))]
async fn revoke_token(caller: Caller, Path(id): Path<String>) -> ApiResult<StatusCode> {
    caller.forbid_api_token("revoke tokens")?;
    let revoked = caller.write(move |registry, caller| {
        let key = registry.keys().of(caller.account()).find(|key| key.id == id);
        let token = key.and_then(TokenView::new).ok_or(Error::NotFound("token"))?;
        registry.revoke_key(caller.account(), &id)?;
        caller.audit(format_args!("revoked the token {:?}", token.name));
        Ok(StatusCode::NO_CONTENT)
    });
    revoked.await
}

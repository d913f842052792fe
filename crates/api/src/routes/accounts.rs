//! All accounts, as the operator sees them.

use super::audit::describe_changes;
use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::Broker;
use weirmq_registry::{AccountUpdate, IssuedKey, OPERATOR, Timestamp, account_name};
use weirmq_registry::{RegistryState, RegistryWriter};

use super::Routes;
use super::account::{AccountView, check_unchanged};
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query, nullable};
use crate::http::page::{Page, Paging, Search};
use crate::http::precondition::{IfMatch, Tagged};
use crate::http::problem::ApiResult;

pub fn operator_routes() -> Routes {
    Routes::new()
        .routes(routes!(list_accounts, create_account))
        .routes(routes!(show_account, update_account, delete_account))
        .routes(routes!(make_login_link))
}

/// It has no password, so its holder needs a login link.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewAccount {
    name: String,
    /// Unless given, this and `plans` follow `[accounts]` in the configuration.
    max_brokers: Option<u32>,
    plans: Option<Vec<String>>,
}

/// What is left out stays, and `null` goes back to `[accounts]` in the configuration.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AccountChange {
    /// Suspending ends its brokers' connections, and its sign-ins and tokens. Its data stays.
    suspended: Option<bool>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<u32>)]
    max_brokers: Option<Option<u32>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Vec<String>>)]
    plans: Option<Option<Vec<String>>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLoginLink {
    /// Also end the account's password, e-mail address, single sign-on, sign-ins and tokens now.
    reset_password: Option<bool>,
}

/// It works once, and replaces any earlier one.
#[derive(Serialize, ToSchema)]
struct LoginLink {
    url: String,
    expires_at: Option<Timestamp>,
}

/// List the accounts
#[utoipa::path(get, path = "/api/v1/accounts", params(Search, Paging), responses((status = OK, body = Page<AccountView>)))]
async fn list_accounts(
    caller: Caller,
    Query(search): Query<Search>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<AccountView>>> {
    let listed = caller.read(move |registry, _| {
        paging.of_some(
            registry.accounts().all(),
            |name, _| search.finds(name),
            |_, account| AccountView::new(registry, account),
        )
    });
    listed.await.map(Json)
}

/// Make an account
#[utoipa::path(post, path = "/api/v1/accounts", request_body = NewAccount, responses((status = CREATED, body = AccountView)))]
async fn create_account(
    caller: Caller,
    Body(new): Body<NewAccount>,
) -> ApiResult<(StatusCode, Json<AccountView>)> {
    let name = account_name(&new.name)?;
    let update =
        AccountUpdate { suspended: None, max_brokers: Some(new.max_brokers), plans: Some(new.plans) };
    let made = caller.write(move |registry, caller| {
        registry.create_account(&name, update)?;
        caller.audit(format_args!("created the account {name}"));
        Ok((StatusCode::CREATED, Json(AccountView::new(registry, registry.accounts().get(&name)?))))
    });
    made.await
}

/// Show an account
#[utoipa::path(get, path = "/api/v1/accounts/{account}", responses((status = OK, body = AccountView)))]
async fn show_account(caller: Caller, Path(account): Path<String>) -> ApiResult<Tagged<AccountView>> {
    caller
        .read(move |registry, _| Ok(AccountView::new(registry, registry.accounts().get(&account)?).tagged()))
        .await
}

/// Change what an account may have, suspend it or resume it
#[utoipa::path(patch, path = "/api/v1/accounts/{account}", params(IfMatch), request_body = AccountChange, responses((status = OK, body = AccountView)))]
async fn update_account(
    caller: Caller,
    Path(account): Path<String>,
    if_match: IfMatch,
    Body(AccountChange { suspended, max_brokers, plans }): Body<AccountChange>,
) -> ApiResult<Tagged<AccountView>> {
    let name = account.clone();
    let changed = caller.write(move |registry, caller| {
        check_unchanged(registry, &name, &if_match)?;
        let settings = |registry: &RegistryState| {
            let row = registry.accounts().get(&name)?;
            ApiResult::Ok(
                json!({ "suspended": row.suspended, "max_brokers": row.max_brokers, "plans": row.plans }),
            )
        };
        let old = settings(registry)?;
        let brokers = registry.update_account(&name, AccountUpdate { suspended, max_brokers, plans })?;
        let changes = describe_changes(&old, &settings(registry)?);
        caller.audit_about(Some(&name), None, format_args!("changed the account {name}: {changes}"));
        Ok(brokers)
    });
    caller.api().wait_for_policy(changed.await?).await;
    show_account(caller, Path(account)).await
}

/// Deletes an account, and says so in the audit log of each broker of which it was a member.
pub(super) fn delete_with_memberships(
    registry: &mut RegistryWriter,
    caller: &Caller,
    account: &str,
) -> ApiResult<Vec<Arc<Broker>>> {
    let rows = registry.brokers().all().values().map(|entry| entry.row());
    let joined = Vec::from_iter(rows.filter(|row| row.members.contains_key(account)).cloned());
    let brokers = registry.delete_account(account)?;
    for row in joined {
        caller.audit_in(
            &row,
            format_args!("removed the member {account} from the broker {}, with its account", row.name),
        );
    }
    Ok(brokers)
}

/// Delete an account, with its brokers and all that they hold
#[utoipa::path(delete, path = "/api/v1/accounts/{account}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn delete_account(
    caller: Caller,
    Path(account): Path<String>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    let deleted = caller.write(move |registry, caller| {
        check_unchanged(registry, &account, &if_match)?;
        let brokers = delete_with_memberships(registry, caller, &account)?;
        caller.audit(format_args!("deleted the account {account}"));
        Ok(brokers)
    });
    caller.api().wait_for_policy(deleted.await?).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Make a link with which an account's holder signs in and sets a password
#[utoipa::path(post, path = "/api/v1/accounts/{account}/login-link", params(IfMatch), request_body = NewLoginLink, responses((status = CREATED, body = LoginLink)))]
async fn make_login_link(
    caller: Caller,
    Path(account): Path<String>,
    if_match: IfMatch,
    Body(new): Body<NewLoginLink>,
) -> ApiResult<(StatusCode, Json<LoginLink>)> {
    if account == OPERATOR {
        caller.forbid_api_token("make a login link for the operator")?;
    }
    let made = caller.write(move |registry, caller| {
        check_unchanged(registry, &account, &if_match)?;
        let resets = new.reset_password.unwrap_or_default();
        let IssuedKey { secret, key } = registry.issue_link(&account, resets)?;
        caller.audit(format_args!(
            "made a login link for {account}{}",
            if resets { ", and reset its password" } else { "" }
        ));
        let url = caller.api().site.read().login_link(&secret);
        Ok((StatusCode::CREATED, Json(LoginLink { url, expires_at: key.expires_at })))
    });
    made.await
}

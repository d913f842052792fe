//! The caller's own account.

use std::time::Duration;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{AccountRow, KeyPurpose, KeyRow};
use weirmq_registry::{Error, OPERATOR, RegistryState, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords::{self, Requester};
use crate::http::extract::Body;
use crate::http::precondition::{ETag, IfMatch, Tagged};
use crate::http::problem::{ApiResult, Problem};

/// For this long after a sign-in by link, a forgotten password can be replaced.
const RESET_TIME: Duration = Duration::from_secs(60 * 60);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(show_own_account, delete_own_account)).routes(routes!(change_password))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Account)]
pub struct AccountView {
    name: String,
    operator: bool,
    suspended: bool,
    has_password: bool,
    /// Whether this caller can set a password without giving the present one.
    may_reset_password: bool,
    /// It has been verified.
    email: Option<String>,
    /// An address that has been sent a link, which has not been followed yet.
    pending_email: Option<String>,
    /// It can sign in through the OpenID provider.
    has_sso: bool,
    /// How many it owns.
    brokers: usize,
    /// `null` is no limit.
    max_brokers: Option<u32>,
    /// Those that it may make brokers on.
    plans: Vec<String>,
    created_at: Timestamp,
    /// It also changes when the account gains or loses a broker.
    etag: ETag,
}

impl AccountView {
    pub fn new(registry: &RegistryState, row: &AccountRow) -> Self {
        Self {
            name: row.name.clone(),
            operator: row.name == OPERATOR,
            suspended: row.suspended,
            has_password: row.password.is_some(),
            may_reset_password: false,
            email: row.email.clone(),
            pending_email: registry.keys().of(&row.name).find_map(|key| match &key.purpose {
                KeyPurpose::EmailVerification { address } => Some(address.clone()),
                _ => None,
            }),
            has_sso: row.sso.is_some(),
            brokers: registry.brokers().owned_by(&row.name).count(),
            max_brokers: Some(registry.hosting().max_brokers_of(row)).filter(|&limit| limit != u32::MAX),
            plans: registry.hosting().plans_of(row),
            created_at: row.created_at,
            etag: account_etag(registry, row),
        }
    }

    pub fn tagged(self) -> Tagged<Self> {
        Tagged(self.etag.clone(), self)
    }

    pub fn of_holder(registry: &RegistryState, key: &KeyRow) -> Result<Self, Error> {
        let view = Self::new(registry, registry.accounts().get(&key.account)?);
        let may_reset_password = match key.purpose {
            KeyPurpose::SignIn { by_link } => {
                !view.has_password || (by_link && Timestamp::now() < key.created_at.later(RESET_TIME))
            }
            _ => false,
        };
        Ok(Self { may_reset_password, ..view })
    }

    async fn of_caller(caller: &Caller) -> ApiResult<Self> {
        let view = caller.read(|registry, caller| match caller.key() {
            Some(key) => Ok(Self::of_holder(registry, key)?),
            None => Ok(Self {
                may_reset_password: true,
                ..Self::new(registry, registry.accounts().get(OPERATOR)?)
            }),
        });
        view.await
    }
}

fn account_etag(registry: &RegistryState, row: &AccountRow) -> ETag {
    let brokers = Vec::from_iter(registry.brokers().owned_by(&row.name).map(|entry| entry.id()));
    ETag::of(&(&row.name, row.created_at, row.suspended, row.max_brokers, &row.plans, brokers))
}

pub(super) fn check_unchanged(registry: &RegistryState, account: &str, if_match: &IfMatch) -> ApiResult<()> {
    if_match.check(&account_etag(registry, registry.accounts().get(account)?), "this account")
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PasswordChange {
    /// Needed unless the account has `may_reset_password`.
    current_password: Option<String>,
    /// At least 8 characters.
    password: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Farewell)]
struct AccountDeletion {
    /// Needed unless the account has `may_reset_password`.
    current_password: Option<String>,
}

/// Show the caller's account
#[utoipa::path(get, path = "/api/v1/account", responses((status = OK, body = AccountView)))]
async fn show_own_account(caller: Caller) -> ApiResult<Tagged<AccountView>> {
    AccountView::of_caller(&caller).await.map(AccountView::tagged)
}

/// Set the caller's password
///
/// All sign-ins end, and the answer has the cookie of a new one. Tokens stay.
#[utoipa::path(post, path = "/api/v1/account/password", request_body = PasswordChange, responses((status = NO_CONTENT)))]
async fn change_password(
    caller: Caller,
    Body(change): Body<PasswordChange>,
) -> ApiResult<(StatusCode, SetCookie)> {
    caller.forbid_api_token("change the password")?;
    passwords::check_account_password(&change.password)?;
    confirm_password(&caller, change.current_password).await?;
    let password = passwords::hash(Requester::Account(caller.account().into()), change.password).await?;
    let changed = caller.write(move |registry, caller| {
        registry.set_password(caller.account(), password)?;
        caller.audit("set a new password");
        Ok((StatusCode::NO_CONTENT, cookies::set(caller.api(), registry.sign_in(caller.account(), false)?)))
    });
    changed.await
}

/// Delete the caller's account, with its brokers and all that they hold
#[utoipa::path(delete, path = "/api/v1/account", params(IfMatch), request_body = AccountDeletion, responses((status = NO_CONTENT)))]
async fn delete_own_account(
    caller: Caller,
    if_match: IfMatch,
    Body(deletion): Body<AccountDeletion>,
) -> ApiResult<(StatusCode, SetCookie)> {
    caller.forbid_api_token("delete the account")?;
    confirm_password(&caller, deletion.current_password).await?;
    let deleted = caller.write(move |registry, caller| {
        check_unchanged(registry, caller.account(), &if_match)?;
        // Or else its owner could sign up again, and so lift the suspension.
        if let Some(entry) = registry.brokers().owned_by(caller.account()).find(|entry| entry.is_suspended())
        {
            let name = &entry.row().name;
            caller.require_operator(&format!("delete an account whose broker {name} is suspended"))?;
        }
        let brokers = super::accounts::delete_with_memberships(registry, caller, caller.account())?;
        caller.audit("deleted its account");
        Ok(brokers)
    });
    caller.api().wait_for_policy(deleted.await?).await;
    Ok((StatusCode::NO_CONTENT, cookies::clear(caller.api())))
}

/// Makes sure that it is the account's holder who sits at this browser. A password that is given is checked even
/// where none is needed, because a wrong one suggests that another account was meant.
pub(super) async fn confirm_password(caller: &Caller, password: Option<String>) -> ApiResult<()> {
    let account = AccountView::of_caller(caller).await?;
    let is_given = password.as_ref().is_some_and(|password| !password.is_empty());
    if account.may_reset_password && !(is_given && account.has_password) {
        return Ok(());
    }
    let password = password.ok_or_else(|| Problem::invalid("current_password", "it is missing"))?;
    let checked = passwords::verify(caller.api(), caller.address(), caller.account(), password).await?;
    let wrong =
        || Problem::new(StatusCode::FORBIDDEN, "the current password is wrong").about("current_password");
    checked.map(drop).ok_or_else(wrong)
}

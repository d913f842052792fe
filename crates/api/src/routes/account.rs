//! The caller's own account.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::registry::rows::{KeyRow, Purpose};
use weirmq_registry::registry::{Account, Books};
use weirmq_registry::timestamp::Timestamp;
use weirmq_registry::{Error, OPERATOR};

use super::Routes;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords::{self, Requester};
use crate::http::extract::Body;
use crate::http::problem::{Answer, Problem};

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
    /// How many it owns.
    brokers: usize,
    /// `null` is no limit.
    max_brokers: Option<u32>,
    /// Those that it may make brokers on.
    plans: Vec<String>,
    created_at: Timestamp,
}

impl AccountView {
    pub fn new(books: &Books, Account { row, brokers, .. }: &Account) -> Self {
        Self {
            name: row.name.clone(),
            operator: row.name == OPERATOR,
            suspended: row.suspended,
            has_password: row.password.is_some(),
            may_reset_password: false,
            brokers: brokers.len(),
            max_brokers: Some(books.max_brokers_of(row)).filter(|&most| most != u32::MAX),
            plans: books.plans_of(row),
            created_at: row.created_at,
        }
    }

    pub fn of_holder(books: &Books, key: &KeyRow) -> Result<Self, Error> {
        let view = Self::new(books, books.account(&key.account)?);
        let may_reset_password = match key.purpose {
            Purpose::SignIn { by_link } => {
                !view.has_password || (by_link && Timestamp::now() < key.created_at.later(RESET_TIME))
            }
            Purpose::Link | Purpose::Token { .. } => false,
        };
        Ok(Self { may_reset_password, ..view })
    }

    async fn of_caller(caller: &Caller) -> Answer<Self> {
        let view = caller.with_books(|books, caller| match &caller.key {
            Some(key) => Ok(Self::of_holder(books, key)?),
            None => Ok(Self { may_reset_password: true, ..Self::new(books, books.account(OPERATOR)?) }),
        });
        view.await
    }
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
struct Farewell {
    /// Needed unless the account has `may_reset_password`.
    current_password: Option<String>,
}

/// Show the caller's account
#[utoipa::path(get, path = "/api/v1/account", responses((status = OK, body = AccountView)))]
async fn show_own_account(caller: Caller) -> Answer<Json<AccountView>> {
    AccountView::of_caller(&caller).await.map(Json)
}

/// Set the caller's password
///
/// All sign-ins end, and the answer has the cookie of a new one. Tokens stay.
#[utoipa::path(post, path = "/api/v1/account/password", request_body = PasswordChange, responses((status = NO_CONTENT)))]
async fn change_password(
    caller: Caller,
    Body(change): Body<PasswordChange>,
) -> Answer<(StatusCode, SetCookie)> {
    caller.require_person("change the password")?;
    passwords::check_is_fit_for_account(&change.password)?;
    confirm(&caller, change.current_password).await?;
    let password = passwords::hash(Requester::Account(caller.account.clone()), change.password).await?;
    let changed = caller.with_books(move |books, caller| {
        books.set_password(&caller.account, Some(password))?;
        caller.log("set a new password");
        Ok((StatusCode::NO_CONTENT, cookies::set(&caller.api, books.sign_in(&caller.account, false)?)))
    });
    changed.await
}

/// Delete the caller's account, with its brokers and all that they hold
#[utoipa::path(delete, path = "/api/v1/account", request_body = Farewell, responses((status = NO_CONTENT)))]
async fn delete_own_account(
    caller: Caller,
    Body(farewell): Body<Farewell>,
) -> Answer<(StatusCode, SetCookie)> {
    caller.require_person("delete the account")?;
    confirm(&caller, farewell.current_password).await?;
    let deleted = caller.with_books(|books, caller| {
        Ok(books.delete_account(&caller.account).inspect(|_| caller.log("deleted itself"))?)
    });
    caller.reviewed(deleted.await?).await;
    Ok((StatusCode::NO_CONTENT, cookies::clear(&caller.api)))
}

/// Makes sure that it is the account's holder who sits at this browser.
async fn confirm(caller: &Caller, password: Option<String>) -> Answer<()> {
    if AccountView::of_caller(caller).await?.may_reset_password {
        return Ok(());
    }
    let password = password.ok_or_else(|| Problem::invalid("current_password", "it is missing"))?;
    let checked = passwords::verify(&caller.api, caller.address, &caller.account, password).await?;
    let wrong =
        || Problem::new(StatusCode::FORBIDDEN, "the current password is wrong").about("current_password");
    checked.map(drop).ok_or_else(wrong)
}

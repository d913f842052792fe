//! An account's e-mail address, and resetting a password through it.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_outbound::parse_email_address;
use weirmq_registry::rows::{AccountRow, KeyPurpose, KeyRow};
use weirmq_registry::{Error, RegistryWriter};

use super::Routes;
use super::account::{AccountView, confirm_password};
use super::sign_in::{Proof, start_sign_in};
use crate::auth::ClientAddress;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords::{self, Requester};
use crate::http::blocking;
use crate::http::extract::Body;
use crate::http::problem::{ApiResult, Problem};
use crate::{Api, mail};

pub(super) const ADDRESS_FIX: &str = "give an e-mail address, such as ada@example.com";

pub fn open_routes() -> Routes {
    Routes::new()
        .routes(routes!(verify_email))
        .routes(routes!(request_password_reset))
        .routes(routes!(finish_password_reset))
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(change_email))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EmailChange {
    /// Without it, the account's address is removed.
    email: Option<String>,
    /// Needed unless the account has `may_reset_password`.
    current_password: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EmailVerification {
    /// What follows the `#` in the link.
    link: String,
}

#[derive(Serialize, ToSchema)]
struct VerifiedEmail {
    account: String,
    email: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ResetRequest {
    /// An account's name, or its verified address.
    name: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PasswordReset {
    /// What follows the `#` in the link.
    link: String,
    password: String,
}

/// Give the caller's account an e-mail address
///
/// The address is sent a link, and counts once that has been followed.
#[utoipa::path(post, path = "/api/v1/account/email", request_body = EmailChange, responses((status = NO_CONTENT)))]
async fn change_email(caller: Caller, Body(change): Body<EmailChange>) -> ApiResult<StatusCode> {
    caller.forbid_api_token("change the e-mail address")?;
    let parse = |typed: String| {
        require_mail(caller.api())?;
        parse_email_address(&typed).ok_or_else(|| Problem::invalid("email", ADDRESS_FIX))
    };
    let address = change.email.map(parse).transpose()?;
    confirm_password(&caller, change.current_password).await?;
    let changed = caller.write(move |registry, caller| {
        let Some(address) = address else {
            registry.set_email(caller.account(), None)?;
            caller.audit("removed its e-mail address");
            return Ok(());
        };
        caller.api().count_mail_request(Requester::Account(caller.account().into()))?;
        begin_verification(caller.api(), registry, caller.account(), address.clone())?;
        caller.audit(format_args!("asked to verify the e-mail address {address}"));
        Ok(())
    });
    changed.await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) fn begin_verification(
    api: &Api,
    registry: &mut RegistryWriter,
    account: &str,
    address: String,
) -> ApiResult<()> {
    // Counted apart from resets, so that nobody can use up another's resets by giving their address.
    api.count_mail_to(&format!("verify {address}"))?;
    let issued =
        registry.issue_one_time_key(account, KeyPurpose::EmailVerification { address: address.clone() })?;
    mail::send_verification(api, &address, account, &issued.secret);
    Ok(())
}

/// Confirm an e-mail address, with the link that it was sent
#[utoipa::path(post, path = "/api/v1/verify-email", request_body = EmailVerification, responses((status = OK, body = VerifiedEmail)))]
async fn verify_email(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    Body(given): Body<EmailVerification>,
) -> ApiResult<Json<VerifiedEmail>> {
    blocking(move || {
        let mut registry = api.registry.write();
        let key = api.find_key(given.link.trim());
        let Some(KeyRow { account, purpose: KeyPurpose::EmailVerification { address: email }, .. }) =
            key.as_deref()
        else {
            return Err(link_has_ended(&api, address));
        };
        registry.set_email(account, Some(email.clone()))?;
        Caller::of_account(&api, address, account).audit(format_args!("verified the e-mail address {email}"));
        Ok(Json(VerifiedEmail { account: account.clone(), email: email.clone() }))
    })
    .await
}

/// Ask for a link that resets a password
///
/// It goes to the account's verified address. The answer is the same, and as quick, if there is no such account.
#[utoipa::path(post, path = "/api/v1/password-reset", request_body = ResetRequest, responses((status = ACCEPTED)))]
async fn request_password_reset(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(given): Body<ResetRequest>,
) -> ApiResult<StatusCode> {
    cookies::check_origin(&api, &headers)?;
    require_mail(&api)?;
    api.count_mail_request(Requester::at(address))?;
    tokio::task::spawn_blocking(move || {
        if let Err(error) = send_reset_links(&api, &given.name.trim().to_ascii_lowercase()) {
            tracing::warn!("a link to reset a password has not been sent: {error}");
        }
    });
    Ok(StatusCode::ACCEPTED)
}

fn send_reset_links(api: &Api, typed: &str) -> Result<(), Error> {
    // A password would let its holder in after the provider has locked them out.
    let has_only_sso = |row: &AccountRow| row.sso.is_some() && row.password.is_none();
    let mut registry = api.registry.write();
    let accounts = registry.accounts().all().values().filter(|row| !row.suspended && !has_only_sso(row));
    let meant = accounts.filter(|row| row.name == typed || row.email.as_deref() == Some(typed));
    for (name, address) in
        Vec::from_iter(meant.filter_map(|row| Some((row.name.clone(), row.email.clone()?))))
    {
        if api.count_mail_to(&address).is_ok() {
            let issued = registry.issue_one_time_key(&name, KeyPurpose::PasswordReset)?;
            mail::send_password_reset(api, &address, &name, &issued.secret);
        }
    }
    Ok(())
}

/// Set a password with the link that was mailed, and sign in
///
/// All other sign-ins end. Tokens stay.
#[utoipa::path(post, path = "/api/v1/password-reset/finish", request_body = PasswordReset, responses((status = OK, body = AccountView)))]
async fn finish_password_reset(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(PasswordReset { link, password }): Body<PasswordReset>,
) -> ApiResult<(SetCookie, Json<AccountView>)> {
    cookies::check_origin(&api, &headers)?;
    let find_key = move |api: &Api| {
        let key = api.find_key(link.trim()).filter(|key| matches!(key.purpose, KeyPurpose::PasswordReset));
        key.ok_or_else(|| link_has_ended(api, address))
    };
    find_key(&api)?;
    passwords::check_account_password(&password)?;
    let password = passwords::hash(Requester::at(address), password).await?;
    blocking(move || {
        let mut registry = api.registry.write();
        // It may have been used while the password was being hashed.
        let key = find_key(&api)?;
        registry.set_password(&key.account, password)?;
        Caller::of_account(&api, address, &key.account).audit("reset its password by mail");
        let (cookie, account) = start_sign_in(&api, &mut registry, address, &key.account, Proof::Password)?;
        Ok((cookie, Json(account)))
    })
    .await
}

fn require_mail(api: &Api) -> Result<(), Error> {
    if api.outbox.has_server() { Ok(()) } else { Err(Error::conflict(None, "this server sends no mail")) }
}

fn link_has_ended(api: &Api, address: IpAddr) -> Problem {
    let why = "this link has been used, replaced or has expired; ask for a new one";
    api.count_failure(address).err().unwrap_or_else(|| Problem::new(StatusCode::FORBIDDEN, why))
}

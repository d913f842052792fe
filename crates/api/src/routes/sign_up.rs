//! Making an account for oneself. The route is open.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_outbound::parse_email_address;
use weirmq_registry::rows::AccountRow;
use weirmq_registry::{Digest, RegistryState, RegistryWriter, account_name};

use super::account::AccountView;
use super::invitations::describe_joining;
use super::sign_in::{Proof, start_sign_in};
use super::{Routes, email};
use crate::Api;
use crate::auth::ClientAddress;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords::{self, Requester};
use crate::http::blocking;
use crate::http::extract::Body;
use crate::http::problem::{ApiResult, Problem};

/// What guesses at the invite code are counted under. No account can have this name.
const INVITE_CODE: &str = "";

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(sign_up))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignUp {
    name: String,
    password: String,
    /// Needed where the server sends mail, unless `name` is an address.
    email: Option<String>,
    invite_code: Option<String>,
    /// What follows the `#` in the link of an invitation to a broker. The account joins that broker, and gets none
    /// of its own. It needs neither sign-up nor the invite code, but without those it may never make a broker.
    invitation: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct SignedUp {
    pub account: AccountView,
    /// The broker that it has been given or has joined, if any.
    pub broker: Option<String>,
}

/// Make an account with a broker, and sign in to it
#[utoipa::path(post, path = "/api/v1/sign-up", request_body = SignUp, responses((status = CREATED, body = SignedUp)))]
async fn sign_up(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(given): Body<SignUp>,
) -> ApiResult<(StatusCode, SetCookie, Json<SignedUp>)> {
    cookies::check_origin(&api, &headers)?;
    let own = Arc::clone(&api);
    let checked = blocking(move || Ok((new_account(&own, &own.registry.read(), address, &given)?, given)));
    let (mut row, given) = checked.await?;
    passwords::check_account_password(&given.password)?;
    let email_address = api.outbox.has_server().then(|| email_address(&given)).transpose()?;
    api.count_sign_up(address)?;
    row.password = Some(passwords::hash(Requester::at(address), given.password).await?);
    blocking(move || {
        let mut registry = api.registry.write();
        let name = row.name.clone();
        let broker = create_account(&api, &mut registry, address, row, given.invitation.as_deref())?;
        // The account exists by now, and its page offers to send the mail again.
        if let Some(email_address) = email_address {
            let _ = email::begin_verification(&api, &mut registry, &name, email_address);
        }
        let (cookie, account) = start_sign_in(&api, &mut registry, address, &name, Proof::Password)?;
        Ok((StatusCode::CREATED, cookie, Json(SignedUp { account, broker })))
    })
    .await
}

/// Gives the broker that it has been given or has joined.
pub(super) fn create_account(
    api: &Arc<Api>,
    registry: &mut RegistryWriter,
    address: IpAddr,
    row: AccountRow,
    invitation: Option<&str>,
) -> ApiResult<Option<String>> {
    let caller = Caller::of_account(api, address, &row.name);
    let (broker, action) = match invitation.map(str::trim) {
        Some(secret) => {
            let (broker, open) = registry.invitation(secret)?;
            let joined = (Some(broker.name.clone()), describe_joining(&broker.name, &open.id, open.role));
            registry.sign_up_invited(row, secret)?;
            joined
        }
        None => (registry.sign_up(row)?, "got its first broker".into()),
    };
    caller.audit("signed up");
    if let Some(name) = &broker {
        caller.audit_in(registry.brokers().get(name)?.row(), action);
    }
    Ok(broker)
}

fn new_account(
    api: &Api,
    registry: &RegistryState,
    address: IpAddr,
    given: &SignUp,
) -> ApiResult<AccountRow> {
    let invite_code = given.invite_code.as_deref().unwrap_or_default().trim();
    let rules = &registry.hosting().accounts;
    let is_invited =
        given.invitation.as_ref().map(|secret| registry.invitation(secret.trim())).transpose()?.is_some();
    let lacks_code = rules.invite_code.is_some() && invite_code.is_empty();
    let is_guest = is_invited && (!rules.sign_up || lacks_code);
    if !is_guest {
        check_sign_up(api, registry, address, invite_code)?;
    }
    let name = account_name(&given.name)?;
    registry.accounts().check_name_is_free(&name)?;
    Ok(AccountRow { max_brokers: is_guest.then_some(0), ..AccountRow::new(&name, None) })
}

fn check_sign_up(api: &Api, registry: &RegistryState, address: IpAddr, invite_code: &str) -> ApiResult<()> {
    let rules = &registry.hosting().accounts;
    if !rules.sign_up {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            "sign-up is off here; ask the operator for an account",
        ));
    }
    let Some(code) = &rules.invite_code else { return Ok(()) };
    api.count_guess(address, INVITE_CODE)?;
    if !Digest::of(code.as_bytes()).is_of(invite_code.as_bytes()) {
        return Err(Problem::new(StatusCode::FORBIDDEN, "the invite code is wrong").about("invite_code"));
    }
    api.refund_guess(address, INVITE_CODE);
    Ok(())
}

fn email_address(given: &SignUp) -> ApiResult<String> {
    let typed = given.email.as_ref().filter(|typed| !typed.trim().is_empty()).unwrap_or(&given.name);
    parse_email_address(typed).ok_or_else(|| Problem::invalid("email", email::ADDRESS_FIX))
}

//! Single sign-on through an OpenID provider.
//!
//! The provider sends the browser back to a page of the portal, whose script finishes the flow. That request is from
//! the portal's own origin, and so has the cookies, which are all `SameSite=Strict`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_outbound::parse_email_address;
use weirmq_registry::rows::{AccountRow, KeyPurpose};
use weirmq_registry::{
    Error, OidcFlow, OidcProvider, OidcUser, RegistryState, RegistryWriter, account_name, random_secret,
    random_text,
};

use super::Routes;
use super::account::confirm_password;
use super::sign_in::{Proof, start_sign_in};
use super::sign_up::{self, SignedUp};
use crate::Api;
use crate::auth::ClientAddress;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::http::blocking;
use crate::http::extract::Body;
use crate::http::problem::{ApiResult, Problem};

/// It marks a flow that connects an identity to an account, and does not sign in.
const CONNECTING: &str = "connect.";
/// Leaves room in an account's name for a suffix.
const MAX_NAME_BYTES: usize = 120;

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(begin_sso)).routes(routes!(finish_sso))
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(connect_sso, disconnect_sso))
}

#[derive(Serialize, ToSchema)]
struct SsoStart {
    /// Where the browser is to go.
    url: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SsoConnection {
    /// Needed unless the account has `may_reset_password`.
    current_password: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SsoAnswer {
    /// This and `state` are from the query with which the provider has sent the browser back.
    code: String,
    state: String,
    /// For a user who has no account yet, as in sign-up.
    invitation: Option<String>,
}

/// Begin to sign in through the OpenID provider
#[utoipa::path(post, path = "/api/v1/sso", responses((status = OK, body = SsoStart)))]
async fn begin_sso(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
) -> ApiResult<(SetCookie, Json<SsoStart>)> {
    cookies::check_origin(&api, &headers)?;
    begin(&api, address, random_secret()).await
}

/// Begin to connect an identity of the OpenID provider to the caller's account
#[utoipa::path(post, path = "/api/v1/account/sso", request_body = SsoConnection, responses((status = OK, body = SsoStart)))]
async fn connect_sso(
    caller: Caller,
    Body(given): Body<SsoConnection>,
) -> ApiResult<(SetCookie, Json<SsoStart>)> {
    caller.forbid_api_token("connect single sign-on")?;
    provider(caller.api())?;
    confirm_password(&caller, given.current_password).await?;
    let issued = caller.write(|registry, caller| {
        Ok(registry.issue_one_time_key(caller.account(), KeyPurpose::SsoConnection)?)
    });
    begin(caller.api(), caller.address(), format!("{CONNECTING}{}", issued.await?.secret)).await
}

/// Stop signing in to the caller's account through the OpenID provider
#[utoipa::path(delete, path = "/api/v1/account/sso", responses((status = NO_CONTENT)))]
async fn disconnect_sso(caller: Caller) -> ApiResult<StatusCode> {
    caller.forbid_api_token("disconnect single sign-on")?;
    let disconnected = caller.write(|registry, caller| {
        registry.set_sso_identity(caller.account(), None)?;
        caller.audit("disconnected single sign-on");
        Ok(StatusCode::NO_CONTENT)
    });
    disconnected.await
}

/// Finish what either of the routes that begin single sign-on has begun, and get a cookie
#[utoipa::path(post, path = "/api/v1/sso/finish", request_body = SsoAnswer, responses((status = OK, body = SignedUp)))]
async fn finish_sso(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(answer): Body<SsoAnswer>,
) -> ApiResult<(SetCookie, Json<SignedUp>)> {
    cookies::check_origin(&api, &headers)?;
    let provider = provider(&api)?;
    let flow = cookies::sso_secret(&api, &headers).map(|secret| flow(&api, secret));
    let flow = flow.filter(|flow| flow.has_state(&answer.state)).ok_or_else(not_begun_here)?;
    api.count_sso_step(address)?;
    let user = provider.identify(&flow, &answer.code).await.map_err(|why| failure(&provider, &why))?;
    blocking(move || {
        let mut registry = api.registry.write();
        let known = registry.accounts().with_identity(&user.identity).map(|row| row.name.clone());
        let (name, broker) = match (flow.secret.strip_prefix(CONNECTING), known) {
            (Some(secret), _) => (connect(&api, &mut registry, address, secret, user)?, None),
            (None, Some(name)) => (name, None),
            (None, None) => {
                let invitation = answer.invitation.as_deref();
                let row = new_account(&registry, &provider, user, invitation.is_some())?;
                api.count_sign_up(address)?;
                (row.name.clone(), sign_up::create_account(&api, &mut registry, address, row, invitation)?)
            }
        };
        let (cookie, account) = start_sign_in(&api, &mut registry, address, &name, Proof::Sso)?;
        Ok((cookie, Json(SignedUp { account, broker })))
    })
    .await
}

async fn begin(api: &Api, address: IpAddr, secret: String) -> ApiResult<(SetCookie, Json<SsoStart>)> {
    let provider = provider(api)?;
    api.count_sso_step(address)?;
    let flow = flow(api, secret);
    let url = provider.authorization_url(&flow).await.map_err(|why| failure(&provider, &why))?;
    Ok((cookies::set_sso_secret(api, flow.secret), Json(SsoStart { url })))
}

/// Gives the account's name.
fn connect(
    api: &Arc<Api>,
    registry: &mut RegistryWriter,
    address: IpAddr,
    secret: &str,
    user: OidcUser,
) -> ApiResult<String> {
    let key = api.find_key(secret).filter(|key| matches!(key.purpose, KeyPurpose::SsoConnection));
    let account = key.ok_or_else(not_begun_here)?.account.clone();
    let action = format!("connected single sign-on, as the subject {:?}", user.identity.subject);
    registry.set_sso_identity(&account, Some(user.identity))?;
    Caller::of_account(api, address, &account).audit(action);
    Ok(account)
}

/// It never takes a name that an account has, as users may be able to choose their names at the provider.
fn new_account(
    registry: &RegistryState,
    provider: &OidcProvider,
    user: OidcUser,
    is_invited: bool,
) -> ApiResult<AccountRow> {
    let rules = &registry.hosting().accounts;
    let may_sign_up = provider.settings.sign_up.unwrap_or(rules.sign_up && rules.invite_code.is_none());
    if !may_sign_up && !is_invited {
        let fix = "no account here is connected to that identity. If you have one, sign in to it with its password, \
                   and connect single sign-on under Your account. If not, ask the operator for one";
        return Err(Problem::new(StatusCode::FORBIDDEN, fix));
    }
    let mut names = [&user.username, &user.email].into_iter().flatten().flat_map(|name| account_name(name));
    let wanted = names.find(|name| name.len() <= MAX_NAME_BYTES).unwrap_or_else(|| "user".into());
    let mut name = wanted.clone();
    while registry.accounts().check_name_is_free(&name).is_err() {
        name = format!("{}-{}", wanted.split('@').next().unwrap_or_default(), random_text(5));
    }
    Ok(AccountRow {
        email: user.email.as_deref().and_then(parse_email_address),
        sso: Some(user.identity),
        max_brokers: (!may_sign_up).then_some(0),
        ..AccountRow::new(&name, None)
    })
}

fn provider(api: &Api) -> Result<Arc<OidcProvider>, Error> {
    api.site.read().oidc.clone().ok_or_else(|| Error::conflict(None, "this server has no single sign-on"))
}

fn flow(api: &Api, secret: String) -> OidcFlow {
    OidcFlow { secret, redirect_uri: format!("{}/sso", api.site.read().url) }
}

fn not_begun_here() -> Problem {
    let fix =
        "this sign-in was not begun in this browser at this address, or has taken too long; begin again";
    Problem::new(StatusCode::FORBIDDEN, fix)
}

fn failure(provider: &OidcProvider, why: &str) -> Problem {
    let detail = format!("signing in with {} has failed: {why}", provider.settings.name);
    tracing::warn!("{detail:?}");
    Problem::new(StatusCode::BAD_GATEWAY, detail)
}

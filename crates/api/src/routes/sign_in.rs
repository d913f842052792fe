//! Signing in to the portal, signing out and signing up. These routes are open.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::KeyPurpose;
use weirmq_registry::{Digest, RegistryState, RegistryWriter, account_name};

use super::Routes;
use super::account::AccountView;
use crate::auth::ClientAddress;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords::{self, Requester};
use crate::http::blocking;
use crate::http::extract::Body;
use crate::http::problem::{ApiResult, Problem};
use crate::{Api, ListenerView};

/// What guesses at the invite code are counted under. No account can have this name.
const INVITE_CODE: &str = "";

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(show_entrance, sign_in, sign_out)).routes(routes!(sign_up))
}

/// What a visitor can do here.
#[derive(Serialize, ToSchema)]
#[schema(as = Entrance)]
struct SignInOptions {
    /// Who is signed in with this request's cookie.
    account: Option<AccountView>,
    sign_up: bool,
    needs_invite_code: bool,
    /// The broker that anonymous clients join at `/mqtt`.
    sandbox: Option<String>,
    /// The other ways into that broker.
    sandbox_listeners: Vec<ListenerView>,
    /// The publishes a second that its plan allows one client. `null` is no limit.
    sandbox_rate: Option<u64>,
}

/// Give `name` and `password`, or `link`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignIn {
    name: Option<String>,
    password: Option<String>,
    /// What follows the `#` in a one-time link.
    link: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignUp {
    name: String,
    password: String,
    invite_code: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct SignedUp {
    account: AccountView,
    /// Its first broker, unless accounts may have none.
    broker: Option<String>,
}

/// Show who is signed in, and whether there is sign-up or a sandbox
#[utoipa::path(get, path = "/api/v1/sign-in", responses((status = OK, body = SignInOptions)))]
async fn show_entrance(State(api): State<Arc<Api>>, headers: HeaderMap) -> ApiResult<Json<SignInOptions>> {
    let key = cookies::sign_in(&api, &headers);
    blocking(move || {
        let registry = api.registry.read();
        let site = api.site.read();
        let sandbox = registry
            .hosting()
            .listeners
            .last()
            .and_then(|http| http.anonymous.clone())
            .filter(|name| registry.brokers().contains(name));
        let listeners =
            site.listeners.iter().filter(|listener| sandbox.is_some() && listener.anonymous == sandbox);
        let rules = &registry.hosting().accounts;
        let entry = sandbox.as_ref().and_then(|name| registry.brokers().get(name).ok());
        let plan = entry.and_then(|entry| registry.hosting().plans.get(entry.plan()));
        let rate = plan.map(|plan| plan.client_messages_per_second.min(plan.messages_per_second));
        Ok(Json(SignInOptions {
            account: key.and_then(|key| AccountView::of_holder(&registry, &key).ok()),
            sign_up: rules.sign_up,
            needs_invite_code: rules.sign_up && rules.invite_code.is_some(),
            sandbox_listeners: listeners.cloned().collect(),
            sandbox_rate: rate.filter(|&rate| rate != u64::MAX),
            sandbox,
        }))
    })
    .await
}

/// Sign in, and get a cookie
#[utoipa::path(post, path = "/api/v1/sign-in", request_body = SignIn, responses((status = OK, body = AccountView)))]
async fn sign_in(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(given): Body<SignIn>,
) -> ApiResult<(SetCookie, Json<AccountView>)> {
    cookies::check_origin(&api, &headers)?;
    let (cookie, view) = match given {
        SignIn { name: None, password: None, link: Some(link) } => {
            blocking(move || {
                let mut registry = api.registry.write();
                let Some(key) = api.find_key(link.trim()).filter(|key| matches!(key.purpose, KeyPurpose::Link)) else {
                    let fix = "this link has been used, replaced or has expired. `weirmq account login-link` makes a new one";
                    api.count_failure(address)?;
                    return Err(Problem::new(StatusCode::UNAUTHORIZED, fix));
                };
                start_sign_in(&api, &mut registry, address, &key.account, true)
            })
            .await?
        }
        SignIn { name: Some(name), password: Some(password), link: None } => {
            let wrong = || Problem::new(StatusCode::UNAUTHORIZED, "the name or the password is wrong");
            let name = account_name(&name).map_err(|_| wrong())?;
            let checked = passwords::verify(&api, address, &name, password).await?.ok_or_else(wrong)?;
            blocking(move || {
                let mut registry = api.registry.write();
                // It may have been changed while it was being checked.
                if !registry.accounts().get(&name).is_ok_and(|account| account.password == Some(checked)) {
                    return Err(wrong());
                }
                start_sign_in(&api, &mut registry, address, &name, false)
            })
            .await?
        }
        _ => return Err(Problem::invalid("name", "give this and password, or only link")),
    };
    Ok((cookie, Json(view)))
}

/// End the sign-in of this request's cookie
#[utoipa::path(delete, path = "/api/v1/sign-in", responses((status = NO_CONTENT)))]
async fn sign_out(State(api): State<Arc<Api>>, headers: HeaderMap) -> ApiResult<(StatusCode, SetCookie)> {
    let cleared = cookies::clear(&api);
    cookies::check_is_from_portal(&api, &Method::DELETE, &headers)?;
    if let Some(key) = cookies::sign_in(&api, &headers) {
        cookies::check_account(&key, &headers)?;
        blocking(move || Ok(api.registry.write().revoke_key(&key.account, &key.id)?)).await?;
    }
    Ok((StatusCode::NO_CONTENT, cleared))
}

/// Make an account with a broker, and sign in to it
#[utoipa::path(post, path = "/api/v1/sign-up", request_body = SignUp, responses((status = CREATED, body = SignedUp)))]
async fn sign_up(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    headers: HeaderMap,
    Body(SignUp { name, password, invite_code }): Body<SignUp>,
) -> ApiResult<(StatusCode, SetCookie, Json<SignedUp>)> {
    cookies::check_origin(&api, &headers)?;
    let own = Arc::clone(&api);
    let name = blocking(move || {
        let registry = own.registry.read();
        check_invitation(&own, &registry, address, invite_code.as_deref().unwrap_or_default())?;
        let name = account_name(&name)?;
        registry.accounts().check_name_is_free(&name)?;
        Ok(name)
    });
    let name = name.await?;
    passwords::check_account_password(&password)?;
    api.count_sign_up(address)?;
    let password = passwords::hash(Requester::at(address), password).await?;
    blocking(move || {
        let mut registry = api.registry.write();
        let broker = registry.sign_up(&name, password)?;
        tracing::info!("{address} signed up as {name}");
        let (cookie, account) = start_sign_in(&api, &mut registry, address, &name, false)?;
        Ok((StatusCode::CREATED, cookie, Json(SignedUp { account, broker })))
    })
    .await
}

fn check_invitation(api: &Api, registry: &RegistryState, address: IpAddr, given: &str) -> ApiResult<()> {
    let rules = &registry.hosting().accounts;
    if !rules.sign_up {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            "sign-up is off here; ask the operator for an account",
        ));
    }
    let Some(code) = &rules.invite_code else { return Ok(()) };
    api.count_guess(address, INVITE_CODE)?;
    if !Digest::of(code.as_bytes()).is_of(given.trim().as_bytes()) {
        return Err(Problem::new(StatusCode::FORBIDDEN, "the invite code is wrong").about("invite_code"));
    }
    api.refund_guess(address, INVITE_CODE);
    Ok(())
}

fn start_sign_in(
    api: &Arc<Api>,
    registry: &mut RegistryWriter,
    address: IpAddr,
    account: &str,
    by_link: bool,
) -> ApiResult<(SetCookie, AccountView)> {
    let issued = registry.sign_in(account, by_link)?;
    Caller::new(api, address, Some(&issued.key)).log(if by_link {
        "signed in with a link"
    } else {
        "signed in"
    });
    let view = AccountView::of_holder(registry, &issued.key)?;
    Ok((cookies::set(api, issued), view))
}

//! Signing in to the portal, and signing out. These routes are open.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::KeyPurpose;
use weirmq_registry::{RegistryWriter, account_name};

use super::Routes;
use super::account::AccountView;
use crate::auth::ClientAddress;
use crate::auth::caller::Caller;
use crate::auth::cookies::{self, SetCookie};
use crate::auth::passwords;
use crate::http::blocking;
use crate::http::extract::Body;
use crate::http::problem::{ApiResult, Problem};
use crate::{Api, ListenerView};

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(show_entrance, sign_in, sign_out))
}

/// What a visitor can do here.
#[derive(Serialize, ToSchema)]
#[schema(as = Entrance)]
struct SignInOptions {
    /// Who is signed in with this request's cookie.
    account: Option<AccountView>,
    sign_up: bool,
    needs_invite_code: bool,
    /// The server sends mail, so a password can be reset, and sign-up needs an address.
    mail: bool,
    /// The name of the OpenID provider, if there is single sign-on.
    sso: Option<String>,
    /// How to reach the operator.
    contact: Option<String>,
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

/// How a user has shown that an account is theirs.
pub(super) enum Proof {
    Password,
    Link,
    Sso,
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
            mail: api.outbox.has_server(),
            sso: site.oidc.as_ref().map(|provider| provider.settings.name.clone()),
            contact: rules.contact.clone(),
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
                let Some(key) =
                    api.find_key(link.trim()).filter(|key| matches!(key.purpose, KeyPurpose::Link))
                else {
                    let fix =
                        "this link has been used, replaced or has expired; the operator can make a new one";
                    api.count_failure(address)?;
                    return Err(Problem::new(StatusCode::UNAUTHORIZED, fix));
                };
                start_sign_in(&api, &mut registry, address, &key.account, Proof::Link)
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
                start_sign_in(&api, &mut registry, address, &name, Proof::Password)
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

pub(super) fn start_sign_in(
    api: &Arc<Api>,
    registry: &mut RegistryWriter,
    address: IpAddr,
    account: &str,
    proof: Proof,
) -> ApiResult<(SetCookie, AccountView)> {
    let issued = registry.sign_in(account, matches!(proof, Proof::Link))?;
    Caller::new(api, address, Some(&issued.key)).audit(match proof {
        Proof::Password => "signed in",
        Proof::Link => "signed in with a link",
        Proof::Sso => "signed in by single sign-on",
    });
    let view = AccountView::of_holder(registry, &issued.key)?;
    Ok((cookies::set(api, issued), view))
}

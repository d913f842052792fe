//! The cookie of a sign-in, and making sure that only the portal's own pages can use it.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use cookie::{Cookie, SameSite};
use time::Duration;
use weirmq_registry::rows::{KeyPurpose, KeyRow};
use weirmq_registry::{IssuedKey, Timestamp};

use crate::Api;
use crate::http::problem::{ApiResult, Problem};

/// A form cannot send a header, and another site's script would need a permission that is never given.
const PORTAL_HEADER: &str = "x-weirmq-portal";
/// The account that the page shows. All the windows of a browser share one cookie.
const ACCOUNT_HEADER: &str = "x-weirmq-account";

const SIGN_IN: &str = "weirmq";
const SSO: &str = "weirmq-sso";
/// How long a user may take at the provider.
const SSO_LIFETIME: Duration = Duration::minutes(30);

pub type SetCookie = [(HeaderName, String); 1];

/// The sign-in whose cookie a request has.
pub fn sign_in(api: &Api, headers: &HeaderMap) -> Option<Arc<KeyRow>> {
    api.find_key(&value(api, headers, SIGN_IN)?)
        .filter(|key| matches!(key.purpose, KeyPurpose::SignIn { .. }))
}

/// The secret of the single sign-on that this browser has begun.
pub fn sso_secret(api: &Api, headers: &HeaderMap) -> Option<String> {
    value(api, headers, SSO)
}

pub fn set_sso_secret(api: &Api, secret: String) -> SetCookie {
    build(api, SSO, secret, SSO_LIFETIME)
}

fn value(api: &Api, headers: &HeaderMap, base_name: &str) -> Option<String> {
    let name = name(api, base_name);
    let lines =
        headers.get_all(header::COOKIE).into_iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    Some(lines.flat_map(Cookie::split_parse).flatten().find(|cookie| cookie.name() == name)?.value().into())
}

pub fn set(api: &Api, IssuedKey { secret, key }: IssuedKey) -> SetCookie {
    build(api, SIGN_IN, secret, key.expires_at.map_or(Duration::ZERO, |at| at.0 - Timestamp::now().0))
}

pub fn clear(api: &Api) -> SetCookie {
    build(api, SIGN_IN, String::new(), Duration::ZERO)
}

fn build(api: &Api, base_name: &str, value: String, age: Duration) -> SetCookie {
    let cookie =
        Cookie::build((name(api, base_name), value)).path("/").http_only(true).same_site(SameSite::Strict);
    let is_https = api.site.read().is_https();
    [(header::SET_COOKIE, cookie.secure(is_https).max_age(age).to_string())]
}

/// With the prefix `__Host-`, a browser lets no other host of the same domain set the cookie.
fn name(api: &Api, base_name: &str) -> String {
    if api.site.read().is_https() { format!("__Host-{base_name}") } else { base_name.into() }
}

/// Refuses what a browser says has come from a page elsewhere. SameSite alone would let through
/// another port or subdomain of the same site.
pub fn check_origin(api: &Api, headers: &HeaderMap) -> ApiResult<()> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == text("host"))
                || origin == api.site.read().url
        }
        (None, None) => true,
    };
    let fix = "this request comes from another site's page. Use the portal itself, or a token";
    if is_own { Ok(()) } else { Err(Problem::new(StatusCode::FORBIDDEN, fix)) }
}

/// Refuses a request from a page that shows one account, after another window has signed in to another.
pub fn check_account(key: &KeyRow, headers: &HeaderMap) -> ApiResult<()> {
    if headers.get(ACCOUNT_HEADER).is_none_or(|shown| *shown == key.account) {
        return Ok(());
    }
    let detail = format_args!("another window has signed in as {}, so nothing was done", key.account);
    Err(Problem::new(StatusCode::UNAUTHORIZED, detail))
}

/// What a request needs for its cookie to count.
pub fn check_is_from_portal(api: &Api, method: &Method, headers: &HeaderMap) -> ApiResult<()> {
    check_origin(api, headers)?;
    let fix = "a change that is made with a cookie needs the header X-WeirMQ-Portal; or use a token";
    if method.is_safe() || headers.contains_key(PORTAL_HEADER) {
        Ok(())
    } else {
        Err(Problem::new(StatusCode::FORBIDDEN, fix))
    }
}

//! Reading a request's body, query and path, so that each mistake names its field.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::blocking;
use super::problem::{ApiResult, Problem};

const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// A larger body is parsed on another thread, so that other requests do not wait for it.
const INLINE_BYTES: usize = 64 << 10;

/// A JSON object. An empty body counts as `{}`.
pub struct Body<T>(pub T);
pub struct Query<T>(pub T);
pub struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let late = |_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, format_args!("the body took over {BODY_TIMEOUT:?}"))
        };
        let bytes = tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, state))
            .await
            .map_err(late)?
            .map_err(|no| Problem::new(no.status(), no.body_text()))?;
        if bytes.len() > INLINE_BYTES {
            blocking(move || parse_object(&bytes)).await
        } else {
            parse_object(&bytes)
        }
        .map(Self)
    }
}

fn parse_object<T: DeserializeOwned>(bytes: &[u8]) -> ApiResult<T> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    let object: serde_json::Map<_, _> = serde_json::from_slice(if text.is_empty() { b"{}" } else { text })
        .map_err(|error| {
            Problem::new(StatusCode::BAD_REQUEST, format_args!("the body is not a JSON object: {error}"))
        })?;
    parse(serde_json::Value::Object(object))
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        parse(serde_urlencoded::Deserializer::new(pairs)).map(Self)
    }
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|no| Problem::new(no.status(), no.body_text()))
    }
}

/// Settings with some of their members replaced, as a `PATCH` asks for.
pub fn merge<T: Serialize + DeserializeOwned>(
    old: &T,
    change: HashMap<String, serde_json::Value>,
) -> ApiResult<T> {
    let mut merged = serde_json::to_value(old).map_err(Problem::internal)?;
    for (member, value) in change {
        merged[member] = value;
    }
    parse(merged)
}

fn parse<'de, T: Deserialize<'de>>(input: impl Deserializer<'de, Error: Display>) -> ApiResult<T> {
    serde_path_to_error::deserialize(input).map_err(|error| {
        let path = error.path().to_string();
        let message = error.inner().to_string();
        // The path of a missing field ends at the object that lacks it, and serde gives its name only as text.
        match message.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`')) {
            Some(name) => Problem::invalid(format!("{path}.{name}").trim_start_matches('.'), "it is missing"),
            // The message would repeat the value.
            None if path.ends_with("password") => {
                Problem::invalid(path, "give a string, where a password is taken at all")
            }
            None if path.ends_with("secret") || path.ends_with("key") => {
                Problem::invalid(path, "give a string, where a secret is taken at all")
            }
            None if path.split('.').any(|member| member == "headers") => {
                Problem::invalid(path, "give an object of strings, where headers are taken at all")
            }
            None => Problem::invalid(path, describe_number(&message).unwrap_or(message)),
        }
    })
}

/// Rewords a message about a number, in which serde or `std` would name a Rust type or a parser's state.
fn describe_number(message: &str) -> Option<String> {
    let most = match message.rsplit_once("expected ").map(|(_, kind)| kind) {
        Some("u8") => u8::MAX.into(),
        Some("u16") => u16::MAX.into(),
        Some("u32") => u32::MAX,
        Some("u64" | "usize") => return Some("give a whole number, 0 or more".into()),
        _ if message.starts_with("invalid digit") || message.starts_with("cannot parse integer") => {
            return Some("give a whole number, 0 or more".into());
        }
        _ => return message.starts_with("number too large").then(|| "that number is too large".into()),
    };
    Some(format!("give a whole number from 0 to {most}"))
}

/// With `#[serde(default)]`, tells a member that is `null` from one that is left out.
pub fn nullable<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(input).map(Some)
}

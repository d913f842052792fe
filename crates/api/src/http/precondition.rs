//! Entity tags, with which a caller changes or deletes something only if it is still as they have seen it.

use std::convert::Infallible;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use weirmq_registry::Digest;

use super::problem::{ApiResult, Problem};

/// For `If-Match`, with its quotes. It changes with the settings of what it belongs to, and not with its figures.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ETag(String);

impl ETag {
    /// `state` must hold no secret, and must differ between two things that have had the same name.
    pub fn of(state: &impl Serialize) -> Self {
        let digest = Digest::of(&serde_json::to_vec(state).expect("these types always encode"));
        Self(format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(&digest.as_bytes()[..12])))
    }
}

/// A JSON response with an `ETag` header.
pub struct Tagged<T>(pub ETag, pub T);

impl<T: Serialize> IntoResponse for Tagged<T> {
    fn into_response(self) -> Response {
        ([(header::ETAG, self.0.0)], Json(self.1)).into_response()
    }
}

/// The status of a `PUT`.
pub fn put_status(has_existed: bool) -> StatusCode {
    if has_existed { StatusCode::OK } else { StatusCode::CREATED }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct IfMatch {
    /// An `etag` that was read earlier. If it is no longer current, nothing is changed and the status is 412.
    #[param(rename = "If-Match")]
    tags: Option<String>,
    /// With `*`, a `PUT` only creates. If the name is taken, the status is 412.
    #[param(rename = "If-None-Match")]
    none_match: Option<String>,
}

impl<S: Send + Sync> FromRequestParts<S> for IfMatch {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let lines = parts.headers.get_all(header::IF_MATCH).into_iter();
        let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()).into_owned());
        let none_match =
            parts.headers.get(header::IF_NONE_MATCH).filter(|value| *value == "*").map(|_| "*".into());
        Ok(Self { tags: lines.reduce(|all, line| format!("{all},{line}")), none_match })
    }
}

impl IfMatch {
    pub fn is_given(&self) -> bool {
        self.tags.is_some()
    }

    /// For a `PUT`, whose target may not exist. Then no tag matches.
    pub fn check_optional(&self, current: Option<ETag>, subject: &str) -> ApiResult<()> {
        match current {
            Some(_) if self.none_match.is_some() => {
                Err(Problem::new(StatusCode::PRECONDITION_FAILED, format_args!("{subject} exists already")))
            }
            Some(current) => self.check(&current, subject),
            None if self.is_given() => Err(Problem::new(
                StatusCode::PRECONDITION_FAILED,
                format_args!("{subject} has been deleted, so nothing was done"),
            )),
            None => Ok(()),
        }
    }

    /// `subject` is such as `this credential`.
    pub fn check(&self, current: &ETag, subject: &str) -> ApiResult<()> {
        // A proxy that compresses a response marks its tag as weak.
        let matches = |tag: &str| tag == "*" || tag.trim_start_matches("W/") == current.0;
        if self.tags.as_ref().is_none_or(|tags| tags.split(',').map(str::trim).any(matches)) {
            return Ok(());
        }
        let detail = format_args!("{subject} has changed since you read it, so nothing was done");
        Err(Problem::new(StatusCode::PRECONDITION_FAILED, detail))
    }
}

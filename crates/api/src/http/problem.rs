//! Errors, as RFC 9457 problem details.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use weirmq_registry::Error;

pub type ApiResult<T> = Result<T, Problem>;

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Problem {
    /// Always `about:blank`: the status says what kind of problem it is.
    r#type: &'static str,
    title: &'static str,
    status: u16,
    detail: String,
    /// The member of the body, or the parameter, that is at fault, such as `acl[0].filter`.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self {
            r#type: "about:blank",
            title,
            status: status.as_u16(),
            detail: detail.to_string(),
            field: None,
        }
    }

    pub fn invalid(field: impl ToString, message: impl ToString) -> Self {
        Error::invalid(field, message).into()
    }

    pub fn about(self, field: &str) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    /// The same problem, about a member of the object at `path`.
    pub fn within(self, path: &str) -> Self {
        match &self.field {
            Some(field) => Self {
                field: Some(format!("{path}.{field}")),
                detail: format!("{path}.{}", self.detail),
                ..self
            },
            None => Self { field: Some(path.into()), detail: format!("{path}: {}", self.detail), ..self },
        }
    }

    pub fn stopping() -> Self {
        Self::unavailable("the server is stopping, or the broker is moving to another node")
    }

    pub fn unavailable(detail: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub fn internal(error: impl std::fmt::Display) -> Self {
        tracing::error!("{error}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, field) = match &error {
            Error::NotFound(_) => (StatusCode::NOT_FOUND, None),
            Error::Conflict { field, .. } => (StatusCode::CONFLICT, field.map(String::from)),
            Error::Forbidden(_) => (StatusCode::FORBIDDEN, None),
            Error::Invalid { field, .. } => (StatusCode::BAD_REQUEST, Some(field.clone())),
            Error::Outdated | Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, None),
            Error::Store(weirmq_store::Error::Full(_) | weirmq_store::Error::StreamsFull(_)) => {
                (StatusCode::INSUFFICIENT_STORAGE, None)
            }
            Error::Store(_) | Error::Unreadable { .. } => return Self::internal(error),
        };
        Self { field, ..Self::new(status, error) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).expect("it was made from a status");
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, [(header::CONTENT_TYPE, "application/problem+json")], challenge, Json(self)).into_response()
    }
}

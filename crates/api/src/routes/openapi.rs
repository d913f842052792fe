//! The OpenAPI document, which is put together from the routes.

use axum::http::StatusCode;
use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};

use super::RouteGroups;
use crate::http::problem::Problem;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "WeirMQ",
        description = "Accounts, brokers, credentials and their use, on one WeirMQ server"
    ),
    components(schemas(Problem))
)]
struct BaseDocument;

pub fn document() -> utoipa::openapi::OpenApi {
    let RouteGroups { open, authenticated, operator } = RouteGroups::new();
    let mut document = BaseDocument::openapi();
    document.merge(authenticated.merge(operator).into_openapi());
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    for operation in operations(&mut document) {
        operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    }
    document.merge(open.into_openapi());
    describe_statuses(&mut document);
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new()
        .description("What went wrong")
        .content("application/problem+json", content)
        .build();
    for operation in operations(&mut document) {
        operation.responses.responses.insert("default".into(), problem.clone().into());
    }
    document
}

/// OpenAPI wants a description of each answer. Where a route gives none, its status says it all.
fn describe_statuses(document: &mut utoipa::openapi::OpenApi) {
    for (status, answer) in operations(document).flat_map(|operation| &mut operation.responses.responses) {
        if let (Ok(status), RefOr::T(answer)) = (status.parse::<StatusCode>(), answer) {
            answer.description = status.canonical_reason().unwrap_or_default().into();
        }
    }
}

fn operations(document: &mut utoipa::openapi::OpenApi) -> impl Iterator<Item = &mut Operation> {
    let items = document.paths.paths.values_mut();
    items
        .flat_map(|item| [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete])
        .flatten()
}

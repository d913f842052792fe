//! Roles.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{RoleRow, RuleRow};
use weirmq_registry::{Error, RegistryState, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged, put_status};
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_roles)).routes(routes!(show_role, put_role, delete_role))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Role)]
struct RoleView {
    name: String,
    acl: Vec<RuleRow>,
    created_at: Timestamp,
    etag: ETag,
}

/// One list of access rules for many credentials and authenticators.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RoleSpec {
    pub acl: Vec<RuleRow>,
}

impl RoleView {
    fn new(row: &RoleRow) -> Self {
        Self { name: row.name.clone(), acl: row.acl.clone(), created_at: row.created_at, etag: ETag::of(row) }
    }

    fn find(registry: &RegistryState, broker: &str, name: &str) -> Result<Self, Error> {
        registry.roles().get(registry.brokers().get(broker)?.id(), name).map(Self::new)
    }

    fn tagged(self) -> Tagged<Self> {
        Tagged(self.etag.clone(), self)
    }
}

/// List a broker's roles
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/roles", params(Paging), responses((status = OK, body = Page<RoleView>)))]
async fn list_roles(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<RoleView>>> {
    let listed = caller.read(move |registry, _| {
        paging.of_map(registry.roles().of(registry.brokers().get(&broker)?.id()), |_, row| RoleView::new(row))
    });
    listed.await.map(Json)
}

/// Show a role
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/roles/{name}", responses((status = OK, body = RoleView)))]
async fn show_role(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
) -> ApiResult<Tagged<RoleView>> {
    caller.read(move |registry, _| Ok(RoleView::find(registry, &broker, &name)?.tagged())).await
}

/// Make or replace a role, also for the clients that are connected
#[utoipa::path(put, path = "/api/v1/brokers/{broker}/roles/{name}", params(IfMatch), request_body = RoleSpec, responses((status = OK, body = RoleView), (status = CREATED, body = RoleView)))]
async fn put_role(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
    Body(spec): Body<RoleSpec>,
) -> ApiResult<(StatusCode, Tagged<RoleView>)> {
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let old = RoleView::find(registry, &broker, &name).ok();
            let status = put_status(old.is_some());
            if_match.check_optional(old.map(|old| old.etag), "this role")?;
            registry.set_role(&broker, &name, spec.acl)?;
            caller.audit(format_args!("set the role {name} in the broker {broker}"));
            Ok((status, RoleView::find(registry, &broker, &name)?.tagged()))
        })
        .await
}

/// Delete a role that nothing has
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/roles/{name}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn delete_role(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    caller
        .write(move |registry, caller| {
            if_match.check(&RoleView::find(registry, &broker, &name)?.etag, "this role")?;
            registry.delete_role(&broker, &name)?;
            caller.audit(format_args!("deleted the role {name} in the broker {broker}"));
            Ok(StatusCode::NO_CONTENT)
        })
        .await
}

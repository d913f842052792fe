//! A broker's members.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{Member, MemberRole};
use weirmq_registry::{Access, Error, RegistryState, Timestamp, account_name};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::precondition::put_status;
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_members))
        .routes(routes!(show_member, put_member, remove_member))
        .routes(routes!(leave_broker))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Member)]
struct MemberView {
    account: String,
    role: MemberRole,
    added_at: Timestamp,
}

impl MemberView {
    fn new(account: &str, member: &Member) -> Self {
        Self { account: account.into(), role: member.role, added_at: member.added_at }
    }

    fn find(registry: &RegistryState, broker: &str, account: &str) -> ApiResult<Self> {
        let member = registry.brokers().get(broker)?.row().members.get(account);
        Ok(Self::new(account, member.ok_or(Error::NotFound("member"))?))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MemberSpec {
    pub role: MemberRole,
}

/// List a broker's members. Its owner is not among them
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/members", params(Paging), responses((status = OK, body = Page<MemberView>)))]
async fn list_members(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<MemberView>>> {
    let listed = caller.read(move |registry, _| {
        paging.of_map(&registry.brokers().get(&broker)?.row().members, MemberView::new)
    });
    listed.await.map(Json)
}

/// Show a member
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/members/{account}", responses((status = OK, body = MemberView)))]
async fn show_member(
    caller: Caller,
    Path((broker, account)): Path<(String, String)>,
) -> ApiResult<Json<MemberView>> {
    let account = account_name(&account)?;
    caller.read(move |registry, _| MemberView::find(registry, &broker, &account)).await.map(Json)
}

/// Make an account a member, or change its role
#[utoipa::path(put, path = "/api/v1/brokers/{broker}/members/{account}", request_body = MemberSpec, responses((status = OK, body = MemberView), (status = CREATED, body = MemberView)))]
async fn put_member(
    caller: Caller,
    Path((broker, account)): Path<(String, String)>,
    Body(MemberSpec { role }): Body<MemberSpec>,
) -> ApiResult<(StatusCode, Json<MemberView>)> {
    caller.require_whole_account("change its members")?;
    let account = account_name(&account)?;
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let status = put_status(MemberView::find(registry, &broker, &account).is_ok());
            registry.set_member(&broker, &account, role)?;
            caller.audit(format_args!("gave {account} the role {} in the broker {broker}", role.name()));
            Ok((status, Json(MemberView::find(registry, &broker, &account)?)))
        })
        .await
}

/// Remove a member
///
/// Its tokens for this broker, its invitations and its temporary credentials end before the answer.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/members/{account}", responses((status = NO_CONTENT)))]
async fn remove_member(
    caller: Caller,
    Path((broker, account)): Path<(String, String)>,
) -> ApiResult<StatusCode> {
    caller.require_whole_account("change its members")?;
    let account = account_name(&account)?;
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            registry.remove_member(&broker, &account)?;
            caller.audit(format_args!("removed the member {account} from the broker {broker}"));
            Ok(StatusCode::NO_CONTENT)
        })
        .await
}

/// Stop being a member of a broker
#[utoipa::path(delete, path = "/api/v1/account/memberships/{name}", responses((status = NO_CONTENT)))]
async fn leave_broker(mut caller: Caller, Path(name): Path<String>) -> ApiResult<StatusCode> {
    caller.require_whole_account("change its members")?;
    caller.set_broker(Some(name.clone()), Access::Viewer);
    let left = caller.write(move |registry, caller| {
        registry.remove_member(&name, caller.account())?;
        caller.audit(format_args!("left the broker {name}"));
        Ok(Arc::clone(registry.brokers().get(&name)?.broker()))
    });
    caller.api().wait_for_policy([left.await?]).await;
    Ok(StatusCode::NO_CONTENT)
}

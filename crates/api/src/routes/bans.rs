//! Bans, of one broker or of the whole server.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{BanRow, BanTarget};
use weirmq_registry::{Timestamp, check_client_id, check_text, parse_range};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::{ApiResult, Problem};

const MAX_REASON_BYTES: usize = 1024;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_bans, add_ban)).routes(routes!(remove_ban))
}

pub fn operator_routes() -> Routes {
    Routes::new().routes(routes!(list_server_bans, add_server_ban)).routes(routes!(remove_server_ban))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ban)]
struct BanView {
    /// `address:RANGE` or `client:ID`.
    id: String,
    address: Option<String>,
    client_id: Option<String>,
    reason: Option<String>,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
}

impl BanView {
    fn new(row: &BanRow) -> Self {
        let (address, client_id) = match &row.target {
            BanTarget::Address(range) => (Some(range.to_string()), None),
            BanTarget::ClientId(client_id) => (None, Some(client_id.clone())),
        };
        Self {
            id: row.id(),
            address,
            client_id,
            reason: row.reason.clone(),
            created_at: row.created_at,
            expires_at: row.expires_at,
        }
    }
}

/// Give `address` or `client_id`. It replaces any ban on the same.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewBan {
    /// An address, or a range such as `10.0.0.0/8`.
    address: Option<String>,
    client_id: Option<String>,
    /// A note for operators. Clients never see it.
    reason: Option<String>,
    expires_at: Option<Timestamp>,
    /// In seconds from now.
    expires_in: Option<u64>,
}

type Created = ApiResult<(StatusCode, Json<BanView>)>;

/// List a broker's bans
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/bans", params(Paging), responses((status = OK, body = Page<BanView>)))]
async fn list_bans(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<BanView>>> {
    list(&caller, Some(broker), paging).await
}

/// Ban clients from a broker, and disconnect them
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/bans", request_body = NewBan, responses((status = CREATED, body = BanView)))]
async fn add_ban(caller: Caller, Path(broker): Path<String>, Body(new): Body<NewBan>) -> Created {
    let shards = caller.shards(&broker).await?;
    let created = add(&caller, Some(broker), new).await?;
    shards.wait_for_policy().await;
    Ok(created)
}

/// Lift a broker's ban
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/bans/{id}", responses((status = NO_CONTENT)))]
async fn remove_ban(caller: Caller, Path((broker, id)): Path<(String, String)>) -> ApiResult<StatusCode> {
    remove(&caller, Some(broker), id).await
}

/// List the bans from all brokers
#[utoipa::path(get, path = "/api/v1/server/bans", params(Paging), responses((status = OK, body = Page<BanView>)))]
async fn list_server_bans(caller: Caller, Query(paging): Query<Paging>) -> ApiResult<Json<Page<BanView>>> {
    list(&caller, None, paging).await
}

/// Ban clients from all brokers, and disconnect them
#[utoipa::path(post, path = "/api/v1/server/bans", request_body = NewBan, responses((status = CREATED, body = BanView)))]
async fn add_server_ban(caller: Caller, Body(new): Body<NewBan>) -> Created {
    add(&caller, None, new).await
}

/// Lift a ban from all brokers
#[utoipa::path(delete, path = "/api/v1/server/bans/{id}", responses((status = NO_CONTENT)))]
async fn remove_server_ban(caller: Caller, Path(id): Path<String>) -> ApiResult<StatusCode> {
    remove(&caller, None, id).await
}

async fn list(caller: &Caller, broker: Option<String>, paging: Paging) -> ApiResult<Json<Page<BanView>>> {
    caller
        .read(move |registry, _| {
            let scope = registry.ban_scope(broker.as_deref())?;
            paging.of_map(registry.bans().of(scope), |_, row| BanView::new(row))
        })
        .await
        .map(Json)
}

async fn add(caller: &Caller, broker: Option<String>, new: NewBan) -> Created {
    let target = match (new.address, new.client_id) {
        (Some(address), None) => {
            BanTarget::Address(parse_range(&address).map_err(|fix| Problem::invalid("address", fix))?)
        }
        (None, Some(client_id)) => check_client_id(&client_id).map(|()| BanTarget::ClientId(client_id))?,
        _ => return Err(Problem::invalid("address", "give either this or client_id")),
    };
    if let Some(reason) = &new.reason {
        check_text("reason", reason, MAX_REASON_BYTES)?;
    }
    let expires_at = Timestamp::expiry(new.expires_at, new.expires_in)?;
    caller
        .write(move |registry, caller| {
            let view = BanView::new(&registry.add_ban(broker.as_deref(), target, new.reason, expires_at)?);
            caller.audit(format_args!("banned {:?} from {}", view.id, describe_scope(broker)));
            Ok((StatusCode::CREATED, Json(view)))
        })
        .await
}

async fn remove(caller: &Caller, broker: Option<String>, id: String) -> ApiResult<StatusCode> {
    let range = id.strip_prefix("address:").and_then(|text| parse_range(text).ok());
    let id = range.map_or(id, |range| format!("address:{range}"));
    caller
        .write(move |registry, caller| {
            registry.remove_ban(broker.as_deref(), &id)?;
            caller.audit(format_args!("lifted the ban on {id:?} from {}", describe_scope(broker)));
            Ok(StatusCode::NO_CONTENT)
        })
        .await
}

fn describe_scope(broker: Option<String>) -> String {
    broker.map_or_else(|| "all brokers".into(), |name| format!("the broker {name}"))
}

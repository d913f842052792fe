//! The audit log.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::{AuditEntry, AuditPart, OPERATOR, RegistryState, Timestamp};

use super::Routes;
use crate::Api;
use crate::auth::caller::Caller;
use crate::http::blocking;
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit_entries)).routes(routes!(list_broker_audit_entries))
}

#[derive(Serialize, ToSchema)]
#[schema(as = AuditEntry)]
struct EntryView {
    id: String,
    time: Timestamp,
    account: String,
    /// The name of the API token, if one was used.
    token: Option<String>,
    /// Only the operator sees the operator's.
    address: Option<String>,
    broker: Option<String>,
    /// It follows the account's name in a sentence.
    action: String,
}

impl EntryView {
    fn new(id: String, entry: AuditEntry, caller: &Caller) -> Self {
        let is_open = entry.account != OPERATOR || caller.is_operator();
        Self {
            id,
            time: entry.time,
            token: entry.token.filter(|_| is_open),
            address: is_open.then(|| entry.address.to_string()),
            account: entry.account,
            broker: entry.broker.map(|broker| broker.name),
            action: entry.action,
        }
    }
}

/// Says which members of two JSON objects differ, and how.
pub(super) fn describe_changes(old: &Value, new: &Value) -> String {
    let changed = new.as_object().into_iter().flatten().filter(|(key, value)| old[key] != **value);
    let changes = Vec::from_iter(changed.map(|(key, value)| format!("{key} from {} to {value}", old[key])));
    if changes.is_empty() { "all is as before".into() } else { changes.join(", ") }
}

/// Middleware by which a change's entry is durable before its answer leaves.
pub(super) async fn save_before_answering(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Response {
    let is_change = !request.method().is_safe();
    let response = next.run(request).await;
    if is_change && api.registry.audit_log().has_unsaved() {
        let _ = tokio::task::spawn_blocking(move || api.save_audit_log()).await;
    }
    response
}

/// List what has been changed in a broker, newest first
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/audit", params(Paging), responses((status = OK, body = Page<EntryView>)))]
async fn list_broker_audit_entries(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<EntryView>>> {
    list(caller, paging, move |registry, _| {
        Ok(vec![AuditPart::Broker(registry.brokers().get(&broker)?.id())])
    })
    .await
}

/// List what has been changed, newest first
///
/// The operator sees all. Another account sees what it has done, and what has been done to it and in its brokers.
#[utoipa::path(get, path = "/api/v1/audit", params(Paging), responses((status = OK, body = Page<EntryView>)))]
async fn list_audit_entries(
    caller: Caller,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<EntryView>>> {
    list(caller, paging, visible_parts).await
}

fn visible_parts(registry: &RegistryState, caller: &Caller) -> ApiResult<Vec<AuditPart>> {
    if caller.is_operator() {
        return Ok(vec![AuditPart::All]);
    }
    let (seen, hidden): (Vec<_>, Vec<_>) =
        registry.brokers().all().values().partition(|entry| caller.may_see(entry.row()));
    let mut parts = Vec::from_iter(seen.iter().map(|entry| AuditPart::Broker(entry.id())));
    if caller.scope().is_none() {
        let account = registry.accounts().get(caller.account())?;
        let hidden = hidden.iter().map(|entry| entry.id()).collect();
        parts.push(AuditPart::About { name: account.name.clone(), since: account.created_at });
        parts.push(AuditPart::Account { name: account.name.clone(), since: account.created_at, hidden });
    }
    Ok(parts)
}

async fn list(
    caller: Caller,
    paging: Paging,
    choose: impl FnOnce(&RegistryState, &Caller) -> ApiResult<Vec<AuditPart>> + Send + 'static,
) -> ApiResult<Json<Page<EntryView>>> {
    let mut pager = paging.pager()?;
    let chosen =
        caller.read(|registry, caller| Ok((choose(registry, caller)?, registry.hosting().audit_max_age)));
    let (parts, max_age) = chosen.await?;
    blocking(move || {
        let registry = &caller.api().registry;
        // Any node may have written entries. One that is cut off shows those that it has.
        let _ = registry.refresh();
        let since = Timestamp::now().earlier(max_age);
        for (id, entry) in registry.audit_log().read(&parts, pager.start(), since, pager.wanted())? {
            pager.offer(0, &id.clone(), || EntryView::new(id, entry, &caller));
        }
        Ok(Json(pager.finish()))
    })
    .await
}

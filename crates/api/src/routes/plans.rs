//! Plans. They come from the configuration, so they can only be read here.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::{OutsideRules, Plan, QueueFull, ReceiveMaximumAction};
use weirmq_registry::{Error, RegistryState};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_plans)).routes(routes!(show_plan))
}

/// The keys are those of the configuration. Sizes are in bytes and times in seconds; `null` is no limit.
#[derive(Serialize, ToSchema)]
#[schema(as = Plan)]
struct PlanView {
    name: String,
    max_connections: Option<u64>,
    max_connections_per_address: Option<u64>,
    max_sessions: Option<u64>,
    max_subscriptions: Option<u64>,
    max_qos: u8,
    retain: bool,
    wildcards: bool,
    shared_subscriptions: bool,
    receive_maximum: u16,
    #[schema(value_type = String, pattern = "^(slow|disconnect)$")]
    receive_maximum_exceeded: ReceiveMaximumAction,
    max_in_flight: Option<u16>,
    topic_alias_maximum: u16,
    max_packet_size: u32,
    max_session_expiry: Option<u32>,
    max_queued_messages: Option<u64>,
    /// Where this is null, one queue may take half of the disk, unless the plan sets it to "unlimited".
    max_queued_bytes: Option<u64>,
    #[schema(value_type = String, pattern = "^(drop-oldest|reject)$")]
    queue_full: QueueFull,
    max_retained_messages: Option<u64>,
    max_connectors: Option<u64>,
    #[schema(value_type = String, pattern = "^(refuse|accept)$")]
    outside_rules: OutsideRules,
    max_retained_age: Option<u32>,
    max_storage: Option<u64>,
    messages_per_second: Option<u64>,
    client_messages_per_second: Option<u64>,
    monthly_traffic: Option<u64>,
}

impl PlanView {
    fn new(name: &str, plan: &Plan) -> Self {
        let amount = |limit: u64| (limit != u64::MAX).then_some(limit);
        let seconds = |limit: u32| (limit != u32::MAX).then_some(limit);
        Self {
            name: name.into(),
            max_connections: amount(plan.max_connections),
            max_connections_per_address: amount(plan.max_connections_per_address),
            max_sessions: amount(plan.max_sessions),
            max_subscriptions: amount(plan.max_subscriptions),
            max_qos: plan.max_qos as u8,
            retain: plan.retain,
            wildcards: plan.wildcards,
            shared_subscriptions: plan.shared_subscriptions,
            receive_maximum: plan.receive_maximum,
            receive_maximum_exceeded: plan.receive_maximum_exceeded,
            max_in_flight: (plan.max_in_flight != u16::MAX).then_some(plan.max_in_flight),
            topic_alias_maximum: plan.topic_alias_maximum,
            max_packet_size: plan.max_packet_size,
            max_session_expiry: seconds(plan.max_session_expiry),
            max_queued_messages: amount(plan.max_queued_messages),
            max_queued_bytes: plan
                .max_queued_bytes
                .map_or(amount(plan.max_storage).map(|bytes| bytes / 2), amount),
            queue_full: plan.queue_full,
            outside_rules: plan.outside_rules,
            max_connectors: amount(plan.max_connectors),
            max_retained_messages: amount(plan.max_retained_messages),
            max_retained_age: seconds(plan.max_retained_age),
            max_storage: amount(plan.max_storage),
            messages_per_second: amount(plan.messages_per_second),
            client_messages_per_second: amount(plan.client_messages_per_second),
            monthly_traffic: amount(plan.monthly_traffic),
        }
    }
}

/// List the plans
#[utoipa::path(get, path = "/api/v1/plans", params(Paging), responses((status = OK, body = Page<PlanView>)))]
async fn list_plans(caller: Caller, Query(paging): Query<Paging>) -> ApiResult<Json<Page<PlanView>>> {
    let listed = caller.read(move |registry, caller| {
        paging.of_some(
            &registry.hosting().plans,
            |name, _| may_see_plan(registry, caller, name),
            PlanView::new,
        )
    });
    listed.await.map(Json)
}

/// Show a plan
#[utoipa::path(get, path = "/api/v1/plans/{plan}", responses((status = OK, body = PlanView)))]
async fn show_plan(caller: Caller, Path(plan): Path<String>) -> ApiResult<Json<PlanView>> {
    caller
        .read(move |registry, caller| {
            let found = registry.hosting().plans.get(&plan).filter(|_| may_see_plan(registry, caller, &plan));
            Ok(Json(PlanView::new(&plan, found.ok_or(Error::NotFound("plan"))?)))
        })
        .await
}

/// A plan may be named after a customer, so an account sees only those that it has or may choose.
fn may_see_plan(registry: &RegistryState, caller: &Caller, plan: &str) -> bool {
    registry.accounts().get(caller.account()).is_ok_and(|account| {
        registry.hosting().plans_of(account).iter().any(|name| name == plan)
            || registry
                .brokers()
                .all()
                .values()
                .any(|entry| entry.plan() == plan && entry.row().access_of(&account.name).is_some())
    })
}

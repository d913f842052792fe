//! Trying a connector without sending a message: its connection, and its templates.

use std::sync::Arc;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_connectors::{Connector, Message, Settings};
use weirmq_registry::Error;

use super::Routes;
use super::connectors::find;
use super::messages::read_payload;
use crate::auth::caller::Caller;
use crate::http::blocking;
use crate::http::extract::{Body, Path};
use crate::http::problem::ApiResult;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(test_connector)).routes(routes!(preview_connector))
}

#[derive(Serialize, ToSchema)]
struct Trial {
    ok: bool,
    /// The result, or why there is none.
    text: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PreviewRequest {
    /// It need not exist, and needs no secrets.
    connector: Settings,
    topic: String,
    payload: Option<String>,
    /// In place of `payload`.
    payload_base64: Option<String>,
    client_id: Option<String>,
}

impl From<Result<String, String>> for Trial {
    fn from(outcome: Result<String, String>) -> Self {
        Self { ok: outcome.is_ok(), text: outcome.unwrap_or_else(|why| why) }
    }
}

/// Reach a connector's far side once, also while it is paused
///
/// A bridge logs in. For PostgreSQL, the table, its columns and the right to insert are checked. The format `json`
/// posts an empty batch, and the other formats only connect.
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/connectors/{name}/test", responses((status = OK, body = Trial)))]
async fn test_connector(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
) -> ApiResult<Json<Trial>> {
    let shards = caller.shards(&broker).await?;
    let connector =
        caller.read(move |registry, _| Ok(Arc::clone(&find(registry, &broker, &name)?.connector))).await?;
    Ok(Json(caller.api().connectors.test(Arc::clone(shards.broker()), connector).await.into()))
}

/// Show what a connector would send for a message, or why it would not
///
/// Nothing is sent, so a value is not checked against the type of its column.
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/connector-preview", request_body = PreviewRequest, responses((status = OK, body = Trial)))]
async fn preview_connector(
    caller: Caller,
    Path(broker): Path<String>,
    request: ApiResult<Body<PreviewRequest>>,
) -> ApiResult<Json<Trial>> {
    caller.shards(&broker).await?;
    let Body(PreviewRequest { connector, topic, payload, payload_base64, client_id }) = request?;
    let message =
        Message::example(topic, read_payload(payload, payload_base64)?, client_id.unwrap_or_default());
    blocking(move || {
        let connector = Connector::for_preview(connector).map_err(Error::from)?;
        Ok(Json(connector.preview(&message).into()))
    })
    .await
}

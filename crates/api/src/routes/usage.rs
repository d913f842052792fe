//! What brokers have used: one broker's totals, and the billing records of all.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_engine::BrokerId;
use weirmq_registry::rows::{Owner, Period, UsagePart, UsageRow};
use weirmq_registry::{RegistryWriter, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::{ApiResult, Problem};

/// The members of a record, in the order of the CSV file.
const COLUMNS: [&str; 15] = [
    "start",
    "broker",
    "owner",
    "plan",
    "since",
    "connections",
    "peak_connections",
    "messages_published",
    "messages_delivered",
    "bytes_in",
    "bytes_out",
    "peak_storage",
    "broker_id",
    "owner_created_at",
    "deleted_at",
];

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_usage)).routes(routes!(list_usage_records))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct UsageQuery {
    /// `month` unless given.
    #[param(inline)]
    period: Option<Period>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RecordQuery {
    /// `month` unless given.
    #[param(inline)]
    period: Option<Period>,
    /// Only the records of this month, written like `2026-12`.
    month: Option<String>,
    /// Only the records of the brokers that have had this name.
    broker: Option<String>,
    /// `csv` gives all records at once.
    #[param(inline)]
    format: Option<Format>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    Json,
    Csv,
}

/// All that counts against the broker's quota.
#[derive(Serialize, ToSchema)]
struct BrokerUsage {
    #[serde(flatten)]
    usage: UsageRow,
    /// This and `owner` are the last that it had in the period.
    plan: Option<String>,
    owner: Option<String>,
}

/// What one broker used in one period, on one plan and with one owner.
#[derive(Serialize, ToSchema)]
struct UsageRecord {
    broker: String,
    /// With `null`, it was the operator's.
    owner: Option<String>,
    plan: String,
    /// When this plan and owner first applied in the period.
    since: Timestamp,
    #[serde(flatten)]
    usage: UsageRow,
    /// No other broker ever has it, though one may have the same name.
    broker_id: u64,
    /// It tells the owner from a later account of the same name.
    owner_created_at: Option<Timestamp>,
    /// When the broker was deleted.
    deleted_at: Option<Timestamp>,
}

/// A broker whose records, or some of them, are for the caller to see.
struct Source {
    id: BrokerId,
    name: String,
    deleted_at: Option<Timestamp>,
    /// Only those of this owner.
    only_of: Option<Owner>,
}

#[derive(Clone, Copy)]
struct Selection {
    period: Period,
    month: Option<Timestamp>,
}

/// List what a broker has used, newest first
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/usage", params(UsageQuery, Paging), responses((status = OK, body = Page<BrokerUsage>)))]
async fn list_usage(
    caller: Caller,
    Path(broker): Path<String>,
    Query(query): Query<UsageQuery>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<BrokerUsage>>> {
    let mut pager = paging.pager()?;
    let rows = caller.write(move |registry, _| {
        let id = registry.brokers().get(&broker)?.id();
        Ok(registry.usage(id, query.period.unwrap_or_default(), Timestamp::now())?)
    });
    for row in rows.await? {
        let terms = row.parts().last().map(|part| &part.terms);
        // Inverted, so that the newest has the lowest rank.
        pager.offer(!row.total.start.seconds(), "", || BrokerUsage {
            usage: row.total,
            plan: terms.map(|terms| terms.plan.clone()),
            owner: terms.and_then(|terms| Some(terms.owner.as_ref()?.name.clone())),
        });
    }
    Ok(Json(pager.finish()))
}

/// List the billing records of all brokers that the caller may see, or has owned
///
/// Deleted brokers are among them. They are in the order in which the brokers were made, each with its newest first.
#[utoipa::path(get, path = "/api/v1/usage", params(RecordQuery, Paging), responses((status = OK, content((Page<UsageRecord> = "application/json"), (String = "text/csv")))))]
async fn list_usage_records(
    caller: Caller,
    Query(query): Query<RecordQuery>,
    Query(paging): Query<Paging>,
) -> ApiResult<Response> {
    let month = query.month.as_deref().map(parse_month).transpose()?;
    let selection = Selection { period: query.period.unwrap_or_default(), month };
    let mut sources = caller.write(|registry, caller| find_sources(registry, caller)).await?;
    sources.retain(|source| query.broker.as_ref().is_none_or(|name| source.name == *name));
    if let Some(Format::Csv) = query.format {
        return Ok(csv_response(caller, sources, selection));
    }
    let mut pager = paging.pager()?;
    let place = |id: BrokerId| format!("{:016x}", id.0);
    for source in sources {
        if pager.is_full() {
            break;
        }
        let prefix = place(source.id);
        if *prefix >= *pager.start().get(..prefix.len()).unwrap_or_default() {
            for record in read_records(&caller, source, selection).await? {
                let (start, since) = (!record.usage.start.seconds(), !record.since.0.unix_timestamp_nanos());
                pager.offer(0, &format!("{prefix}{start:016x}{since:032x}"), || record);
            }
        }
    }
    Ok(Json(pager.finish()).into_response())
}

fn parse_month(text: &str) -> ApiResult<Timestamp> {
    serde_json::from_value(format!("{}-01T00:00:00Z", text.trim()).into())
        .map_err(|_| Problem::invalid("month", "write it like 2026-12"))
}

/// By id.
fn find_sources(registry: &RegistryWriter, caller: &Caller) -> ApiResult<Vec<Source>> {
    let account = registry.accounts().get(caller.account())?;
    let own = || Some(Owner { name: account.name.clone(), created_at: account.created_at });
    let is_whole_account = caller.scope().is_none();
    let mut sources = Vec::new();
    for row in registry.brokers().all().values().map(|entry| entry.row()) {
        let may_see = caller.may_see(row);
        if may_see || (is_whole_account && row.former_owners.contains(&account.name)) {
            let only_of = if may_see { None } else { own() };
            sources.push(Source { id: row.id, name: row.name.clone(), deleted_at: None, only_of });
        }
    }
    for row in registry.deleted_brokers()? {
        if caller.is_operator() || (is_whole_account && row.owners.contains(&account.name)) {
            let only_of = if caller.is_operator() { None } else { own() };
            sources.push(Source { id: row.id, name: row.name, deleted_at: Some(row.deleted_at), only_of });
        }
    }
    sources.sort_by_key(|source| source.id);
    Ok(sources)
}

/// It takes the registry's writer for one broker at a time, so that a long export holds up no change.
async fn read_records(caller: &Caller, source: Source, selection: Selection) -> ApiResult<Vec<UsageRecord>> {
    let rows =
        caller.write(move |registry, _| Ok(registry.usage(source.id, selection.period, Timestamp::now())?));
    let rows = rows.await?;
    let is_wanted = |part: &&UsagePart| {
        selection.month.is_none_or(|month| part.usage.start.start_of_month() == month)
            && (source.only_of.is_none() || part.terms.owner == source.only_of)
    };
    let records =
        rows.iter().flat_map(|row| row.parts().iter().rev()).filter(is_wanted).map(|part| UsageRecord {
            broker: source.name.clone(),
            owner: part.terms.owner.as_ref().map(|owner| owner.name.clone()),
            plan: part.terms.plan.clone(),
            since: part.since,
            usage: part.usage,
            broker_id: source.id.0,
            owner_created_at: part.terms.owner.as_ref().map(|owner| owner.created_at),
            deleted_at: source.deleted_at,
        });
    Ok(records.collect())
}

/// A failure cuts the answer off, so that a part cannot pass for the whole.
fn csv_response(caller: Caller, sources: Vec<Source>, selection: Selection) -> Response {
    let caller = Arc::new(caller);
    let lines = stream::iter(sources).then(move |source| {
        let caller = Arc::clone(&caller);
        async move {
            let records = read_records(&caller, source, selection).await;
            let records = records.map_err(|problem| std::io::Error::other(format!("{problem:?}")))?;
            let values = records.iter().map(|record| serde_json::json!(record));
            csv_lines(values.map(|record| COLUMNS.map(|column| cell(&record[column]))))
        }
    });
    let heading = stream::iter([csv_lines([COLUMNS.map(String::from)].into_iter())]);
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"usage.csv\""),
    ];
    (headers, Body::from_stream(heading.chain(lines))).into_response()
}

fn csv_lines(lines: impl Iterator<Item = [String; COLUMNS.len()]>) -> std::io::Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    for line in lines {
        writer.write_record(line)?;
    }
    writer.into_inner().map_err(csv::IntoInnerError::into_error)
}

/// A name that a spreadsheet would take for a formula, a number or a truth value gets an apostrophe before it.
fn cell(value: &Value) -> String {
    let Value::String(text) = value else {
        return if value.is_null() { String::new() } else { value.to_string() };
    };
    let is_numeric = text.starts_with(|first: char| first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_digit() || b".-+e".contains(&byte));
    if text.starts_with(['=', '+', '-', '@']) || is_numeric || matches!(&**text, "true" | "false") {
        format!("'{text}")
    } else {
        text.clone()
    }
}

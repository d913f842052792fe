//! The `[plans.NAME]` tables.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use toml::{Spanned, Value};
use weirmq_codec::{MAX_PACKET_BYTES, QoS};
use weirmq_engine::Plan;

use super::file::FileError;
use super::values::{count, seconds, size};

pub type Tables = BTreeMap<Spanned<String>, BTreeMap<Spanned<String>, Spanned<Value>>>;

type Setter = fn(&mut Plan, &Value) -> Result<(), String>;

const ANY: RangeInclusive<u64> = 0..=u64::MAX;
const POSITIVE: RangeInclusive<u64> = 1..=u64::MAX;

/// Each key of a plan, and how to set it. `"unlimited"` gives the end of its range, which fits the
/// field's type, so the casts lose nothing.
const KEYS: [(&str, Setter); 25] = [
    ("max_connections", |plan, value| count(value, ANY).map(|n| plan.max_connections = n)),
    ("max_connections_per_address", |plan, value| {
        count(value, ANY).map(|n| plan.max_connections_per_address = n)
    }),
    ("max_sessions", |plan, value| count(value, ANY).map(|n| plan.max_sessions = n)),
    ("max_subscriptions", |plan, value| count(value, ANY).map(|n| plan.max_subscriptions = n)),
    ("max_qos", |plan, value| {
        count(value, 0..=2).map(|n| plan.max_qos = QoS::new(n as u8).unwrap_or_default())
    }),
    ("retain", |plan, value| choice(value).map(|is_on| plan.retain = is_on)),
    ("wildcards", |plan, value| choice(value).map(|is_on| plan.wildcards = is_on)),
    ("shared_subscriptions", |plan, value| choice(value).map(|is_on| plan.shared_subscriptions = is_on)),
    ("receive_maximum", |plan, value| count(value, 1..=65_535).map(|n| plan.receive_maximum = n as u16)),
    ("receive_maximum_exceeded", |plan, value| choice(value).map(|how| plan.receive_maximum_exceeded = how)),
    ("max_in_flight", |plan, value| count(value, 1..=65_535).map(|n| plan.max_in_flight = n as u16)),
    ("topic_alias_maximum", |plan, value| {
        count(value, 0..=65_535).map(|n| plan.topic_alias_maximum = n as u16)
    }),
    ("max_packet_size", |plan, value| {
        size(value, 16..=MAX_PACKET_BYTES as u64).map(|n| plan.max_packet_size = n as u32)
    }),
    ("max_session_expiry", |plan, value| seconds(value, 0).map(|n| plan.max_session_expiry = n)),
    ("max_queued_messages", |plan, value| count(value, POSITIVE).map(|n| plan.max_queued_messages = n)),
    ("max_queued_bytes", |plan, value| size(value, POSITIVE).map(|n| plan.max_queued_bytes = Some(n))),
    ("queue_full", |plan, value| choice(value).map(|how| plan.queue_full = how)),
    ("outside_rules", |plan, value| choice(value).map(|how| plan.outside_rules = how)),
    ("max_connectors", |plan, value| count(value, ANY).map(|n| plan.max_connectors = n)),
    ("max_retained_messages", |plan, value| count(value, ANY).map(|n| plan.max_retained_messages = n)),
    ("max_retained_age", |plan, value| seconds(value, 1).map(|n| plan.max_retained_age = n)),
    ("max_storage", |plan, value| size(value, ANY).map(|n| plan.max_storage = n)),
    ("messages_per_second", |plan, value| count(value, POSITIVE).map(|n| plan.messages_per_second = n)),
    ("client_messages_per_second", |plan, value| {
        count(value, POSITIVE).map(|n| plan.client_messages_per_second = n)
    }),
    ("monthly_traffic", |plan, value| size(value, ANY).map(|n| plan.monthly_traffic = n)),
];

/// The built-in plans, and those in the file, which may replace them.
pub fn read(tables: &Tables) -> Result<BTreeMap<String, Plan>, FileError> {
    let built_in = BTreeMap::from(Plan::BUILT_IN.map(|(name, plan)| (name.to_owned(), plan)));
    let mut plans = built_in.clone();
    for (name, table) in tables {
        weirmq_registry::check_name(name.get_ref())
            .map_err(|fix| FileError::new(name.span(), format!("in a plan's name, {fix}")))?;
        let mut plan = Plan::UNLIMITED;
        if let Some(base) = table.get("base") {
            let found = base.get_ref().as_str().and_then(|name| built_in.get(name.trim()));
            plan = found
                .cloned()
                .ok_or(FileError::new(base.span(), r#"give "unlimited", "serverless" or "sandbox""#))?;
        }
        for (key, value) in table.iter().filter(|(key, _)| key.get_ref() != "base") {
            let Some((_, set)) = KEYS.iter().find(|(known, _)| known == key.get_ref()) else {
                let known = KEYS.map(|(known, _)| known).join("`, `");
                return Err(FileError::new(
                    key.span(),
                    format!("unknown key `{key}`, expected one of `base`, `{known}`"),
                ));
            };
            set(&mut plan, value.get_ref()).map_err(|fix| FileError::new(value.span(), fix))?;
        }
        plans.insert(name.get_ref().clone(), plan);
    }
    Ok(plans)
}

fn choice<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    T::deserialize(value.clone()).map_err(|error| error.message().replace("unknown variant", "unknown value"))
}

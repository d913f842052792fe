//! Mosquitto's limits, as a plan.

use anyhow::Result;
use toml::{Table, Value, toml};
use weirmq_codec::MAX_PACKET_BYTES;
use weirmq_mosquitto::config::{Section, Setting};

use super::listeners::Listener;
use super::report::Report;

/// For a packet's topic and properties, where Mosquitto has limited only the payload.
const HEADER_ALLOWANCE: i64 = 64 << 10;
const SMALLEST_PACKET_LIMIT: i64 = 16;

pub struct Limits {
    pub plan: Table,
    /// In seconds: the longest that Mosquitto has kept a session without a connection.
    pub session_expiry: u32,
}

impl Limits {
    pub fn take(global: &mut Section, listeners: &[Listener], report: &mut Report) -> Result<Self> {
        let mut plan = toml! {
            outside_rules = "accept"
            max_packet_size = "unlimited"
        };
        let mut set = |key: &str, value: Value| drop(plan.insert(key.into(), value));
        let mut packet_limits =
            Vec::from_iter(take_limit(global, "max_packet_size")?.map(|(_, bytes)| bytes));
        if let Some((setting, bytes)) = take_limit(global, "message_size_limit")? {
            packet_limits.push(bytes.saturating_add(HEADER_ALLOWANCE));
            let message = "message_size_limit: only whole packets are limited, so max_packet_size is 64 KiB above this.";
            report.differs(&setting.place, message);
        }
        if let Some(bytes) = packet_limits.into_iter().min() {
            set("max_packet_size", bytes.clamp(SMALLEST_PACKET_LIMIT, MAX_PACKET_BYTES as i64).into());
        }
        for key in ["max_queued_messages", "max_queued_bytes"] {
            let Some((setting, limit)) = take_limit(global, key)? else { continue };
            set(key, limit.into());
            set("queue_full", "drop-oldest".into());
            let message = format_args!(
                "{key}: a full queue drops its oldest message, where Mosquitto dropped the newest. Queues are on disk, so \
                 to lose none, remove this limit and queue_full."
            );
            report.differs(&setting.place, message);
        }
        if let Some((_, window)) = take_limit(global, "max_inflight_messages")? {
            set("max_in_flight", window.min(u16::MAX.into()).into());
        }
        for (key, own) in
            [("global_max_clients", "max_sessions"), ("global_max_connections", "max_connections")]
        {
            take_limit(global, key)?.into_iter().for_each(|(_, limit)| set(own, limit.into()));
        }
        if global.take_flag("retain_available")? == Some(false) {
            set("retain", false.into());
        }
        let session_expiry = global.take("persistent_client_expiration").as_ref().map(seconds).transpose()?;
        session_expiry.into_iter().for_each(|seconds| set("max_session_expiry", seconds.into()));

        let of_listeners = [
            ("max_connections", &["max_connections"][..], i64::saturating_add as fn(i64, i64) -> i64),
            ("max_qos", &["max_qos", "maximum_qos"], i64::max),
            ("topic_alias_maximum", &["max_topic_alias"], i64::max),
        ];
        for (own, keys, combine) in of_listeners {
            if let Some(limits) = of_each_listener(listeners, own, keys, report)? {
                limits.into_iter().reduce(combine).into_iter().for_each(|limit| set(own, limit.into()));
            }
        }
        Ok(Self { plan, session_expiry: session_expiry.unwrap_or(u32::MAX) })
    }
}

/// `None` for 0 and -1, which are no limit.
fn take_limit(section: &mut Section, key: &str) -> Result<Option<(Setting, i64)>> {
    let Some(setting) = section.take(key) else { return Ok(None) };
    let limit = setting.number()?;
    Ok((limit > 0).then_some((setting, limit)))
}

/// `None` unless each listener has such a limit. `own` is the plan's key.
fn of_each_listener(
    listeners: &[Listener],
    own: &str,
    keys: &[&str],
    report: &mut Report,
) -> Result<Option<Vec<i64>>> {
    let mut limits = Vec::new();
    for listener in listeners {
        let Some(setting) = listener.limits.iter().rfind(|setting| keys.contains(&setting.key.as_str()))
        else {
            continue;
        };
        let limit: i64 = setting.number()?;
        if limit >= 0 && listeners.len() > 1 {
            let message = format_args!(
                "{}: a limit is the plan's, for all listeners together, and is set only if each had one. Check its {own}.",
                setting.key
            );
            report.differs(&setting.place, message);
        }
        limits.extend((limit >= 0).then_some(limit));
    }
    Ok((limits.len() == listeners.len()).then_some(limits))
}

/// From such as `14d`.
fn seconds(setting: &Setting) -> Result<u32> {
    const DAY: u32 = 24 * 3600;
    let units = [('s', 1), ('h', 3600), ('d', DAY), ('w', 7 * DAY), ('m', 30 * DAY), ('y', 365 * DAY)];
    let in_unit = |(unit, seconds): (char, u32)| {
        Some(setting.value.strip_suffix(unit)?.parse::<u32>().ok()?.saturating_mul(seconds))
    };
    let wrong = || setting.place.error("give a number followed by h, d, w, m or y");
    Ok(units.into_iter().find_map(in_unit).ok_or_else(wrong)?)
}

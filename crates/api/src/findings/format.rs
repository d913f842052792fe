//! Numbers and times as they are put in a sentence.

use std::time::Duration;

use weirmq_engine::{HistoryRecord, Time};

/// In one unit, which is as exact as a reader needs.
pub fn span(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..0.9995 => format!("{:.0} ms", seconds * 1000.0),
        seconds @ ..120.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds @ ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        seconds => format!("{:.0} days", seconds / 86_400.0),
    }
}

/// For a setting, which must not be rounded. Such as `2 min 30 s`.
pub fn exact_span(seconds: u32) -> String {
    let units = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "min"),
        (seconds % 60, "s"),
    ];
    let parts =
        units.into_iter().filter(|&(count, _)| count > 0).map(|(count, unit)| format!("{count} {unit}"));
    parts.reduce(|all, part| format!("{all} {part}")).unwrap_or("0 s".into())
}

pub fn ago(then: Time, now: Time) -> String {
    match now.until(then) {
        time if time.as_secs() == 0 => "just now".into(),
        time => format!("{} ago", span(time)),
    }
}

/// Such as `5 s ago`, or `3 times, last 5 s ago`.
pub fn when(record: &HistoryRecord, now: Time) -> String {
    match record.count {
        1 => ago(record.last, now),
        count => format!("{count} times, last {}", ago(record.last, now)),
    }
}

/// Such as `1 message was` or `2 messages were`, given `was` and `were`.
pub fn messages(count: u64, one: &str, many: &str) -> String {
    if count == 1 { format!("1 message {one}") } else { format!("{count} messages {many}") }
}

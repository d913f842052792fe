//! Printing the server's answers: tables for people, or JSON for programs.

use std::fmt::Display;
use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::{Table, presets};
use serde_json::Value;

use super::Api;
use crate::terminal::{escaped, is_control, print_out};

/// A payload is cut short in a table after this many characters.
const PAYLOAD_CHARS: usize = 60;
/// Fields that are shown as a number of bytes.
const SIZE_FIELDS: [&str; 10] = [
    "log_bytes",
    "lag_bytes",
    "storage",
    "peak_storage",
    "size",
    "bytes_in",
    "bytes_out",
    "max_packet_size",
    "max_storage",
    "monthly_traffic",
];
/// Fields that are shown as a duration in whole seconds.
const DURATION_FIELDS: [&str; 6] =
    ["age", "expires_in", "keep_alive", "session_expiry", "max_session_expiry", "max_retained_age"];

/// Fields that are shown as seconds with a fraction.
const FRACTIONAL_FIELDS: [&str; 3] = ["oldest_in_flight", "oldest_queued", "ack_time"];

/// Fields that only `--json` shows.
const PROGRAM_FIELDS: [&str; 2] = ["etag", "example_topics"];

impl Api {
    /// Prints the answer as JSON if that was asked for, and otherwise the text.
    pub fn report(&self, answer: &Value, text: impl Display) {
        if self.json {
            print_out(safe_json(&format!("{answer:#}")));
        } else {
            print_out(text);
        }
    }

    /// Prints one line about what has been done.
    pub fn confirm(&self, answer: &Value, line: impl Display) {
        self.report(answer, escaped(&line.to_string()));
    }

    /// Prints a list as a table, or the text `if_empty` if it is empty.
    pub fn show_list(&self, list: &Value, columns: &[&str], if_empty: &str) {
        let more = if list["next"].is_null() { "" } else { "\nThere are more; raise --limit." };
        self.report(list, table(&list["items"], columns).map_or(if_empty.into(), |table| table + more));
    }
}

/// Escapes the control characters that JSON allows unescaped, because a terminal might act on them.
pub fn safe_json(text: &str) -> String {
    text.chars()
        .map(|c| if c > '~' && is_control(c) { format!("\\u{:04x}", c as u32) } else { c.into() })
        .collect()
}

/// One row for each item. `None` if there are no items.
pub fn table(items: &Value, columns: &[&str]) -> Option<String> {
    let items = items.as_array().filter(|items| !items.is_empty())?;
    let heading = columns.iter().map(|column| column.replace('_', " ").to_uppercase()).collect();
    let rows = items.iter().map(|item| columns.iter().map(|column| cell(column, &item[column])).collect());
    Some(layout([heading].into_iter().chain(rows)))
}

/// One line for each of an object's members that is not a list or only for programs. `null` is shown as `absent`.
pub fn fields(object: &Value, absent: &str) -> String {
    let members = object
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, value)| !value.is_array() && !PROGRAM_FIELDS.contains(&name.as_str()));
    layout(members.map(|(name, value)| {
        vec![escaped(name), if value.is_null() { absent.into() } else { cell(name, value) }]
    }))
}

/// The items of a list of strings.
pub fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Rows of cells, in aligned columns.
pub fn layout(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn cell(name: &str, value: &Value) -> String {
    match (value, value.as_u64()) {
        (_, Some(bytes)) if SIZE_FIELDS.contains(&name) => ByteSize(bytes).to_string(),
        (_, Some(seconds)) if DURATION_FIELDS.contains(&name) => {
            humantime::format_duration(Duration::from_secs(seconds)).to_string()
        }
        (Value::Number(seconds), _) if FRACTIONAL_FIELDS.contains(&name) => {
            format!("{:.3} s", seconds.as_f64().unwrap_or_default())
        }
        (Value::Number(share), _) if name == "share" => {
            format!("{:.0}%", share.as_f64().unwrap_or_default() * 100.0)
        }
        (Value::Array(findings), _) if name == "findings" => {
            let mut codes: Vec<_> = findings.iter().map(|finding| cell("code", &finding["code"])).collect();
            codes.dedup();
            list(codes.into_iter())
        }
        (Value::Array(_), _) if name == "plans" || name == "warnings" => list(strings(value).map(escaped)),
        (Value::Object(counts), _) => {
            list(counts.iter().map(|(reason, count)| escaped(&format!("{count} {reason}"))))
        }
        (Value::Null, _) => "-".into(),
        (Value::Bool(is_true), _) => if *is_true { "yes" } else { "no" }.into(),
        (Value::Array(rules), _) if rules.len() == 1 => "1 rule".into(),
        (Value::Array(rules), _) => format!("{} rules", rules.len()),
        (Value::String(text), _)
            if name == "payload"
                && let Some((end, _)) = text.char_indices().nth(PAYLOAD_CHARS) =>
        {
            escaped(&text[..end]) + "..."
        }
        (Value::String(time), _)
            if name.ends_with("_at")
                && let Some((seconds, _)) = time.split_once('.') =>
        {
            escaped(seconds) + "Z"
        }
        (Value::String(text), _) => escaped(text),
        _ => escaped(&value.to_string()),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|all, one| format!("{all}, {one}")).unwrap_or("-".into())
}

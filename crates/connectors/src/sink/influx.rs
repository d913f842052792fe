//! InfluxDB's line protocol.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::Value as Json;

use crate::message::Message;
use crate::settings::{Checked, Settings, invalid, parse_url};
use crate::template::{Field, Source, Template, Value};

pub(super) struct LineFormat {
    measurement: Template,
    tags: Vec<(String, Template)>,
    /// With `None`, each value in the payload is a field.
    fields: Option<Vec<(String, Template)>>,
}

impl LineFormat {
    pub fn new(settings: &Settings) -> Checked<Self> {
        let url = parse_url("url", &settings.url)?;
        if url
            .query_pairs()
            .any(|(name, value)| name == "precision" && !matches!(&*value, "n" | "ns" | "nanosecond"))
        {
            return Err(invalid("url", "leave out precision: the timestamps are in nanoseconds"));
        }
        let by_topic = BTreeMap::from([("topic".into(), "${topic}".into())]);
        let tags = Template::parse_all("tags", settings.tags.as_ref().unwrap_or(&by_topic))?;
        let fields =
            settings.fields.as_ref().map(|fields| Template::parse_all("fields", fields)).transpose()?;
        for (member, templates) in [("tags", &tags), ("fields", fields.as_ref().unwrap_or(&Vec::new()))] {
            for (name, _) in templates {
                let checked = if name == "time" {
                    Err("InfluxDB reserves the name time".into())
                } else {
                    escape(name, KEY)
                };
                checked.map_err(|why| invalid(member, why))?;
            }
        }
        let measurement = Template::parse("measurement", settings.measurement.as_deref().unwrap_or("mqtt"))?;
        Ok(Self { measurement, tags, fields })
    }

    /// With its line break. A repeat has the same timestamp, and so replaces the same point.
    pub fn line(&self, message: &Message) -> Result<String, String> {
        let source = Source::new(message);
        let mut line = escape(&self.measurement.fill(&source)?.into_text().unwrap_or_default(), MEASUREMENT)?;
        if line.starts_with('#') {
            return Err("its measurement begins with #, which would make the line a comment".into());
        }
        for (name, template) in &self.tags {
            if let Some(value) = template.fill(&source)?.into_text().filter(|value| !value.is_empty()) {
                let _ = write!(line, ",{}={}", escape(name, KEY)?, escape(&value, KEY)?);
            }
        }
        let mut fields = Fields { text: String::new(), source: &source };
        match &self.fields {
            Some(templates) => {
                for (name, template) in templates {
                    let whole = source.json().filter(|_| template.is_only(&Field::Payload));
                    fields.add(
                        name,
                        whole.map_or_else(|| template.fill(&source), |json| Ok(Value::of(json)))?,
                    )?;
                }
            }
            None => fields.add_payload()?,
        }
        let fields = fields.text.strip_prefix(',').ok_or("it has no value for any field")?;
        let _ = writeln!(line, " {fields} {}", message.unix_nanos);
        Ok(line)
    }
}

/// Each with a comma before it.
struct Fields<'a> {
    text: String,
    source: &'a Source<'a>,
}

impl Fields<'_> {
    /// A field has one type, so text and truth values do not share the name of numbers.
    fn add_payload(&mut self) -> Result<(), String> {
        match self.source.json() {
            Some(json @ (Json::Object(_) | Json::Array(_))) => self.add_nested("", json),
            Some(json @ Json::Number(_)) => self.add("value", Value::of(json)),
            Some(json @ Json::Bool(_)) => self.add("state", Value::of(json)),
            Some(json) => self.add("text", Value::of(json)),
            None => self.add(
                "text",
                Value::Text(self.source.message.payload_text().ok_or("its payload is not text")?),
            ),
        }
    }

    /// The parser has limited the depth.
    fn add_nested(&mut self, path: &str, json: &Json) -> Result<(), String> {
        self.source.spend(path.len())?;
        let within = |name: &dyn std::fmt::Display| {
            if path.is_empty() { name.to_string() } else { format!("{path}_{name}") }
        };
        match json {
            Json::Object(members) => {
                members.iter().try_for_each(|(name, inner)| self.add_nested(&within(name), inner))
            }
            Json::Array(items) => {
                (0..).zip(items).try_for_each(|(index, inner)| self.add_nested(&within(&index), inner))
            }
            _ => self.add(if path == "time" { "time_" } else { path }, Value::of(json)),
        }
    }

    /// Every number is a float, so that 21 and 21.5 fit the same field.
    fn add(&mut self, name: &str, value: Value) -> Result<(), String> {
        let is_bare = matches!(&value, Value::Json(json) if json.is_number() || json.is_boolean());
        let Some(text) = value.into_text() else { return Ok(()) };
        let value = if is_bare {
            text
        } else {
            format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#)).into()
        };
        let _ = write!(self.text, ",{}={value}", escape(name, KEY)?);
        Ok(())
    }
}

const MEASUREMENT: &[char] = &[',', ' '];
const KEY: &[char] = &[',', ' ', '='];

/// For anything but a field's value. InfluxDB's versions differ on backslashes, so those are refused.
fn escape(text: &str, special: &[char]) -> Result<String, String> {
    if text.is_empty() || text.contains(|c: char| c == '\\' || c.is_control()) {
        let text: String = text.chars().take(100).collect();
        return Err(format!(
            "a name or a tag cannot be empty, or have a backslash or a control character: {text:?}"
        ));
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        escaped.extend(special.contains(&c).then_some('\\'));
        escaped.push(c);
    }
    Ok(escaped)
}

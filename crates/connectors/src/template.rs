//! Templates, such as `sensor ${topic.2}` or `${payload/temperature}`.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;

use serde_json::Value as Json;
use weirmq_codec::{Property, Value as PropertyValue};

use crate::message::Message;
use crate::settings::{Checked, invalid};

const MAX_TEMPLATE_BYTES: usize = 1024;
/// The most columns, tags or fields.
const MAX_TEMPLATES: usize = 200;
const SYNTAX: &str = "use id, time, topic, topic.LEVEL, client_id, qos, retain, payload, payload/JSON/POINTER, \
                      payload_base64, content_type or property.NAME";

pub(crate) struct Template(Vec<Part>);

enum Part {
    Text(String),
    Placeholder { written: String, field: Field, is_optional: bool },
}

#[derive(PartialEq)]
pub(crate) enum Field {
    Id,
    Time,
    Topic,
    /// From 1, or from -1 for the last.
    Level(isize),
    ClientId,
    Qos,
    Retain,
    Payload,
    /// Only of a payload that is not text.
    PayloadBase64,
    Pointer(String),
    ContentType,
    UserProperty(String),
}

/// A template that is only a placeholder keeps the type of a JSON value. Any other gives text.
pub(crate) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    Json(Cow<'a, Json>),
}

/// One message, for all the templates that are filled from it.
pub(crate) struct Source<'a> {
    pub message: &'a Message,
    json: OnceCell<Option<Json>>,
    /// So that many templates cannot make much of one large message.
    bytes_left: Cell<usize>,
}

impl Template {
    pub fn parse(field: &str, text: &str) -> Checked<Self> {
        if text.len() > MAX_TEMPLATE_BYTES {
            return Err(invalid(field, format_args!("a template may have {MAX_TEMPLATE_BYTES} bytes")));
        }
        let mut parts = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) = after.split_once('}').ok_or_else(|| invalid(field, "a ${ has no }"))?;
            let is_optional = name.ends_with('?');
            let unknown = || invalid(field, format_args!("${{{name}}} is not known; {SYNTAX}"));
            let field = Field::parse(name.strip_suffix('?').unwrap_or(name)).ok_or_else(unknown)?;
            parts.push(Part::Text(before.into()));
            parts.push(Part::Placeholder { written: name.into(), field, is_optional });
            rest = after;
        }
        parts.push(Part::Text(rest.into()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self(parts))
    }

    /// For the member `field`, which has templates by name.
    pub fn parse_all(field: &str, texts: &BTreeMap<String, String>) -> Checked<Vec<(String, Self)>> {
        if texts.len() > MAX_TEMPLATES {
            return Err(invalid(field, format_args!("give at most {MAX_TEMPLATES}")));
        }
        texts
            .iter()
            .map(|(name, text)| Ok((name.clone(), Self::parse(&format!("{field}.{name}"), text)?)))
            .collect()
    }

    /// Whether it is this placeholder and nothing else.
    pub fn is_only(&self, wanted: &Field) -> bool {
        matches!(&self.0[..], [Part::Placeholder { field, .. }] if field == wanted)
    }

    /// It is null if an optional value is missing. The error says why the message does not fit.
    pub fn fill<'a>(&'a self, source: &'a Source) -> Result<Value<'a>, String> {
        if let [only] = &self.0[..] {
            return only.fill(source);
        }
        let mut text = String::new();
        for part in &self.0 {
            let Some(piece) = part.fill(source)?.into_text() else { return Ok(Value::Null) };
            text.push_str(&piece);
        }
        Ok(Value::Text(text.into()))
    }
}

impl Part {
    fn fill<'a>(&'a self, source: &'a Source) -> Result<Value<'a>, String> {
        let (written, field, is_optional) = match self {
            Self::Text(text) => return Ok(Value::Text(text.into())),
            Self::Placeholder { written, field, is_optional } => (written, field, *is_optional),
        };
        let value = match field.find(source) {
            Some(value) => value,
            None if is_optional => Value::Null,
            None => return Err(format!("it does not fit ${{{written}}}: {}", field.why_missing(source))),
        };
        source.spend(match &value {
            Value::Null => 0,
            Value::Text(text) => text.len(),
            Value::Json(json) if json.is_object() || json.is_array() => source.message.payload.len(),
            Value::Json(_) => 0,
        })?;
        Ok(value)
    }
}

impl Field {
    fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "id" => Self::Id,
            "time" => Self::Time,
            "topic" => Self::Topic,
            "client_id" => Self::ClientId,
            "qos" => Self::Qos,
            "retain" => Self::Retain,
            "payload" => Self::Payload,
            "payload_base64" => Self::PayloadBase64,
            "content_type" => Self::ContentType,
            _ if name.starts_with("payload/") => Self::Pointer(name["payload".len()..].into()),
            _ => match name.split_once('.')? {
                ("topic", level) => Self::Level(level.parse().ok().filter(|level| *level != 0)?),
                ("property", name) => Self::UserProperty(name.into()),
                _ => return None,
            },
        })
    }

    fn find<'a>(&self, source: &'a Source) -> Option<Value<'a>> {
        let message = source.message;
        let properties = message.properties.properties();
        let text: Cow<str> = match self {
            Self::Id => message.id().into(),
            Self::Time => message.time().into(),
            Self::Topic => message.topic.as_str().into(),
            Self::Level(level @ 1..) => message.topic.split('/').nth(level.unsigned_abs() - 1)?.into(),
            Self::Level(level) => message.topic.rsplit('/').nth(level.unsigned_abs() - 1)?.into(),
            Self::ClientId => message.client_id.as_str().into(),
            Self::Qos => return Some(Value::Json(Cow::Owned((message.qos as u8).into()))),
            Self::Retain => return Some(Value::Json(Cow::Owned(message.retain.into()))),
            Self::Payload => message.payload_text()?,
            Self::PayloadBase64 => message.payload_text().is_none().then(|| message.payload_base64())?.into(),
            Self::Pointer(pointer) => return Some(Value::of(source.json()?.pointer(pointer)?)),
            Self::ContentType => properties.text(Property::ContentType)?.into(),
            Self::UserProperty(wanted) => properties.iter().find_map(|(_, value)| match value {
                PropertyValue::Pair(name, value) if name == wanted => Some(value.into()),
                _ => None,
            })?,
        };
        Some(Value::Text(text))
    }

    fn why_missing(&self, source: &Source) -> &'static str {
        match self {
            Self::Level(_) => "its topic has no such level",
            Self::Payload => "its payload is not text",
            Self::PayloadBase64 => "its payload is text",
            Self::Pointer(_) if source.json().is_none() => "its payload is not JSON",
            Self::Pointer(_) => "its payload has no such value",
            _ => "it has no such property",
        }
    }
}

impl<'a> Value<'a> {
    pub fn of(json: &'a Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::String(text) => Self::Text(text.into()),
            other => Self::Json(Cow::Borrowed(other)),
        }
    }

    pub fn into_text(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text),
            Self::Json(json) => Some(json.to_string().into()),
        }
    }
}

impl<'a> Source<'a> {
    pub fn new(message: &'a Message) -> Self {
        Self { message, json: OnceCell::new(), bytes_left: Cell::new(8 * message.size() + (1 << 20)) }
    }

    /// Its payload, if that is JSON.
    pub fn json(&self) -> Option<&Json> {
        self.json.get_or_init(|| serde_json::from_slice(&self.message.payload).ok()).as_ref()
    }

    pub fn spend(&self, bytes: usize) -> Result<(), String> {
        let left = self.bytes_left.get().checked_sub(bytes);
        self.bytes_left.set(left.ok_or("its values are together over 1 MiB and eight times its own size")?);
        Ok(())
    }
}

#[test]
fn templates_take_levels_and_json_values_and_say_what_is_missing() {
    let payload = r#"{"air": {"celsius": 21.5}, "a/b": "x", "list": [true], "none": null}"#;
    let message = Message::example("site/7/air".into(), payload.into(), "pump".into());
    let fill = |text| {
        let template = Template::parse("t", text).map_err(|error| error.message)?;
        template.fill(&Source::new(&message)).map(|value| value.into_text().map(Cow::into_owned))
    };
    for (text, value) in [
        ("${topic.2}-${topic.-1} $5 {by} ${client_id}", Some("7-air $5 {by} pump")),
        ("${payload/air/celsius}", Some("21.5")),
        ("${payload/air}", Some(r#"{"celsius":21.5}"#)),
        ("${payload/a~1b}${payload/list/0}", Some("xtrue")),
        ("${payload/none}", None),
        ("at ${payload/battery?}", None),
        ("", Some("")),
    ] {
        assert_eq!(fill(text), Ok(value.map(String::from)), "{text}");
    }
    for (text, words) in [
        ("${topic.4}", "no such level"),
        ("${topic.-9223372036854775808}", "no such level"),
        ("${payload/battery}", "no such value"),
        ("${property.unit}", "no such property"),
        ("${topic.0}", "not known"),
        ("${payload.air}", "not known"),
        ("${topic", "has no }"),
    ] {
        assert!(fill(text).unwrap_err().contains(words), "{text}");
    }
}

//! The TOML file of `apply` and `export`, to and from the JSON that the API takes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};

use super::inputs::{read_public_pem, read_secret, read_text};
use super::rules::{format_rule, parse_rule};

/// The keys whose value may be `{ file = "PATH" }` or `{ env = "NAME" }`, as may that of each header.
const PEM_KEYS: [&str; 4] = ["certificate", "ca", "crl", "public_key"];
const SECRET_KEYS: [&str; 5] = ["key", "password", "secret", "url", "jwks_url"];
/// The number of keys in `brokers.BROKER.KIND.NAME`.
const ITEM_DEPTH: usize = 4;

const EXPORT_HEADING: &str = "\
# For `weirmq apply`. Secrets are not exported, and a server that has them keeps them. For another
# server, add each `password`, `secret`, `key` and `headers`, as text or as { env = \"NAME\" } or { file = \"PATH\" }.
";

pub struct DescriptionFile {
    path: PathBuf,
    text: String,
}

impl DescriptionFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), text: read_text(path)? })
    }

    /// With the secrets that it refers to. No error quotes a line, as that may hold one.
    pub fn to_json(&self) -> Result<Value> {
        let table: toml::Table = toml::from_str(&self.text).map_err(|error| {
            anyhow!("{}: {}", self.place(error.span().unwrap_or_default().start), error.message())
        })?;
        if table.is_empty() {
            bail!(
                "{} describes no broker. Begin with a table such as [brokers.default]",
                self.path.display()
            );
        }
        self.convert(toml::Value::Table(table), &mut Vec::new())
    }

    /// The file and the line of a member that the API has named, such as `brokers.acme.roles.device.acl[0].filter`.
    pub fn locate(&self, field: &str) -> String {
        let Ok(root) = DeTable::parse(&self.text) else { return self.place(0) };
        let root = DeValue::Table(root.into_inner());
        let (mut value, mut rest, mut offset) = (&root, field, 0);
        loop {
            let next = match value {
                DeValue::Table(table) => {
                    // A name may hold dots, so the longest key that fits is meant.
                    let fitting = table.iter().filter_map(|(key, inner)| {
                        let after = rest.strip_prefix(&**key.get_ref())?;
                        (after.is_empty() || after.starts_with(['.', '[']))
                            .then(|| (key.span().start, inner, after))
                    });
                    fitting.min_by_key(|(.., after)| after.len())
                }
                DeValue::Array(items) => {
                    rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).and_then(|(index, after)| {
                        let item = items.get(index.parse::<usize>().ok()?)?;
                        Some((item.span().start, item, after))
                    })
                }
                _ => None,
            };
            let Some((start, inner, after)) = next else { return self.place(offset) };
            (value, rest, offset) = (inner.get_ref(), after.strip_prefix('.').unwrap_or(after), start);
        }
    }

    fn place(&self, offset: usize) -> String {
        format!(
            "{}:{}",
            self.path.display(),
            1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
        )
    }

    /// `keys` lead to the value. The parser has limited its depth.
    fn convert(&self, value: toml::Value, keys: &mut Vec<String>) -> Result<Value> {
        let member = keys.get(ITEM_DEPTH).map_or("", String::as_str);
        let is_reference = match keys.len().saturating_sub(ITEM_DEPTH) {
            1 => PEM_KEYS.contains(&member) || SECRET_KEYS.contains(&member),
            2 => member == "headers",
            _ => false,
        };
        let located = |field: String| format!("{}: {field}", self.locate(&field));
        Ok(match value {
            toml::Value::Table(reference) if is_reference => self
                .resolve(&reference, PEM_KEYS.contains(&member))
                .with_context(|| located(keys.join(".")))?
                .into(),
            toml::Value::Table(table) => {
                let mut object = Map::new();
                for (key, inner) in table {
                    keys.push(key.clone());
                    object.insert(key, self.convert(inner, keys)?);
                    keys.pop();
                }
                object.into()
            }
            toml::Value::Array(rules) if member == "acl" => {
                let rule = |(index, rule): (usize, toml::Value)| match rule {
                    toml::Value::String(text) => parse_rule(&text)
                        .map_err(|why| anyhow!("{}: {why}", located(format!("{}[{index}]", keys.join("."))))),
                    other => Ok(serde_json::to_value(other)?),
                };
                rules.into_iter().enumerate().map(rule).collect::<Result<_>>()?
            }
            toml::Value::Datetime(time) => time.to_string().into(),
            other => serde_json::to_value(other)?,
        })
    }

    fn resolve(&self, reference: &toml::Table, is_pem: bool) -> Result<String> {
        let only = reference.iter().next().filter(|_| reference.len() == 1);
        match only.and_then(|(source, name)| Some((source.as_str(), name.as_str()?))) {
            Some(("file", name)) if is_pem => read_public_pem(&self.path.with_file_name("").join(name)),
            Some(("file", name)) => read_secret(&self.path.with_file_name("").join(name)),
            Some(("env", name)) => {
                let value = std::env::var(name).ok().filter(|value| !value.is_empty());
                value.with_context(|| format!("the variable {name} is not set, or is empty"))
            }
            _ => bail!("give text, {{ file = \"PATH\" }} or {{ env = \"NAME\" }}"),
        }
    }
}

/// The file for what the API has exported.
pub fn to_toml(mut description: Value) -> Result<String> {
    tidy(&mut description, 0);
    Ok(format!("{EXPORT_HEADING}\n{}", toml::to_string_pretty(&description)?))
}

/// Leaves out what is not set, and writes rules as text.
fn tidy(value: &mut Value, depth: usize) {
    let Value::Object(members) = value else { return };
    // Within a broker, an empty object is a kind of which it has none.
    let is_empty_kind = |member: &Value| depth == 2 && member.as_object().is_some_and(Map::is_empty);
    members.retain(|_, member| !member.is_null() && !is_empty_kind(member));
    for (name, member) in members {
        match member {
            Value::Array(rules) if depth == ITEM_DEPTH && name == "acl" => {
                for rule in rules {
                    *rule = format_rule(rule).map_or_else(|| rule.take(), Value::from);
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| tidy(item, depth + 1)),
            _ => tidy(member, depth + 1),
        }
    }
}

//! `weirmq connector`.

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde_json::{Value, json};
use weirmq_engine::CONNECTOR_PREFIX;

use super::api::{ListArgs, with_query, without_nulls};
use super::connector_flags::{Settings, format_route};
use super::inputs::refuse_to_drop;
use super::{Api, output};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// Make or replace a connector. One that is replaced keeps its queue, and stays paused
    Set {
        name: String,
        /// mqtt is a bridge to another broker, http posts to a web service or InfluxDB, and postgres inserts rows
        #[arg(value_name = "TYPE", value_parser = ["mqtt", "http", "postgres"])]
        kind: String,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Change some of its settings. A flag that may be repeated replaces its whole list
    Update {
        name: String,
        #[command(flatten)]
        settings: Box<Settings>,
        /// Take a setting away, such as queue_qos0 or password. May be repeated
        #[arg(long, value_name = "SETTING")]
        remove: Vec<String>,
    },
    /// List a broker's connectors
    List(ListArgs),
    /// Show a connector, with its state and findings
    Show { name: String },
    /// Reach its far side once, and send no message. Exits with 1 if that fails
    Test { name: String },
    /// Show what it would send for a message. Exits with 1 if the message does not fit
    Preview {
        name: String,
        /// [default: that of a message that it has lately taken]
        #[arg(long, short, requires = "message")]
        topic: Option<String>,
        #[arg(long, short, requires = "topic")]
        message: Option<String>,
    },
    /// Stop sending. It goes on queueing
    Pause { name: String },
    /// Start sending again
    Resume { name: String },
    /// Drop the messages that it has queued
    Purge { name: String },
    /// Delete a connector, with the messages that it has queued
    Delete { name: String },
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let path = |name: &str| api.in_broker(&["connectors", name]);
        let set_paused = |name: &str, paused: bool, verb: &str| -> Result<()> {
            let answer = api.patch(&path(name), json!({ "paused": paused }))?;
            api.confirm(&answer, format_args!("{verb} the connector {name}."));
            Ok(())
        };
        match self {
            Self::Set { name, kind, settings } => {
                let mut body = settings.to_json()?;
                body["type"] = kind.into();
                if let Some(old) = api.get_optional(&path(&name))? {
                    refuse_to_drop("connector", dropped_secret(&old, &body))?;
                    body["paused"] = old["paused"].clone();
                }
                let answer = api.put(&path(&name), body)?;
                api.confirm(
                    &answer,
                    format_args!("Set the connector {name}. `weirmq connector test {name}` tries it."),
                );
            }
            Self::Update { name, settings, remove } => {
                let mut change = settings.to_json()?;
                for setting in remove {
                    change[setting.replace('-', "_")] = Value::Null;
                }
                api.confirm(&api.patch(&path(&name), change)?, format_args!("Changed the connector {name}."));
            }
            Self::List(listing) => {
                let columns =
                    ["name", "type", "state", "queued", "delivered", "received", "dead_letters", "url"];
                api.show_list(
                    &api.list(&api.in_broker(&["connectors"]), &[], &listing)?,
                    &columns,
                    "There are no connectors.",
                );
            }
            Self::Show { name } => show(api, &api.get(&path(&name))?),
            Self::Test { name } => {
                report(api, &api.post(&api.in_broker(&["connectors", &name, "test"]), json!({}))?)?
            }
            Self::Preview { name, topic, message } => preview(api, &name, topic.zip(message))?,
            Self::Pause { name } => set_paused(&name, true, "Paused")?,
            Self::Resume { name } => set_paused(&name, false, "Resumed")?,
            Self::Purge { name } => {
                api.get(&path(&name))?;
                let client_id = format!("{CONNECTOR_PREFIX}{name}");
                let answer = api.post(&api.in_broker(&["clients", &client_id, "purge"]), json!({}))?;
                api.confirm(&answer, format_args!("Dropped {} of its messages.", answer["purged"]));
            }
            Self::Delete { name } => {
                let queued = api.get(&path(&name))?["queued"].take();
                let answer = api.delete(&path(&name))?;
                api.confirm(&answer, format_args!("Deleted the connector {name}, with {queued} queued."));
            }
        }
        Ok(())
    }
}

/// The name of a secret that `old` has and `new` lacks. `None` also if `new` is not valid, which the server reports.
fn dropped_secret<'a>(old: &'a Value, new: &Value) -> Option<&'a str> {
    let mut settings: weirmq_connectors::Settings = serde_json::from_value(new.clone()).ok()?;
    // This takes a password out of the URL.
    settings.normalize().ok()?;
    output::strings(&old["secrets"]).find(|name| !settings.secret_names().contains(name))
}

/// `given` is a topic and a payload.
fn preview(api: &Api, name: &str, given: Option<(String, String)>) -> Result<()> {
    let shown = api.get(&api.in_broker(&["connectors", name]))?;
    let message = match given {
        Some((topic, payload)) => json!({ "topic": topic, "payload": payload }),
        None => Some(shown["last_message"].clone())
            .filter(Value::is_object)
            .context("it has taken no message yet; give --topic and --message")?,
    };
    // The export has its settings without its state.
    let exported = api.get(&with_query("/export", &[("broker", Some(api.broker()))]))?;
    let mut request = json!({ "connector": exported["brokers"][api.broker()]["connectors"][name] });
    for member in ["topic", "payload", "payload_base64", "client_id"] {
        request[member] = message[member].clone();
    }
    report(api, &api.post(&format!("{}/connector-preview", api.in_broker(&[])), request)?)
}

fn report(api: &Api, trial: &Value) -> Result<()> {
    let text = Vec::from_iter(trial["text"].as_str().unwrap_or_default().lines().map(escaped)).join("\n");
    ensure!(trial["ok"] == true, "{text}");
    api.report(trial, text);
    Ok(())
}

fn show(api: &Api, connector: &Value) {
    let mut shown = connector.clone();
    for (member, value) in shown.as_object_mut().into_iter().flatten() {
        let parts: Vec<String> = match (member.as_str(), &*value) {
            ("findings" | "last_message", _) => Vec::new(),
            ("ca" | "certificate", Value::String(pem)) => {
                vec![format!("{} in PEM", pem.matches("-----BEGIN").count())]
            }
            ("in" | "out", Value::Array(routes)) => routes.iter().map(format_route).collect(),
            (_, Value::Array(_)) => output::strings(value).map(String::from).collect(),
            (_, Value::Object(named)) => named
                .iter()
                .map(|(name, one)| format!("{name}={}", one.as_str().map_or(one.to_string(), String::from)))
                .collect(),
            _ => continue,
        };
        *value = (!parts.is_empty()).then(|| parts.join("; ")).into();
    }
    let findings = connector["findings"].as_array().into_iter().flatten();
    let findings = findings.map(|finding| escaped(finding["message"].as_str().unwrap_or_default()));
    let lines = Vec::from_iter([output::fields(&without_nulls(shown), "-")].into_iter().chain(findings));
    api.report(connector, lines.join("\n\n"));
}

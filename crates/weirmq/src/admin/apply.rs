//! `weirmq apply` and `weirmq export`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use serde_json::Value;

use super::api::{Problem, with_query};
use super::description::{DescriptionFile, to_toml};
use super::rules::format_rule;
use super::{Api, output};
use crate::terminal::escaped;

#[derive(Args)]
pub struct ApplyArgs {
    /// A TOML file, such as `weirmq export` prints
    file: PathBuf,
    /// Only show the differences
    #[arg(long)]
    dry_run: bool,
    /// In the brokers that the file has, delete what it does not have. No broker is deleted
    #[arg(long)]
    prune: bool,
}

impl ApplyArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let file = DescriptionFile::read(&self.file)?;
        let query = [("dry_run", self.dry_run.then_some("true")), ("prune", self.prune.then_some("true"))];
        let applied =
            api.post(&with_query("/apply", &query), file.to_json()?).map_err(|error| {
                match error.downcast_ref::<Problem>().filter(|problem| problem.status.is_client_error()) {
                    Some(Problem { field: Some(field), .. }) => {
                        anyhow!("{}: {error}. Nothing was changed", file.locate(field))
                    }
                    Some(_) => anyhow!("{error}. Nothing was changed"),
                    None => error,
                }
            })?;
        api.report(&applied, self.describe(&applied));
        Ok(())
    }

    fn describe(&self, applied: &Value) -> String {
        let changes = applied["changes"].as_array().map_or(&[][..], Vec::as_slice);
        if changes.is_empty() {
            return "Nothing to change.".into();
        }
        let mut lines = Vec::from_iter(changes.iter().flat_map(describe_change).map(|line| escaped(&line)));
        let [created, updated, deleted] = ["create", "update", "delete"]
            .map(|action| changes.iter().filter(|change| change["action"] == action).count());
        lines.push(if self.dry_run {
            format!("\n{created} to create, {updated} to change, {deleted} to delete. This was a dry run.")
        } else {
            format!("\n{created} created, {updated} changed, {deleted} deleted.")
        });
        if changes.iter().any(|change| change["password"].is_string()) {
            lines.push("The generated passwords are shown only now.".into());
        }
        lines.extend(output::strings(&applied["fleets"]).map(|broker| {
            format!(
                "The broker {broker} has over 200 passwords, so they get a faster hash, with which a fleet can \
                 reconnect at once. Make them long and random."
            )
        }));
        lines.join("\n")
    }
}

fn describe_change(change: &Value) -> Vec<String> {
    let [action, kind, name, broker] =
        ["action", "kind", "name", "broker"].map(|member| change[member].as_str().unwrap_or_default());
    let sign = match action {
        "create" => '+',
        "delete" => '-',
        _ => '~',
    };
    let place = if kind == "broker" { String::new() } else { format!(" in {broker}") };
    let mut lines = vec![format!("{sign} {kind} {name}{place}")];
    for field in change["fields"].as_array().into_iter().flatten() {
        let name = field["name"].as_str().unwrap_or_default();
        lines.push(match field.get("old").zip(field.get("new")) {
            Some((old, new)) => format!("    {name}: {} -> {}", describe_value(old), describe_value(new)),
            None => format!("    {name}: changed"),
        });
    }
    lines.extend(change["password"].as_str().map(|password| format!("    password: {password}")));
    lines
}

fn describe_value(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => {
            Value::from_iter(items.iter().map(|item| format_rule(item).map_or(item.clone(), Value::from)))
                .to_string()
        }
        other => other.to_string(),
    }
}

pub fn export(api: &Api) -> Result<()> {
    let description = api.get(&with_query("/export", &[("broker", api.named_broker.as_deref())]))?;
    api.report(&description, to_toml(description.clone())?.trim_end());
    Ok(())
}

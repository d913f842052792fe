//! `weirmq client` and `weirmq group`.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::ListArgs;
use super::{Api, diagnose, output};

#[derive(Subcommand)]
pub enum ClientCommand {
    /// List the clients that have a session, with the codes of their findings
    List {
        #[command(flatten)]
        selection: Selection,
        /// Also those that were refused, and those whose session has ended
        #[arg(long)]
        all: bool,
    },
    /// Show a client, with its subscriptions
    Show { client_id: String },
    /// End a client's connection, and leave its session
    Kick { client_id: String },
    /// Drop the messages that wait for a client
    Purge { client_id: String },
    /// End a client's connection and its session
    Delete { client_id: String },
}

#[derive(Subcommand)]
pub enum GroupCommand {
    /// List the shared groups
    List(Selection),
    /// Show a group's backlog, and each member's share of the messages
    Show(GroupName),
    /// Drop the messages that wait in a group
    Purge(GroupName),
    /// Unsubscribe all the members of a group, and drop its messages
    Delete(GroupName),
}

#[derive(Args)]
pub struct GroupName {
    /// Its whole filter, in single quotes: '$share/GROUP/FILTER'
    #[arg(value_parser = parse_group)]
    group: String,
}

fn parse_group(text: &str) -> Result<String, &'static str> {
    if text.starts_with("$share/") {
        Ok(text.into())
    } else {
        Err(
            "give its whole filter in single quotes, as '$share/GROUP/FILTER'. `weirmq group list` shows them",
        )
    }
}

#[derive(Args)]
pub struct Selection {
    /// By storage or queued, the largest come first
    #[arg(long, default_value = "name", value_parser = ["name", "storage", "queued"])]
    sort: String,
    /// Only those with this in their name
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    listing: ListArgs,
}

impl Selection {
    fn fetch(&self, api: &Api, kind: &str, all: bool) -> Result<Value> {
        api.list(
            &api.in_broker(&[kind]),
            &[("all", all.then_some("true")), ("sort", Some(&self.sort)), ("search", self.search.as_deref())],
            &self.listing,
        )
    }
}

impl ClientCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::List { selection, all } => {
                let list = selection.fetch(api, "clients", all)?;
                let columns = [
                    "client_id",
                    "connected",
                    "username",
                    "address",
                    "in_flight",
                    "queued",
                    "storage",
                    "findings",
                ];
                api.show_list(&list, &columns, "There are no clients.");
                Ok(())
            }
            Self::Show { client_id } => {
                let client = api.get(&api.in_broker(&["clients", &client_id]))?;
                let columns = ["filter", "qos", "no_local", "retain_as_published", "retain_handling"];
                let subscriptions =
                    output::table(&client["subscriptions"], &columns).map(|table| format!("\n\n{table}"));
                api.report(
                    &client,
                    format_args!(
                        "{}{}\n\n{}",
                        output::fields(&client, "-"),
                        subscriptions.unwrap_or_default(),
                        diagnose::findings(&client)
                    ),
                );
                Ok(())
            }
            Self::Kick { client_id } => {
                let answer = api.post(&api.in_broker(&["clients", &client_id, "kick"]), json!({}))?;
                let outcome = if answer["was_connected"] == true {
                    "has been disconnected"
                } else {
                    "was not connected"
                };
                api.confirm(&answer, format_args!("{client_id} {outcome}."));
                Ok(())
            }
            Self::Purge { client_id } => purge(api, "clients", &client_id),
            Self::Delete { client_id } => delete(api, "clients", &client_id),
        }
    }
}

impl GroupCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::List(selection) => {
                let list = selection.fetch(api, "groups", false)?;
                api.show_list(
                    &list,
                    &[
                        "group",
                        "members",
                        "connected_members",
                        "queued",
                        "oldest_queued",
                        "storage",
                        "dropped",
                    ],
                    "There are no groups.",
                );
                Ok(())
            }
            Self::Show(selected) => {
                let group = api.get(&api.in_broker(&["groups", &selected.group]))?;
                let shares = output::table(
                    &group["shares"],
                    &["client_id", "connected", "subscribed", "jobs", "share"],
                )
                .map(|table| format!("\n\n{table}"));
                let fields = output::fields(&group, "-");
                let findings = diagnose::findings(&group);
                api.report(&group, format_args!("{fields}{}\n\n{findings}", shares.unwrap_or_default()));
                Ok(())
            }
            Self::Purge(selected) => purge(api, "groups", &selected.group),
            Self::Delete(selected) => delete(api, "groups", &selected.group),
        }
    }
}

fn purge(api: &Api, kind: &str, name: &str) -> Result<()> {
    let answer = api.post(&api.in_broker(&[kind, name, "purge"]), json!({}))?;
    api.confirm(&answer, format_args!("Messages dropped for {name}: {}", answer["purged"]));
    Ok(())
}

fn delete(api: &Api, kind: &str, name: &str) -> Result<()> {
    let answer = api.delete(&api.in_broker(&[kind, name]))?;
    api.confirm(&answer, format_args!("Deleted {name}."));
    Ok(())
}

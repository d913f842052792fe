//! `weirmq broker`, `weirmq plan` and `weirmq usage`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::{Listing, given, path};
use super::{Api, credentials, delete_whole, output};
use crate::WrongCall;

#[derive(Subcommand)]
pub enum BrokerCommand {
    /// Make an isolated broker, and print a credential for it
    Create {
        /// 1 to 63 of the characters a-z, 0-9 and -
        name: String,
        /// See `weirmq plan list` [default: unlimited, or sandbox if it admits anonymous clients]
        #[arg(long)]
        plan: Option<String>,
        /// The account that is to see and manage it [default: only the operator]
        #[arg(long, value_name = "ACCOUNT")]
        owner: Option<String>,
        /// Make no credential
        #[arg(long)]
        no_credential: bool,
    },
    /// List the brokers
    List(Listing),
    /// Show a broker
    Show(Which),
    /// Move a broker to another plan, while it runs
    Update {
        #[command(flatten)]
        which: Which,
        #[arg(long)]
        plan: String,
    },
    /// End a broker's connections and refuse new ones, keeping its data
    Suspend(Which),
    /// Let a suspended broker's clients in again
    Resume(Which),
    /// Delete a broker with its credentials, sessions and messages
    Delete {
        #[command(flatten)]
        which: Which,
        /// Do not ask first, as it does at a terminal
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Which {
    /// The broker, in place of --broker
    name: Option<String>,
}

impl Which {
    /// The name and the path of a broker that is to be changed, which is never `default` by omission.
    fn path(&self, api: &Api) -> Result<(String, String)> {
        let name =
            self.name.as_ref().or(api.named_broker.as_ref()).ok_or(WrongCall("name the broker".into()))?;
        Ok((name.into(), path(&["brokers", name])))
    }
}

impl BrokerCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        let change = |which: Which, body: Value, outcome: &str| {
            let (name, path) = which.path(api)?;
            api.patch(&path, body)
                .map(|broker| api.confirm(&broker, format_args!("The broker {name} is {outcome}.")))
        };
        match self {
            Self::Create { name, plan, owner, no_credential } => {
                create(api, &name, plan, owner, no_credential)
            }
            Self::List(listing) => api.list("/brokers", &[], &listing).map(|list| {
                let columns = [
                    "name",
                    "plan",
                    "suspended",
                    "connections",
                    "sessions",
                    "retained_messages",
                    "storage",
                    "owner",
                ];
                api.show_list(&list, &columns, "There are no brokers.");
            }),
            Self::Show(which) => api
                .get(&path(&["brokers", which.name.as_deref().unwrap_or(api.broker())]))
                .map(|broker| api.report(&broker, output::fields(&broker, "-"))),
            Self::Update { which, plan } => {
                change(which, json!({ "plan": plan }), &format!("on the plan {plan}"))
            }
            Self::Suspend(which) => change(which, json!({ "suspended": true }), "suspended"),
            Self::Resume(which) => change(which, json!({ "suspended": false }), "open"),
            Self::Delete { which, yes } => delete_whole(api, "broker", &which.path(api)?.0, yes),
        }
    }
}

fn create(
    api: &Api,
    name: &str,
    plan: Option<String>,
    owner: Option<String>,
    no_credential: bool,
) -> Result<()> {
    let mut broker = api.post("/brokers", given(json!({ "name": name, "plan": plan, "owner": owner })))?;
    let line =
        format!("Created the broker {name} on the plan {}.", broker["plan"].as_str().unwrap_or_default());
    if no_credential {
        api.confirm(&broker, line);
        return Ok(());
    }
    let credential = api.post(&path(&["brokers", name, "credentials"]), json!({})).with_context(|| {
        format!("the broker was created, but needs `weirmq credential create --broker {name}`")
    })?;
    for member in ["username", "password", "client_id"] {
        broker[member] = credential[member].clone();
    }
    api.report(&broker, format_args!("{line}\n{}", credentials::welcome(api, &credential)));
    Ok(())
}

#[derive(Subcommand)]
pub enum PlanCommand {
    /// List the plans, with their main limits
    List(Listing),
    /// Show all the limits of a plan
    Show { name: String },
}

impl PlanCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::List(listing) => api.list("/plans", &[], &listing).map(|list| {
                let columns = [
                    "name",
                    "max_connections",
                    "messages_per_second",
                    "max_packet_size",
                    "max_storage",
                    "monthly_traffic",
                ];
                api.show_list(&list, &columns, "There are no plans.");
            }),
            Self::Show { name } => api
                .get(&path(&["plans", &name]))
                .map(|plan| api.report(&plan, output::fields(&plan, "unlimited"))),
        }
    }
}

#[derive(Args)]
pub struct UsageArgs {
    /// Hours and months are those of UTC
    #[arg(long, default_value = "month", value_parser = ["month", "hour"])]
    period: String,
    #[command(flatten)]
    listing: Listing,
}

impl UsageArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let list = api.list(&api.in_broker(&["usage"]), &[("period", Some(&self.period))], &self.listing)?;
        let columns = [
            "start",
            "connections",
            "peak_connections",
            "messages_published",
            "messages_delivered",
            "bytes_in",
            "bytes_out",
            "peak_storage",
        ];
        api.show_list(&list, &columns, "Nothing has been used.");
        Ok(())
    }
}

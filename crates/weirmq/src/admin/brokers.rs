//! `weirmq broker` and `weirmq plan`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::{ListArgs, path, without_nulls};
use super::{Api, confirm_and_delete, credentials, output};
use crate::CommandLineError;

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
    List(ListArgs),
    /// Show a broker
    Show(BrokerName),
    /// Move a broker to another plan or owner, while it runs
    Update {
        #[command(flatten)]
        selected: BrokerName,
        #[arg(long, required_unless_present = "owner")]
        plan: Option<String>,
        /// The account that is to have it, or operator
        #[arg(long, value_name = "ACCOUNT")]
        owner: Option<String>,
    },
    /// End a broker's connections and refuse new ones, keeping its data
    Suspend(BrokerName),
    /// Let a suspended broker's clients in again
    Resume(BrokerName),
    /// Delete a broker with its credentials, sessions and messages
    Delete {
        #[command(flatten)]
        selected: BrokerName,
        /// Do not ask first, as it does at a terminal
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct BrokerName {
    /// The broker, in place of --broker
    name: Option<String>,
}

impl BrokerName {
    /// The name and the API path of a broker to change. It must be named, so that `default` is not changed
    /// by accident.
    fn path(&self, api: &Api) -> Result<(String, String)> {
        let name = self
            .name
            .as_ref()
            .or(api.named_broker.as_ref())
            .ok_or(CommandLineError("name the broker".into()))?;
        Ok((name.into(), path(&["brokers", name])))
    }
}

impl BrokerCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        let change = |selected: BrokerName, body: Value, outcome: &str| {
            let (name, path) = selected.path(api)?;
            let names_owner = body["owner"].is_string();
            let broker = api.patch(&path, body)?;
            if broker["owner_suspended"] == true && broker["self_suspended"] == false {
                let owner = broker["owner"].as_str().unwrap_or_default();
                let rest = format!("stays suspended with its owner until `weirmq account resume {owner}`");
                api.confirm(&broker, format_args!("The broker {name} has been changed, and {rest}."));
            } else if let Some(admin) = broker["offered_to"].as_str().filter(|_| names_owner) {
                let accept = format!("weirmq broker update {name} --owner {admin}");
                api.confirm(
                    &broker,
                    format_args!("The broker {name} is offered to {admin}, who accepts with `{accept}`."),
                );
            } else {
                api.confirm(&broker, format_args!("The broker {name} is {outcome}."));
            }
            Ok(())
        };
        match self {
            Self::Create { name, plan, owner, no_credential } => {
                create(api, &name, plan, owner, no_credential)
            }
            Self::List(listing) => {
                let list = api.list("/brokers", &[], &listing)?;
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
                Ok(())
            }
            Self::Show(selected) => {
                let broker =
                    api.get(&path(&["brokers", selected.name.as_deref().unwrap_or(api.broker())]))?;
                api.report(&broker, output::fields(&broker, "-"));
                Ok(())
            }
            Self::Update { selected, plan, owner } => {
                let on_plan = plan.iter().map(|plan| format!("on the plan {plan}"));
                let outcome =
                    Vec::from_iter(on_plan.chain(owner.iter().map(|owner| format!("owned by {owner}"))));
                change(
                    selected,
                    without_nulls(json!({ "plan": plan, "owner": owner })),
                    &outcome.join(", and "),
                )
            }
            Self::Suspend(selected) => change(selected, json!({ "suspended": true }), "suspended"),
            Self::Resume(selected) => change(selected, json!({ "suspended": false }), "open"),
            Self::Delete { selected, yes } => confirm_and_delete(api, "broker", &selected.path(api)?.0, yes),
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
    let mut broker =
        api.post("/brokers", without_nulls(json!({ "name": name, "plan": plan, "owner": owner })))?;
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
    api.report(&broker, format_args!("{line}\n{}", credentials::credential_summary(api, &credential)));
    Ok(())
}

#[derive(Subcommand)]
pub enum PlanCommand {
    /// List the plans, with their main limits
    List(ListArgs),
    /// Show all the limits of a plan
    Show { name: String },
}

impl PlanCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::List(listing) => {
                let list = api.list("/plans", &[], &listing)?;
                let columns = [
                    "name",
                    "max_connections",
                    "messages_per_second",
                    "max_packet_size",
                    "max_storage",
                    "monthly_traffic",
                ];
                api.show_list(&list, &columns, "There are no plans.");
                Ok(())
            }
            Self::Show { name } => {
                let plan = api.get(&path(&["plans", &name]))?;
                api.report(&plan, output::fields(&plan, "unlimited"));
                Ok(())
            }
        }
    }
}

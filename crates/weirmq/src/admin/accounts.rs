//! `weirmq account`.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use weirmq_registry::OPERATOR;

use super::api::{ListArgs, path, without_nulls};
use super::{Api, confirm_and_delete};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// List the accounts
    List(ListArgs),
    /// Make an account, and print a link with which its holder signs in and sets a password
    Create {
        /// A short name or an e-mail address
        name: String,
        #[command(flatten)]
        limits: Limits,
    },
    /// Change what an account may have
    Update {
        name: String,
        #[command(flatten)]
        limits: Limits,
    },
    /// End an account's connections, sign-ins and tokens, keeping its data
    Suspend { name: String },
    /// Let a suspended account's holder and clients in again
    Resume { name: String },
    /// Delete an account with its brokers
    Delete {
        name: String,
        /// Do not ask first, as it does at a terminal
        #[arg(long, short)]
        yes: bool,
    },
    /// Print a link that signs in once, and allows a new password to be set
    LoginLink {
        #[arg(default_value = OPERATOR)]
        name: String,
        /// Also end its password, e-mail address, single sign-on, sign-ins and tokens now
        #[arg(long)]
        reset_password: bool,
    },
}

#[derive(Args)]
pub struct Limits {
    /// How many brokers it may make [default: as in the configuration]
    #[arg(long, value_name = "N")]
    max_brokers: Option<u32>,
    /// A plan that it may choose. May be repeated [default: as in the configuration]
    #[arg(long = "plan", value_name = "PLAN")]
    plans: Option<Vec<String>>,
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let change = |name: &str, body: Value, outcome: &str| {
            let account = api.patch(&path(&["accounts", name]), body)?;
            api.confirm(&account, format_args!("The account {name} is {outcome}."));
            Ok(())
        };
        match self {
            Self::List(listing) => {
                let list = api.list("/accounts", &[], &listing)?;
                let columns = ["name", "suspended", "brokers", "max_brokers", "plans", "email", "created_at"];
                api.show_list(&list, &columns, "There are no accounts.");
                Ok(())
            }
            Self::Create { name, limits: Limits { max_brokers, plans } } => {
                let mut account = api
                    .post("/accounts", json!({ "name": name, "max_brokers": max_brokers, "plans": plans }))?;
                let name = account["name"].as_str().unwrap_or_default().to_owned();
                let (link, text) = login_link(api, &name, false)?;
                account["url"] = link["url"].clone();
                api.report(&account, format_args!("Created the account {}. {text}", escaped(&name)));
                Ok(())
            }
            Self::Update { name, limits: Limits { max_brokers, plans } } => {
                change(&name, without_nulls(json!({ "max_brokers": max_brokers, "plans": plans })), "changed")
            }
            Self::Suspend { name } => change(&name, json!({ "suspended": true }), "suspended"),
            Self::Resume { name } => change(&name, json!({ "suspended": false }), "open"),
            Self::Delete { name, yes } => confirm_and_delete(api, "account", &name, yes),
            Self::LoginLink { name, reset_password } => {
                let (link, text) = login_link(api, &name, reset_password)?;
                api.report(&link, text);
                Ok(())
            }
        }
    }
}

fn login_link(api: &Api, name: &str, reset_password: bool) -> Result<(Value, String)> {
    let route = path(&["accounts", name]) + "/login-link";
    let link = api.post(&route, json!({ "reset_password": reset_password }))?;
    let url = escaped(link["url"].as_str().unwrap_or_default());
    Ok((link, format!("This link signs in as {}, once and within 24 hours:\n  {url}", escaped(name))))
}

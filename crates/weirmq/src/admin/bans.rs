//! `weirmq ban`.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;

use super::api::{ListArgs, path, without_nulls};
use super::{Api, parse_seconds};

#[derive(Subcommand)]
pub enum Command {
    /// Ban an address range or a client id, and disconnect those that it covers
    Add {
        #[command(flatten)]
        target: BanTarget,
        /// Lift it after a time such as 1h [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
        expires_in: Option<u64>,
        /// A note for operators
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// List the bans
    List {
        #[command(flatten)]
        listing: ListArgs,
        #[command(flatten)]
        scope: Scope,
    },
    /// Lift a ban
    Remove {
        #[command(flatten)]
        target: BanTarget,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct BanTarget {
    /// An address, or a range such as 10.0.0.0/8
    #[arg(long, value_name = "RANGE")]
    address: Option<String>,
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
}

#[derive(Args)]
pub struct Scope {
    /// For the whole server, in place of one broker
    #[arg(long)]
    all_brokers: bool,
}

impl BanTarget {
    fn id(&self) -> String {
        let address = self.address.as_ref().map(|range| format!("address:{range}"));
        address.unwrap_or_else(|| format!("client:{}", self.client_id.as_deref().unwrap_or_default()))
    }
}

impl Scope {
    /// The API path of its bans, and its name in messages.
    fn locate(&self, api: &Api) -> (String, String) {
        if self.all_brokers {
            ("/server/bans".into(), "all brokers".into())
        } else {
            (api.in_broker(&["bans"]), format!("the broker {}", api.broker()))
        }
    }
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let (Self::Add { scope, .. } | Self::List { scope, .. } | Self::Remove { scope, .. }) = &self;
        let (bans, scope_name) = scope.locate(api);
        match self {
            Self::Add { target, expires_in, reason, .. } => {
                let new = json!({
                    "address": target.address,
                    "client_id": target.client_id,
                    "expires_in": expires_in,
                    "reason": reason,
                });
                let ban = api.post(&bans, without_nulls(new))?;
                api.confirm(
                    &ban,
                    format_args!("Banned {} from {scope_name}.", ban["id"].as_str().unwrap_or_default()),
                );
            }
            Self::List { listing, .. } => {
                let columns = ["address", "client_id", "created_at", "expires_at", "reason"];
                api.show_list(
                    &api.list(&bans, &[], &listing)?,
                    &columns,
                    &format!("Nothing is banned from {scope_name}."),
                );
            }
            Self::Remove { target, .. } => {
                let answer = api.delete(&(bans + &path(&[&target.id()])))?;
                api.confirm(&answer, format_args!("Lifted the ban on {} from {scope_name}.", target.id()));
            }
        }
        Ok(())
    }
}

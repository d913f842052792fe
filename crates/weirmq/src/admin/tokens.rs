//! `weirmq token`.

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use super::api::{ListArgs, path, without_nulls};
use super::{Api, parse_seconds};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// Make a token. With --broker, it reaches only that broker
    Create {
        /// A note on what it is for
        name: Option<String>,
        /// Let it change nothing and publish nothing, as suits Prometheus
        #[arg(long)]
        read_only: bool,
        /// End it after a time such as 90d [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
        expires_in: Option<u64>,
    },
    /// List the tokens
    List(ListArgs),
    /// Revoke a token, by the id that the list shows
    Revoke { id: String },
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::Create { name, read_only, expires_in } => {
                let new = json!({ "name": name, "read_only": read_only, "broker": api.named_broker, "expires_in": expires_in });
                let made = api.post("/account/tokens", without_nulls(new))?;
                let [id, token] =
                    ["id", "token"].map(|member| escaped(made[member].as_str().unwrap_or_default()));
                api.report(&made, format_args!("Created the token {id}. It is shown only now:\n  {token}"));
            }
            Self::List(listing) => {
                let columns = ["id", "name", "broker", "read_only", "created_at", "expires_at"];
                api.show_list(&api.list("/account/tokens", &[], &listing)?, &columns, "There are no tokens.");
            }
            Self::Revoke { id } => {
                let answer = api.delete(&path(&["account", "tokens", &id]))?;
                api.confirm(&answer, format_args!("Revoked the token {id}."));
            }
        }
        Ok(())
    }
}

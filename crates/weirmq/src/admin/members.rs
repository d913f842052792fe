//! `weirmq member`.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;

use super::Api;
use super::api::ListArgs;
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// List a broker's members
    List(ListArgs),
    /// Make an account a member, or change its role
    Set {
        account: String,
        #[command(flatten)]
        role: Role,
    },
    /// Remove a member. Its access ends at once, through tokens too
    Remove { account: String },
    /// Print a link with which one person becomes a member, within 7 days
    Invite(Role),
    /// List the invitations that are still open
    Invitations(ListArgs),
    /// Withdraw an invitation, by the id that the list shows
    Withdraw { id: String },
}

#[derive(Args)]
pub struct Role {
    /// A viewer can change nothing, and publish nothing
    #[arg(long, value_parser = ["admin", "viewer"])]
    role: String,
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let broker = api.broker();
        match self {
            Self::List(listing) => {
                let list = api.list(&api.in_broker(&["members"]), &[], &listing)?;
                api.show_list(&list, &["account", "role", "added_at"], "There are no members.");
            }
            Self::Set { account, role: Role { role } } => {
                let member = api.put(&api.in_broker(&["members", &account]), json!({ "role": role }))?;
                api.confirm(&member, format_args!("{account} has the role {role} in the broker {broker}."));
            }
            Self::Remove { account } => {
                let answer = api.delete(&api.in_broker(&["members", &account]))?;
                api.confirm(&answer, format_args!("Removed {account} from the broker {broker}."));
            }
            Self::Invite(Role { role }) => {
                let made = api.post(&api.in_broker(&["invitations"]), json!({ "role": role }))?;
                let url = escaped(made["url"].as_str().unwrap_or_default());
                let text = format!(
                    "This link gives one person the role {role} in {broker}, within 7 days:\n  {url}"
                );
                api.report(&made, text);
            }
            Self::Invitations(listing) => {
                let list = api.list(&api.in_broker(&["invitations"]), &[], &listing)?;
                api.show_list(
                    &list,
                    &["id", "role", "invited_by", "expires_at"],
                    "There are no invitations.",
                );
            }
            Self::Withdraw { id } => {
                let answer = api.delete(&api.in_broker(&["invitations", &id]))?;
                api.confirm(&answer, format_args!("Withdrew the invitation {id}."));
            }
        }
        Ok(())
    }
}

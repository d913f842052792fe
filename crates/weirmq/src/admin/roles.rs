//! `weirmq role`.

use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use super::Api;
use super::api::ListArgs;
use super::rules::{RULE_SYNTAX, parse_rule, rule_table};

#[derive(Subcommand)]
pub enum Command {
    /// Make a role or replace all its rules, also for the clients that are connected
    Set {
        name: String,
        /// An access rule, such as "allow publish devices/%u/#". May be repeated: the first match decides, and no
        /// match denies
        #[arg(long, required = true, value_name = RULE_SYNTAX, value_parser = parse_rule)]
        rule: Vec<Value>,
    },
    /// List a broker's roles
    List(ListArgs),
    /// Show a role's rules
    Show { name: String },
    /// Delete a role that no credential or authenticator has
    Delete { name: String },
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::Set { name, rule } => {
                let role = api.put(&api.in_broker(&["roles", &name]), json!({ "acl": rule }))?;
                api.report(
                    &role,
                    format_args!("The role {name} now has these rules:\n\n{}", rule_table(&role)),
                );
            }
            Self::List(listing) => {
                let list = api.list(&api.in_broker(&["roles"]), &[], &listing)?;
                api.show_list(&list, &["name", "acl", "created_at"], "There are no roles.");
            }
            Self::Show { name } => {
                let role = api.get(&api.in_broker(&["roles", &name]))?;
                api.report(&role, rule_table(&role));
            }
            Self::Delete { name } => {
                let answer = api.delete(&api.in_broker(&["roles", &name]))?;
                api.confirm(&answer, format_args!("Deleted the role {name}."));
            }
        }
        Ok(())
    }
}

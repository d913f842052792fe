//! `weirmq credential`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::{ListArgs, path, without_nulls};
use super::inputs::{read_public_pem, read_secret_line};
use super::rules::{RULE_SYNTAX, parse_rule, rule_table};
use super::{Api, output, parse_seconds};
use crate::CommandLineError;
use crate::credential_summary::CredentialSummary;
use crate::terminal::{escaped, print_out};

#[derive(Subcommand)]
pub enum Command {
    /// Make a credential. What is left out is generated
    Create(CreateArgs),
    /// List a broker's credentials
    List(ListArgs),
    /// Show a credential, with its access rules
    Show { username: String },
    /// Change a credential, also for the clients that are using it
    #[command(mut_arg("rule", |flag| flag.help(
        "An access rule, such as \"allow publish devices/%c/#\". What you give replaces all the credential's \
         rules, so repeat the flag for each one that is to stay. The first match decides, and no match denies"
    )))]
    Update {
        username: String,
        #[command(flatten)]
        secrets: Secrets,
        /// Replace its password with a generated one. Like any new password, that disconnects its clients
        #[arg(long, conflicts_with_all = ["password", "password_stdin"])]
        generate_password: bool,
        #[command(flatten)]
        restrictions: Restrictions,
        /// Take something away. May be repeated
        #[arg(long, value_name = "WHAT", value_parser = ["rules", "role", "expiry", "max-in-flight", "pin", "password", "certificate"])]
        remove: Vec<String>,
    },
    /// Revoke a credential, and disconnect its clients. Their sessions stay, for another to take
    Revoke { username: String },
}

#[derive(Args)]
pub struct CreateArgs {
    /// Outside the broker default, @ and the broker's name are added
    #[arg(long, short)]
    username: Option<String>,
    #[command(flatten)]
    secrets: Secrets,
    /// Allow any client id although a rule uses %c, so that devices can share the credential
    #[arg(long, conflicts_with = "pin")]
    no_pin: bool,
    #[command(flatten)]
    restrictions: Restrictions,
}

#[derive(Args)]
pub struct Secrets {
    /// Other users of this machine can see it; --password-stdin hides it
    #[arg(long, short = 'P')]
    password: Option<String>,
    /// Take the password from the first line of standard input
    #[arg(long, conflicts_with = "password")]
    password_stdin: bool,
    /// Log in with this client certificate, in PEM, on a listener with client_ca
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
}

impl Secrets {
    fn add_to(&self, body: &mut Value) -> Result<()> {
        if let Some(password) =
            self.password_stdin.then(read_secret_line).transpose()?.or(self.password.clone())
        {
            body["password"] = password.into();
        }
        if let Some(path) = &self.certificate {
            // This names the file if it has no certificate.
            weirmq_net::read_certificates(path)?;
            body["certificate"] = read_public_pem(path)?.into();
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Restrictions {
    /// Allow no other client id than this
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Allow no other client id than the credential's own [default for a new one whose rules use %c]
    #[arg(long)]
    pin: bool,
    /// An access rule, such as "allow publish devices/%c/#". May be repeated: the first match
    /// decides, and no match denies [default: everything is allowed]
    #[arg(long, value_name = RULE_SYNTAX, value_parser = parse_rule)]
    rule: Vec<Value>,
    /// Give it the rules of this role, after any of its own
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// The most QoS 1 and 2 messages that its clients are sent without acknowledging them
    #[arg(long, value_name = "N")]
    max_in_flight: Option<u16>,
    /// End it after a time such as 30d
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    expires_in: Option<u64>,
}

impl Restrictions {
    fn to_json(&self) -> Value {
        without_nulls(json!({
            "client_id": self.client_id,
            "pinned": (self.pin || self.client_id.is_some()).then_some(true),
            "acl": Some(&self.rule).filter(|rules| !rules.is_empty()),
            "role": self.role,
            "max_in_flight": self.max_in_flight,
            "expires_in": self.expires_in,
        }))
    }
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        match self {
            Self::Create(args) => args.run(api),
            Self::List(listing) => {
                let list = api.list(&api.in_broker(&["credentials"]), &[], &listing)?;
                let columns =
                    ["username", "client_id", "pinned", "role", "acl", "created_at", "expires_at", "expired"];
                api.show_list(&list, &columns, "There are no credentials.");
                Ok(())
            }
            Self::Show { username } => {
                let found = api.get(&credential_path(api, &username))?;
                print_credential(api, &found);
                Ok(())
            }
            Self::Update { username, secrets, generate_password, restrictions, remove } => {
                let mut given = restrictions.to_json();
                secrets.add_to(&mut given)?;
                if generate_password {
                    given["generate_password"] = true.into();
                }
                let mut change = given.clone();
                for what in remove {
                    let (members, value): (&[_], _) = match &*what {
                        "rules" => (&["acl"], Value::Null),
                        "role" => (&["role"], Value::Null),
                        "password" => (&["password", "generate_password"], Value::Null),
                        "certificate" => (&["certificate"], Value::Null),
                        "expiry" => (&["expires_at", "expires_in"], Value::Null),
                        "max-in-flight" => (&["max_in_flight"], Value::Null),
                        _ => (&["pinned"], false.into()),
                    };
                    let is_set = members.iter().any(|member| given.get(member).is_some());
                    ensure!(
                        !is_set,
                        CommandLineError(format!(
                            "leave out --remove {what}: what you give replaces what is there"
                        ))
                    );
                    change[members[0]] = value;
                }
                let path = credential_path(api, &username);
                let is_replacing_rules = !restrictions.rule.is_empty();
                let before = (is_replacing_rules && !api.json).then(|| api.get(&path)).transpose()?;
                let changed = api.patch(&path, change)?;
                if let Some(before) = before {
                    print_replaced_rules(&before);
                }
                print_credential(api, &changed);
                Ok(())
            }
            Self::Revoke { username } => {
                let answer = api.delete(&credential_path(api, &username))?;
                api.confirm(&answer, format_args!("Revoked {username}."));
                Ok(())
            }
        }
    }
}

impl CreateArgs {
    fn run(self, api: &Api) -> Result<()> {
        let mut new = self.restrictions.to_json();
        new["username"] = json!(self.username);
        self.secrets.add_to(&mut new)?;
        if self.no_pin {
            new["pinned"] = false.into();
        }
        let credential = api.post(&api.in_broker(&["credentials"]), without_nulls(new))?;
        api.report(
            &credential,
            format_args!(
                "Created a credential in the broker {}.\n{}",
                api.broker(),
                credential_summary(api, &credential)
            ),
        );
        Ok(())
    }
}

/// How a new credential is shown. This cannot fail, because no later response has the password: if the
/// server's addresses cannot be fetched, they are left out.
pub fn credential_summary(api: &Api, credential: &Value) -> CredentialSummary {
    let mut server = api.get("/server").unwrap_or_else(|_| json!({}));
    let text = |member: &str| credential[member].as_str().map(escaped);
    let username = credential["username"].as_str().unwrap_or_default();
    CredentialSummary {
        broker: broker_of(api, username).into(),
        username: text("username").unwrap_or_default(),
        password: text("password"),
        client_id: text("client_id").unwrap_or_default(),
        has_certificate: credential["certificate_sha256"].is_string(),
        topic: credential["example_topics"]["publish"].as_str().map(escaped),
        listeners: serde_json::from_value(server["listeners"].take()).unwrap_or_default(),
        ca_file: server["ca_file"].as_str().map(|path| escaped(path).into()),
    }
}

fn print_credential(api: &Api, credential: &Value) {
    api.report(credential, format_args!("{}\n\n{}", output::fields(credential, "-"), rule_table(credential)));
}

/// Shows the earlier rules, so that one that was left out by mistake can be given again.
fn print_replaced_rules(before: &Value) {
    print_out(format_args!("Replaced all the rules. Before:\n\n{}\n\nNow:\n", rule_table(before)));
}

fn credential_path(api: &Api, username: &str) -> String {
    path(&["brokers", broker_of(api, username), "credentials", username])
}

/// Without `--broker`, a username such as `name@acme` says which broker its credential is in.
fn broker_of<'a>(api: &'a Api, username: &'a str) -> &'a str {
    let from_username =
        username.rsplit_once('@').map(|(_, end)| end).filter(|end| weirmq_registry::check_name(end).is_ok());
    api.named_broker.as_deref().or(from_username).unwrap_or(api.broker())
}

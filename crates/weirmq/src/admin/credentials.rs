//! `weirmq credential`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::{ListArgs, path, without_nulls};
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
        restrictions: Restrictions,
        /// Take a restriction away. May be repeated
        #[arg(long, value_name = "WHAT", value_parser = ["rules", "expiry", "max-in-flight", "pin"])]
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
    /// Other users of this machine can see it; --password-stdin hides it
    #[arg(long, short = 'P')]
    password: Option<String>,
    /// Take the password from the first line of standard input
    #[arg(long, conflicts_with = "password")]
    password_stdin: bool,
    /// Log in with this client certificate, in PEM, on a listener with client_ca
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
    /// Allow any client id although a rule uses %c, so that devices can share the credential
    #[arg(long, conflicts_with = "pin")]
    no_pin: bool,
    #[command(flatten)]
    restrictions: Restrictions,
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
    #[arg(long, value_name = "allow|deny publish|subscribe|all FILTER", value_parser = parse_rule)]
    rule: Vec<Value>,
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
                    ["username", "client_id", "pinned", "acl", "created_at", "expires_at", "expired"];
                api.show_list(&list, &columns, "There are no credentials.");
                Ok(())
            }
            Self::Show { username } => {
                let found = api.get(&credential_path(api, &username))?;
                print_credential(api, &found);
                Ok(())
            }
            Self::Update { username, restrictions, remove } => {
                let mut change = restrictions.to_json();
                for what in remove {
                    let (members, value): (&[_], _) = match &*what {
                        "rules" => (&["acl"], Value::Null),
                        "expiry" => (&["expires_at", "expires_in"], Value::Null),
                        "max-in-flight" => (&["max_in_flight"], Value::Null),
                        _ => (&["pinned"], false.into()),
                    };
                    let is_set = members.iter().any(|member| restrictions.to_json().get(member).is_some());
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
        new["password"] = json!(self.password);
        if self.no_pin {
            new["pinned"] = false.into();
        }
        if self.password_stdin {
            let line = std::io::stdin().lines().next().context("standard input holds no password")?;
            new["password"] = line.context("cannot read the password")?.trim_start_matches('\u{feff}').into();
        }
        if let Some(path) = &self.certificate {
            // Only certificates are sent, even if the file holds a key too.
            let chain = weirmq_net::read_certificates(path)?;
            let blocks: Vec<_> = chain.iter().map(|der| pem::Pem::new("CERTIFICATE", &**der)).collect();
            new["certificate"] = pem::encode_many(&blocks).into();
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
    CredentialSummary {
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
    api.report(credential, format_args!("{}\n\n{}", output::fields(credential, "-"), rules(credential)));
}

/// Shows the earlier rules, so that one that was left out by mistake can be given again.
fn print_replaced_rules(before: &Value) {
    print_out(format_args!("Replaced all the rules. Before:\n\n{}\n\nNow:\n", rules(before)));
}

fn rules(credential: &Value) -> String {
    let otherwise = if credential["acl"].is_null() {
        "Everything in its broker is allowed."
    } else {
        "Nothing is allowed."
    };
    output::table(&credential["acl"], &["effect", "action", "filter"]).unwrap_or(otherwise.into())
}

/// The API path of a credential. Without `--broker`, a username such as `name@acme` says which broker
/// it is in.
fn credential_path(api: &Api, username: &str) -> String {
    let from_username =
        username.rsplit_once('@').map(|(_, end)| end).filter(|end| weirmq_registry::check_name(end).is_ok());
    path(&[
        "brokers",
        api.named_broker.as_deref().or(from_username).unwrap_or(api.broker()),
        "credentials",
        username,
    ])
}

fn parse_rule(text: &str) -> Result<Value, String> {
    let (effect, rest) = first_word(text.trim());
    let (verb, filter) = first_word(rest);
    let mistake = if effect.is_empty() {
        "the rule is empty".into()
    } else if !matches!(effect, "allow" | "deny") {
        format!("{effect:?} is not an effect: a rule begins with allow or deny")
    } else if verb.is_empty() {
        format!("the verb is missing: after {effect} comes publish, subscribe or all")
    } else if !matches!(verb, "publish" | "subscribe" | "all") {
        format!("{verb:?} is not a verb: after {effect} comes publish, subscribe or all")
    } else if filter.is_empty() {
        "the topic filter is missing".into()
    } else {
        return Ok(json!({ "effect": effect, "action": verb, "filter": filter }));
    };
    Err(format!("{mistake}. Write a rule in quotes, like 'allow publish devices/%c/#' or 'deny all admin/#'"))
}

/// The first word, and the text from the second word on.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

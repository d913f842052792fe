//! `weirmq authenticator`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::api::{ListArgs, without_nulls};
use super::inputs::{read_public_pem, read_secret, refuse_to_drop};
use super::{Api, output};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// Make or replace an authenticator
    Set {
        name: String,
        /// x509 admits any certificate from a CA, jwt admits tokens, and http asks a web service
        #[arg(value_name = "TYPE", value_parser = ["x509", "jwt", "http"])]
        kind: String,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Change some of its settings, such as its CRL. A change to any but --role, --pinned and --crl disconnects its
    /// clients, which are then checked again
    Update {
        name: String,
        #[command(flatten)]
        settings: Box<Settings>,
        /// Take a setting away, such as crl or role. May be repeated
        #[arg(long, value_name = "SETTING")]
        remove: Vec<String>,
    },
    /// List a broker's authenticators
    List(ListArgs),
    /// Show an authenticator
    Show { name: String },
    /// Delete an authenticator, and disconnect its clients. Their sessions stay, for another login to take
    Delete { name: String },
}

#[derive(Args)]
pub struct Settings {
    /// The role of clients that bring no rules of their own [default: everything is allowed]
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Whether a client's id must be its subject [default: true for x509 and jwt if the role uses %c]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pinned: Option<bool>,
    /// In PEM. For x509, the devices' CAs. For jwt and http, those of the URL's host [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// For x509: CRLs in PEM. The clients on them are disconnected
    #[arg(long, value_name = "FILE")]
    crl: Option<PathBuf>,
    /// For x509: the part of a certificate that names its device [default: cn]
    #[arg(long, value_parser = ["cn", "san"])]
    subject: Option<String>,
    /// For jwt: what `iss` must be
    #[arg(long)]
    issuer: Option<String>,
    /// For jwt: what `aud` must hold
    #[arg(long)]
    audience: Option<String>,
    /// For jwt: where the issuer publishes its keys
    #[arg(long, value_name = "URL")]
    jwks_url: Option<String>,
    /// For jwt: public keys or certificates in PEM
    #[arg(long, value_name = "FILE")]
    public_key: Option<PathBuf>,
    /// For jwt: a file with the shared secret, or - for standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// For jwt: the claim that names the client [default: sub]
    #[arg(long, value_name = "CLAIM")]
    subject_claim: Option<String>,
    /// For jwt: also admit tokens without `exp`
    #[arg(long)]
    allow_no_expiry: bool,
    /// For http: where each login is posted
    #[arg(long)]
    url: Option<String>,
    /// For http: a header to send. May be repeated. Other users of this machine can see it; `weirmq apply` hides it
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
}

impl Settings {
    fn to_json(&self) -> Result<Value> {
        let pem = |path: &Option<PathBuf>| path.as_deref().map(read_public_pem).transpose();
        Ok(without_nulls(json!({
            "role": self.role,
            "pinned": self.pinned,
            "ca": pem(&self.ca)?,
            "crl": pem(&self.crl)?,
            "subject": self.subject,
            "issuer": self.issuer,
            "audience": self.audience,
            "jwks_url": self.jwks_url,
            "public_key": pem(&self.public_key)?,
            "secret": self.secret_file.as_deref().map(read_secret).transpose()?,
            "subject_claim": self.subject_claim,
            "allow_no_expiry": self.allow_no_expiry.then_some(true),
            "url": self.url,
            "headers": parse_headers(&self.header)?,
        })))
    }
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let path = |name: &str| api.in_broker(&["authenticators", name]);
        match self {
            Self::Set { name, kind, settings } => {
                let mut body = settings.to_json()?;
                body["type"] = kind.into();
                if let Some(old) = api.get_optional(&path(&name))? {
                    let is_dropped = |member: &&str| !old[*member].is_null() && body[*member].is_null();
                    refuse_to_drop("authenticator", ["crl", "role"].into_iter().find(is_dropped))?;
                }
                print(api, &api.put(&path(&name), body)?);
            }
            Self::Update { name, settings, remove } => {
                let mut change = settings.to_json()?;
                for setting in remove {
                    change[setting.replace('-', "_")] = Value::Null;
                }
                print(api, &api.patch(&path(&name), change)?);
            }
            Self::List(listing) => {
                let list = api.list(&api.in_broker(&["authenticators"]), &[], &listing)?;
                api.show_list(
                    &list,
                    &["name", "type", "role", "issuer", "url", "warnings"],
                    "There are no authenticators.",
                );
            }
            Self::Show { name } => print(api, &api.get(&path(&name))?),
            Self::Delete { name } => {
                let answer = api.delete(&path(&name))?;
                api.confirm(&answer, format_args!("Deleted the authenticator {name}."));
            }
        }
        Ok(())
    }
}

/// `None` if there are none. The error does not repeat one, as it may be a secret.
pub fn parse_headers(written: &[String]) -> Result<Option<Map<String, Value>>> {
    let parse =
        |text: &String| text.split_once(':').map(|(name, value)| (name.trim().into(), value.trim().into()));
    let headers: Option<Map<_, _>> = written.iter().map(parse).collect();
    let headers = headers.ok_or(crate::CommandLineError(
        "write --header in quotes, like 'Authorization: Bearer TOKEN'".into(),
    ))?;
    Ok(Some(headers).filter(|headers| !headers.is_empty()))
}

fn print(api: &Api, authenticator: &Value) {
    let mut shown = without_nulls(authenticator.clone());
    for member in ["ca", "crl", "public_key"] {
        if let Some(blocks) = shown[member].as_str().map(|pem| pem.matches("-----BEGIN").count()) {
            shown[member] = format!("{blocks} in PEM").into();
        }
    }
    for member in ["header_names", "ca_subjects"] {
        shown[member] = output::strings(&shown[member])
            .map(String::from)
            .reduce(|all, one| format!("{all}; {one}"))
            .into();
    }
    let mut lines = vec![output::fields(&without_nulls(shown), "-")];
    if authenticator["role"].is_null() {
        lines.push(
            "It has no role, so clients that bring no rules of their own may do everything in the broker."
                .into(),
        );
    }
    lines.extend(
        output::strings(&authenticator["warnings"]).map(|warning| format!("Warning: {}", escaped(warning))),
    );
    api.report(authenticator, lines.join("\n\n"));
}

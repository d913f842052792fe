//! `weirmq retained` and `weirmq publish`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::api::{ListArgs, with_query, without_nulls};
use super::{Api, parse_seconds};

#[derive(Subcommand)]
pub enum RetainedCommand {
    /// List the retained messages that match a filter
    List {
        #[arg(default_value = "#")]
        filter: String,
        #[command(flatten)]
        listing: ListArgs,
    },
    /// Count the retained messages that match a filter
    Count {
        #[arg(default_value = "#")]
        filter: String,
    },
    /// Delete the retained messages that match a filter. Subscribers are sent nothing
    Delete { filter: String },
}

impl RetainedCommand {
    pub fn run(self, api: &Api) -> Result<()> {
        let path = api.in_broker(&["retained"]);
        match self {
            Self::List { filter, listing } => {
                let list = api.list(&path, &[("filter", Some(&filter))], &listing)?;
                api.show_list(
                    &list,
                    &["topic", "qos", "age", "size", "payload"],
                    "No retained message matches.",
                );
                Ok(())
            }
            Self::Count { filter } => {
                let path = api.in_broker(&["retained", "count"]);
                let answer = api.get(&with_query(&path, &[("filter", Some(&filter))]))?;
                api.report(&answer, &answer["count"]);
                Ok(())
            }
            Self::Delete { filter } => {
                let answer = api.delete(&with_query(&path, &[("filter", Some(&filter))]))?;
                api.confirm(&answer, format_args!("Retained messages deleted: {}", answer["deleted"]));
                Ok(())
            }
        }
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("payload").required(true))]
pub struct PublishArgs {
    /// The topic to publish on
    #[arg(short, long)]
    topic: String,
    /// Send this text
    #[arg(short, long, group = "payload", allow_hyphen_values = true)]
    message: Option<OsString>,
    /// Send this file
    #[arg(short, long, group = "payload")]
    file: Option<PathBuf>,
    #[arg(short, long, default_value_t = 0)]
    qos: u8,
    /// Have the broker keep it for later subscribers
    #[arg(short, long)]
    retain: bool,
    /// Drop the message if it is undelivered after a time such as 5m
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    message_expiry: Option<u64>,
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    user_property: Vec<(String, String)>,
}

impl PublishArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let payload = match &self.file {
            Some(path) => std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            None => self.message.unwrap_or_default().into_vec(),
        };
        let message = json!({
            "topic": self.topic,
            "payload_base64": BASE64_STANDARD.encode(payload),
            "qos": self.qos,
            "retain": self.retain,
            "message_expiry": self.message_expiry,
            "content_type": self.content_type,
            "user_properties": self.user_property,
        });
        let answer = api.post(&api.in_broker(&["publish"]), without_nulls(message))?;
        api.confirm(
            &answer,
            format_args!("Published. Sessions and groups that it goes to: {}", answer["recipients"]),
        );
        Ok(())
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

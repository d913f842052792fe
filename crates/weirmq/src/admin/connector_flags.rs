//! A connector's settings, as flags.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::{Map, Value, json};

use super::api::without_nulls;
use super::authenticators::parse_headers;
use super::inputs::{read_public_pem, read_secret};

const ROUTE_SYNTAX: &str = "FILTER [QOS [LOCAL_PREFIX REMOTE_PREFIX]]";

#[derive(Args)]
pub struct Settings {
    /// Such as mqtts://HOST, https://HOST/PATH or postgres://USER@HOST/DATABASE
    #[arg(long)]
    url: Option<String>,
    #[arg(long)]
    username: Option<String>,
    /// A file with the password, or - for standard input
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The CAs of the far side, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A client certificate in PEM
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Queue QoS 0 messages too, and not only forward them while it is connected
    #[arg(long)]
    queue_qos0: bool,

    /// For mqtt: what goes to the far broker, as in Mosquitto's `topic` lines. May be repeated
    #[arg(long, value_name = ROUTE_SYNTAX, value_parser = parse_route)]
    out: Vec<Value>,
    /// For mqtt: what comes from it. May be repeated
    #[arg(long = "in", value_name = ROUTE_SYNTAX, value_parser = parse_route)]
    inbound: Vec<Value>,
    /// For mqtt: tried whenever --url cannot be reached. May be repeated
    #[arg(long, value_name = "URL")]
    fallback_url: Vec<String>,
    /// For mqtt [default: 5, or 3.1.1 if the far broker refuses that]
    #[arg(long, value_parser = ["5", "3.1.1"])]
    protocol: Option<String>,
    /// For mqtt: its client id at the far broker [default: one that is made up]
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// For mqtt [default: 30]
    #[arg(long, value_name = "SECONDS")]
    keep_alive: Option<u16>,
    /// For mqtt: the most messages that await the far broker's answer [default: its own limit, or 100 on 3.1.1]
    #[arg(long, value_name = "N")]
    max_in_flight: Option<u16>,
    /// For mqtt: the largest packet that the far broker takes, if it does not announce that
    #[arg(long, value_name = "BYTES")]
    max_packet_size: Option<u32>,
    /// For mqtt: a topic at the far broker that says whether the bridge is connected
    #[arg(long, value_name = "TOPIC")]
    status_topic: Option<String>,

    /// For http and postgres: the topics whose messages it takes
    #[arg(long)]
    filter: Option<String>,
    /// For http and postgres: the most messages in one request or statement
    #[arg(long, value_name = "N")]
    batch_size: Option<u16>,
    /// For http [default: json]
    #[arg(long, value_parser = ["json", "raw", "influx"])]
    format: Option<String>,
    /// For http: a header to send. May be repeated. Other users of this machine can see it; `weirmq apply` hides it
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// For http: a file with the secret that signs each request, or - for standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// For the format influx [default: mqtt]
    #[arg(long, value_name = "TEMPLATE")]
    measurement: Option<String>,
    /// For the format influx. May be repeated [default: topic=${topic}]
    #[arg(long, value_name = "NAME=TEMPLATE", value_parser = parse_named)]
    tag: Vec<(String, Value)>,
    /// For the format influx. May be repeated [default: each value in the payload]
    #[arg(long, value_name = "NAME=TEMPLATE", value_parser = parse_named)]
    field: Vec<(String, Value)>,
    /// For postgres: TABLE or SCHEMA.TABLE [default: mqtt_messages]
    #[arg(long)]
    table: Option<String>,
    /// For postgres, such as 'celsius=${payload/celsius}'. May be repeated [default: a table that it creates]
    #[arg(long, value_name = "NAME=TEMPLATE", value_parser = parse_named)]
    column: Vec<(String, Value)>,
}

impl Settings {
    /// With only the members that have been given.
    pub fn to_json(&self) -> Result<Value> {
        let pem = |path: &Option<PathBuf>| path.as_deref().map(read_public_pem).transpose();
        let secret = |path: &Option<PathBuf>| path.as_deref().map(read_secret).transpose();
        let named =
            |pairs: &[(String, Value)]| unless_empty(pairs).map(|pairs| Map::from_iter(pairs.to_vec()));
        Ok(without_nulls(json!({
            "url": self.url,
            "username": self.username,
            "password": secret(&self.password_file)?,
            "ca": pem(&self.ca)?,
            "certificate": pem(&self.certificate)?,
            "key": secret(&self.key)?,
            "queue_qos0": self.queue_qos0.then_some(true),
            "out": unless_empty(&self.out),
            "in": unless_empty(&self.inbound),
            "fallback_urls": unless_empty(&self.fallback_url),
            "protocol": self.protocol,
            "client_id": self.client_id,
            "keep_alive": self.keep_alive,
            "max_in_flight": self.max_in_flight,
            "max_packet_size": self.max_packet_size,
            "status_topic": self.status_topic,
            "filter": self.filter,
            "batch_size": self.batch_size,
            "format": self.format,
            "headers": parse_headers(&self.header)?,
            "secret": secret(&self.secret_file)?,
            "measurement": self.measurement,
            "tags": named(&self.tag),
            "fields": named(&self.field),
            "table": self.table,
            "columns": named(&self.column),
        })))
    }
}

fn unless_empty<T>(items: &[T]) -> Option<&[T]> {
    Some(items).filter(|items| !items.is_empty())
}

fn parse_route(text: &str) -> Result<Value, String> {
    let fix =
        || format!("write '{ROUTE_SYNTAX}', with \"\" for an empty prefix, like 'sensors/# 1 \"\" site-7/'");
    let words = Vec::from_iter(text.split_whitespace().map(|word| word.trim_matches('"')));
    let parse_qos = |word: &str| word.parse::<u8>().map_err(|_| fix());
    match words[..] {
        [filter] => Ok(json!({ "filter": filter })),
        [filter, qos] => Ok(json!({ "filter": filter, "qos": parse_qos(qos)? })),
        [filter, qos, local, remote] => Ok(
            json!({ "filter": filter, "qos": parse_qos(qos)?, "local_prefix": local, "remote_prefix": remote }),
        ),
        _ => Err(fix()),
    }
}

/// As [`parse_route`] reads it.
pub fn format_route(route: &Value) -> String {
    let word = |member: &str| route[member].as_str().filter(|text| !text.is_empty()).unwrap_or("\"\"");
    format!(
        "{} {} {} {}",
        word("filter"),
        route["qos"].as_u64().unwrap_or(1),
        word("local_prefix"),
        word("remote_prefix")
    )
    .trim_end_matches(" \"\" \"\"")
    .into()
}

fn parse_named(text: &str) -> Result<(String, Value), &'static str> {
    let pair = text.split_once('=').filter(|(_, template)| !template.is_empty());
    let (name, template) = pair.ok_or("write it in single quotes, like 'celsius=${payload/celsius}'")?;
    Ok((name.trim().into(), template.into()))
}

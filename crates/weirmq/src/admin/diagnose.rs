//! `weirmq why`, `explain`, `trace` and `ledger`.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::Value;
use ureq::http::Method;

use super::api::{ListArgs, is_not_found, with_query};
use super::{Api, output};
use crate::terminal::{escaped, print_err};

const WRAP_COLUMNS: usize = 100;

#[derive(Args)]
pub struct WhyArgs {
    /// A client id. For a connection that failed before it had one, as in TLS, give its IP address, such as
    /// 192.0.2.7
    client_id: String,
}

impl WhyArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let get = |id: &str| api.get(&api.in_broker(&["clients", id]));
        let id = &self.client_id;
        // The log shows an address with its port.
        let address = id.parse().map(|address: SocketAddr| address.ip()).or_else(|_| id.parse()).ok();
        let found = match (get(id), address) {
            (Err(error), Some(address)) if is_not_found(&error) => get(&address.to_string()),
            (outcome, _) => outcome,
        };
        let broker = api.broker();
        let client = match found {
            Err(error) if is_not_found(&error) => {
                // A broker that does not exist gives the same status.
                api.get(&api.in_broker(&[]))?;
                if let Some(address) = address {
                    bail!(
                        "the broker {broker} has no refusal under {address}. A client that has sent its id is listed \
                         under that: `weirmq client list --all` shows each with its address"
                    );
                }
                bail!(
                    "the broker {broker} has no session or history for {id:?}. A connection that fails before \
                     it has a client id, as in TLS, is listed under its IP address: try `weirmq why ADDRESS` \
                     with the device's address. Check the id and --broker with `weirmq client list --all`"
                )
            }
            outcome => outcome?,
        };
        let has_session = client["has_session"] == true;
        let state = if client["connected"] == true && client["address"].is_null() {
            "is attached inside the server".into()
        } else if client["connected"] == true {
            format!("is connected from {} with MQTT {}", text(&client["address"]), text(&client["protocol"]))
        } else if has_session {
            "is offline, and has a session".into()
        } else {
            "is not connected, and has no session".into()
        };
        let in_groups = client["queued_in_groups"].as_u64().filter(|&count| count > 0);
        let in_groups = in_groups.map(|count| format!(" Queued in its groups: {count}.")).unwrap_or_default();
        let counts = has_session.then(|| {
            format!(
                " Subscriptions: {}. In flight: {}. Queued: {}.{in_groups}",
                client["subscription_count"], client["in_flight"], client["queued"]
            )
        });
        let history = output::table(&client["history"], &["last_at", "count", "event", "message"])
            .map(|table| format!("\n\n{table}"));
        let counts = counts.unwrap_or_default();
        let history = history.unwrap_or_default();
        api.report(
            &client,
            format_args!("{} {state}.{counts}\n\n{}{history}", escaped(id), findings(&client)),
        );
        Ok(())
    }
}

/// Each finding's code, with its sentences below.
pub fn findings(client: &Value) -> String {
    let layout =
        textwrap::Options::new(WRAP_COLUMNS).initial_indent("  ").subsequent_indent("  ").break_words(false);
    let all = client["findings"].as_array().into_iter().flatten();
    let paragraphs = all.map(|finding| {
        format!("{}\n{}", text(&finding["code"]), textwrap::fill(&text(&finding["message"]), &layout))
    });
    paragraphs.reduce(|all, one| format!("{all}\n\n{one}")).unwrap_or("No findings.".into())
}

#[derive(Args)]
pub struct ExplainArgs {
    topic: String,
    /// [default: the plan's highest]
    #[arg(short, long)]
    qos: Option<u8>,
    /// As a retained message
    #[arg(short, long)]
    retain: bool,
    /// As if this client published it, under its access rules
    #[arg(long, value_name = "CLIENT_ID")]
    from: Option<String>,
    /// Of the payload [default: like the messages that wait for its recipients]
    #[arg(long, value_name = "BYTES")]
    size: Option<usize>,
    #[command(flatten)]
    listing: ListArgs,
}

impl ExplainArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let qos = self.qos.map(|qos| qos.to_string());
        let size = self.size.map(|size| size.to_string());
        let query = [
            ("topic", Some(&*self.topic)),
            ("qos", qos.as_deref()),
            ("retain", self.retain.then_some("true")),
            ("publisher", self.from.as_deref()),
            ("size", size.as_deref()),
        ];
        let answer = api.list(&api.in_broker(&["explain"]), &query, &self.listing)?;
        let reach = match answer["recipients"].as_u64().unwrap_or_default() {
            0 => "no one".into(),
            1 => "1 subscriber".into(),
            count => format!("{count} subscribers"),
        };
        let outcome = match answer["refusal"].as_str() {
            Some(reason) => {
                format!("would be refused, and reach no one: {}", escaped(reason))
            }
            None => format!("would reach {reach}"),
        };
        let assumptions = answer["assumptions"].as_array().into_iter().flatten();
        let assumptions: String = assumptions.map(|sentence| format!("\n{}", text(sentence))).collect();
        let table = output::table(&answer["items"], &["name", "gets", "qos", "filter", "message"])
            .map(|table| format!("\n\n{table}"));
        api.report(
            &answer,
            format_args!(
                "A message on {:?} at QoS {} {outcome}.{assumptions}{}",
                self.topic,
                answer["qos"],
                table.unwrap_or_default()
            ),
        );
        Ok(())
    }
}

#[derive(Args)]
pub struct TraceArgs {
    /// Only what is about this client, or about its shared groups
    #[arg(long, value_name = "ID")]
    client: Option<String>,
    /// Only what is about a topic that this filter matches
    #[arg(long, short, value_name = "FILTER")]
    topic: Option<String>,
}

impl TraceArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let path = with_query(
            &api.in_broker(&["trace"]),
            &[("client", self.client.as_deref()), ("topic", self.topic.as_deref())],
        );
        for line in
            BufReader::new(api.open(Method::GET, &path, None)?.into_reader()).lines().map_while(Result::ok)
        {
            let event: Value = serde_json::from_str(&line).context("the server's answer is not a trace")?;
            let shown = match event["event"].as_str().unwrap_or_default() {
                "heartbeat" => continue,
                "started" => {
                    print_err(format_args!(
                        "Tracing the broker {}. Times are in UTC. Ctrl-C ends it.",
                        api.broker()
                    ));
                    continue;
                }
                _ if api.json => output::safe_json(&line),
                kind => format_event(kind, &event),
            };
            // The reader, such as `head`, has closed the pipe.
            if writeln!(std::io::stdout(), "{shown}").is_err() {
                return Ok(());
            }
        }
        bail!(
            "the trace has ended: the server has stopped, the broker has been deleted, or your access to it has ended"
        )
    }
}

fn format_event(kind: &str, event: &Value) -> String {
    let time = text(&event["time"]);
    let clock = time.get(11..).unwrap_or_default().trim_end_matches('Z');
    let (seconds, fraction) = clock.split_once('.').unwrap_or((clock, ""));
    // The description of a packet already has its topic.
    let topic =
        event["topic"].as_str().filter(|_| !matches!(kind, "in" | "out")).map(|topic| format!("{topic:?}: "));
    format!(
        "{seconds}.{fraction:0<3}  {:<20} {:<9} {}{}",
        text(&event["client_id"]),
        escaped(kind),
        topic.unwrap_or_default(),
        text(&event["message"])
    )
}

pub fn ledger(api: &Api) -> Result<()> {
    let ledger = api.get(&api.in_broker(&["ledger"]))?;
    let mut rows = ledger.clone();
    if let Some(rows) = rows.as_object_mut() {
        rows.shift_remove("dropped");
    }
    for (reason, count) in
        ledger["dropped"].as_object().into_iter().flatten().filter(|(_, count)| **count != 0)
    {
        rows[format!("dropped: {reason}")] = count.clone();
    }
    api.report(&ledger, output::fields(&rows, "-"));
    Ok(())
}

fn text(value: &Value) -> String {
    escaped(value.as_str().unwrap_or_default())
}

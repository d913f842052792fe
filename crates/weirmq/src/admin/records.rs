//! `weirmq usage` and `weirmq audit`.

use anyhow::{Context, Result};
use clap::Args;
use http::Method;

use super::Api;
use super::api::{ListArgs, with_query};
use crate::CommandLineError;

const FIGURES: [&str; 7] = [
    "connections",
    "peak_connections",
    "messages_published",
    "messages_delivered",
    "bytes_in",
    "bytes_out",
    "peak_storage",
];

#[derive(Args)]
pub struct UsageArgs {
    /// Hours and months are those of UTC
    #[arg(long, default_value = "month", value_parser = ["month", "hour"])]
    period: String,
    /// The billing records of all brokers, deleted ones too, each with its plan and owner
    #[arg(long)]
    all_brokers: bool,
    /// Only this month's billing records, such as 2026-12
    #[arg(long)]
    month: Option<String>,
    /// Print the billing records as CSV
    #[arg(long, conflicts_with = "limit")]
    csv: bool,
    #[command(flatten)]
    listing: ListArgs,
}

impl UsageArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        if self.all_brokers && api.named_broker.is_some() {
            return Err(
                CommandLineError("give --all-brokers or --broker (WEIRMQ_BROKER), not both".into()).into()
            );
        }
        let shows_records = self.all_brokers || self.csv || self.month.is_some();
        let broker = (shows_records && !self.all_brokers).then(|| api.broker());
        let query = [("period", Some(&*self.period)), ("month", self.month.as_deref()), ("broker", broker)];
        if self.csv && api.json {
            return Err(CommandLineError("give --csv or --json, not both".into()).into());
        }
        if self.csv {
            let path = with_query("/usage", &[&query[..], &[("format", Some("csv"))]].concat());
            let mut body = api.open(Method::GET, &path, None)?.into_reader();
            return std::io::copy(&mut body, &mut std::io::stdout())
                .map(drop)
                .context("the export is incomplete");
        }
        let (path, names): (_, &[_]) = match shows_records {
            true => ("/usage".into(), &["start", "broker", "owner", "plan"]),
            false => (api.in_broker(&["usage"]), &["start"]),
        };
        let list = api.list(&path, &query, &self.listing)?;
        api.show_list(&list, &[names, &FIGURES].concat(), "Nothing has been used.");
        Ok(())
    }
}

/// With `--broker`, only that broker's.
pub fn audit(api: &Api, listing: &ListArgs) -> Result<()> {
    let path = if api.named_broker.is_some() { api.in_broker(&["audit"]) } else { "/audit".into() };
    let list = api.list(&path, &[], listing)?;
    api.show_list(&list, &["time", "account", "token", "address", "action"], "Nothing has been changed.");
    Ok(())
}

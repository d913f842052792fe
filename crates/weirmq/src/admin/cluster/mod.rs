//! `weirmq cluster`.

mod init;
mod secrets;
mod templates;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use serde_json::Value;

use super::{Api, ServerArgs, output};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// Show the nodes, which runs each partition, and the room that NATS has
    Status,
    /// Write the configuration of NATS and of a node for each host, with TLS and new credentials
    Init(init::InitArgs),
}

impl Command {
    pub fn run(self, server: ServerArgs) -> Result<()> {
        match self {
            Self::Status => status(&Api::new(server)?),
            Self::Init(args) => args.run(server.is_json()),
        }
    }
}

fn status(api: &Api) -> Result<()> {
    let cluster = api.get("/cluster")?;
    let node_columns = [
        "name",
        "state",
        "partitions",
        "failed_partitions",
        "connections",
        "lag_bytes",
        "address",
        "version",
        "coordinator",
    ];
    let partition_columns =
        ["partition", "node", "state", "brokers", "connections", "log_bytes", "lag_bytes", "fault"];
    let out_of_touch = |why| format!("Out of touch: {}. The rest is as it last saw it.", escaped(why));
    let parts = [
        cluster["lease_fault"].as_str().map(out_of_touch),
        cluster["sync_fault"].as_str().map(escaped),
        Some(describe_storage(&cluster["storage"])),
        output::table(&cluster["nodes"], &node_columns),
        output::table(&cluster["partitions"], &partition_columns),
    ];
    api.report(&cluster, Vec::from_iter(parts.into_iter().flatten()).join("\n\n"));
    Ok(())
}

fn describe_storage(storage: &Value) -> String {
    let size = |field: &str| storage[field].as_u64().map(ByteSize);
    match (storage["fault"].as_str(), size("used_bytes").zip(size("limit_bytes"))) {
        (Some(fault), _) => format!("Warning: {}.", escaped(fault)),
        (None, Some((used, limit))) => format!("NATS stores {used} of {limit}."),
        (None, None) => {
            "The storage limit of NATS is unknown, as no address in cluster.monitor tells it.".into()
        }
    }
}

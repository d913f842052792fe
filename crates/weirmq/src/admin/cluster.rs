//! `weirmq cluster`.

use anyhow::Result;
use clap::Subcommand;

use super::{Api, output};
use crate::terminal::escaped;

#[derive(Subcommand)]
pub enum Command {
    /// Show the nodes, and which runs each partition
    Status,
}

impl Command {
    pub fn run(self, api: &Api) -> Result<()> {
        let cluster = api.get("/cluster")?;
        let node_columns =
            ["name", "state", "partitions", "connections", "lag_bytes", "address", "version", "coordinator"];
        let partition_columns =
            ["partition", "node", "state", "brokers", "connections", "log_bytes", "lag_bytes", "fault"];
        let warning = "This node cannot reach a quorum of the NATS servers. The rest is as it last saw it.";
        let parts = [
            (cluster["in_touch"] == false).then(|| warning.into()),
            cluster["sync_fault"].as_str().map(escaped),
            output::table(&cluster["nodes"], &node_columns),
            output::table(&cluster["partitions"], &partition_columns),
        ];
        api.report(&cluster, Vec::from_iter(parts.into_iter().flatten()).join("\n\n"));
        Ok(())
    }
}

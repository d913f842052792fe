//! What is fixed when a cluster is founded. **This is a stored format:** see `docs/formats.md`.

use serde::{Deserialize, Serialize};
use weirmq_engine::Time;

use crate::FORMAT_VERSION;

pub const DEFAULT_PARTITIONS: usize = 16;
/// Each is a Raft group in NATS, and four threads on the node that runs it.
pub const MAX_PARTITIONS: usize = 256;

/// What a cluster is founded with, if NATS has none yet.
#[derive(Clone)]
pub struct Founding {
    pub secrets: Secrets,
    pub partitions: Option<usize>,
    pub replicas: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ClusterConfig {
    pub format: u32,
    pub partitions: usize,
    pub secrets: Secrets,
    /// No node may join while a restore is filling the streams.
    pub is_restoring: bool,
    /// If it was founded from a backup: when, by the wall clock.
    #[serde(default)]
    pub restored_at: Option<u64>,
    /// From a restored server: its highest id, and how far its time was ahead of the wall clock.
    pub highest_id: u64,
    pub clock_offset_ms: i64,
}

/// Certificates and keys are in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secrets {
    pub operator_token: String,
    pub ca_certificate: String,
    pub ca_key: String,
    pub link_certificate: String,
    pub link_key: String,
}

impl ClusterConfig {
    pub fn new(founding: &Founding) -> Self {
        Self {
            format: FORMAT_VERSION,
            partitions: founding.partitions.unwrap_or(DEFAULT_PARTITIONS),
            secrets: founding.secrets.clone(),
            is_restoring: false,
            restored_at: None,
            highest_id: 0,
            clock_offset_ms: 0,
        }
    }

    /// The engine's time at this reading of the wall clock. It is the same on all nodes whose clocks agree.
    pub fn time_at(&self, wall: u64) -> Time {
        Time(wall.saturating_add_signed(self.clock_offset_ms))
    }
}

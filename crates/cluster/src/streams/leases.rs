//! The stream of leases. Each node has a subject, whose one message is replaced by compare-and-set.
//!
//! So nodes do not compete when they renew, however slow their way to NATS is. Only a node that takes over writes
//! to another's subject, and after that no renewal fits there.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream;
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use weirmq_net::NodeId;

use super::NatsStream;
use crate::error::Result;
use crate::nats::Nats;

/// Outside any stream, so nothing on it is stored.
const NOTICE_SUBJECT: &str = "weirmq.renewed";
/// Far longer than a node goes on trying to renew one lease.
const RECORD_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LeaseRecord {
    Renewed(Report),
    /// Another node has ended it, in order to take over.
    Revoked,
}

/// What a node tells the others with each renewal.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    /// The sequence of the newest membership that it knows.
    pub membership: u64,
    pub has_sync_fault: bool,
    /// Those that it serves.
    pub partitions: BTreeMap<usize, PartitionReport>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct PartitionReport {
    pub connections: u64,
    pub log_bytes: u64,
    pub lag_bytes: u64,
    /// The last sequence of its stream.
    pub end: u64,
}

/// Says that a renewal has been stored, which saves the others from asking. It may be lost.
#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub node: NodeId,
    pub sequence: u64,
    pub report: Report,
}

pub(crate) struct LeaseStream {
    pub stream: NatsStream,
}

impl LeaseStream {
    pub async fn new(nats: &Nats) -> Self {
        Self { stream: NatsStream::new(nats, "leases").await }
    }

    pub async fn create(&self, replicas: usize) -> Result<()> {
        let config = stream::Config {
            subjects: vec!["weirmq.leases.*".into()],
            num_replicas: replicas,
            max_messages_per_subject: 1,
            max_age: RECORD_LIFETIME,
            ..Default::default()
        };
        self.stream.create(config).await
    }

    /// Whether the connection that renews leases has a NATS server at its other end.
    pub fn is_connected(&self) -> bool {
        self.stream.client().connection_state() == async_nats::connection::State::Connected
    }

    /// A node's record, with its sequence.
    pub async fn read(&self, node: NodeId) -> Result<Option<(u64, LeaseRecord)>> {
        let Some((sequence, bytes)) = self.stream.newest(&subject_of(node)).await? else { return Ok(None) };
        let record = serde_json::from_slice(&bytes).map_err(|_| self.stream.foreign(sequence))?;
        Ok(Some((sequence, record)))
    }

    /// Replaces the record that has the sequence `previous`, or with 0 writes the first. Gives the new sequence.
    pub async fn replace(&self, node: NodeId, previous: u64, record: &LeaseRecord) -> Result<u64> {
        let bytes = serde_json::to_vec(record).expect("this type always encodes");
        let message = PublishMessage::build().payload(bytes.into()).expected_last_subject_sequence(previous);
        self.stream.publish(subject_of(node), message).await
    }

    pub async fn send_notice(&self, notice: &Notice) {
        let bytes = serde_json::to_vec(notice).expect("this type always encodes");
        let _ = self.stream.client().publish(NOTICE_SUBJECT, bytes.into()).await;
    }

    pub async fn notices(&self) -> impl Stream<Item = Notice> + use<> {
        let messages =
            futures_util::stream::iter(self.stream.client().subscribe(NOTICE_SUBJECT).await).flatten();
        messages.filter_map(async |message| serde_json::from_slice(&message.payload).ok())
    }
}

fn subject_of(node: NodeId) -> String {
    format!("weirmq.leases.{}", node.0)
}

//! Reading a stream of commits, within one budget for the whole node.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::commits::{FIRST_PART, LAST_PART, ShouldRetry, retry};
use super::{Commit, CommitStream, NatsStream};
use crate::error::{Error, Result};
use crate::nats::Nats;

/// NATS drops a connection that has 64 MiB pending. A node asks for at most this many batches at once.
const CONCURRENT_BATCHES: usize = 3;
const BATCH_BYTES: usize = 8 << 20;
const BATCH_MESSAGES: u64 = 20_000;
/// Fewer messages than this are not worth a consumer, and are asked for one by one.
const CONSUMER_FROM: u64 = 32;
/// How many of those are asked for at once. At their largest they are within `BATCH_BYTES`.
const READ_AHEAD: usize = 10;
/// A batch ends when nothing has come for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// The connection on which a node reads streams, and the limit on what is on its way there.
pub(crate) struct ReplayBudget {
    nats: Nats,
    batches: Arc<Semaphore>,
}

#[derive(Clone)]
pub(super) struct Reader {
    stream: NatsStream,
    batches: Arc<Semaphore>,
}

impl ReplayBudget {
    pub fn new(nats: &Nats) -> Self {
        Self { nats: nats.clone(), batches: Arc::new(Semaphore::new(CONCURRENT_BATCHES)) }
    }

    pub(super) async fn reader(&self, title: &str) -> Reader {
        Reader { stream: NatsStream::new(&self.nats, title).await, batches: Arc::clone(&self.batches) }
    }
}

impl Reader {
    /// At least one message from `first` on, without a gap.
    async fn batch(&self, first: u64, end: u64, should_retry: ShouldRetry<'_>) -> Result<Vec<Bytes>> {
        let _permit = self.batches.acquire().await.expect("it is never closed");
        let mut found = Vec::new();
        if end - first >= CONSUMER_FROM {
            self.consume(first, end, &mut found).await;
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let get = async |at| {
            let message = retry(should_retry, async || self.stream.get(at).await).await?;
            message.ok_or_else(|| self.stream.missing(at))
        };
        let gets = futures_util::stream::iter(first..=end.min(first + CONSUMER_FROM)).map(get);
        gets.buffered(READ_AHEAD).try_collect().await
    }

    /// Adds messages for as long as one consumer brings them without a gap. That is much faster than asking for
    /// each, but any replica may serve it, so only the leader's word proves one missing.
    async fn consume(&self, first: u64, end: u64, found: &mut Vec<Bytes>) -> Option<()> {
        let config = pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: first },
            ack_policy: AckPolicy::None,
            inactive_threshold: STALL_TIMEOUT,
            num_replicas: 1,
            memory_storage: true,
            ..Default::default()
        };
        let consumer = self.stream.handle().create_consumer(config).await.ok()?;
        let count = BATCH_MESSAGES.min(end + 1 - first) as usize;
        let mut batch = consumer.fetch().max_messages(count).max_bytes(BATCH_BYTES).messages().await.ok()?;
        let mut has_gap = false;
        // It reads on after a gap, as the budget is not free until all has arrived.
        while let Ok(message) = timeout(STALL_TIMEOUT, batch.next()).await.ok()?? {
            has_gap |= message.info().ok()?.stream_sequence != first + found.len() as u64;
            if !has_gap {
                found.push(message.message.payload);
            }
        }
        Some(())
    }
}

impl CommitStream {
    /// Gives the whole commits among these sequences, in order. A missing message is an error.
    pub async fn read(
        &self,
        sequences: RangeInclusive<u64>,
        should_retry: ShouldRetry<'_>,
        mut each: impl FnMut(Commit) -> Result<()>,
    ) -> Result<()> {
        let (mut next, end) = sequences.into_inner();
        let mut open = None;
        while next <= end {
            for message in self.reader.batch(next, end, should_retry).await? {
                let (flags, first, bytes) = self.unpack(next, message)?;
                if flags & FIRST_PART != 0 {
                    open = Some(Commit { place: next, end: next, first, bytes: Vec::new() });
                }
                if let Some(commit) = &mut open {
                    commit.bytes.extend_from_slice(&bytes);
                    commit.end = next;
                }
                if flags & LAST_PART != 0
                    && let Some(commit) = open.take()
                {
                    each(commit)?;
                }
                next += 1;
            }
        }
        Ok(())
    }

    /// Reads all that it holds up to `end`, and makes sure that nothing needed has gone from its
    /// beginning. Gives the first sequence.
    pub async fn replay(
        &self,
        end: u64,
        should_retry: ShouldRetry<'_>,
        mut each: impl FnMut(Commit) -> Result<()>,
    ) -> Result<u64> {
        let start = *self.bounds(should_retry).await?.start();
        let mut needed = 1;
        let outcome = self.read(start..=end, should_retry, |commit| {
            needed = commit.first.max(needed);
            each(commit)
        });
        match outcome.await {
            Ok(()) if start <= needed => Ok(start),
            // Its writer has trimmed it meanwhile.
            Ok(()) if *self.bounds(should_retry).await?.end() > end => Err(self.stream.conflict()),
            Err(Error::MissingMessage { sequence, .. })
                if *self.bounds(should_retry).await?.start() > sequence.max(start) =>
            {
                Err(self.stream.conflict())
            }
            Ok(()) => Err(self.stream.missing(needed)),
            Err(error) => Err(error),
        }
    }
}

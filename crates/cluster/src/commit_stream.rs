//! A stream of commits of any size. **This is a stored format:** see `docs/cluster.md`.
//!
//! A commit is one message or several in a row, and counts only with its last. Its *place* is the
//! sequence of its first.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, RawMessageErrorKind, Stream};
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::nats::Nats;

// A message's flags.
const FIRST_PART: u8 = 1;
const LAST_PART: u8 = 2;
/// Flags, a random number by which a writer knows its own message, and the first place needed.
const HEADER_BYTES: usize = 17;
/// A reply with one of these in base64 still fits NATS's default limit.
const PART_BYTES: usize = 512 << 10;
/// Left in each message for NATS's headers and ours.
const SPARE_BYTES: usize = 256;
/// Messages that are asked for at once, one by one. From `BULK_FROM`, a consumer fetches them.
const READ_AHEAD: usize = 32;
const BULK_FROM: u64 = 64;
const BULK_MESSAGES: u64 = 20_000;
const BULK_BYTES: usize = 16 << 20;
const BULK_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// For each message. It outlasts the election of a new leader.
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct CommitStream {
    nats: Nats,
    stream: Stream<()>,
    name: String,
    subject: String,
}

/// Asked after each request that NATS has not answered.
pub(crate) type ShouldRetry<'a> = &'a (dyn Fn() -> bool + Sync);

pub(crate) struct Commit {
    pub place: u64,
    /// The sequence of its last message.
    pub end: u64,
    /// The oldest place that was needed when it was written, or 0 if it does not say.
    pub first: u64,
    pub bytes: Vec<u8>,
}

impl CommitStream {
    pub async fn new(nats: &Nats, title: &str) -> Self {
        let name = format!("WEIRMQ_{}", title.to_uppercase());
        let stream = nats.jetstream.get_stream_no_info(&name).await.expect("the name is valid");
        Self { nats: nats.clone(), stream, name, subject: format!("weirmq.{title}") }
    }

    /// Makes the stream, unless it is there. With `keep`, only that many messages stay.
    pub async fn create(&self, replicas: usize, keep: Option<i64>) -> Result<()> {
        let config = stream::Config {
            name: self.name.clone(),
            subjects: vec![self.subject.clone()],
            num_replicas: replicas,
            max_messages: keep.unwrap_or(-1),
            ..Default::default()
        };
        self.nats
            .jetstream
            .get_or_create_stream(config)
            .await
            .map(drop)
            .map_err(|error| self.failed("made", error))
    }

    /// The sequences that it holds.
    pub async fn bounds(&self, should_retry: ShouldRetry<'_>) -> Result<RangeInclusive<u64>> {
        self.retry(should_retry, async || {
            let info = self.stream.get_info().await.map_err(|error| self.failed("described", error))?;
            // Without a leader any replica answers, and it may be behind.
            if info.cluster.is_some_and(|cluster| cluster.leader.is_none()) {
                return Err(self.failed("described", "it has no leader"));
            }
            Ok(info.state.first_sequence.max(1)..=info.state.last_sequence)
        })
        .await
    }

    /// For a stream of small commits: the newest, and its place. That is 0 while there is none.
    pub async fn newest(&self) -> Result<(u64, Option<Bytes>)> {
        match self.stream.get_last_raw_message_by_subject(&self.subject).await {
            Ok(message) => Ok((message.sequence, Some(self.unpack(message.sequence, message.payload)?.2))),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok((0, None)),
            Err(error) => Err(self.failed("read", error)),
        }
    }

    /// Tries once to add a small commit after the sequence `end`. After an error it may still have landed.
    pub async fn try_append(&self, end: u64, bytes: &[u8]) -> Result<()> {
        self.publish(Some(end), pack(FIRST_PART | LAST_PART, 0, bytes)).await.map(drop)
    }

    /// Adds an empty commit wherever the stream ends, so that no earlier writer's next one fits. Gives its place.
    pub async fn fence(&self, should_retry: ShouldRetry<'_>) -> Result<u64> {
        self.retry(should_retry, async || self.publish(None, pack(FIRST_PART | LAST_PART, 0, &[])).await)
            .await
    }

    /// Adds a commit after the sequence `end`, and gives the new end.
    pub async fn append(
        &self,
        mut end: u64,
        bytes: &[u8],
        first: u64,
        should_retry: ShouldRetry<'_>,
    ) -> Result<u64> {
        let size = PART_BYTES.min(self.nats.client.max_payload().saturating_sub(SPARE_BYTES)).max(1);
        let count = bytes.len().div_ceil(size).max(1);
        for index in 0..count {
            let first_flag = if index == 0 { FIRST_PART } else { 0 };
            let last_flag = if index + 1 == count { LAST_PART } else { 0 };
            let flags = first_flag | last_flag;
            let message = pack(flags, first, &bytes[index * size..bytes.len().min((index + 1) * size)]);
            self.retry(should_retry, async || self.append_message(end, &message).await).await?;
            end += 1;
        }
        Ok(end)
    }

    /// Whatever the error, this try or an earlier one may have been stored, so it reads what follows `end`.
    async fn append_message(&self, end: u64, message: &Bytes) -> Result<()> {
        let Err(error) = self.publish(Some(end), message.clone()).await else { return Ok(()) };
        match self.get(end + 1).await {
            Ok(Some(found)) if found == message => Ok(()),
            Ok(Some(_)) => Err(Error::WriteConflict(self.name.clone())),
            Ok(None) if *self.bounds(&|| false).await?.start() > end + 1 => {
                Err(Error::WriteConflict(self.name.clone()))
            }
            _ => Err(error),
        }
    }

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
            let mut messages =
                if end - next < BULK_FROM { Vec::new() } else { self.get_many(next, end).await };
            if messages.is_empty() {
                let get = async |at| {
                    self.retry(should_retry, async || self.get(at).await)
                        .await?
                        .ok_or_else(|| self.missing(at))
                };
                let gets = futures_util::stream::iter(next..=end.min(next + BULK_FROM)).map(get);
                messages = gets.buffered(READ_AHEAD).try_collect().await?;
            }
            for message in messages {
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

    /// Messages from `first` on without a gap, as far as one consumer brings them. That is much faster
    /// than asking for each, but any replica may serve it, so only the leader's word proves one missing.
    async fn get_many(&self, first: u64, end: u64) -> Vec<Bytes> {
        let config = pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: first },
            ack_policy: AckPolicy::None,
            inactive_threshold: 2 * BULK_TIMEOUT,
            num_replicas: 1,
            memory_storage: true,
            ..Default::default()
        };
        let mut found = Vec::new();
        let fetch = async {
            let consumer = self.stream.create_consumer(config).await.ok()?;
            let count = BULK_MESSAGES.min(end + 1 - first);
            let mut batch =
                consumer.fetch().max_messages(count as usize).max_bytes(BULK_BYTES).messages().await.ok()?;
            while let Ok(message) = batch.next().await? {
                if message.info().ok()?.stream_sequence != first + found.len() as u64 {
                    break;
                }
                found.push(message.message.payload);
            }
            Some(())
        };
        let _ = timeout(BULK_TIMEOUT, fetch).await;
        found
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
            Ok(()) if *self.bounds(should_retry).await?.end() > end => {
                Err(Error::WriteConflict(self.name.clone()))
            }
            Err(Error::MissingMessage { sequence, .. })
                if *self.bounds(should_retry).await?.start() > sequence.max(start) =>
            {
                Err(Error::WriteConflict(self.name.clone()))
            }
            Ok(()) => Err(self.missing(needed)),
            Err(error) => Err(error),
        }
    }

    /// Deletes the messages before a place.
    pub async fn trim(&self, first: u64) -> Result<()> {
        self.stream.purge().sequence(first).await.map(drop).map_err(|error| self.failed("trimmed", error))
    }

    async fn get(&self, sequence: u64) -> Result<Option<Bytes>> {
        match self.stream.get_raw_message(sequence).await {
            Ok(message) => Ok(Some(message.payload)),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(self.failed("read", error)),
        }
    }

    async fn publish(&self, end: Option<u64>, message: Bytes) -> Result<u64> {
        let mut publish = PublishMessage::build().payload(message);
        if let Some(end) = end {
            publish = publish.expected_last_sequence(end);
        }
        let acknowledged =
            async { self.nats.jetstream.send_publish(self.subject.clone(), publish).await?.await };
        acknowledged.await.map(|ack| ack.sequence).map_err(|error| self.failed("written to", error))
    }

    async fn retry<T>(
        &self,
        should_retry: ShouldRetry<'_>,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            match attempt().await {
                Err(Error::Unanswered { .. }) if began.elapsed() < RETRY_TIMEOUT && should_retry() => {
                    sleep(RETRY_PAUSE).await
                }
                outcome => return outcome,
            }
        }
    }

    fn unpack(&self, sequence: u64, mut message: Bytes) -> Result<(u8, u64, Bytes)> {
        if message.len() < HEADER_BYTES || message[0] > FIRST_PART | LAST_PART {
            return Err(self.foreign(sequence));
        }
        let flags = message.get_u8();
        let _nonce = message.get_u64_le();
        let first = message.get_u64_le();
        Ok((flags, first, message))
    }

    pub fn foreign(&self, sequence: u64) -> Error {
        Error::ForeignMessage { stream: self.name.clone(), sequence }
    }

    pub fn missing(&self, sequence: u64) -> Error {
        Error::MissingMessage { stream: self.name.clone(), sequence }
    }

    fn failed(&self, action: &str, why: impl ToString) -> Error {
        Error::unanswered(format_args!("{action} the stream {}", self.name), why)
    }
}

fn pack(flags: u8, first: u64, bytes: &[u8]) -> Bytes {
    let mut message = Vec::with_capacity(HEADER_BYTES + bytes.len());
    message.put_u8(flags);
    message.put_u64_le(crate::random());
    message.put_u64_le(first);
    message.put_slice(bytes);
    message.into()
}

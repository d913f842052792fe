//! A stream of commits of any size, and writing to it.
//!
//! A commit is one message or several in a row, and counts only with its last. Its *place* is the
//! sequence of its first.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream;
use bytes::{Buf, BufMut, Bytes};
use tokio::time::sleep;

use super::NatsStream;
use super::read::{Reader, ReplayBudget};
use crate::error::{Error, Result};
use crate::nats::Nats;

// A message's flags.
pub(super) const FIRST_PART: u8 = 1;
pub(super) const LAST_PART: u8 = 2;
/// Flags, a random number by which a writer knows its own message, and the first place needed.
const HEADER_BYTES: usize = 17;
/// About what NATS stores for a message besides the commit's bytes: its record, its headers and ours.
pub(crate) const MESSAGE_OVERHEAD_BYTES: u64 = 112;
/// A reply with one of these in base64 still fits NATS's default limit.
const PART_BYTES: usize = 512 << 10;
/// Left in each message for NATS's headers and ours.
const SPARE_BYTES: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// For each message. It outlasts an election that takes three rounds.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct CommitStream {
    pub stream: NatsStream,
    pub(super) reader: Reader,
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
    pub async fn new(nats: &Nats, budget: &ReplayBudget, title: &str) -> Self {
        Self {
            stream: NatsStream::new(nats, title).await,
            reader: budget.reader(title).await,
            subject: format!("weirmq.{title}"),
        }
    }

    /// Makes the stream, unless it is there. With `keep`, only that many messages stay.
    pub async fn create(&self, replicas: usize, keep: Option<i64>) -> Result<()> {
        let config = stream::Config {
            subjects: vec![self.subject.clone()],
            num_replicas: replicas,
            max_messages: keep.unwrap_or(-1),
            ..Default::default()
        };
        self.stream.create(config).await
    }

    /// The sequences that it holds.
    pub async fn bounds(&self, should_retry: ShouldRetry<'_>) -> Result<RangeInclusive<u64>> {
        let state = retry(should_retry, async || self.stream.info().await).await?.state;
        Ok(state.first_sequence.max(1)..=state.last_sequence)
    }

    /// About how many bytes its commits hold.
    pub async fn size(&self, should_retry: ShouldRetry<'_>) -> Result<u64> {
        let state = retry(should_retry, async || self.stream.info().await).await?.state;
        Ok(state.bytes.saturating_sub(state.messages * MESSAGE_OVERHEAD_BYTES))
    }

    /// For a stream of small commits: the newest, and its place. That is 0 while there is none.
    pub async fn newest(&self) -> Result<(u64, Option<Bytes>)> {
        match self.stream.newest(&self.subject).await? {
            Some((sequence, message)) => Ok((sequence, Some(self.unpack(sequence, message)?.2))),
            None => Ok((0, None)),
        }
    }

    /// Tries once to add a small commit after the sequence `end`. After an error it may still have landed.
    pub async fn try_append(&self, end: u64, bytes: &[u8]) -> Result<()> {
        self.publish(Some(end), pack(FIRST_PART | LAST_PART, 0, bytes)).await.map(drop)
    }

    /// Adds an empty commit wherever the stream ends, so that no earlier writer's next one fits. Gives its place.
    pub async fn fence(&self, should_retry: ShouldRetry<'_>) -> Result<u64> {
        retry(should_retry, async || self.publish(None, pack(FIRST_PART | LAST_PART, 0, &[])).await).await
    }

    /// Adds a commit after the sequence `end`, and gives the new end.
    pub async fn append(
        &self,
        mut end: u64,
        bytes: &[u8],
        first: u64,
        should_retry: ShouldRetry<'_>,
    ) -> Result<u64> {
        let size = PART_BYTES.min(self.stream.client().max_payload().saturating_sub(SPARE_BYTES)).max(1);
        let count = bytes.len().div_ceil(size).max(1);
        for index in 0..count {
            let first_flag = if index == 0 { FIRST_PART } else { 0 };
            let last_flag = if index + 1 == count { LAST_PART } else { 0 };
            let flags = first_flag | last_flag;
            let message = pack(flags, first, &bytes[index * size..bytes.len().min((index + 1) * size)]);
            retry(should_retry, async || self.append_message(end, &message).await).await?;
            end += 1;
        }
        Ok(end)
    }

    /// A conflict may be with an earlier try that was stored after all, so it reads what follows `end`.
    async fn append_message(&self, end: u64, message: &Bytes) -> Result<()> {
        match self.publish(Some(end), message.clone()).await {
            Err(Error::WriteConflict(_)) => {}
            outcome => return outcome.map(drop),
        }
        match self.stream.get(end + 1).await? {
            Some(found) if found == message => Ok(()),
            Some(_) => Err(self.stream.conflict()),
            None if *self.bounds(&|| false).await?.start() > end + 1 => Err(self.stream.conflict()),
            None => Err(Error::unanswered(
                format_args!("written to the stream {}", self.stream.name()),
                format_args!("it does not end at {end}"),
            )),
        }
    }

    async fn publish(&self, end: Option<u64>, message: Bytes) -> Result<u64> {
        let mut publish = PublishMessage::build().payload(message);
        if let Some(end) = end {
            publish = publish.expected_last_sequence(end);
        }
        self.stream.publish(self.subject.clone(), publish).await
    }

    /// Gives a message's flags, the first place needed, and its part of the commit.
    pub(super) fn unpack(&self, sequence: u64, mut message: Bytes) -> Result<(u8, u64, Bytes)> {
        if message.len() < HEADER_BYTES || message[0] > FIRST_PART | LAST_PART {
            return Err(self.stream.foreign(sequence));
        }
        let flags = message.get_u8();
        let _nonce = message.get_u64_le();
        let first = message.get_u64_le();
        Ok((flags, first, message))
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

pub(super) async fn retry<T>(
    should_retry: ShouldRetry<'_>,
    attempt: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(Error::Unanswered { .. } | Error::NatsFull(_))
                if began.elapsed() < RETRY_TIMEOUT && should_retry() =>
            {
                sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

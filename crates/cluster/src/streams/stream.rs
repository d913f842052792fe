//! Single requests about one JetStream stream.

use std::error::Error as StdError;
use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, RawMessageErrorKind, Stream};
use async_nats::jetstream::{self, ErrorCode};
use bytes::Bytes;

use crate::error::{Error, Result};
use crate::nats::Nats;

#[derive(Clone)]
pub(crate) struct NatsStream {
    nats: Nats,
    stream: Stream<()>,
    name: String,
    /// The highest sequence that NATS is known to have stored.
    highest: Arc<AtomicU64>,
}

impl NatsStream {
    pub async fn new(nats: &Nats, title: &str) -> Self {
        let name = format!("WEIRMQ_{}", title.to_uppercase());
        let stream = nats.jetstream.get_stream_no_info(&name).await.expect("the name is valid");
        Self { nats: nats.clone(), stream, name, highest: Arc::default() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn client(&self) -> &async_nats::Client {
        &self.nats.client
    }

    pub(super) fn handle(&self) -> &Stream<()> {
        &self.stream
    }

    pub fn highest_known(&self) -> u64 {
        self.highest.load(Ordering::Relaxed)
    }

    pub fn record_sequence(&self, sequence: u64) {
        self.highest.fetch_max(sequence, Ordering::Relaxed);
    }

    /// Makes the stream under its name, unless it is there.
    pub(super) async fn create(&self, config: stream::Config) -> Result<()> {
        let config = stream::Config { name: self.name.clone(), ..config };
        self.nats
            .jetstream
            .get_or_create_stream(config)
            .await
            .map(drop)
            .map_err(|error| self.failed("made", &error))
    }

    pub async fn info(&self) -> Result<stream::Info> {
        let info = self.stream.get_info().await.map_err(|error| self.failed("described", &error))?;
        // Without a leader any replica answers, and it may be behind.
        if info.cluster.as_ref().is_some_and(|cluster| cluster.leader.is_none()) {
            return Err(Error::unanswered(
                format_args!("described the stream {}", self.name),
                "it has no leader",
            ));
        }
        self.record_sequence(info.state.last_sequence);
        Ok(info)
    }

    pub(super) async fn get(&self, sequence: u64) -> Result<Option<Bytes>> {
        match self.stream.get_raw_message(sequence).await {
            Ok(message) => Ok(Some(message.payload)),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(self.read_failed(&error)),
        }
    }

    /// The newest message on a subject, with its sequence.
    pub(super) async fn newest(&self, subject: &str) -> Result<Option<(u64, Bytes)>> {
        match self.stream.get_last_raw_message_by_subject(subject).await {
            Ok(message) => {
                self.record_sequence(message.sequence);
                Ok(Some((message.sequence, message.payload)))
            }
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(self.read_failed(&error)),
        }
    }

    /// Gives the message's sequence. After an error it may still have been stored.
    pub(super) async fn publish(&self, subject: String, message: PublishMessage) -> Result<u64> {
        let acknowledged = async { self.nats.jetstream.send_publish(subject, message).await?.await };
        let sequence = acknowledged.await.map_err(|error| self.publish_failed(&error))?.sequence;
        self.record_sequence(sequence);
        Ok(sequence)
    }

    /// Deletes the messages before a sequence.
    pub async fn trim(&self, first: u64) -> Result<()> {
        self.stream.purge().sequence(first).await.map(drop).map_err(|error| self.failed("trimmed", &error))
    }

    pub fn foreign(&self, sequence: u64) -> Error {
        Error::ForeignMessage { stream: self.name.clone(), sequence }
    }

    pub fn missing(&self, sequence: u64) -> Error {
        Error::MissingMessage { stream: self.name.clone(), sequence }
    }

    pub(super) fn conflict(&self) -> Error {
        Error::WriteConflict(self.name.clone())
    }

    fn publish_failed(&self, error: &PublishError) -> Error {
        match error.kind() {
            // It only means that nobody listens on the subject.
            PublishErrorKind::StreamNotFound => Error::unanswered(
                format_args!("written to the stream {}", self.name),
                "no server leads it, as during an election, without a quorum, or when the storage is full",
            ),
            _ => self.failed("written to", error),
        }
    }

    fn read_failed(&self, error: &stream::RawMessageError) -> Error {
        match error.kind() {
            RawMessageErrorKind::JetStream(answer) => self.failed("read", &answer),
            _ => self.failed("read", error),
        }
    }

    fn failed(&self, action: &str, error: &(dyn StdError + 'static)) -> Error {
        let answer = successors(Some(error), |&error| error.source()).find_map(|error| error.downcast_ref());
        match answer.map(jetstream::Error::error_code) {
            Some(ErrorCode::STREAM_NOT_FOUND) => Error::NoStream(self.name.clone()),
            Some(ErrorCode::STREAM_WRONG_LAST_SEQUENCE | ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT) => {
                self.conflict()
            }
            Some(
                ErrorCode::INSUFFICIENT_RESOURCES
                | ErrorCode::STORAGE_RESOURCES_EXCEEDED
                | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
            ) => Error::NatsFull(error.to_string()),
            _ => Error::unanswered(format_args!("{action} the stream {}", self.name), error),
        }
    }
}

//! A connector's side of its own broker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::io::{AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use weirmq_codec::{
    Ack, MAX_PACKET_BYTES, Packet, PacketType, Properties, Property, PropertyList, QoS, ReasonCode,
    Status as AckStatus, Version,
};
use weirmq_engine::{
    Broker, CONNECTOR_PREFIX, ConnectRequest, CredentialId, Publication, Refusal, Shard, Time, TopicSearch,
};
use weirmq_net::WorkerPool;

use crate::message::{Message, Record};
use crate::packets::{PacketReader, decode, read_packets};
use crate::status::{Failure, Status};

const DEAD_LETTER_PREFIX: &str = "$events/dead-letter/";
/// A connector that has had nothing to send for this long counts as connected, unless it holds refused messages.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Once this many refused messages are held, no later one is tried.
const MAX_HELD: usize = 100;
const STOPPED: &str = "its broker is stopping or moving";

#[derive(Clone)]
pub(crate) struct Local {
    pub pool: WorkerPool,
    pub broker: Arc<Broker>,
    pub id: CredentialId,
    /// Of its session.
    pub client_id: Arc<str>,
    pub status: Arc<Status>,
}

/// The messages of its session, oldest first. Those that are not finished come again at the next attachment.
pub(crate) struct Inbox {
    packets: PacketReader<ReadHalf<DuplexStream>>,
    connector_id: u64,
    qos0: Arc<UnfinishedQos0>,
}

/// For finishing the messages of an [`Inbox`].
pub(crate) struct Receipts<'a> {
    local: &'a Local,
    writer: WriteHalf<DuplexStream>,
    unsent: Vec<u8>,
    qos0: Arc<UnfinishedQos0>,
    /// Why each message has been refused that [`Self::dead_letter`] has left in the queue.
    held: Vec<String>,
}

/// Those that are left when the session is detached count as lost.
struct UnfinishedQos0 {
    count: AtomicU64,
    status: Arc<Status>,
}

#[derive(Serialize)]
struct DeadLetter<'a> {
    connector: &'a str,
    reason: &'a str,
    #[serde(flatten)]
    message: Record<'a>,
}

impl Local {
    /// Connects to its session, which sends up to `window` messages that have not been finished.
    pub async fn attach(&self, window: u16) -> Result<(Inbox, Receipts<'_>), Failure> {
        let request = ConnectRequest::for_connector(self.id, &self.client_id, window);
        let (reader, writer) = tokio::io::split(self.pool.attach_connector(&self.broker, request));
        let mut packets = read_packets(reader, MAX_PACKET_BYTES, self.broker.gauge());
        if let Packet::ConnAck(connack) = decode(&packets.next().await.ok_or(STOPPED)??, Version::V5)?
            && connack.code.is_failure()
        {
            return Err(own_broker_says(connack.properties));
        }
        let qos0 = Arc::new(UnfinishedQos0 { count: 0.into(), status: Arc::clone(&self.status) });
        let inbox = Inbox { packets, connector_id: self.id.0, qos0: Arc::clone(&qos0) };
        Ok((inbox, Receipts { local: self, writer, unsent: Vec::new(), qos0, held: Vec::new() }))
    }

    /// Publishes messages in order, from `first` on, until one is refused. Gives the index of the first that has not
    /// been published, and any refusal. They are durable only after [`Self::wait_for_sync`].
    pub async fn publish(
        &self,
        messages: &Arc<[Message]>,
        first: usize,
    ) -> Result<(usize, Option<Refusal>), Failure> {
        let (messages, client_id) = (Arc::clone(messages), Arc::clone(&self.client_id));
        let mut next = first;
        let mut search = TopicSearch::default();
        self.on_shard(move |shard, now| {
            let (max_qos, may_retain) = (shard.plan().max_qos, shard.plan().retain);
            let mut admin = shard.admin(now);
            while let Some(message) = messages.get(next) {
                let all = message.properties.properties();
                let forwarded: PropertyList =
                    all.iter().filter(|(property, _)| *property != Property::MessageExpiry).collect();
                let publication = Publication {
                    topic: &message.topic,
                    payload: &message.payload,
                    qos: message.qos.min(max_qos),
                    retain: message.retain && may_retain,
                    expiry: all.number(Property::MessageExpiry),
                    properties: forwarded.properties(),
                };
                match admin.publish_for_connector(&client_id, &publication, &mut search) {
                    Poll::Pending => return None,
                    Poll::Ready(Ok(_)) => next += 1,
                    Poll::Ready(Err(refusal)) => return Some((next, Some(refusal))),
                }
            }
            Some((next, None))
        })
        .await
    }

    pub async fn wait_for_sync(&self) -> Result<(), Failure> {
        Ok(self.pool.wait_for_sync(self.worker(), &self.broker).await.ok_or(STOPPED)?)
    }

    /// Returns whether anyone gets it, and waits while such a one has no room. It is logged before any
    /// acknowledgement that follows, so a crash cannot lose both it and the message.
    pub async fn publish_dead_letter(&self, message: &Message, why: &str) -> Result<bool, Failure> {
        // Two connectors would otherwise pass each other's dead letters back and forth.
        if message.topic.starts_with(DEAD_LETTER_PREFIX) {
            return Ok(false);
        }
        let name = &self.client_id[CONNECTOR_PREFIX.len()..];
        let letter =
            DeadLetter { connector: name, reason: &self.status.presentable(why), message: message.record() };
        let payload = Bytes::from(serde_json::to_vec(&letter)?);
        let mut has_waited = false;
        loop {
            match self.publish_event(format!("{DEAD_LETTER_PREFIX}{name}"), payload.clone()).await? {
                Ok(recipients) => {
                    if has_waited {
                        self.status.set_connected();
                    }
                    return Ok(recipients > 0);
                }
                Err(_) if has_waited => {}
                Err(refusal) => self.status.record_failure(&format!("a dead letter has no room: {refusal}")),
            }
            has_waited = true;
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn publish_event(&self, topic: String, payload: Bytes) -> Result<Result<usize, Refusal>, Failure> {
        let client_id = Arc::clone(&self.client_id);
        let mut search = TopicSearch::default();
        self.on_shard(move |shard, now| {
            let publication = Publication {
                topic: &topic,
                payload: &payload,
                qos: QoS::AtLeastOnce,
                retain: false,
                expiry: None,
                properties: Properties::NONE,
            };
            match shard.admin(now).publish_event(&client_id, &publication, &mut search) {
                Poll::Ready(outcome) => Some(outcome),
                Poll::Pending => None,
            }
        })
        .await
    }

    /// Calls `step` on the shard that has its session, until that gives something.
    pub async fn on_shard<T: Send + 'static>(
        &self,
        step: impl FnMut(&mut Shard, Time) -> Option<T> + Send + 'static,
    ) -> Result<T, Failure> {
        Ok(self.pool.run_until(self.worker(), &self.broker, step).await.ok_or(STOPPED)?)
    }

    fn worker(&self) -> usize {
        self.broker.worker_of(&self.client_id)
    }
}

fn own_broker_says(properties: Properties) -> Failure {
    format!("its own broker says: {}", properties.text(Property::ReasonString).unwrap_or(STOPPED)).into()
}

impl Inbox {
    /// No message is lost if it is cancelled.
    pub async fn next(&mut self) -> Result<Message, Failure> {
        let packet: Bytes = self.packets.next().await.ok_or(STOPPED)??;
        match decode(&packet, Version::V5)? {
            Packet::Publish(publish) => {
                if !publish.qos.needs_ack() {
                    self.qos0.count.fetch_add(1, Relaxed);
                }
                Ok(Message::new(&publish, &packet, self.connector_id, ""))
            }
            Packet::Disconnect(status) => Err(own_broker_says(status.properties)),
            _ => unreachable!("a connector sends nothing that has an answer"),
        }
    }

    /// `None` if none is there yet.
    pub fn try_next(&mut self) -> Result<Option<Message>, Failure> {
        self.next().now_or_never().transpose()
    }
}

impl Receipts<'_> {
    /// The far side has it.
    pub fn delivered(&mut self, message: &Message) {
        self.local.status.record_delivery();
        self.acknowledge(message, ReasonCode::SUCCESS);
    }

    /// It can never be delivered, and the ledger counts it as refused.
    ///
    /// Until the far side has accepted a message, the fault may lie in the settings. So one whose dead letter nobody
    /// would get stays in the queue, and [`Self::check_held`] fails.
    pub async fn dead_letter(&mut self, message: &Message, why: &str) -> Result<(), Failure> {
        let is_received = self.local.publish_dead_letter(message, why).await?;
        if is_received || message.packet_id == 0 || self.local.status.has_delivered() {
            self.local.status.record_dead_letter(&message.topic, why);
            self.acknowledge(message, ReasonCode::IMPLEMENTATION_SPECIFIC);
            return Ok(());
        }
        self.held.push(why.into());
        Ok(())
    }

    /// It is false once enough messages are held, or these can be released.
    pub fn may_try_more(&self) -> bool {
        self.held.len() < MAX_HELD && !self.can_release_held()
    }

    /// Call it when nothing else is left to send. After the failure, the messages that are held come again.
    pub fn check_held(&self) -> Result<(), Failure> {
        self.held.first().map_or(Ok(()), |why| {
            Err(format!("no message has been accepted since it started, so the refused ones wait: {why}")
                .into())
        })
    }

    /// Whether a delivery has shown that the messages that are held are themselves at fault. A new attachment then
    /// makes them dead letters.
    pub fn can_release_held(&self) -> bool {
        !self.held.is_empty() && self.local.status.has_delivered()
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// It has come from the far side, which must not get it again.
    pub fn skipped(&mut self, message: &Message) {
        self.acknowledge(message, ReasonCode::SUCCESS);
    }

    /// Nothing takes effect before this.
    pub async fn flush(&mut self) -> Result<(), Failure> {
        self.writer.write_all(&self.unsent).await.map_err(|_| STOPPED)?;
        self.unsent.clear();
        Ok(())
    }

    fn acknowledge(&mut self, message: &Message, code: ReasonCode) {
        if message.packet_id == 0 {
            self.qos0.count.fetch_sub(1, Relaxed);
        } else {
            let ack =
                Ack { kind: PacketType::PubAck, packet_id: message.packet_id, status: AckStatus::from(code) };
            ack.encode(Version::V5, &mut self.unsent);
        }
    }
}

impl Drop for UnfinishedQos0 {
    fn drop(&mut self) {
        self.status.counts.lost_qos0.fetch_add(*self.count.get_mut(), Relaxed);
    }
}

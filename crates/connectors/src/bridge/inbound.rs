//! Publishing the far broker's messages here. Each is acknowledged only once it is durable.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{DecodeError, PacketType, QoS, ReasonCode, Version};
use weirmq_engine::{Refusal, Time};

use super::Link;
use crate::message::Message;
use crate::status::Failure;

pub(super) const RECEIVE_MAXIMUM: u16 = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A refusal that lasts this long is reported. A shorter one may only be the plan's rate.
const REPORT_AFTER: Duration = Duration::from_secs(2);

/// A message from the far broker.
pub(super) struct Arrival {
    pub message: Message,
    /// Why this server would not take it from a client either.
    pub defect: Option<DecodeError>,
    /// Its share of the bytes that may wait.
    pub permit: OwnedSemaphorePermit,
}

pub(super) struct Inbound<'a> {
    link: &'a Link<'a>,
    /// `None` if the far broker does not send its retained messages again.
    replay: Option<Replay>,
}

/// Before MQTT 5.0, each SUBSCRIBE brings all retained messages again. Those that are here already are passed over.
struct Replay {
    connected_at: Time,
    hasher: RandomState,
    /// Of the topics. A second message that is the same has really been published.
    passed_over: HashSet<u64>,
}

impl<'a> Inbound<'a> {
    /// `now` is when the connection began.
    pub fn new(link: &'a Link<'a>, now: Time) -> Self {
        let gets_replay = link.terms.version != Version::V5 || !link.terms.session_present;
        let replay = Replay { connected_at: now, hasher: RandomState::new(), passed_over: HashSet::new() };
        Self { link, replay: gets_replay.then_some(replay) }
    }

    pub async fn run(
        mut self,
        mut arrivals: mpsc::UnboundedReceiver<Arrival>,
    ) -> Result<Infallible, Failure> {
        loop {
            let mut batch = Vec::new();
            if arrivals.recv_many(&mut batch, RECEIVE_MAXIMUM.into()).await == 0 {
                // The reader has failed, and says why.
                return std::future::pending().await;
            }
            let acknowledged = batch.iter().map(|arrival| &arrival.message).filter(|one| one.qos.needs_ack());
            let acks = Vec::from_iter(acknowledged.map(|one| (one.qos, one.packet_id)));
            let (mut messages, mut permits) = (Vec::new(), Vec::new());
            for Arrival { message, defect, permit } in batch {
                permits.push(permit);
                match defect {
                    Some(defect) => {
                        self.give_up(&message, &format!("it is not valid here: {defect}")).await?
                    }
                    None => messages.push(message),
                }
            }
            let mapped = self.map_all(messages).await?;
            self.publish_all(mapped.into()).await?;
            if !acks.is_empty() {
                self.link.local.wait_for_sync().await?;
            }
            for (qos, packet_id) in acks {
                let kind = if qos == QoS::AtLeastOnce { PacketType::PubAck } else { PacketType::PubRec };
                self.link.output.add_ack(kind, packet_id);
            }
        }
    }

    /// Those that are to be published, with their local topics.
    async fn map_all(&mut self, messages: Vec<Message>) -> Result<Vec<Message>, Failure> {
        let Link { bridge, terms, echoes, .. } = self.link;
        let mut mapped = Vec::new();
        let mut retained_topics = HashSet::new();
        for mut message in messages {
            let Some((topic, _)) = bridge.map_inbound(&message.topic) else {
                self.give_up(&message, "no inbound route matches its topic").await?;
                continue;
            };
            if !terms.has_no_local && echoes.lock().take(&message.topic, &message.payload) {
                continue;
            }
            message.topic = topic;
            if let Err(error) = topic::check_name(&message.topic) {
                self.give_up(&message, &format!("its topic is not valid here: {error}")).await?;
                continue;
            }
            // An earlier message of this batch may be about to change the retained one.
            let may_be_replayed = message.retain && retained_topics.insert(message.topic.clone());
            if !(may_be_replayed && self.is_replayed(&message)) {
                mapped.push(message);
            }
        }
        Ok(mapped)
    }

    async fn give_up(&self, message: &Message, why: &str) -> Result<(), Failure> {
        self.link.local.publish_dead_letter(message, why).await?;
        self.link.local.status.record_dead_letter(&message.topic, why);
        Ok(())
    }

    fn is_replayed(&mut self, message: &Message) -> bool {
        let Some(replay) = &mut self.replay else { return false };
        let topic = &message.topic;
        let stored = self.link.local.broker.retained(Filter::from_pattern(topic), topic.as_bytes()).next();
        stored.is_some_and(|stored| {
            stored.stored_at <= replay.connected_at && stored.has_payload(&message.payload)
        }) && replay.passed_over.insert(replay.hasher.hash_one(topic))
    }

    async fn publish_all(&self, messages: Arc<[Message]>) -> Result<(), Failure> {
        let local = self.link.local;
        let mut next = 0;
        let mut refused_since: Option<Instant> = None;
        let mut is_reported = false;
        while next < messages.len() {
            let (end, refusal) = local.publish(&messages, next).await?;
            local.status.counts.received.fetch_add((end - next) as u64, Relaxed);
            refused_since.take_if(|_| end > next);
            next = end;
            let Some(refusal) = refusal else { break };
            let message = &messages[next];
            if is_final(&refusal) {
                self.give_up(message, &format!("this broker refuses it: {refusal}")).await?;
                next += 1;
            } else if !message.qos.needs_ack() && refusal.code() == ReasonCode::QUOTA_EXCEEDED {
                local.status.counts.lost_qos0.fetch_add(1, Relaxed);
                next += 1;
            } else {
                if !is_reported && refused_since.get_or_insert_with(Instant::now).elapsed() >= REPORT_AFTER {
                    is_reported = true;
                    local.status.record_failure(&format!("this broker refuses what it brings in: {refusal}"));
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        if is_reported {
            local.status.set_connected();
        }
        Ok(())
    }
}

/// Whether it is about the message, and not about the state of the broker.
fn is_final(refusal: &Refusal) -> bool {
    let temporary = [ReasonCode::QUOTA_EXCEEDED, ReasonCode::MESSAGE_RATE_TOO_HIGH, ReasonCode::SERVER_BUSY];
    !temporary.contains(&refusal.code()) && !matches!(refusal, Refusal::Denied(_))
}

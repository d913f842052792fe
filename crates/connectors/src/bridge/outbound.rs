//! Publishing the session's messages at the far broker, within its limits.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use tokio::sync::mpsc;
use weirmq_codec::{Packet, PacketType, Properties, Publish, PublishHead, QoS, ReasonCode, Version, topic};
use weirmq_engine::Charge;

use super::Link;
use super::caution::Caution;
use crate::local::{IDLE_TIME, Inbox, Receipts};
use crate::message::Message;
use crate::status::{Backoff, Failure};

/// Exchanges at QoS 2 have the packet ids up to this one, so that a new connection can release all that an
/// earlier one may have left. The far broker would take a new message with such an id for a repeat.
pub(super) const QOS2_IDS: u16 = 20;
pub(super) const MAX_WINDOW: u16 = 1024;
const WINDOW_BYTES: usize = 4 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// A PUBACK, PUBREC or PUBCOMP.
pub(super) struct Answer {
    pub kind: PacketType,
    pub packet_id: u16,
    pub code: ReasonCode,
    pub reason: String,
}

pub(super) struct Outbound<'a> {
    link: &'a Link<'a>,
    caution: &'a mut Caution,
    /// By the packet id at the far broker, with the packet that each awaits.
    in_flight: HashMap<u16, (Message, PacketType)>,
    /// The packet ids that are not in use, for QoS 1 and for QoS 2.
    free_ids: [VecDeque<u16>; 2],
    charge: Charge,
    /// It has been taken from the session, and waits for room.
    next: Option<Message>,
    stall: Option<Stall>,
}

/// The far broker has refused a message for now. Nothing more is sent, and the session then starts again from there.
struct Stall {
    why: String,
    topics: HashSet<String>,
}

impl<'a> Outbound<'a> {
    pub fn new(link: &'a Link<'a>, caution: &'a mut Caution) -> Self {
        let free_ids = [(QOS2_IDS + 1..=QOS2_IDS + MAX_WINDOW).collect(), (1..=QOS2_IDS).collect()];
        let charge = Charge::new(link.local.broker.gauge());
        Self { link, caution, in_flight: HashMap::new(), free_ids, charge, next: None, stall: None }
    }

    /// `attached` is the session, for the first time round. It ends well once the reader has ended, and its last answers
    /// have been handled.
    pub async fn run(
        &mut self,
        mut attached: (Inbox, Receipts<'a>),
        answers: &mut mpsc::Receiver<Answer>,
    ) -> Result<(), Failure> {
        let mut backoff = Backoff::default();
        loop {
            let failure = self.forward(attached, answers).await?;
            if answers.is_closed() {
                return failure.map_or(Ok(()), Err);
            }
            if let Some(failure) = failure {
                self.caution.narrow();
                backoff.wait(failure, &self.link.local.status).await;
            }
            self.next = None;
            attached = self.link.local.attach(2 * MAX_WINDOW).await?;
        }
    }

    /// The far broker has closed the connection, perhaps because of a message.
    pub fn blame(self, code: Option<ReasonCode>) {
        let in_flight = Vec::from_iter(self.in_flight.values().map(|(message, _)| message));
        self.caution.handle_close(&in_flight, self.next.as_ref(), code);
    }

    /// It ends well when the session must start again, and gives the failure that is the reason for that, if any.
    async fn forward(
        &mut self,
        (mut inbox, mut receipts): (Inbox, Receipts<'_>),
        answers: &mut mpsc::Receiver<Answer>,
    ) -> Result<Option<Failure>, Failure> {
        loop {
            while let Ok(answer) = answers.try_recv() {
                self.handle_answer(answer, &mut receipts).await?;
            }
            if answers.is_closed() {
                receipts.flush().await?;
                return Ok(receipts.check_held().err());
            }
            while self.has_room() && receipts.may_try_more() {
                let Some(message) =
                    self.next.take().map_or_else(|| inbox.try_next(), |next| Ok(Some(next)))?
                else {
                    break;
                };
                self.next = self.send(message, &mut receipts).await?;
                if self.next.is_some() {
                    break;
                }
            }
            receipts.flush().await?;
            if let Some(stall) = self.stall.take_if(|_| self.in_flight.is_empty()) {
                return Ok(Some(stall.why.into()));
            }
            if self.in_flight.is_empty() && receipts.can_release_held() {
                return Ok(None);
            }
            tokio::select! {
                biased;
                answer = answers.recv() => if let Some(answer) = answer {
                    self.handle_answer(answer, &mut receipts).await?;
                },
                message = inbox.next(), if self.next.is_none() => self.next = Some(message?),
                () = self.link.output.has_shrunk(), if self.link.output.is_congested() => {}
                () = tokio::time::sleep(IDLE_TIME), if self.in_flight.is_empty() && receipts.holds_any() => {
                    return Ok(receipts.check_held().err());
                }
                () = tokio::time::sleep(ANSWER_TIMEOUT), if !self.in_flight.is_empty() && !self.link.output.is_congested() => {
                    return Err("the far broker has not acknowledged a message within 60 s".into());
                }
            }
        }
    }

    fn has_room(&self) -> bool {
        self.stall.is_none()
            && self.in_flight.len() < self.caution.window().min(self.link.window()).into()
            && self.charge.bytes() < WINDOW_BYTES
            && !self.link.output.is_congested()
    }

    /// Gives the message back if it must wait for a packet id.
    async fn send(
        &mut self,
        message: Message,
        receipts: &mut Receipts<'_>,
    ) -> Result<Option<Message>, Failure> {
        let Link { bridge, terms, .. } = self.link;
        if self.link.is_own_publish(&message) {
            receipts.skipped(&message);
            return Ok(None);
        }
        let (topic, qos) = match self.destination(&message) {
            Ok(found) => found,
            Err(why) => return receipts.dead_letter(&message, &why).await.map(|()| None),
        };
        let packet_id = match qos {
            QoS::AtMostOnce => 0,
            _ => match self.free_ids[qos as usize - 1].pop_front() {
                Some(packet_id) => packet_id,
                None => return Ok(Some(message)),
            },
        };
        self.link.output.add(&Packet::Publish(Publish {
            dup: false,
            qos,
            retain: message.retain && terms.retain_available,
            topic: topic.as_bytes(),
            packet_id,
            properties: message.properties.properties(),
            payload: &message.payload,
        }));
        if !terms.has_no_local && bridge.map_inbound(&topic).is_some() {
            self.link.echoes.lock().expect(&topic, &message.payload);
        }
        if qos.needs_ack() {
            self.charge.grow(message.size());
            let awaited = if qos == QoS::AtLeastOnce { PacketType::PubAck } else { PacketType::PubRec };
            self.in_flight.insert(packet_id, (message, awaited));
        } else {
            receipts.delivered(&message);
        }
        Ok(None)
    }

    /// Its topic and QoS at the far broker, or why it can never be sent.
    fn destination(&mut self, message: &Message) -> Result<(String, QoS), String> {
        let Link { bridge, terms, .. } = self.link;
        if let Some(why) = self.caution.take_verdict(message) {
            return Err(why);
        }
        let (topic, route_qos) =
            bridge.map_outbound(&message.topic).ok_or("no route matches its topic any more")?;
        topic::check_name(&topic)
            .map_err(|error| format!("its topic at the far broker is not valid: {error}"))?;
        // One that has been queued is not given up before the far broker has it.
        let least = if message.packet_id == 0 { QoS::AtMostOnce } else { QoS::AtLeastOnce };
        let qos = message.qos.min(route_qos).max(least).min(terms.max_qos);

        let properties =
            if terms.version == Version::V5 { message.properties.properties().as_bytes() } else { &[] };
        let head = PublishHead {
            version: terms.version,
            dup: false,
            qos,
            retain: false,
            topic: topic.as_bytes(),
            packet_id: 1,
            own_properties: Properties::NONE,
            shared_properties_len: properties.len(),
            payload_len: message.payload.len(),
        };
        let (size, limit) = (head.packet_len(), terms.max_packet_size.min(bridge.max_packet_size));
        if size > limit as usize {
            return Err(format!("its packet has {size} bytes, and the far broker takes {limit}"));
        }
        Ok((topic, qos))
    }

    async fn handle_answer(&mut self, answer: Answer, receipts: &mut Receipts<'_>) -> Result<(), Failure> {
        let Answer { kind, packet_id, code, reason } = answer;
        let Some((_, awaited)) = self.in_flight.get_mut(&packet_id).filter(|(_, awaited)| *awaited == kind)
        else {
            return Ok(());
        };
        // Some brokers pass a message on only at PUBREL, so it is not delivered before PUBCOMP.
        if kind == PacketType::PubRec && !code.is_failure() {
            *awaited = PacketType::PubComp;
            self.link.output.add_ack(PacketType::PubRel, packet_id);
            return Ok(());
        }
        let (message, _) = self.in_flight.remove(&packet_id).expect("it has just been found");
        self.free_ids[usize::from(packet_id <= QOS2_IDS)].push_back(packet_id);
        self.charge.shrink(message.size());
        let why = || format!("the far broker has answered {code} {reason}");
        if !code.is_failure() || kind == PacketType::PubComp {
            // After a refusal on its topic, it is sent again, so that the newest message is also the last.
            if !self.stall.as_ref().is_some_and(|stall| stall.topics.contains(&message.topic)) {
                receipts.delivered(&message);
            }
            if self.stall.is_none() && self.caution.handle_accepted(&message) {
                self.link.local.status.set_connected();
            }
        } else if is_final(code) {
            receipts.dead_letter(&message, &why()).await?;
        } else {
            self.stall
                .get_or_insert_with(|| Stall { why: why(), topics: HashSet::new() })
                .topics
                .insert(message.topic);
        }
        Ok(())
    }
}

/// Whether sending the same message again would be of no use.
fn is_final(code: ReasonCode) -> bool {
    [
        ReasonCode::IMPLEMENTATION_SPECIFIC,
        ReasonCode::NOT_AUTHORIZED,
        ReasonCode::TOPIC_NAME_INVALID,
        ReasonCode::PACKET_TOO_LARGE,
        ReasonCode::PAYLOAD_FORMAT_INVALID,
    ]
    .contains(&code)
}

//! Reading the far broker's packets, and handing each to the direction that it belongs to.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::{Semaphore, mpsc};
use weirmq_codec::{Ack, Packet, PacketType, Property, Publish, ReasonCode, SubAck};

use super::Link;
use super::inbound::Arrival;
use super::outbound::Answer;
use crate::message::Message;
use crate::packets::{decode, frame};
use crate::status::Failure;

/// Reading stops while this many bytes wait to be published here.
const WAITING_BYTES: usize = 4 << 20;

/// How the far broker has ended the connection.
pub(super) struct Ending {
    pub failure: Failure,
    /// Of its DISCONNECT.
    pub code: Option<ReasonCode>,
}

pub(super) struct Reader<'a> {
    pub link: &'a Link<'a>,
    pub answers: mpsc::Sender<Answer>,
    pub arrivals: mpsc::UnboundedSender<Arrival>,
}

impl Reader<'_> {
    pub async fn run(self, mut packets: impl Stream<Item = std::io::Result<Bytes>> + Unpin) -> Ending {
        let room = Arc::new(Semaphore::new(WAITING_BYTES));
        let broken = |why: String| Ending { failure: why.into(), code: None };
        loop {
            let handled = match packets.next().await {
                Some(Ok(packet)) => self.handle(&packet, &room).await,
                Some(Err(error)) => return broken(format!("the connection has failed: {error}")),
                None => return broken("the far broker has closed the connection".into()),
            };
            match handled {
                Ok(None) => {}
                Ok(Some(ending)) => return ending,
                Err(failure) => {
                    return broken(format!("the far broker has broken the protocol: {}", failure.why));
                }
            }
        }
    }

    async fn handle(&self, packet: &Bytes, room: &Arc<Semaphore>) -> Result<Option<Ending>, Failure> {
        let Link { terms, output, .. } = self.link;
        if let kind @ (PacketType::PubAck | PacketType::PubRec | PacketType::PubComp) =
            frame(packet).packet_type()
        {
            // The receiver lasts for as long as this does.
            let _ = self.answers.send(self.read_answer(kind, packet)?).await;
            return Ok(None);
        }
        let (decoded, defect) = match decode(packet, terms.version) {
            // The far broker would send it again on every new connection.
            Err(defect) if frame(packet).packet_type() == PacketType::Publish => {
                (Packet::Publish(Publish::decode_unchecked(frame(packet), terms.version)?), Some(defect))
            }
            decoded => (decoded?, None),
        };
        match decoded {
            Packet::Publish(publish) if publish.properties.get(Property::TopicAlias).is_some() => {
                return Err("it has sent a Topic Alias".into());
            }
            Packet::Publish(publish) => {
                let local = self.link.local;
                let mut message = Message::new(&publish, packet, local.id.0, &local.client_id);
                // This decides how it is acknowledged, whatever its properties claim.
                message.qos = publish.qos;
                let bytes = (size_of::<Message>() + packet.len()).min(WAITING_BYTES);
                let permit = Arc::clone(room).acquire_many_owned(bytes as u32).await?;
                let _ = self.arrivals.send(Arrival { message, defect, permit });
            }
            Packet::Ack(Ack { packet_id, .. }) => output.add_ack(PacketType::PubComp, packet_id),
            Packet::SubAck(suback @ SubAck { kind: PacketType::SubAck, .. }) => self.handle_suback(&suback),
            Packet::SubAck(_) | Packet::PingResp => {}
            Packet::Disconnect(status) => {
                let reason = status.properties.text(Property::ReasonString).unwrap_or_default();
                let failure = format!("the far broker has disconnected with {} {reason}", status.code).into();
                return Ok(Some(Ending { failure, code: Some(status.code) }));
            }
            other => return Err(format!("it has sent {}", other.packet_type()).into()),
        }
        if output.is_overfull(self.link.max_packet_bytes) {
            return Err("it sends, and does not read".into());
        }
        Ok(None)
    }

    /// It takes any reason code, because Mosquitto answers 0x95, which the specification does not allow there.
    fn read_answer(&self, kind: PacketType, packet: &[u8]) -> Result<Answer, Failure> {
        let (packet_id, rest) =
            frame(packet).body().split_first_chunk().ok_or("an acknowledgement has no packet id")?;
        let code = ReasonCode(rest.first().copied().unwrap_or(0));
        let reason = match code.is_failure().then(|| decode(packet, self.link.terms.version)) {
            Some(Ok(Packet::Ack(ack))) => ack.status.properties.text(Property::ReasonString),
            _ => None,
        };
        Ok(Answer {
            kind,
            packet_id: u16::from_be_bytes(*packet_id),
            code,
            reason: reason.unwrap_or_default().into(),
        })
    }

    fn handle_suback(&self, suback: &SubAck) {
        let Link { bridge, local, .. } = self.link;
        let refused = bridge.inbound.filters().zip(&suback.codes).filter(|(_, code)| code.is_failure());
        let refused = refused.map(|((filter, _), code)| format!("{filter:?} ({code})"));
        local.status.set_refused_filters(refused.reduce(|all, one| format!("{all}, {one}")));
        local.status.set_connected();
    }
}

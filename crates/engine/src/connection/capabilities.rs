//! How to word an answer for one client.

use weirmq_codec::{
    ConnAck, MAX_PACKET_BYTES, Packet, Properties, Property, PropertyList, ReasonCode, Status, Version,
};

use crate::DisconnectReason;

/// What a client said in CONNECT about the packets that it can take.
#[derive(Clone, Copy, Debug)]
pub struct ClientCapabilities {
    pub version: Version,
    pub(crate) max_packet_size: u32,
    pub(crate) wants_reasons: bool,
}

impl ClientCapabilities {
    pub(crate) fn new(version: Version, connect: Properties) -> Self {
        let stated = connect.number(Property::MaximumPacketSize).unwrap_or(u32::MAX);
        Self {
            version,
            max_packet_size: stated.min(MAX_PACKET_BYTES as u32),
            wants_reasons: connect.number(Property::RequestProblemInformation) != Some(0),
        }
    }

    /// The CONNACK that refuses a connection. It is empty where the version has no fitting code.
    pub fn refuse(self, refusal: &Refusal) -> Vec<u8> {
        let (mut out, code) = (Vec::new(), refusal.code);
        if self.version == Version::V5 || code.return_code().is_some() {
            self.explain(&mut out, &refusal.reason, |properties| {
                Packet::ConnAck(ConnAck { session_present: false, code, properties })
            });
        }
        out
    }

    /// The DISCONNECT for a connection that ends outside its shard. It is empty before MQTT 5.0.
    pub fn farewell(self, cause: DisconnectReason) -> Vec<u8> {
        let (mut out, Refusal { code, reason }) = (Vec::new(), cause.into());
        self.disconnect(&mut out, code, &reason);
        out
    }

    pub(crate) fn disconnect(self, out: &mut Vec<u8>, code: ReasonCode, reason: &str) {
        if self.version == Version::V5 {
            self.explain(out, reason, |properties| Packet::Disconnect(Status { code, properties }));
        }
    }

    /// Appends a packet with `reason` as its reason string, or without if the client has declined
    /// those or has no room for it. Returns `false` if even the bare packet is too large.
    pub(crate) fn explain(
        self,
        out: &mut Vec<u8>,
        reason: &str,
        packet: impl Fn(Properties) -> Packet,
    ) -> bool {
        if self.wants_reasons && !reason.is_empty() {
            let mut list = PropertyList::default();
            if self.append(out, &packet(list.push(Property::ReasonString, reason).properties())) {
                return true;
            }
        }
        self.append(out, &packet(Properties::NONE))
    }

    /// Appends a packet if it is within the client's Maximum Packet Size.
    pub(crate) fn append(self, out: &mut Vec<u8>, packet: &Packet) -> bool {
        let start = out.len();
        packet.encode(self.version, out);
        let fits = out.len() - start <= self.max_packet_size as usize;
        if !fits {
            out.truncate(start);
        }
        fits
    }
}

/// Why a connection, publish or subscription is turned down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: ReasonCode,
    /// The reason string. Any text of a client's in it has been cut short and escaped.
    pub reason: String,
}

impl Refusal {
    pub fn new(code: ReasonCode, reason: impl ToString) -> Self {
        Self { code, reason: reason.to_string() }
    }

    pub(crate) fn denied(action: &str) -> Self {
        Self::new(
            ReasonCode::NOT_AUTHORIZED,
            format_args!("the credential's access rules do not allow {action}"),
        )
    }

    pub(crate) fn reserved_topic() -> Self {
        Self::new(ReasonCode::NOT_AUTHORIZED, "topics that start with $ are reserved for the server")
    }
}

impl From<DisconnectReason> for Refusal {
    fn from(cause: DisconnectReason) -> Self {
        Self::new(cause.reason_code().unwrap_or(ReasonCode::UNSPECIFIED_ERROR), cause)
    }
}

//! Encodes the server's packets in a form that one client can take.

use weirmq_codec::{
    ConnAck, MAX_PACKET_BYTES, Packet, Properties, Property, PropertyList, ReasonCode, Status, Version,
};

use crate::types::{DisconnectReason, Refusal};

/// What a client said in CONNECT about the packets that it can take.
#[derive(Clone, Copy, Debug)]
pub struct ClientCapabilities {
    pub version: Version,
    pub(crate) max_packet_size: u32,
    /// Request Problem Information.
    wants_reason_strings: bool,
}

impl ClientCapabilities {
    pub(super) fn new(version: Version, connect: Properties) -> Self {
        let stated = connect.number(Property::MaximumPacketSize).unwrap_or(u32::MAX);
        Self {
            version,
            max_packet_size: stated.min(MAX_PACKET_BYTES as u32),
            wants_reason_strings: connect.number(Property::RequestProblemInformation) != Some(0),
        }
    }

    /// The CONNACK that refuses a connection. It is empty where the version has no fitting code.
    pub fn encode_refusal(self, refusal: &Refusal) -> Vec<u8> {
        let mut out = Vec::new();
        let code = refusal.code();
        if self.version == Version::V5 || code.return_code().is_some() {
            self.append_with_reason(&mut out, &refusal.to_string(), |properties| {
                Packet::ConnAck(ConnAck { session_present: false, code, properties })
            });
        }
        out
    }

    /// The DISCONNECT for a connection that ends outside its shard. It is empty before MQTT 5.0.
    pub fn encode_disconnect(self, reason: DisconnectReason) -> Vec<u8> {
        let mut out = Vec::new();
        let code = reason.reason_code().unwrap_or(ReasonCode::UNSPECIFIED_ERROR);
        self.append_disconnect(&mut out, code, &reason.to_string());
        out
    }

    pub(super) fn append_disconnect(self, out: &mut Vec<u8>, code: ReasonCode, reason: &str) {
        if self.version == Version::V5 {
            self.append_with_reason(out, reason, |properties| {
                Packet::Disconnect(Status { code, properties })
            });
        }
    }

    /// Appends a packet with `reason` as its reason string, or without if the client has declined
    /// those or has no room for it. Returns `false` if even the bare packet is too large.
    pub(crate) fn append_with_reason(
        self,
        out: &mut Vec<u8>,
        reason: &str,
        packet: impl Fn(Properties) -> Packet,
    ) -> bool {
        if self.wants_reason_strings && !reason.is_empty() {
            let mut list = PropertyList::default();
            if self.append(out, &packet(list.push(Property::ReasonString, reason).properties())) {
                return true;
            }
        }
        self.append(out, &packet(Properties::NONE))
    }

    /// Appends a packet. Returns `false`, and appends nothing, if it is over the client's Maximum Packet Size.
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

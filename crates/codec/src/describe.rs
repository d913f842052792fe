//! Packets in words, for verbose output and traces.

use crate::{Packet, PacketType, Properties, ReasonCode, RetainHandling, Value};

/// How much of a packet's properties a description gives.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    All,
    /// Without binary values and the values of user properties, where applications put secrets.
    Redacted,
}

/// One line that describes all of a packet except its payload and password.
pub fn describe(packet: &Packet, detail: Detail) -> String {
    let (details, properties) = match packet {
        Packet::Connect(connect) => {
            let start = if connect.clean_start { "clean start" } else { "resuming" };
            let version = connect.version;
            let id = connect.client_id;
            let keep_alive = connect.keep_alive;
            (
                format!(" MQTT {version}, client id {id:?}, {start}, keep alive {keep_alive} s"),
                connect.properties,
            )
        }
        Packet::ConnAck(connack) => {
            let session = if connack.session_present { "session present" } else { "no earlier session" };
            (format!(" {}, {session}", connack.code), connack.properties)
        }
        Packet::Publish(publish) => {
            let topic = String::from_utf8_lossy(publish.topic);
            let qos = publish.qos as u8;
            let size = publish.payload.len();
            let id = if qos > 0 { format!(" #{}", publish.packet_id) } else { String::new() };
            let flags = [(publish.retain, ", retain"), (publish.dup, ", dup")]
                .map(|(set, name)| if set { name } else { "" });
            (format!("{id} {topic:?}, QoS {qos}{}, {size} bytes", flags.concat()), publish.properties)
        }
        Packet::Ack(ack) => (format!(" #{} {}", ack.packet_id, ack.status.code), ack.status.properties),
        Packet::Subscribe(subscribe) => {
            let filters: Vec<_> = subscribe
                .filters
                .iter()
                .map(|(filter, options)| {
                    let flags = [
                        (options.no_local, " No Local"),
                        (options.retain_as_published, " Retain As Published"),
                        (options.retain_handling == RetainHandling::IfNew, " Retain Handling 1"),
                        (options.retain_handling == RetainHandling::Never, " Retain Handling 2"),
                    ];
                    format!(
                        "{filter:?} QoS {}{}",
                        options.qos as u8,
                        flags.map(|(set, name)| if set { name } else { "" }).concat()
                    )
                })
                .collect();
            (format!(" #{} {}", subscribe.packet_id, filters.join(", ")), subscribe.properties)
        }
        Packet::Unsubscribe(unsubscribe) => {
            (format!(" #{} {:?}", unsubscribe.packet_id, unsubscribe.filters), unsubscribe.properties)
        }
        Packet::SubAck(ack) => {
            let name = |code: &ReasonCode| match (ack.kind, *code) {
                (PacketType::SubAck, ReasonCode::SUCCESS) => "0x00 Granted QoS 0".into(),
                _ => code.to_string(),
            };
            (
                format!(" #{} {}", ack.packet_id, ack.codes.iter().map(name).collect::<Vec<_>>().join(", ")),
                ack.properties,
            )
        }
        Packet::Disconnect(status) | Packet::Auth(status) => (format!(" {}", status.code), status.properties),
        Packet::PingReq | Packet::PingResp => (String::new(), Properties::NONE),
    };
    let properties = properties.iter().map(|(property, value)| match value {
        Value::Number(number) => format!("; {property}: {number}"),
        Value::Text(text) => format!("; {property}: {text:?}"),
        Value::Binary(bytes) if detail == Detail::Redacted => format!("; {property}: {} bytes", bytes.len()),
        Value::Pair(name, _) if detail == Detail::Redacted => format!("; {property}: {name:?}"),
        Value::Binary(bytes) => format!("; {property}: \"{}\"", bytes.escape_ascii()),
        Value::Pair(name, text) => format!("; {property}: {name:?} = {text:?}"),
    });
    format!("{}{details}{}", packet.packet_type(), properties.collect::<String>())
}

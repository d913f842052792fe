//! Seeded property tests: packets survive a round trip, and no bytes cause a panic.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weirmq_codec::*;

fn config() -> Config {
    Config { cases: 2000, rng_seed: RngSeed::Fixed(1883), failure_persistence: None, ..Config::default() }
}

/// Raw material from which a legal packet of any type is built.
#[derive(Clone, Debug)]
struct Parts {
    version: Version,
    kind: PacketType,
    bits: u32,
    number: u32,
    id: u16,
    text: String,
    topic: String,
    bytes: Vec<u8>,
}

fn parts() -> impl Strategy<Value = Parts> {
    let version = prop::sample::select(vec![Version::V3_1, Version::V3_1_1, Version::V5]);
    let bytes = prop::collection::vec(any::<u8>(), 0..300);
    (version, 1u8..15, any::<u32>(), any::<u32>(), 1u16.., "[^\0]{0,40}", "[^\0+#]{1,40}", bytes).prop_map(
        |(version, kind, bits, number, id, text, topic, bytes)| {
            let kind = PacketType::of(kind << 4);
            Parts { version, kind, bits, number, id, text, topic, bytes }
        },
    )
}

impl Parts {
    fn bit(&self, index: u32) -> bool {
        self.bits >> index & 1 == 1
    }

    fn properties(&self, allowed: impl Fn(Property) -> bool) -> PropertyList {
        let chosen = Property::ALL.iter().zip(0..).filter(|&(&property, index)| {
            let wanted = self.bit(index) || property == Property::AuthenticationMethod;
            self.version == Version::V5 && allowed(property) && wanted
        });
        let value = |property: Property| match property.kind() {
            Kind::Text => Value::Text(&self.topic),
            Kind::Binary => Value::Binary(&self.bytes),
            Kind::Pair => Value::Pair(&self.text, &self.topic),
            _ => Value::Number(self.number.clamp(*property.range().start(), *property.range().end())),
        };
        chosen.map(|(&property, _)| (property, value(property))).collect()
    }

    fn code(&self) -> ReasonCode {
        let codes: Vec<_> = (0..=255).map(ReasonCode).filter(|code| code.is_allowed_in(self.kind)).collect();
        let usable = self.version == Version::V5 && !codes.is_empty();
        if usable { codes[self.number as usize % codes.len()] } else { ReasonCode::SUCCESS }
    }

    fn with_packet<T>(&self, then: impl FnOnce(Packet) -> T) -> T {
        let list = self.properties(|property| property.belongs_to(self.kind));
        let will_list = self.properties(Property::belongs_to_will);
        let kind = self.kind;
        let packet_id = self.id;
        let properties = list.properties();
        let code = self.code();
        let qos = QoS::new((self.number % 3) as u8).unwrap();
        let v5 = self.version == Version::V5;
        let retain = self.bit(28);
        let payload = &self.bytes[..];
        let topic = &self.topic[..];
        then(match kind {
            PacketType::Connect => Packet::Connect(Box::new(Connect {
                bridge: !v5 && self.bit(27),
                clean_start: self.bit(29),
                keep_alive: self.id,
                properties,
                will: self.bit(30).then_some(Will {
                    qos,
                    retain,
                    properties: will_list.properties(),
                    topic,
                    payload,
                }),
                username: self.bit(31).then_some(topic),
                password: (self.bit(31) && retain).then_some(payload),
                ..Connect::new(self.version, &self.text)
            })),
            PacketType::ConnAck => Packet::ConnAck(ConnAck {
                session_present: v5 && retain && code == ReasonCode::SUCCESS,
                code,
                properties,
            }),
            PacketType::Publish => Packet::Publish(Publish {
                dup: qos.needs_ack() && self.bit(29),
                qos,
                retain,
                topic: topic.as_bytes(),
                packet_id: if qos.needs_ack() { packet_id } else { 0 },
                properties,
                payload,
            }),
            PacketType::Subscribe => {
                let options = SubscriptionOptions { no_local: v5 && retain, ..qos.into() };
                Packet::Subscribe(Subscribe { packet_id, properties, filters: vec![(topic, options); 2] })
            }
            PacketType::Unsubscribe => {
                Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters: vec![topic, &self.text] })
            }
            PacketType::SubAck | PacketType::UnsubAck => {
                let codes = vec![code; if v5 || kind == PacketType::SubAck { 3 } else { 0 }];
                Packet::SubAck(SubAck { kind, packet_id, properties, codes })
            }
            PacketType::PingReq => Packet::PingReq,
            PacketType::PingResp => Packet::PingResp,
            PacketType::Disconnect => Packet::Disconnect(Status { code, properties }),
            _ => Packet::Ack(Ack { kind, packet_id, status: Status { code, properties } }),
        })
    }

    fn encoded(&self) -> Vec<u8> {
        self.with_packet(|packet| packet.to_bytes(self.version))
    }
}

fn decode(bytes: &[u8], version: Version) -> Result<Option<Packet<'_>>, DecodeError> {
    Frame::split(bytes, MAX_PACKET_BYTES)?.map(|frame| Packet::decode(frame, version)).transpose()
}

proptest! {
    #![proptest_config(config())]

    /// 5.0 [MQTT-2.2.2-1] [MQTT-2.2.1-2]
    /// 3.1.1 [MQTT-2.3.1-5]
    #[test]
    fn packets_survive_a_round_trip(parts in parts()) {
        let bytes = parts.encoded();
        parts.with_packet(|packet| assert_eq!(decode(&bytes, parts.version), Ok(Some(packet))));
    }

    #[test]
    fn a_prefix_of_a_packet_is_incomplete(parts in parts()) {
        let bytes = parts.encoded();
        for end in 0..bytes.len() {
            assert_eq!(decode(&bytes[..end], parts.version), Ok(None));
        }
    }

    /// Inner lengths must fit the outer one, wherever the body is cut.
    #[test]
    fn a_body_cut_short_never_decodes_as_the_original(parts in parts()) {
        let bytes = parts.encoded();
        let body = &bytes[2 + bytes[1..].iter().take_while(|byte| **byte >= 0x80).count()..];
        let whole = decode(&bytes, parts.version);
        for end in 0..body.len().min(128) {
            let cut = [&[bytes[0], end as u8], &body[..end]].concat();
            assert_ne!(decode(&cut, parts.version), whole);
        }
    }

    #[test]
    fn a_damaged_packet_is_refused_or_encodes_to_itself(parts in parts(), at: usize, byte: u8) {
        let mut bytes = parts.encoded();
        let at = at % bytes.len().min(64);
        bytes[at] = byte;
        if let Ok(Some(packet)) = decode(&bytes, parts.version) {
            let again = packet.to_bytes(parts.version);
            assert_eq!(decode(&again, parts.version), Ok(Some(packet)));
        }
    }

    #[test]
    fn the_short_topic_check_agrees_with_the_full_one(name in "[a+#/ \0\n\x7f~é$]{1,6}|/{120,135}") {
        let publish = Publish { topic: name.as_bytes(), ..Publish::default() };
        let bytes = Packet::Publish(publish).to_bytes(Version::V5);
        assert_eq!(Publish::decode_from_client(Frame::split(&bytes, usize::MAX).unwrap().unwrap(), Version::V5).is_ok(), topic::check_name(&name).is_ok());
    }
}

#[test]
fn a_refusal_never_reports_a_session() {
    for version in [Version::V3_1_1, Version::V5] {
        let Ok(Some(Packet::ConnAck(connack))) = decode(&[0x20, 2, 1, 1], version) else { panic!() };
        assert_eq!(
            (connack.session_present, connack.code),
            (false, ReasonCode::UNSUPPORTED_PROTOCOL_VERSION)
        );
    }
}

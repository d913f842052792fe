//! No bytes make the decoder panic, and whatever it accepts encodes to the same packet.

#![no_main]

use weirmq_codec::topic::Filter;
use weirmq_codec::{Connect, Frame, MAX_PACKET_BYTES, Packet, Version};

fn decode(bytes: &[u8], version: Version) -> Option<Packet<'_>> {
    Packet::decode(Frame::split(bytes, MAX_PACKET_BYTES).ok()??, version).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Connect::peek_version(bytes);
    for version in [Version::V3_1, Version::V3_1_1, Version::V5] {
        let Some(packet) = decode(bytes, version) else { continue };
        assert_eq!(decode(&packet.to_bytes(version), version).as_ref(), Some(&packet));
        if let Packet::Subscribe(subscribe) = packet {
            for filter in subscribe.filters.iter().filter_map(|(text, _)| Filter::parse(text).ok()) {
                assert!(filter.matches(filter.pattern().replace(['+', '#'], "x").as_bytes()));
            }
        }
    }
});

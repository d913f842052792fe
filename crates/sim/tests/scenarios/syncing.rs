//! What waits for the disk, and what does not.

use crate::prelude::*;

fn freeze_disk(sim: &Sim, is_frozen: bool) {
    sim.server().is_store_frozen = is_frozen;
    sim.server().run_until_idle();
}

/// Asserts that `action` gets no answer while the disk is frozen, and a packet of this type afterwards.
#[track_caller]
fn expect_after_sync(
    sim: &Sim,
    client: &Client,
    kind: weirmq_codec::PacketType,
    action: impl FnOnce(),
) -> Received {
    freeze_disk(sim, true);
    action();
    client.expect_nothing();
    freeze_disk(sim, false);
    client.expect(kind)
}

#[test]
fn each_answer_that_changes_stored_state_waits_for_the_disk() {
    on_both(|sim| {
        let reader = sim.connect(request("reader").persistent());
        let writer = sim.connect(request("writer").persistent());
        expect_after_sync(sim, &reader, SubAck, || {
            reader.send_subscribe(&[("t", 2)], None);
        });
        expect_after_sync(sim, &writer, PubAck, || writer.send_publish(&msg("t", "m").qos(1), 1));
        reader.receives_one("m");
        expect_after_sync(sim, &writer, PubAck, || writer.send_publish(&msg("kept", "m").qos(1).retain(), 2));
        let received =
            expect_after_sync(sim, &reader, Publish, || writer.send_publish(&msg("t", "m").qos(2), 3));
        writer.expect_id(PubRec, 3);
        expect_after_sync(sim, &writer, PubComp, || writer.reply(PubRel, 3, 0));
        expect_after_sync(sim, &reader, PubRel, || reader.reply(PubRec, received.id, 0));
        let properties = weirmq_codec::Properties::NONE;
        let unsubscribe = weirmq_codec::Unsubscribe { packet_id: 9, properties, filters: vec!["t"] };
        expect_after_sync(sim, &reader, UnsubAck, || reader.send(&Packet::Unsubscribe(unsubscribe)));
        let clean = sim.socket();
        expect_after_sync(sim, &clean, ConnAck, || {
            clean.send_bytes(&request("reader").to_bytes(sim.version))
        });
    });
}

#[test]
fn traffic_that_touches_nothing_persistent_never_waits() {
    on_both(|sim| {
        sim.offline_session("away", "stored", 1);
        freeze_disk(sim, true);
        let reader = sim.connect(request("reader").will(msg("wills", "gone"))).subscribed("t", 2);
        sim.send("stored", 0, &["dropped"]);
        sim.send("t", 1, &["m1"]);
        sim.send("t", 2, &["m2"]);
        reader.receives(&["m1", "m2"]);
    });
}

#[test]
fn acknowledgements_keep_their_order_behind_a_sync_while_messages_pass() {
    on_both(|sim| {
        sim.offline_session("away", "stored", 1);
        let client = sim.subscriber("echo", 1);
        freeze_disk(sim, true);
        client.send_publish(&msg("stored", "m1").qos(1), 1);
        client.send_publish(&msg("echo", "m2").qos(1), 2);
        client.receives(&["m2"]);
        client.ping();
        client.expect_nothing();
        freeze_disk(sim, false);
        assert_eq!(client.packets().iter().map(|received| received.id).collect::<Vec<_>>(), [1, 2]);
    });
}

#[test]
fn a_slow_disk_pauses_publishers_and_loses_nothing() {
    on_both(|sim| {
        sim.offline_session("away", "t", 1);
        let writer = sim.connect(request("writer").keep_alive(1));
        let payload = "x".repeat(20_000);
        freeze_disk(sim, true);
        for id in 1..=600 {
            writer.send_publish(&msg("t", &payload).qos(1), id);
        }
        assert!(sim.server().network.unread(writer.socket) > 6 << 20);
        sim.advance(10.0);
        freeze_disk(sim, false);
        assert_eq!(writer.packets().len(), 600);
        assert_eq!(sim.resume(request("away")).drain().len(), 600);
    });
}

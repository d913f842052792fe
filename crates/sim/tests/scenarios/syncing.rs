//! What waits for the disk, and what does not.

use crate::prelude::*;

fn freeze_disk(sim: &Sim, is_frozen: bool) {
    sim.world().is_store_frozen = is_frozen;
    sim.world().settle();
}

/// Nothing answers `action` until the disk has moved, and then a packet of this type does.
#[track_caller]
fn waits(sim: &Sim, client: &Client, kind: weirmq_codec::PacketType, action: impl FnOnce()) -> Got {
    freeze_disk(sim, true);
    action();
    client.is_silent();
    freeze_disk(sim, false);
    client.expect(kind)
}

#[test]
fn each_answer_that_changes_stored_state_waits_for_the_disk() {
    on_both(|sim| {
        let (reader, writer) =
            (sim.connect(hello("reader").lasting()), sim.connect(hello("writer").lasting()));
        waits(sim, &reader, SubAck, || _ = reader.send_subscribe(&[("t", 2)], None));
        waits(sim, &writer, PubAck, || writer.send_publish(&msg("t", "m").qos(1), 1));
        reader.receives_one("m");
        waits(sim, &writer, PubAck, || writer.send_publish(&msg("kept", "m").qos(1).retain(), 2));
        let got = waits(sim, &reader, Publish, || writer.send_publish(&msg("t", "m").qos(2), 3));
        writer.expect_id(PubRec, 3);
        waits(sim, &writer, PubComp, || writer.reply(PubRel, 3, 0));
        waits(sim, &reader, PubRel, || reader.reply(PubRec, got.id, 0));
        let properties = weirmq_codec::Properties::NONE;
        let unsubscribe = weirmq_codec::Unsubscribe { packet_id: 9, properties, filters: vec!["t"] };
        waits(sim, &reader, UnsubAck, || reader.send(&Packet::Unsubscribe(unsubscribe)));
        let clean = sim.socket();
        waits(sim, &clean, ConnAck, || clean.send_bytes(&hello("reader").to_bytes(sim.version)));
    });
}

#[test]
fn traffic_that_touches_nothing_lasting_never_waits() {
    on_both(|sim| {
        sim.absentee("away", "lasting", 1);
        freeze_disk(sim, true);
        let reader = sim.connect(hello("reader").will(msg("wills", "gone"))).subscribed("t", 2);
        sim.send("lasting", 0, &["dropped"]);
        sim.send("t", 1, &["m1"]);
        sim.send("t", 2, &["m2"]);
        reader.receives(&["m1", "m2"]);
    });
}

#[test]
fn acknowledgements_keep_their_order_behind_a_sync_while_messages_pass() {
    on_both(|sim| {
        sim.absentee("away", "lasting", 1);
        let client = sim.subscriber("echo", 1);
        freeze_disk(sim, true);
        client.send_publish(&msg("lasting", "m1").qos(1), 1);
        client.send_publish(&msg("echo", "m2").qos(1), 2);
        client.receives(&["m2"]);
        client.ping();
        client.is_silent();
        freeze_disk(sim, false);
        assert_eq!(client.packets().iter().map(|got| got.id).collect::<Vec<_>>(), [1, 2]);
    });
}

#[test]
fn a_slow_disk_pauses_publishers_and_loses_nothing() {
    on_both(|sim| {
        sim.absentee("away", "t", 1);
        let (writer, payload) = (sim.connect(hello("writer").keep_alive(1)), "x".repeat(20_000));
        freeze_disk(sim, true);
        (1..=600).for_each(|id| writer.send_publish(&msg("t", &payload).qos(1), id));
        assert!(sim.world().unread(writer.socket) > 6 << 20);
        sim.advance(10.0);
        freeze_disk(sim, false);
        assert_eq!(writer.packets().len(), 600);
        assert_eq!(sim.resume(hello("away")).drain().len(), 600);
    });
}

//! Receive Maximum in both directions, slow subscribers and paused publishers.

use crate::prelude::*;

/// A subscriber with a window of 1, holding m1 while m2 waits.
fn blocked(sim: &Sim, qos: u8) -> (Client, Received) {
    let client = sim.connect(request("slow").window(1)).subscribed("t", qos);
    sim.send("t", qos, &numbered(2));
    let first = client.receives_unacked(&["m1"]).remove(0);
    (client, first)
}

/// 5.0 [MQTT-3.3.4-9] [MQTT-4.9.0-1] [MQTT-4.9.0-2]
#[test]
fn a_device_that_returns_to_200_messages_gets_five_at_a_time() {
    on_v5(|sim| {
        sim.connect(request("esp").persistent()).subscribed("t", 1).disconnect();
        sim.send("t", 1, &numbered(200));
        let device = sim.connect(request("esp").persistent().window(5));
        let mut unacked = device.receives_unacked(&numbered(5));
        for next in &numbered(200)[5..] {
            device.ack(&unacked.remove(0));
            unacked.extend(device.receives_unacked(&[next]));
        }
    });
}

#[test]
fn a_slot_is_freed_by_puback_pubcomp_or_an_error_pubrec() {
    for (qos, kind, code) in [(1, PubAck, 0), (1, PubAck, 0x97), (2, PubRec, 0x80)] {
        on_v5(|sim| {
            let (client, first) = blocked(sim, qos);
            client.reply(kind, first.id, code);
            client.receives_unacked(&["m2"]);
            client.expect_nothing();
            assert_eq!(sim.dropped(DropReason::Refused), u64::from(code > 0));
        });
    }
    on_v5(|sim| {
        let (client, first) = blocked(sim, 2);
        client.reply(PubRec, first.id, 0);
        client.expect_id(PubRel, first.id);
        client.expect_nothing();
        client.reply(PubComp, first.id, 0);
        client.receives(&["m2"]);
    });
}

#[test]
fn a_stray_acknowledgement_never_widens_the_window() {
    for (qos, wrong_kinds) in [(1, [PubRec, PubComp]), (2, [PubAck, PubComp])] {
        on_v5(|sim| {
            let (client, first) = blocked(sim, qos);
            let unknown = [PubAck, PubRec, PubComp].map(|kind| (kind, first.id + 1));
            for (kind, id) in unknown.into_iter().chain(wrong_kinds.map(|kind| (kind, first.id))) {
                client.send(&Packet::Ack(weirmq_codec::Ack::new(kind, id)));
            }
            client.expect_nothing();
        });
    }
}

/// 5.0 [MQTT-3.3.4-10] [MQTT-4.9.0-3]
#[test]
fn qos_0_and_control_packets_pass_a_full_window() {
    on_v5(|sim| {
        let (client, first) = blocked(sim, 1);
        client.ping();
        sim.send_all([msg("kept", "retained").qos(1).retain()]);
        client.subscribe("kept", 0);
        client.publish(msg("out", "x").qos(2));
        sim.send("t", 0, &["z1", "z2"]);
        client.receives_unacked(&["retained", "z1", "z2"]);
        client.ack(&first);
        client.receives(&["m2"]);
    });
}

#[test]
fn resent_messages_count_against_the_new_window() {
    on_v5(|sim| {
        let client = sim.connect(request("a").persistent()).subscribed("t", 1);
        sim.send("t", 1, &numbered(6));
        client.drop_connection();
        sim.send("t", 1, &["new"]);
        let client = sim.connect(request("a").persistent().window(2));
        let unacked = client.receives_unacked(&["m1", "m2"]);
        for message in &unacked {
            client.ack(message);
        }
        let rest = client.receives(&["m3", "m4", "m5", "m6", "new"]);
        assert_eq!(
            rest.iter().map(|received| received.dup).collect::<Vec<_>>(),
            [true, true, true, true, false]
        );
    });
}

#[test]
fn without_a_receive_maximum_the_window_is_65535() {
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    let subscriber = sim.subscriber("t", 1);
    let publisher = sim.client();
    let burst: Vec<_> = (1..=1000).flat_map(|id| msg("t", "x").qos(1).to_bytes(V5, id)).collect();
    for _ in 0..66 {
        publisher.send_bytes(&burst);
    }
    let unacked = subscriber.unacked();
    assert_eq!(unacked.len(), 65_535);
    subscriber.ack(&unacked[40_000]);
    assert_eq!(subscriber.receives_unacked(&["x"])[0].id, unacked[40_000].id);
}

/// A persistent MQTT 3.1.1 client that comes back to this backlog, whose QoS values repeat.
fn v3_client_with_backlog(sim: &Sim, count: usize, qos_levels: &[u8]) -> Client {
    sim.offline_session("old", "t", 2);
    sim.send_all(
        numbered(count).iter().zip(qos_levels.iter().cycle()).map(|(text, &qos)| msg("t", text).qos(qos)),
    );
    sim.resume(request("old"))
}

/// How many messages it holds in each round, if it acknowledges them all after this many seconds.
fn window_sizes(sim: &Sim, client: &Client, rounds: usize, seconds: f64) -> Vec<usize> {
    let round = |_| {
        let unacked = client.unacked();
        sim.advance(seconds);
        for message in &unacked {
            client.ack(message);
        }
        unacked.len()
    };
    (0..rounds).map(round).collect()
}

#[test]
fn before_mqtt_5_the_window_starts_at_20_and_follows_how_promptly_the_client_acknowledges() {
    run(&[V3_1_1], &Plan::UNLIMITED, |sim| {
        let client = v3_client_with_backlog(sim, 1000, &[1]);
        assert_eq!(window_sizes(sim, &client, 3, 1.0), [20, 20, 20]);
        assert_eq!(window_sizes(sim, &client, 4, 0.01), [20, 40, 80, 160]);
        assert_eq!(window_sizes(sim, &client, 3, 1.0)[2], 20);
        assert_eq!(sim.resume(request("old")).unacked().len(), 20);
    });
}

#[test]
fn the_mqtt_3_window_stays_at_20_while_a_qos_2_exchange_is_open_and_within_max_in_flight() {
    run(&[V3_1_1], &Plan::UNLIMITED, |sim| {
        let client = v3_client_with_backlog(sim, 300, &[1, 2]);
        assert_eq!(window_sizes(sim, &client, 6, 0.01), [20; 6]);
    });
    for (max_in_flight, sizes) in [(5, [5, 5, 5]), (30, [20, 30, 30])] {
        run(&[V3_1_1], &Plan { max_in_flight, ..Plan::UNLIMITED }, |sim| {
            assert_eq!(window_sizes(sim, &v3_client_with_backlog(sim, 200, &[1]), 3, 0.01), sizes);
        });
    }
}

#[test]
fn receive_maximum_0_is_a_protocol_error() {
    on_v5(|sim| sim.try_connect(request("a").window(0)).expect_refused_with(Some(0x82)));
}

#[test]
fn too_many_open_qos_2_exchanges_end_an_mqtt_5_connection() {
    run(&[V5, V3_1_1], &Plan { receive_maximum: 3, ..Plan::UNLIMITED }, |sim| {
        let client = sim.client();
        for id in [1, 2, 3, 3] {
            client.send_publish(&msg("t", "x").qos(2), id);
        }
        client.reply(PubRel, 2, 0);
        client.send_publish(&msg("t", "x").qos(2), 4);
        client.publish(msg("t", "x").qos(0));
        assert_eq!((client.packets().len(), client.is_closed()), (6, false));
        client.send_publish(&msg("t", "x").qos(2), 5);
        if sim.is_v5() {
            client.expect_closed_with(0x93);
        } else {
            client.expect_id(PubRec, 5);
        }
    });
}

#[test]
fn a_subscriber_that_stops_reading_loses_only_qos_0_and_stalls_nobody() {
    on_both(|sim| {
        let stalled = sim.subscriber("t", 1);
        let healthy = sim.subscriber("t", 1);
        let publisher = sim.client();
        stalled.stall(true);
        let payload = "x".repeat(100_000);
        for n in 0..300 {
            publisher.publish(msg("t", &payload).qos(u8::from(n % 3 == 0)));
            assert_eq!(healthy.drain().len(), 1);
        }
        stalled.stall(false);
        let (qos_1, qos_0): (Vec<_>, Vec<_>) =
            stalled.drain().into_iter().partition(|received| received.qos == 1);
        assert_eq!(qos_1.len(), 100);
        assert!((80..100).contains(&qos_0.len()), "{} fit 8 MiB", qos_0.len());
        assert_eq!(sim.dropped(DropReason::SlowConsumer), 200 - qos_0.len() as u64);
    });
}

#[test]
fn a_publisher_is_paused_while_another_worker_is_behind() {
    let sim = Sim::new(V5, 2, Plan::UNLIMITED);
    let [near, far] = [0, 1].map(|worker| sim.server().id_on(worker, "c"));
    let subscriber = sim.connect(request(&far)).subscribed("out", 0);
    let publisher = sim.connect(request(&near).keep_alive(1).window(1)).subscribed("in", 1);
    subscriber.publish(msg("in", "m1").qos(1));
    subscriber.publish(msg("in", "m2").qos(1));
    sim.server().frozen_workers = vec![1];
    let payloads: Vec<_> = (0..6000).map(|n| format!("{n:01000}")).collect();
    let mut unsent = payloads.iter();
    let send_next = |payload| publisher.send_publish(&msg("out", payload).qos(1), publisher.next_id());
    for payload in unsent.by_ref() {
        send_next(payload);
        if publisher.take(PubAck).is_none() {
            break;
        }
    }
    assert!(unsent.len() > 1000, "it was never paused");

    // Its acknowledgements and pings get past the publishes that wait.
    publisher.ping();
    publisher.receives(&["m1", "m2"]);
    for payload in unsent {
        send_next(payload);
    }
    assert!(sim.server().network.unread(publisher.socket) > 1_000_000);
    sim.advance(60.0);
    publisher.expect_nothing();

    sim.server().frozen_workers.clear();
    sim.server().run_until_idle();
    subscriber.receives(&payloads);
}

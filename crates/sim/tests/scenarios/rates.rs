//! A publisher over a rate is slowed, and loses nothing.

use crate::prelude::*;

const BOTH: &[weirmq_codec::Version] = &[V5, V3_1_1];

fn flood(client: &Client, topic: &str, qos: u8, count: usize) {
    for (text, id) in numbered(count).iter().zip(1..) {
        client.send_publish(&msg(topic, text).qos(qos), id);
    }
}

#[test]
fn a_client_gets_a_burst_and_then_its_rate() {
    run(BOTH, &Plan { client_messages_per_second: 10, ..Plan::UNLIMITED }, |sim| {
        for qos in [0, 1] {
            let watcher = sim.subscriber("t", qos);
            let publisher = sim.connect(request(&format!("p{qos}")).keep_alive(1));
            flood(&publisher, "t", qos, 50);
            watcher.receives(&numbered(50)[..10]);
            sim.send("t", qos, &["another client"]);
            watcher.receives(&["another client"]);
            sim.advance(2.05);
            watcher.receives(&numbered(50)[10..30]);
            publisher.ping();
            sim.advance(2.0);
            watcher.receives(&numbered(50)[30..]);
            assert_eq!((publisher.packets().len(), publisher.is_closed()), (usize::from(qos) * 50, false));
        }
    });
}

#[test]
fn the_brokers_rate_is_shared_fairly_across_workers() {
    run(&[V5], &Plan { messages_per_second: 30, ..Plan::UNLIMITED }, |sim| {
        let watcher = sim.subscriber("#", 0);
        sim.send("burst", 0, &numbered(30));
        watcher.drain();
        for topic in ["a", "b", "c"] {
            flood(&sim.client(), topic, 0, 100);
        }
        sim.advance(5.02);
        let arrived = watcher.drain();
        assert_eq!(
            ["a", "b", "c"].map(|topic| arrived.iter().filter(|received| received.topic == topic).count()),
            [50; 3]
        );
    });
}

#[test]
fn what_a_slowed_client_sent_before_it_left_still_arrives() {
    run(BOTH, &Plan { client_messages_per_second: 5, messages_per_second: 20, ..Plan::UNLIMITED }, |sim| {
        let watcher = sim.subscriber("t", 0);
        let first = sim.connect(request("p").will(msg("t", "will")));
        flood(&first, "t", 0, 20);
        first.disconnect();
        sim.advance(4.0);
        watcher.receives(&numbered(20));

        flood(&sim.connect(request("p")), "t", 0, 20);
        sim.connect(request("p"));
        watcher.receives(&numbered(20));
    });
}

#[test]
fn takeovers_are_no_way_around_a_rate() {
    let plans = [
        Plan { messages_per_second: 10, ..Plan::UNLIMITED },
        Plan { client_messages_per_second: 2, ..Plan::UNLIMITED },
    ];
    for plan in plans {
        run(&[V5], &plan, |sim| {
            let watcher = sim.subscriber("t", 0);
            for _ in 0..10 {
                flood(&sim.connect(request("p")), "t", 0, 100);
            }
            assert!(watcher.drain().len() < 45);
        });
    }
}

#[test]
fn a_larger_plan_lets_a_slowed_client_go() {
    run(&[V5], &Plan { messages_per_second: 1, ..Plan::UNLIMITED }, |sim| {
        let watcher = sim.subscriber("t", 0);
        flood(&sim.client(), "t", 0, 100);
        sim.set_plan(Plan::UNLIMITED);
        sim.advance(1.1);
        watcher.receives(&numbered(100));
    });
}

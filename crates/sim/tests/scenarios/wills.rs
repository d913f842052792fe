//! Wills, and how they meet takeover and session expiry.

use crate::prelude::*;

/// 5.0 [MQTT-3.1.2-7] [MQTT-3.1.2-14] [MQTT-3.1.2-15] [MQTT-3.1.3-10]
/// 3.1.1 [MQTT-3.1.2-8] [MQTT-3.1.2-12] [MQTT-3.1.2-16] [MQTT-3.1.2-17]
#[test]
fn a_will_is_published_as_it_was_given() {
    on_both(|sim| {
        let watcher = sim.subscriber("#", 2);
        sim.client().drop_connection();
        for (will, qos) in [(msg("plain", "gone"), 0), (msg("kept", "gone").retain(), 2)] {
            let will = will
                .qos(qos)
                .with(Property::User, Value::Pair("b", "1"))
                .expiry(30)
                .with(Property::User, Value::Pair("a", "2"));
            let client = sim.connect(request("a").will(will.with(Property::WillDelay, 0)));
            sim.advance(100.0);
            client.drop_connection();
            let received = watcher.receives_one("gone");
            assert_eq!(
                (received.qos, received.number(Property::MessageExpiry)),
                (qos, sim.is_v5().then_some(30))
            );
            assert!(
                !sim.is_v5()
                    || received.all(Property::User) == [Value::Pair("b", "1"), Value::Pair("a", "2")]
            );
        }
        assert_eq!(sim.subscriber("#", 0).receives_one("gone").topic, "kept");
    });
}

/// 3.1.1 [MQTT-3.1.2-10] [MQTT-3.14.4-3]
#[test]
fn a_will_is_used_once_and_not_after_disconnect() {
    on_both(|sim| {
        let watcher = sim.subscriber("t", 0);
        let with_will = request("a").persistent().will(msg("t", "gone"));
        sim.connect(with_will.clone()).disconnect();
        sim.connect(request("a").persistent()).drop_connection();
        watcher.expect_nothing();
        sim.connect(with_will).drop_connection();
        sim.connect(request("a").persistent()).drop_connection();
        sim.connect(request("a"));
        watcher.receives(&["gone"]);
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Normal,
    WithWill,
    Dropped,
    BadPacket,
    Silence,
    /// The connection is still open when the client comes back.
    TakenOver,
}

/// Crosses every way of closing with session expiry, will delay, and when and how the client returns.
///
/// 5.0 [MQTT-3.1.2-8] [MQTT-3.1.2-10] [MQTT-3.1.3-9] [MQTT-3.14.4-3]
#[test]
fn the_will_goes_out_once_when_its_delay_or_its_session_ends() {
    let exits =
        [Exit::Normal, Exit::WithWill, Exit::Dropped, Exit::BadPacket, Exit::Silence, Exit::TakenOver];
    let returns = [0, 3, 7, 15, 30].into_iter().flat_map(|second| [(second, true), (second, false)]);
    for (exit, (back_at, clean_start)) in
        exits.into_iter().flat_map(|exit| returns.clone().map(move |back| (exit, back)))
    {
        for (expiry, delay) in [0, 10].into_iter().flat_map(|expiry| [(expiry, 0), (expiry, 5), (expiry, 20)])
        {
            if exit == Exit::TakenOver && back_at > 0 {
                continue;
            }
            let sim = Sim::new(V5, 2, Plan::UNLIMITED);
            let watcher = sim.subscriber("t", 1);
            let will = msg("t", "gone").qos(1).with(Property::WillDelay, delay);
            let client = sim.connect(request("a").expiry(expiry).keep_alive(2).will(will));
            match exit {
                Exit::Normal => client.disconnect(),
                Exit::WithWill => client.disconnect_with(0x04, None),
                Exit::Dropped => client.drop_connection(),
                Exit::BadPacket => client.send_bytes(&[0, 0]),
                Exit::Silence => sim.advance(3.0),
                Exit::TakenOver => {}
            }
            let mut seen = Vec::new();
            let mut was_present = false;
            for second in 0..40 {
                if second == back_at {
                    was_present = sim
                        .connect(if clean_start { request("a") } else { request("a").resume() })
                        .connack
                        .session_present;
                }
                seen.extend(watcher.drain().iter().map(|_| second));
                sim.advance(1.0);
            }
            let due = expiry.min(delay);
            let expected = match exit {
                Exit::Normal => None,
                _ if due <= back_at => Some(due),
                _ => clean_start.then_some(back_at),
            };
            let case = format!(
                "{exit:?}, expiry {expiry}, delay {delay}, back at {back_at}, clean start {clean_start}"
            );
            assert_eq!(seen, Vec::from_iter(expected), "{case}");
            assert_eq!(was_present, !clean_start && back_at < expiry, "{case}");
        }
    }
}

//! A history's records in words.

use std::time::Duration;

use weirmq_codec::{MAX_PACKET_BYTES, Version};
use weirmq_engine::{Claim, Denial, Greeting, Note, RateKey};

use super::words::span;

/// A word for its kind, and a phrase.
pub fn tell(note: &Note) -> (&'static str, String) {
    let denied =
        |Denial { subject, refusal }: &Denial| format!("{subject:?}: {}: {}", refusal.code, refusal.reason);
    match note {
        Note::Connected(peer, greeting) => ("connected", format!("from {peer} with {}", terms(greeting))),
        Note::Refused(rebuff) => {
            let who = match &rebuff.claim {
                Claim::Anonymous => "without a username".into(),
                Claim::UnknownUser => "with an unknown username".into(),
                Claim::User(name) => format!("as {name:?}"),
            };
            (
                "refused",
                format!("from {} {who}: {}: {}", rebuff.peer, rebuff.refusal.code, rebuff.refusal.reason),
            )
        }
        Note::Disconnected(cause) => (
            "disconnected",
            cause.reason_code().map_or_else(|| cause.to_string(), |code| format!("{code}: {cause}")),
        ),
        Note::TakenOver(peers) => {
            ("taken_over", format!("{} took the client id from {}", peers[1], peers[0]))
        }
        Note::SessionExpired(seconds) => {
            ("session_ended", format!("it was away for its session expiry of {}", lasting(*seconds)))
        }
        Note::SessionDiscarded => {
            ("session_ended", "by a clean start, by the client's choice or by an operator".into())
        }
        Note::SubscriptionRefused(denial) => ("subscription_refused", denied(denial)),
        Note::NoLocalOnShared(filter) => {
            ("subscription_refused", format!("{filter:?}: No Local is not allowed on a shared subscription"))
        }
        Note::RetainHandlingMoot(filter) => {
            ("subscribed", format!("{filter:?} with Retain Handling 1, on a new session"))
        }
        Note::SubscriptionLowered(filter, asked, given) => (
            "subscribed",
            format!("{filter:?} with QoS {} in place of {} (max_qos)", *given as u8, *asked as u8),
        ),
        Note::PublishRefused(denial) => ("publish_refused", denied(denial)),
        Note::Dropped(reason) => ("dropped", reason.name().into()),
        Note::MessageLowered(topic, published, sent) => {
            ("sent", format!("{topic:?} at QoS {} in place of {}", *sent as u8, *published as u8))
        }
        Note::PlainBurst(window) => {
            ("sent", format!("more QoS 0 messages in a second than its window of {window}"))
        }
        Note::Echo => ("sent", "a message of its own".into()),
        Note::HeldBack(limit) => {
            ("slowed", format!("it filled the server's window of {limit} (receive_maximum)"))
        }
        Note::Overran(limit) => {
            ("slowed", format!("it went beyond the server's window of {limit} (receive_maximum)"))
        }
        Note::Slowed(limit, RateKey::Client) => {
            ("slowed", format!("to {limit} publishes a second (client_messages_per_second)"))
        }
        Note::Slowed(limit, RateKey::Broker) => {
            ("slowed", format!("the broker is at {limit} publishes a second (messages_per_second)"))
        }
    }
}

fn terms(greeting: &Greeting) -> String {
    let Greeting { version, keep_alive, receive_maximum, window, max_packet_size, .. } = *greeting;
    let session = match greeting {
        Greeting { session_present: true, .. } => "session resumed",
        Greeting { clean_start: true, .. } => "clean start",
        _ => "no session to resume",
    };
    let mut text = format!(
        "MQTT {version}, {session}, session expiry {}, keep alive {keep_alive} s",
        lasting(greeting.session_expiry)
    );
    text.extend((version == Version::V5).then(|| format!(", Receive Maximum {receive_maximum}")));
    text.extend((window < receive_maximum).then(|| format!(", max_in_flight {window}")));
    text.extend(
        (max_packet_size < MAX_PACKET_BYTES as u32)
            .then(|| format!(", Maximum Packet Size {max_packet_size}")),
    );
    text
}

fn lasting(seconds: u32) -> String {
    match seconds {
        0 => "0".into(),
        u32::MAX => "never".into(),
        _ => span(Duration::from_secs(seconds.into())),
    }
}

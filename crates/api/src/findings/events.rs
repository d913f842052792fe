//! The events of a client's history, in words.

use weirmq_codec::{MAX_PACKET_BYTES, Version};
use weirmq_engine::{ConnectionParams, HistoryEvent, RateKey, RefusedTopic};

use super::format::exact_span;

/// The name of an event's kind in the API, and a phrase with its details.
pub fn describe(event: &HistoryEvent) -> (&'static str, String) {
    let denied = |RefusedTopic { topic, refusal }: &RefusedTopic| {
        format!("{topic:?}: {}: {}", refusal.code(), refusal)
    };
    match event {
        HistoryEvent::Connected(peer, params) => {
            ("connected", format!("from {peer} with {}", describe_params(params)))
        }
        HistoryEvent::Refused(refused) => ("refused", refused.to_string()),
        HistoryEvent::Disconnected(reason) => (
            "disconnected",
            reason.reason_code().map_or_else(|| reason.to_string(), |code| format!("{code}: {reason}")),
        ),
        HistoryEvent::TakenOver(peers) => {
            ("taken_over", format!("{} took the client id from {}", peers[1], peers[0]))
        }
        HistoryEvent::SessionExpired(seconds) => (
            "session_ended",
            format!("it was offline for its session expiry of {}", describe_expiry(*seconds)),
        ),
        HistoryEvent::SessionDiscarded => {
            ("session_ended", "by a clean start, or by a DISCONNECT with a session expiry of 0".into())
        }
        HistoryEvent::SessionDeleted => ("session_ended", "by an operator".into()),
        HistoryEvent::SubscriptionRefused(refused) => ("subscription_refused", denied(refused)),
        HistoryEvent::NoLocalOnShared(filter) => {
            ("subscription_refused", format!("{filter:?}: No Local is not allowed on a shared subscription"))
        }
        HistoryEvent::RetainHandlingWithoutEffect(filter) => {
            ("subscribed", format!("{filter:?} with Retain Handling 1, on a new session"))
        }
        HistoryEvent::SubscriptionLowered(filter, asked, given) => (
            "subscribed",
            format!("{filter:?} with QoS {} in place of {} (max_qos)", *given as u8, *asked as u8),
        ),
        HistoryEvent::PublishRefused(refused) => ("publish_refused", denied(refused)),
        HistoryEvent::Dropped(reason) => ("dropped", reason.description().into()),
        HistoryEvent::MessageLowered(topic, published, sent) => {
            ("sent", format!("{topic:?} at QoS {} in place of {}", *sent as u8, *published as u8))
        }
        HistoryEvent::Qos0Burst(window) => {
            ("sent", format!("more QoS 0 messages in a second than its window of {window}"))
        }
        HistoryEvent::Echo => ("sent", "a message of its own".into()),
        HistoryEvent::ReceiveMaximumReached(limit) => {
            ("slowed", format!("it filled the server's window of {limit} (receive_maximum)"))
        }
        HistoryEvent::Overran(limit) => {
            ("slowed", format!("it went beyond the server's window of {limit} (receive_maximum)"))
        }
        HistoryEvent::Slowed(limit, RateKey::Client) => {
            ("slowed", format!("to {limit} publishes a second (client_messages_per_second)"))
        }
        HistoryEvent::Slowed(limit, RateKey::Broker) => {
            ("slowed", format!("the broker is at {limit} publishes a second (messages_per_second)"))
        }
    }
}

fn describe_params(params: &ConnectionParams) -> String {
    let ConnectionParams { version, keep_alive, receive_maximum, window, max_packet_size, .. } = *params;
    let session = match params {
        ConnectionParams { session_present: true, .. } => "session resumed",
        ConnectionParams { clean_start: true, .. } => "clean start",
        _ => "no session to resume",
    };
    let mut text = format!(
        "MQTT {version}, {session}, session expiry {}, keep alive {keep_alive} s",
        describe_expiry(params.session_expiry)
    );
    if version == Version::V5 {
        text += &format!(", Receive Maximum {receive_maximum}");
    }
    if window < receive_maximum {
        text += &format!(", max_in_flight {window}");
    }
    if max_packet_size < MAX_PACKET_BYTES as u32 {
        text += &format!(", Maximum Packet Size {max_packet_size}");
    }
    text
}

fn describe_expiry(seconds: u32) -> String {
    match seconds {
        0 => "0".into(),
        u32::MAX => "never".into(),
        _ => exact_span(seconds),
    }
}

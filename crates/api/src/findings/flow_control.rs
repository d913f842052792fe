//! What is holding up a client's messages at this moment.

use std::time::Duration;

use weirmq_codec::Version;
use weirmq_engine::{ClientView, ConnectionView, INITIAL_WINDOW, SessionView};

use super::format::{messages, span};
use super::{Finding, GroupBacklog, MIN_BACKLOG_AGE};

/// A message that has been unacknowledged this long is overdue, unless the client always takes that long.
const OVERDUE_IN_FULL_WINDOW: Duration = Duration::from_secs(2);
const OVERDUE: Duration = Duration::from_secs(5);

pub(super) fn examine(client: &ClientView, groups: &[&GroupBacklog]) -> Option<Finding> {
    let session = client.session.as_ref()?;
    examine_connection(session, session.connection.as_ref()?, groups)
}

fn examine_connection(
    session: &SessionView,
    connection: &ConnectionView,
    groups: &[&GroupBacklog],
) -> Option<Finding> {
    let oldest = connection.oldest_in_flight.unwrap_or_default();
    let is_late = |least: Duration| oldest >= least.max(connection.ack_time.unwrap_or_default() * 3);
    let oldest_queued = groups.iter().map(|group| group.oldest_queued).fold(session.oldest_queued, Ord::max);
    let is_backed_up = oldest_queued.is_some_and(|age| age >= MIN_BACKLOG_AGE);
    let in_groups: u64 = groups.iter().map(|group| group.queued).sum();
    let in_flight = session.in_flight;
    let version = connection.version;
    if connection.is_window_full && (is_backed_up || is_late(OVERDUE_IN_FULL_WINDOW)) {
        let ack_time = connection.ack_time.filter(|_| !is_late(MIN_BACKLOG_AGE));
        Some(Finding::new("window_full", describe_window(session.queued, in_groups, connection, ack_time)))
    } else if version != Version::V5 && in_flight > INITIAL_WINDOW.into() && oldest >= MIN_BACKLOG_AGE {
        let message = format_args!(
            "MQTT {version} has no Receive Maximum, and this client's window was widened while it answered promptly. It \
             has now been sent {in_flight} messages that it has not acknowledged, the oldest {} ago. Set max_in_flight on \
             its credential or in the plan, or move it to MQTT 5.",
            span(oldest)
        );
        Some(Finding::new("mqtt5_features_unavailable", message))
    } else if connection.is_congested && (is_backed_up || oldest >= MIN_BACKLOG_AGE) {
        let message = format_args!(
            "This client is not reading its connection as fast as messages come, and {}. Check its network, and that \
             it does no slow work in its message handler.",
            messages(session.queued + in_groups, "is waiting", "are waiting")
        );
        Some(Finding::new("slow_consumer", message))
    } else {
        is_late(OVERDUE).then(|| {
            let message = format_args!(
                "{}, the oldest for {}. Check that the client acknowledges each one, also when handling it fails.",
                messages(in_flight, "is unacknowledged", "are unacknowledged"),
                span(oldest)
            );
            Finding::new("not_acknowledging", message)
        })
    }
}

/// `ack_time` is how long acknowledgements take, unless they have stopped.
fn describe_window(
    own: u64,
    in_groups: u64,
    connection: &ConnectionView,
    ack_time: Option<Duration>,
) -> String {
    let window = connection.window;
    let queued = own + in_groups;
    let (limit, fix) = if window < connection.max_window {
        (
            "Its window",
            "Before MQTT 5 it widens only while acknowledgements are prompt and below QoS 2. Acknowledge sooner",
        )
    } else if window < connection.receive_maximum || connection.version != Version::V5 {
        ("max_in_flight", "Raise max_in_flight")
    } else {
        ("Receive Maximum", "Raise Receive Maximum")
    };
    let mut waiting = if queued == 1 { "1 is waiting".into() } else { format!("{queued} are waiting") };
    if in_groups > 0 {
        waiting += &format!(" ({in_groups} in its shared groups)");
    }
    let Some(ack_time) = ack_time else {
        return format!(
            "{limit} is {window} and the window is full and stalled: its oldest message has been unacknowledged for {}. \
             {waiting}. Check that the client acknowledges each message, also when handling it fails.",
            span(connection.oldest_in_flight.unwrap_or_default())
        );
    };
    let rate = f64::from(window) / ack_time.as_secs_f64().max(0.001);
    let gets = if rate >= 1.5 {
        format!("{rate:.0} messages a second")
    } else {
        format!("one message every {}", span(Duration::from_secs_f64(1.0 / rate)))
    };
    // Other members take a part of a group's messages, so how long those wait is not known here.
    if in_groups == 0 {
        waiting += &format!(", about {}", span(Duration::from_secs_f64(queued as f64 / rate)));
    }
    format!(
        "{limit} is {window} and acknowledgements take {}, so this client gets about {gets}. {waiting}. \
         {fix}, or set a message expiry.",
        span(ack_time)
    )
}

#[cfg(test)]
mod tests {
    use weirmq_engine::{Principal, QueueFill, QueueFull};

    use super::*;

    #[test]
    fn a_full_window_is_put_in_numbers() {
        let half_a_second = Some(Duration::from_millis(500));
        let connection = ConnectionView {
            version: Version::V5,
            keep_alive: 60,
            receive_maximum: 5,
            max_window: 5,
            window: 5,
            is_window_full: true,
            oldest_in_flight: half_a_second,
            ack_time: half_a_second,
            is_congested: false,
        };
        let mut session = SessionView {
            denied: None,
            principal: Principal::ANONYMOUS,
            peer: None,
            connection: Some(connection),
            session_expiry: 0,
            expires_in: None,
            subscriptions: Vec::new(),
            in_flight: 5,
            queued: 195,
            oldest_queued: half_a_second,
            storage: 0,
            fill: QueueFill {
                bytes: 0,
                max_bytes: 1,
                messages: 195,
                max_messages: u64::MAX,
                when_full: QueueFull::Reject,
                is_persistent: false,
            },
        };
        assert!(examine_connection(&session, &connection, &[]).is_none());
        session.oldest_queued = Some(MIN_BACKLOG_AGE);
        assert_eq!(
            examine_connection(&session, &connection, &[]).unwrap().message,
            "Receive Maximum is 5 and acknowledgements take 500 ms, so this client gets about 10 messages a second. \
             195 are waiting, about 20 s. Raise Receive Maximum, or set a message expiry."
        );
    }
}

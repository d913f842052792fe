//! What is holding up a client's messages at this moment.

use std::time::Duration;

use weirmq_codec::Version;
use weirmq_engine::{ClientView, ConnectionView, SessionView};

use super::Finding;
use super::words::{messages, span};

/// A wait that is shorter than this is an ordinary burst.
const PERSISTS: Duration = Duration::from_secs(1);
/// A message that has been unacknowledged this long is overdue, unless the client always takes that long.
const OVERDUE_IN_FULL_WINDOW: Duration = Duration::from_secs(2);
const OVERDUE: Duration = Duration::from_secs(5);
/// What an MQTT 5 client would commonly have set as its Receive Maximum.
const USUAL_WINDOW: u64 = 20;
const LARGE_BACKLOG: u64 = 100;

pub(super) const SET_MAX_IN_FLIGHT: &str =
    "Set max_in_flight on its credential or in the plan, or move it to MQTT 5.";

pub(super) fn examine(client: &ClientView) -> Option<Finding> {
    let session = client.session.as_ref()?;
    match &session.connection {
        Some(connection) => connected(session, connection),
        None => away(client, session),
    }
}

fn connected(session: &SessionView, connection: &ConnectionView) -> Option<Finding> {
    let oldest = connection.oldest_in_flight.unwrap_or_default();
    let is_late = |least: Duration| oldest >= least.max(connection.ack_time.unwrap_or_default() * 3);
    let is_backed_up = session.oldest_queued.is_some_and(|age| age >= PERSISTS);
    let (in_flight, version) = (session.in_flight, connection.version);
    if connection.is_window_full && (is_backed_up || is_late(OVERDUE_IN_FULL_WINDOW)) {
        let pace = connection.ack_time.filter(|_| !is_late(PERSISTS));
        Some(Finding::new("window_full", describe_window(session, connection, pace)))
    } else if version != Version::V5 && in_flight > USUAL_WINDOW && oldest >= PERSISTS {
        let message = format_args!(
            "MQTT {version} has no Receive Maximum, so this client has been sent {in_flight} messages that it has not \
             acknowledged, the oldest {} ago. {SET_MAX_IN_FLIGHT}",
            span(oldest)
        );
        Some(Finding::new("mqtt5_features_unavailable", message))
    } else if connection.is_congested && (is_backed_up || oldest >= PERSISTS) {
        let message = format_args!(
            "This client is not reading its connection as fast as messages come, and {}. Check its network, and that \
             it does no slow work in its message handler.",
            messages(session.queued, "is waiting", "are waiting")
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

/// `pace` is how long acknowledgements take, unless they have stopped.
fn describe_window(session: &SessionView, connection: &ConnectionView, pace: Option<Duration>) -> String {
    let (window, queued) = (connection.window, session.queued);
    let limit = if window < connection.receive_maximum || connection.version != Version::V5 {
        "max_in_flight"
    } else {
        "Receive Maximum"
    };
    let waiting = if queued == 1 { "1 is waiting".into() } else { format!("{queued} are waiting") };
    let Some(pace) = pace else {
        return format!(
            "{limit} is {window} and the window is full and stalled: its oldest message has been unacknowledged for {}. \
             {waiting}. Check that the client acknowledges each message, also when handling it fails.",
            span(connection.oldest_in_flight.unwrap_or_default())
        );
    };
    let rate = f64::from(window) / pace.as_secs_f64().max(0.001);
    let gets = if rate >= 1.5 {
        format!("{rate:.0} messages a second")
    } else {
        format!("one message every {}", span(Duration::from_secs_f64(1.0 / rate)))
    };
    format!(
        "{limit} is {window} and acknowledgements take {}, so this client gets about {gets}. {waiting}, about {}. \
         Raise {limit}, or set a message expiry.",
        span(pace),
        span(Duration::from_secs_f64(queued as f64 / rate))
    )
}

fn away(client: &ClientView, session: &SessionView) -> Option<Finding> {
    let greeting = client.history.last_greeting()?;
    (greeting.version != Version::V5 && session.queued.min(greeting.window.into()) > LARGE_BACKLOG).then(|| {
        let message = format_args!(
            "{} messages wait for this client. MQTT {} has no Receive Maximum, so it will be sent them all at once. {SET_MAX_IN_FLIGHT}",
            session.queued, greeting.version
        );
        Finding::new("mqtt5_features_unavailable", message)
    })
}

#[cfg(test)]
mod tests {
    use weirmq_engine::CredentialId;

    use super::*;

    #[test]
    fn a_full_window_is_put_in_numbers() {
        let half_a_second = Some(Duration::from_millis(500));
        let connection = ConnectionView {
            version: Version::V5,
            keep_alive: 60,
            receive_maximum: 5,
            window: 5,
            is_window_full: true,
            oldest_in_flight: half_a_second,
            ack_time: half_a_second,
            is_congested: false,
        };
        let mut session = SessionView {
            credential: CredentialId::ANONYMOUS,
            peer: None,
            connection: Some(connection),
            session_expiry: 0,
            expires_in: None,
            subscriptions: Vec::new(),
            in_flight: 5,
            queued: 195,
            oldest_queued: half_a_second,
            storage: 0,
        };
        assert!(connected(&session, &connection).is_none());
        session.oldest_queued = Some(PERSISTS);
        assert_eq!(
            connected(&session, &connection).unwrap().message,
            "Receive Maximum is 5 and acknowledgements take 500 ms, so this client gets about 10 messages a second. \
             195 are waiting, about 20 s. Raise Receive Maximum, or set a message expiry."
        );
    }
}

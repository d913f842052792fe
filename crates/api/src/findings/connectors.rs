//! What is wrong with a connector.

use std::time::SystemTime;

use weirmq_connectors::{Incident, State, Status};
use weirmq_engine::{ClientView, DropReason};

use super::format::{messages, span};
use super::{Finding, queue_fill};

/// `client` is its session.
pub fn examine(name: &str, status: &Status, client: Option<&ClientView>) -> Vec<Finding> {
    let session = client.and_then(|client| client.session.as_ref());
    let waiting = messages(session.map_or(0, |session| session.queued + session.in_flight), "waits", "wait");
    let mut findings = Vec::new();
    if status.state() == State::Paused {
        let message =
            format_args!("It is paused, and {waiting}. Resume it with `weirmq connector resume {name}`.");
        findings.push(Finding::new("connector_paused", message));
    } else if let Some(Incident { message, .. }) = status.last_error().filter(|_| status.is_failing()) {
        let message = format_args!(
            "It is failing: {}. It goes on trying, and {waiting}.",
            message.trim_end_matches('.')
        );
        findings.push(Finding::new("connector_failing", message));
    }
    findings.extend(status.refused_filters().map(|filters| {
        let message =
            format_args!("The far broker has refused its subscription to {filters}. Allow that there.");
        Finding::new("subscription_refused", message)
    }));
    if status.lacks_acknowledgements() {
        let message = "The far broker allows only QoS 0, so it acknowledges nothing. Messages that are under way when \
                       the connection breaks are lost. Allow QoS 1 there.";
        findings.push(Finding::new("connector_unacknowledged", message));
    }
    findings.extend(session.and_then(|session| queue_fill::examine("Its queue", &session.fill)));
    if let Some(Incident { message, at }) = status.last_dead_letter() {
        let count = messages(status.counts().dead_letters, "has", "have");
        let ago = span(SystemTime::now().duration_since(at).unwrap_or_default());
        let message = format_args!(
            "{count} gone to $events/dead-letter/{name}. The last was {ago} ago, {}.",
            message.trim_end_matches('.')
        );
        findings.push(Finding::new("dead_letters", message));
    }
    let lost = lost_qos0(status, client);
    if lost > 0 {
        let message = format_args!(
            "{} dropped at QoS 0, because the far side was not taking any. Publish at QoS 1, or set queue_qos0.",
            messages(lost, "was", "were")
        );
        findings.push(Finding::new("connector_dropped_qos0", message));
    }
    findings
}

/// Those that its session has dropped, and those that it had taken before a failure.
pub fn lost_qos0(status: &Status, client: Option<&ClientView>) -> u64 {
    let dropped = |reason| client.map_or(0, |client| client.history.dropped().get(reason));
    status.counts().lost_qos0 + dropped(DropReason::Offline) + dropped(DropReason::SlowConsumer)
}

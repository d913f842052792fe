//! Turning a client's history and live state into sentences with numbers and a fix.

pub(crate) mod events;
pub(crate) mod explain;
mod flow_control;
pub(crate) mod format;
mod history;
pub(crate) mod near_miss;
pub(crate) mod queue_fill;

use serde::Serialize;
use weirmq_engine::{ClientView, Time};

use self::near_miss::RecentTopics;

/// Something that is keeping messages from a client, or the client from the broker.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Finding {
    /// For programs. `docs/troubleshooting.md` lists them.
    pub code: &'static str,
    pub message: String,
}

impl Finding {
    fn new(code: &'static str, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

/// What is wrong now comes first, and then what has gone wrong, latest first. A healthy client has none.
pub fn examine(broker: &str, client: &ClientView, recent: &mut RecentTopics, now: Time) -> Vec<Finding> {
    let mut findings = Vec::from_iter(flow_control::examine(client));
    findings.extend(client.session.as_ref().and_then(|session| queue_fill::examine(&session.fill)));
    findings.extend(near_miss::examine(client, recent, now));
    findings.extend(history::examine(broker, client, now));
    findings
}

//! Turning a client's history and live state into sentences with numbers and a fix.

pub(crate) mod connectors;
pub(crate) mod events;
pub(crate) mod explain;
mod flow_control;
pub(crate) mod format;
mod groups;
mod history;
pub(crate) mod near_miss;
mod queue_fill;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use weirmq_connectors::Supervisor;
use weirmq_engine::{CONNECTOR_PREFIX, ClientView, Time};

pub use self::groups::{GroupBacklog, GroupBacklogs, examine_group};
use self::near_miss::RecentTopics;

/// A wait that is shorter than this is an ordinary burst.
const MIN_BACKLOG_AGE: Duration = Duration::from_secs(1);

/// What findings need to know of a broker besides the client itself.
pub struct Surroundings {
    pub broker: String,
    pub recent: RecentTopics,
    pub groups: GroupBacklogs,
    pub connectors: Arc<Supervisor>,
}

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
pub fn examine(client: &ClientView, surroundings: &mut Surroundings, now: Time) -> Vec<Finding> {
    let Surroundings { broker, recent, groups, connectors } = surroundings;
    if let Some(session) = client.session.as_ref().filter(|session| session.principal.is_connector()) {
        let status = connectors.status(session.principal.id()).unwrap_or_default();
        let mut findings =
            connectors::examine(&client.client_id[CONNECTOR_PREFIX.len()..], &status, Some(client));
        findings.extend(near_miss::examine(client, recent, now));
        return findings;
    }
    let groups = groups.of_member(client);
    let mut findings = Vec::from_iter(flow_control::examine(client, &groups));
    if let Some(session) = &client.session {
        findings.extend(session.denied.filter(|_| session.connection.is_none()).map(|reason| {
            let fix = "Its session goes on queueing. Let the client in again, or end the session.";
            Finding::new("cannot_return", format!("It could not connect as it last did: {reason}. {fix}"))
        }));
        findings.extend(queue_fill::examine("Its queue", &session.fill));
        let connected = usize::from(session.connection.is_some());
        findings.extend(groups.iter().flat_map(|group| examine_group(group, connected)));
    }
    findings.extend(near_miss::examine(client, recent, now));
    findings.extend(history::examine(broker, client, now));
    findings
}

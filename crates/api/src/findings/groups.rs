//! Messages that wait in a shared group, which concern each of its members.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::{ClientView, GroupRef, QueueFill, Time};

use super::format::{messages, span};
use super::{Finding, MIN_BACKLOG_AGE, queue_fill};

/// The messages of a group that no member holds.
pub struct GroupBacklog {
    pub filter: Arc<str>,
    pub queued: u64,
    pub oldest_queued: Option<Duration>,
    pub fill: QueueFill,
}

/// Those of a broker's groups in which any messages wait, by filter.
#[derive(Default)]
pub struct GroupBacklogs(HashMap<Arc<str>, GroupBacklog>);

impl GroupBacklogs {
    pub fn add(&mut self, group: GroupRef, now: Time) {
        if group.queued() > 0 {
            let filter = Arc::clone(group.filter());
            let backlog = GroupBacklog {
                filter: Arc::clone(&filter),
                queued: group.queued(),
                oldest_queued: group.oldest_queued(now),
                fill: group.fill(),
            };
            self.0.insert(filter, backlog);
        }
    }

    /// Those of the groups that a client is a member of.
    pub fn of_member(&self, client: &ClientView) -> Vec<&GroupBacklog> {
        let subscriptions = client.session.iter().flat_map(|session| &session.subscriptions);
        subscriptions.filter_map(|(filter, _)| self.0.get(&**filter)).collect()
    }
}

/// A backlog is no fault while no member is connected.
pub fn examine_group(backlog: &GroupBacklog, connected_members: usize) -> Vec<Finding> {
    let GroupBacklog { filter, queued, oldest_queued, fill } = backlog;
    let age = oldest_queued.filter(|&age| connected_members > 0 && age >= MIN_BACKLOG_AGE);
    let waiting = age.map(|age| {
        let message = format_args!(
            "{} in the shared group {filter:?}, the oldest for {}, because its members are not taking them as fast \
             as they come. Add members, raise their Receive Maximum, or have them acknowledge sooner.",
            messages(*queued, "is waiting", "are waiting"),
            span(age)
        );
        Finding::new("group_backlog", message)
    });
    let filling = queue_fill::examine(&format!("The queue of the shared group {filter:?}"), fill);
    waiting.into_iter().chain(filling).collect()
}

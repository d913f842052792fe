//! Searches for a topic's recipients that take more than one call.

use std::sync::Arc;

use super::Matcher;
use crate::types::Charge;

/// Holds an unfinished search from one call to the next. It starts empty.
#[derive(Default)]
pub struct TopicSearch(Option<Box<SuspendedSearch>>);

pub(crate) struct SuspendedSearch {
    pub matcher: Matcher,
    pub permit: Permit,
    pub _charge: Charge,
}

impl TopicSearch {
    #[inline]
    pub(crate) fn is_suspended(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Box<SuspendedSearch>> {
        self.0.take()
    }

    pub(crate) fn set(&mut self, search: SuspendedSearch) {
        self.0 = Some(Box::new(search));
    }
}

/// A change of routes makes a suspended search start again. So that both get done, the two alternate:
/// changes wait while any search is suspended, and no further search is suspended while a change waits.
#[derive(Default)]
pub(crate) struct SearchPermits {
    searches: Arc<()>,
    changes: Arc<()>,
}

/// Counts as one suspended search or one waiting change, until it is dropped.
pub(crate) struct Permit(#[expect(dead_code, reason = "only the count of clones matters")] Arc<()>);

impl SearchPermits {
    /// Permission to suspend a search. `None` while a change waits.
    pub fn suspend_search(&self) -> Option<Permit> {
        (Arc::strong_count(&self.changes) == 1).then(|| Permit(Arc::clone(&self.searches)))
    }

    /// `None` if a change may go ahead. Otherwise the caller holds the result until it tries again.
    pub fn wait_to_change(&self) -> Option<Permit> {
        (Arc::strong_count(&self.searches) > 1).then(|| Permit(Arc::clone(&self.changes)))
    }
}

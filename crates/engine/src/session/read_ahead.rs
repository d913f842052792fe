//! The retained messages that a session's replay needs next, and that have to come from the log.

use std::time::Duration;

use hashbrown::HashMap;
use weirmq_codec::topic::Filter;

use crate::context::Context;
use crate::journal::{ReadKind, WantedRetained};
use crate::queue::head_budget;
use crate::routing::{Cursor, CursorStep};
use crate::types::{Message, QueueHandle, RetainedMessage, Time, table_bytes};

/// Looking up one retained topic costs about as much as moving this many bytes.
pub(super) const STEP_BYTES: usize = 512;
/// How far ahead of its cursor a replay looks for messages to ask for.
const STEPS_PER_REQUEST: usize = 256;
/// How long it waits after its broker had no memory for them.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// They are held here because the cache may be too small, or may lose them before the client is ready.
#[derive(Default)]
pub(super) struct ReadAhead {
    /// By version, so that none is found once its topic has changed.
    messages: HashMap<u64, Message>,
    is_requested: bool,
    retry_at: Option<Time>,
}

impl ReadAhead {
    pub fn is_requested(&self) -> bool {
        self.is_requested
    }

    pub fn handle_timer(&mut self, now: Time) {
        self.retry_at.take_if(|at| *at <= now);
    }

    pub fn may_request(&self) -> bool {
        !self.is_requested && self.retry_at.is_none()
    }

    pub fn retry_at(&self) -> Time {
        self.retry_at.unwrap_or(Time::NEVER)
    }

    /// Without the messages, which have their own charges.
    #[inline]
    pub fn memory(&self) -> usize {
        table_bytes::<(u64, Message)>(self.messages.capacity())
    }

    pub fn held_bytes(&self) -> usize {
        self.messages.values().map(Message::size).sum()
    }

    pub fn take(&mut self, version: u64) -> Option<Message> {
        if self.messages.is_empty() { None } else { self.messages.remove(&version) }
    }

    pub fn clear(&mut self) {
        self.messages = HashMap::new();
        self.retry_at = None;
    }

    /// Asks the store for the next matches that are not cached. Returns `false` if there are none.
    pub fn request(
        &mut self,
        filter: Filter,
        mut cursor: Cursor,
        session: QueueHandle,
        cx: &mut Context,
    ) -> bool {
        self.clear();
        let mut wanted = Vec::new();
        let mut bytes_left = head_budget(cx) / 4;
        let retained = cx.broker.retained.read();
        for _ in 0..STEPS_PER_REQUEST {
            cx.budget.consume(STEP_BYTES + 8 * cursor.topic().len());
            let entry = match retained.step(filter, &mut cursor) {
                CursorStep::Match(entry) => entry,
                CursorStep::Miss => continue,
                CursorStep::End => break,
            };
            cursor.move_past(&entry.topic);
            if retained.cached(entry).is_none() {
                wanted.push(WantedRetained { topic: entry.topic.clone(), version: entry.version });
                bytes_left = bytes_left.saturating_sub(entry.size());
            }
            if bytes_left == 0 || (cx.budget.is_exhausted() && !wanted.is_empty()) {
                break;
            }
        }
        self.is_requested = !wanted.is_empty();
        if self.is_requested {
            cx.journal.request(session, ReadKind::retained(wanted, cx.broker.gauge()), cx.plan.max_memory());
        }
        self.is_requested
    }

    pub fn handle_response(&mut self, found: Vec<RetainedMessage>, is_deferred: bool, now: Time) {
        self.is_requested = false;
        self.retry_at = is_deferred.then(|| now + RETRY_DELAY);
        self.messages = found.into_iter().map(|read| (read.version, read.message)).collect();
    }
}

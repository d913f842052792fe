//! A *replay* sends a new subscription its retained messages, at the subscriber's pace.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde_bytes::Bytes;
use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;

use super::read_ahead::{ReadAhead, STEP_BYTES};
use super::{Next, Session};
use crate::context::Context;
use crate::journal::{Growth, StateKey};
use crate::observe::{DropReason, QueueLabel};
use crate::queue::Queue;
use crate::routing::{Cursor, CursorStep, Grant};
use crate::types::{ByQoS, Delivery, DeliveryOptions, Message, RetainedMessage, Time, tree_bytes};

/// A session's unfinished replays.
#[derive(Default)]
pub(super) struct Replays {
    /// By the QoS of the subscription, as those at QoS 0 can pass a full window.
    running: ByQoS<BTreeMap<ReplayKey, Replay>>,
    losses: Losses,
    /// What their filters and cursors take.
    text_memory: usize,
    read_ahead: ReadAhead,
}

/// How often a live message may have failed to reach the session, by the QoS at which it would have been sent.
type Losses = ByQoS<u32>;

/// A later replay has a higher key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReplayKey(NonZeroU64);

struct Replay {
    filter: Box<str>,
    grant: Grant,
    cursor: Cursor,
    /// The end of the session's queue when it began. Messages from before that are sent first.
    position: u64,
    began: LiveSince,
    /// From when it first asked the store for messages after the last loss. Without this, it could wait for ever for
    /// a topic that keeps changing.
    first_read_since_loss: Option<LiveSince>,
}

/// Messages that are retained after it reach the subscription live. A replay leaves them out, unless there has
/// been a loss since.
#[derive(Clone, Copy)]
struct LiveSince {
    /// That of the broker's retained messages.
    version: u64,
    losses: Losses,
}

impl Session {
    /// Starts sending the retained messages of a subscription, from `cursor` on. `version` is that
    /// of the retained messages at the moment when the subscription became visible to publishers.
    pub fn start_replay(&mut self, filter: &str, cursor: Cursor, version: u64, cx: &mut Context) {
        self.take_replay(filter);
        let key = ReplayKey(NonZeroU64::MIN.saturating_add(cx.new_message_id().0));
        let Some(subscription) = self.subscriptions.get_mut(filter) else { return };
        subscription.replay = Some(key);
        let grant = subscription.grant;
        // A restart loses the position. A replay that is ahead of the queue must still come before the whole queue.
        let cursor = if !cursor.is_ahead_of_queue() && self.queue().is_none_or(Queue::is_empty) {
            Cursor::ahead_of_queue()
        } else {
            cursor
        };
        if self.is_persistent() {
            cx.journal.put(self.handle.id, StateKey::Replay(filter), &Bytes::new(cursor.topic()));
        }
        let backlog = self.ensure_backlog();
        let position = if cursor.is_ahead_of_queue() { backlog.queue.front() } else { backlog.queue.end() };
        let began = LiveSince { version, losses: backlog.replays.losses };
        backlog.replays.insert(
            key,
            Replay { filter: filter.into(), grant, cursor, position, began, first_read_since_loss: None },
        );
    }

    pub fn stop_replay(&mut self, filter: &str, cx: &mut Context) {
        if self.take_replay(filter).is_some() && self.is_persistent() {
            cx.journal.delete(self.handle.id, StateKey::Replay(filter));
        }
    }

    /// Lets a running replay carry on under the subscription's new options.
    pub fn update_replay(&mut self, filter: &str, grant: Grant) {
        if let Some((key, replay)) = self.take_replay(filter) {
            self.ensure_backlog().replays.insert(key, Replay { grant, ..replay });
        }
    }

    /// A persistent session logs a copy of each retained message that it has in flight. While there is no room
    /// for those copies, it has only one in flight at a time.
    pub(super) fn must_replay_one_by_one(&self, cx: &Context) -> bool {
        let is_replaying = self
            .backlog
            .as_ref()
            .is_some_and(|backlog| !backlog.replays.running[QoS::AtLeastOnce].is_empty());
        is_replaying && self.is_persistent() && self.in_flight.occupied() > 0 && !cx.may_log_more()
    }

    fn take_replay(&mut self, filter: &str) -> Option<(ReplayKey, Replay)> {
        let key = self.subscriptions.get(filter)?.replay?;
        Some((key, self.backlog.as_mut()?.replays.remove(key)?))
    }
}

impl Replays {
    /// Whether the store has yet to answer a request of theirs.
    pub fn is_reading(&self) -> bool {
        self.read_ahead.is_requested()
    }

    pub fn is_empty(&self) -> bool {
        self.running.both().iter().all(BTreeMap::is_empty)
    }

    #[inline]
    pub fn memory(&self) -> usize {
        let count = self.running.both().iter().map(BTreeMap::len).sum();
        self.text_memory + tree_bytes::<(ReplayKey, Replay)>(count) + self.read_ahead.memory()
    }

    pub fn held_bytes(&self) -> usize {
        self.read_ahead.held_bytes()
    }

    pub fn retry_at(&self) -> Time {
        self.read_ahead.retry_at()
    }

    pub fn handle_timer(&mut self, now: Time) {
        self.read_ahead.handle_timer(now);
    }

    pub fn handle_offline(&mut self) {
        // Messages at QoS 1 and 2 are queued meanwhile.
        self.losses[QoS::AtMostOnce] = self.losses[QoS::AtMostOnce].wrapping_add(1);
        self.read_ahead.clear();
    }

    pub fn handle_response(
        &mut self,
        found: Vec<RetainedMessage>,
        is_deferred: bool,
        is_connected: bool,
        now: Time,
    ) {
        self.read_ahead.handle_response(found, is_deferred, now);
        if self.is_empty() || !is_connected {
            self.read_ahead.clear();
        }
    }

    /// The QoS of the oldest replay's subscription, among those at QoS 1 or 2.
    pub fn next_qos(&self) -> Option<QoS> {
        self.running[QoS::AtLeastOnce].values().next().map(|replay| replay.grant.options.qos)
    }

    /// Records that a live message has been dropped.
    pub fn count_loss(&mut self) {
        self.losses = ByQoS::from_fn(|qos| self.losses[qos].wrapping_add(1));
    }

    fn insert(&mut self, key: ReplayKey, replay: Replay) {
        self.text_memory += replay.text_memory();
        self.running[replay.grant.options.qos].insert(key, replay);
    }

    fn remove(&mut self, key: ReplayKey) -> Option<Replay> {
        let replay = self.running.both_mut().iter_mut().find_map(|running| running.remove(&key))?;
        self.text_memory -= replay.text_memory();
        if self.is_empty() {
            debug_assert_eq!(self.text_memory, 0);
            self.read_ahead.clear();
        }
        Some(replay)
    }

    /// Moves the oldest replay that may send on by one topic. `queue_front` is the position of the queue's
    /// first message, or `None` if the window is full.
    pub fn next(
        &mut self,
        queue_front: Option<u64>,
        session: QueueLabel,
        is_persistent: bool,
        cx: &mut Context,
    ) -> Option<Next> {
        let [qos0, acknowledged] = self.running.both_mut();
        let acknowledged = acknowledged.iter_mut().next().filter(|_| queue_front.is_some());
        let (&key, replay) =
            qos0.iter_mut().next().into_iter().chain(acknowledged).min_by_key(|(key, _)| **key)?;
        if queue_front.is_some_and(|front| front < replay.position) || cx.check_traffic().is_err() {
            return None;
        }
        cx.budget.consume(STEP_BYTES + 8 * replay.text_memory());
        self.text_memory -= replay.text_memory();
        let step = replay.step(self.losses, &mut self.read_ahead, session, is_persistent, cx);
        self.text_memory += replay.text_memory();
        let message = match step {
            ReplayStep::Found(message) => message,
            ReplayStep::Miss => return Some(Next::Again),
            ReplayStep::NoRoom => return None,
            ReplayStep::NotInMemory => return replay.request(self.losses, &mut self.read_ahead, session, cx),
            ReplayStep::End => {
                if is_persistent {
                    cx.journal.delete(session.handle.id, StateKey::Replay(&replay.filter));
                }
                self.remove(key);
                return Some(Next::Again);
            }
        };
        if message.view().has_disallowed_character() {
            return Some(Next::Again);
        }
        cx.accounting.count_routed(1);
        if is_persistent {
            cx.journal.put(
                session.handle.id,
                StateKey::Replay(&replay.filter),
                &Bytes::new(replay.cursor.topic()),
            );
        }
        let options = DeliveryOptions {
            retain: true,
            ..replay.grant.delivery_options().for_message(&message.envelope)
        };
        Some(Next::Retained(Delivery { message, options }))
    }
}

enum ReplayStep {
    /// The cursor has moved past it.
    Found(Message),
    Miss,
    /// The next message matches, but the disk has no room for the session's copy of it.
    NoRoom,
    /// The next message matches, and has to be read from the log.
    NotInMemory,
    End,
}

impl Replay {
    fn text_memory(&self) -> usize {
        self.filter.len() + self.cursor.memory()
    }

    /// Each topic is looked up just as its message is sent, so a replay gives only current values.
    fn step(
        &mut self,
        losses: Losses,
        read_ahead: &mut ReadAhead,
        session: QueueLabel,
        is_persistent: bool,
        cx: &mut Context,
    ) -> ReplayStep {
        let retained = cx.broker.retained.read();
        let entry = match retained.step(Filter::from_pattern(&self.filter), &mut self.cursor) {
            CursorStep::Match(entry) => entry,
            CursorStep::Miss => return ReplayStep::Miss,
            CursorStep::End => return ReplayStep::End,
        };
        let qos = self.grant.options.qos.min(entry.qos);
        let is_live_since =
            |since: LiveSince| entry.version > since.version && since.losses[qos] == losses[qos];
        let needs_copy = is_persistent && qos.needs_ack();
        let step = if is_live_since(self.began)
            || self.first_read_since_loss.is_some_and(is_live_since)
            || entry.expires < cx.now
        {
            ReplayStep::Miss
        } else if self.grant.options.no_local && *entry.publisher == *session.name {
            cx.accounting.count_routed(1);
            cx.accounting.count_dropped(session, Some(&entry.topic), DropReason::NoLocal, 1);
            ReplayStep::Miss
        } else if needs_copy && !cx.journal.has_room_for(entry.size(), Growth::Draining) {
            return ReplayStep::NoRoom;
        } else if let Some(message) =
            read_ahead.take(entry.version).or_else(|| retained.cached(entry).cloned())
        {
            ReplayStep::Found(message)
        } else {
            return ReplayStep::NotInMemory;
        };
        self.cursor.move_past(&entry.topic);
        step
    }

    /// Has the message under the cursor read. Live messages pass it only if that may take long.
    fn request(
        &mut self,
        losses: Losses,
        read_ahead: &mut ReadAhead,
        session: QueueLabel,
        cx: &mut Context,
    ) -> Option<Next> {
        if read_ahead.may_request() {
            if self.first_read_since_loss.is_none_or(|since| since.losses != losses) {
                self.first_read_since_loss =
                    Some(LiveSince { version: cx.broker.retained.read().version(), losses });
            }
            if !read_ahead.request(
                Filter::from_pattern(&self.filter),
                self.cursor.clone(),
                session.handle,
                cx,
            ) {
                return Some(Next::Again);
            }
        }
        (read_ahead.is_requested() && !cx.journal.is_overloaded()).then_some(Next::Wait)
    }
}

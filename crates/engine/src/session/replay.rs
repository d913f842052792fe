//! Sending a new subscription its retained messages, at the subscriber's pace.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde_bytes::Bytes;
use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;

use super::Session;
use super::backlog::Next;
use crate::DropReason;
use crate::QueueId;
use crate::context::{Context, QueueLabel};
use crate::journal::Growth;
use crate::journal::state::Key;
use crate::mail::credit::ByQoS;
use crate::routing::retained::{Cursor, Step};
use crate::routing::routes::Grant;
use crate::types::message::{Delivery, DeliveryOptions};

/// Looking up one retained topic costs about as much as moving this many bytes.
const STEP_BYTES: usize = 512;

/// A session's unfinished replays, oldest first. Those at QoS 0 can pass a full window.
#[derive(Default)]
pub(super) struct Replays {
    running: ByQoS<BTreeMap<ReplayKey, Replay>>,
    /// Live messages lost so far. After a loss, a replay no longer relies on them.
    losses: u64,
    /// What their filters and cursors take.
    text_memory: usize,
}

/// Differs between any two replays of a shard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReplayKey(NonZeroU64);

struct Replay {
    filter: Box<str>,
    grant: Grant,
    cursor: Cursor,
    /// The queue position at which it was asked for. Earlier messages go first.
    position: u64,
    /// Messages retained after this version reach the subscription live, so they are left out.
    version: u64,
    losses: u64,
}

impl Session {
    /// Starts sending the retained messages of a subscription, from `cursor` on. `version` is that
    /// of the retained messages at the moment when the subscription became visible.
    pub fn start_replay(&mut self, filter: &str, cursor: Cursor, version: u64, cx: &mut Context) {
        self.take_replay(filter);
        let key = ReplayKey(NonZeroU64::MIN.saturating_add(cx.replays_started));
        cx.replays_started += 1;
        let Some(subscription) = self.subscriptions.get_mut(filter) else { return };
        subscription.replay = Some(key);
        let grant = subscription.grant;
        if let Some(session) = self.reader() {
            cx.journal.put(session, Key::Replay(filter), &Bytes::new(&cursor.0));
        }
        let waiting = self.waiting();
        let (position, losses) = (waiting.queue.end(), waiting.replays.losses);
        let replay = Replay { filter: filter.into(), grant, cursor, position, version, losses };
        waiting.replays.insert(key, replay);
    }

    pub fn stop_replay(&mut self, filter: &str, cx: &mut Context) {
        if let Some((_, session)) = self.take_replay(filter).zip(self.reader()) {
            cx.journal.delete(session, Key::Replay(filter));
        }
    }

    /// The queue under which its replays' cursors are logged, if they are.
    pub(super) fn reader(&self) -> Option<QueueId> {
        self.is_persistent().then_some(self.address.id)
    }

    /// A lasting session's replay logs a copy of each message. Without room for that, it sends one at a time.
    pub(super) fn must_spare_log(&self, cx: &Context) -> bool {
        let is_replaying = self
            .waiting
            .as_ref()
            .is_some_and(|waiting| !waiting.replays.running[QoS::AtLeastOnce].is_empty());
        is_replaying && self.is_persistent() && !self.window.has_room(1) && !cx.may_log_more()
    }

    /// Lets a running replay carry on under the subscription's new options.
    pub fn update_replay(&mut self, filter: &str, grant: Grant) {
        if let Some((key, replay)) = self.take_replay(filter) {
            self.waiting().replays.insert(key, Replay { grant, ..replay });
        }
    }

    fn take_replay(&mut self, filter: &str) -> Option<(ReplayKey, Replay)> {
        let key = self.subscriptions.get(filter)?.replay?;
        let replays = &mut self.waiting.as_mut()?.replays;
        let (key, replay) = replays.running.0.iter_mut().find_map(|running| running.remove_entry(&key))?;
        replays.text_memory -= replay.text_memory();
        Some((key, replay))
    }
}

impl Replay {
    fn text_memory(&self) -> usize {
        self.filter.len() + self.cursor.0.capacity()
    }
}

impl Replays {
    fn insert(&mut self, key: ReplayKey, replay: Replay) {
        self.text_memory += replay.text_memory();
        self.running[replay.grant.options.qos].insert(key, replay);
    }

    #[inline]
    pub fn memory(&self) -> usize {
        // A tree's nodes have eleven places, and are a little over half full.
        let count: usize = self.running.0.iter().map(BTreeMap::len).sum();
        let places = if count == 0 { 0 } else { (count * 7 / 4).max(11) };
        self.text_memory + places * size_of::<(ReplayKey, Replay)>()
    }

    /// The most that the first replay at QoS 1 or 2 sends.
    pub fn next_qos(&self) -> Option<QoS> {
        self.running[QoS::AtLeastOnce].values().next().map(|replay| replay.grant.options.qos)
    }

    pub fn is_empty(&self) -> bool {
        self.running.0.iter().all(BTreeMap::is_empty)
    }

    /// Notes that a live message did not, or may not, reach the session.
    pub fn note_loss(&mut self) {
        self.losses += 1;
    }

    /// Moves the first replay that is due on by one topic. `front` is the position of the queue's
    /// first message, or `None` if the window is full.
    pub fn next(
        &mut self,
        front: Option<u64>,
        holder: QueueLabel,
        reader: Option<QueueId>,
        cx: &mut Context,
    ) -> Option<Next> {
        let [plain, reliable] = &mut self.running.0;
        let candidates = [plain.first_entry(), reliable.first_entry().filter(|_| front.is_some())];
        let mut entry = candidates.into_iter().flatten().min_by_key(|entry| *entry.key())?;
        let replay = entry.get_mut();
        if front.is_some_and(|front| front < replay.position) || cx.check_traffic().is_err() {
            return None;
        }
        cx.spend(STEP_BYTES + 8 * replay.text_memory());
        let filter = Filter::parse(&replay.filter).expect("it was parsed when subscribing");
        // Each value is read as it is sent, so an older one never follows a newer.
        let retained = cx.broker.retained.read();
        self.text_memory -= replay.text_memory();
        let step = retained.step(filter, &mut replay.cursor);
        // A persistent session logs its own copy of what it is sent, so without room for that the replay waits.
        let must_wait = matches!(step, Step::Match(found) if reader.is_some()
            && replay.grant.options.qos.min(found.message.envelope.qos).is_acknowledged()
            && !cx.journal.has_room_for(found.message.size(), Growth::Draining));
        if let (Step::Match(found), false) = (&step, must_wait) {
            replay.cursor.pass(found.message.view().topic);
        }
        self.text_memory += replay.text_memory();
        let found = match step {
            Step::Match(_) if must_wait => return None,
            Step::Match(found) => found,
            Step::Miss => return Some(Next::Again),
            Step::End => {
                if let Some(session) = reader {
                    cx.journal.delete(session, Key::Replay(&replay.filter));
                }
                self.text_memory -= entry.remove().text_memory();
                return Some(Next::Again);
            }
        };
        let arrives_live = found.version > replay.version && replay.losses == self.losses;
        if arrives_live || found.message.envelope.expires < cx.now {
            return Some(Next::Again);
        }
        cx.ledger.routed += 1;
        if replay.grant.options.no_local && *found.publisher == *holder.1 {
            let own = found.message.clone();
            drop(retained);
            cx.count_dropped(holder, Some(own.view().topic), DropReason::NoLocal, 1);
            return Some(Next::Again);
        }
        if let Some(session) = reader {
            cx.journal.put(session, Key::Replay(&replay.filter), &Bytes::new(&replay.cursor.0));
        }
        let terms =
            DeliveryOptions { retain: true, ..replay.grant.terms().for_message(&found.message.envelope) };
        Some(Next::Retained(Delivery { message: found.message.clone(), terms }))
    }
}

//! How a shard keeps its clients' histories, and lets watchers in.

use std::net::SocketAddr;
use std::sync::Arc;

use weirmq_codec::{Property, Version};

use super::Shard;
use crate::{
    ClaimedIdentity, ConnectRequest, HistoryEvent, RecentTopic, Refusal, RefusedConnect, Time, TraceKind,
    Watcher,
};

/// Each costs time for every packet.
pub const MAX_WATCHERS: usize = 8;

impl Shard {
    /// Adds a trace until it is closed. Says whether there was room for it.
    pub fn watch(&mut self, watcher: Arc<Watcher>) -> bool {
        let tap = self.cx.tap.get_or_insert_default();
        tap.forget_closed();
        let has_room = tap.watchers.len() < MAX_WATCHERS;
        tap.watchers.extend(has_room.then_some(watcher));
        has_room
    }

    pub fn recent_topics(&self, now: Time) -> Vec<RecentTopic> {
        self.recent.list(now)
    }

    /// Records a CONNECT that was refused. This must be the shard on [`crate::Broker::worker_of`] its client id.
    pub fn note_refusal(&mut self, client_id: &str, rebuff: RefusedConnect, now: Time) {
        self.begin(now);
        self.record_refusal(client_id, rebuff);
    }

    pub(super) fn record_refusal(&mut self, client_id: &str, rebuff: RefusedConnect) {
        let (RefusedConnect { peer, refusal: Refusal { code, reason }, .. }, cx) = (&rebuff, &mut self.cx);
        *cx.broker.disconnect_counts.lock().refused.entry(code.0).or_default() += 1;
        cx.trace(TraceKind::Refused, client_id, None, || format!("CONNECT from {peer}: {code}: {reason}"));
        let (note, now) = (HistoryEvent::Refused(Box::new(rebuff)), cx.now);
        if let Some(slot) = self.find(client_id) {
            self.queues[slot].note(note, now);
        } else if !client_id.is_empty() && !self.review.is_deleted {
            let mut history = self.archive.take(client_id).unwrap_or_default();
            history.add(note, 1, now);
            self.archive.file(client_id.into(), history, &mut self.cx);
        }
    }

    /// For a client that has logged in.
    pub(super) fn refuse_hello(
        &mut self,
        hello: &ConnectRequest,
        peer: SocketAddr,
        refusal: Refusal,
    ) -> Refusal {
        let claim = hello.username.clone().map_or(ClaimedIdentity::Anonymous, ClaimedIdentity::User);
        let client_id = if hello.id_was_assigned { "" } else { &hello.client_id };
        self.record_refusal(client_id, RefusedConnect { peer, refusal: refusal.clone(), claim });
        refusal
    }

    pub(super) fn trace_hello(&self, hello: &ConnectRequest, peer: SocketAddr) {
        self.cx.trace(TraceKind::In, &hello.client_id, None, || {
            let (version, start) =
                (hello.dialect.version, if hello.clean_start { "clean start" } else { "resuming" });
            let mut text =
                format!("CONNECT MQTT {version} from {peer}, {start}, keep alive {} s", hello.keep_alive);
            text.extend(hello.username.as_ref().map(|username| format!(", as {username:?}")));
            text.extend(
                hello.will.as_ref().map(|will| {
                    format!(", will on {:?}", String::from_utf8_lossy(will.message.view().topic))
                }),
            );
            let limits = [
                (Property::SessionExpiry, hello.session_expiry),
                (Property::ReceiveMaximum, hello.receive_maximum.into()),
            ];
            text.extend(
                limits
                    .iter()
                    .filter(|_| version == Version::V5)
                    .map(|(name, value)| format!("; {name}: {value}")),
            );
            text
        });
    }

    /// Notes the latest drops for the sessions and groups that they were meant for.
    #[inline]
    pub(super) fn file_drops(&mut self) {
        if self.cx.drops.is_empty() {
            return;
        }
        for (holder, reason, copies) in std::mem::take(&mut self.cx.drops) {
            if let Some(session) = self.queues.session(holder.slot, holder.id) {
                session.note_many(HistoryEvent::Dropped(reason), copies, self.cx.now);
            } else if let Some(group) = self.queues.group(holder) {
                group.drops.add(reason, copies);
            }
        }
    }
}

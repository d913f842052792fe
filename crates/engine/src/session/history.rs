//! What a session writes in its client's history as things happen.

use weirmq_codec::QoS;

use super::Session;
use crate::context::Context;
use crate::observe::history::clip;
use crate::types::message::MessageCow;
use crate::{ConnectionParams, DropReason, History, HistoryEvent, Time, TraceKind};

/// A window up to this size was chosen to protect a small device. The Mosquitto clients state 20 unasked.
const SMALL_WINDOW: u16 = 16;

impl Session {
    pub fn note(&mut self, note: HistoryEvent, now: Time) {
        self.note_many(note, 1, now);
    }

    pub fn note_many(&mut self, note: HistoryEvent, count: u64, now: Time) {
        let history = self.history.take().unwrap_or_else(|| Box::new(self.read_history()));
        let history = self.history.insert(history);
        if self.charge.is_budget_spent() {
            history.add_without_growing(note, count, now);
        } else {
            history.add(note, count, now);
        }
        self.update_charge();
    }

    /// A copy of its history, also where that has yet to be written down.
    pub fn read_history(&self) -> History {
        let Some(history) = &self.history else {
            let mut history = History::default();
            self.connection_note().into_iter().for_each(|(note, at)| history.add(note, 1, at));
            return history;
        };
        let mut history = History::clone(history);
        let lowered = history
            .records
            .iter_mut()
            .rfind(|record| matches!(record.note, HistoryEvent::MessageLowered(..)));
        lowered.into_iter().for_each(|record| record.count += u64::from(self.lowered.1));
        history
    }

    /// Whether it ends with its connection, or its client has discarded the last one to start this.
    pub fn is_new_each_time(&self) -> bool {
        let mut records = self.history.iter().flat_map(|history| &history.records);
        let is_fresh = self.link.as_ref().is_some_and(|link| link.clean_start);
        !self.is_persistent()
            || (is_fresh && records.any(|record| record.note == HistoryEvent::SessionDiscarded))
    }

    fn connection_note(&self) -> Option<(HistoryEvent, Time)> {
        let link = self.link.as_ref()?;
        let greeting = ConnectionParams {
            version: link.dialect.version,
            clean_start: link.clean_start,
            session_present: link.session_present,
            keep_alive: link.keep_alive,
            session_expiry: self.expiry,
            receive_maximum: link.receive_maximum,
            window: link.max_window,
            max_packet_size: link.dialect.max_packet_size,
        };
        Some((HistoryEvent::Connected(self.peer?, greeting), link.connected_at))
    }

    pub(super) fn note_connection(&mut self) {
        if let Some((note, at)) = self.connection_note().filter(|_| self.history.is_some()) {
            self.note(note, at);
        }
    }

    /// This may come with every message, so it writes a note once a second and counts in between.
    #[inline]
    pub(super) fn note_lowered(&mut self, draft: &MessageCow, qos: QoS, cx: &Context) {
        let second = (cx.now.0 >> 10) as u32;
        if self.lowered.0 == second {
            self.lowered.1 += 1;
        } else {
            self.write_lowered(draft, qos, second, cx);
        }
    }

    #[cold]
    fn write_lowered(&mut self, draft: &MessageCow, qos: QoS, second: u32, cx: &Context) {
        self.history = Some(Box::new(self.read_history()));
        self.lowered = (second, 0);
        self.note(HistoryEvent::MessageLowered(clip(draft.view.topic), draft.view.envelope.qos, qos), cx.now);
    }

    /// Notes that a QoS 0 message has been sent.
    #[inline]
    pub(super) fn note_plain(&mut self, draft: &MessageCow, cx: &Context) {
        if self.link().window <= SMALL_WINDOW || cx.tap.is_some() {
            self.count_plain(draft, cx);
        }
    }

    #[inline(never)]
    fn count_plain(&mut self, draft: &MessageCow, cx: &Context) {
        cx.trace(TraceKind::Delivered, &self.client_id, Some(draft.view.topic), || "at QoS 0".into());
        let link = self.link();
        // The second starts with its first message, or a burst could fall into two.
        let (started, count) = link.plain_burst;
        let now = (cx.now.0 >> 6) as u16;
        link.plain_burst =
            if now.wrapping_sub(started) < 16 { (started, count.saturating_add(1)) } else { (now, 1) };
        let window = link.window;
        if window <= SMALL_WINDOW && link.plain_burst.1 == window.max(4) + 1 {
            self.note(HistoryEvent::Qos0Burst(window), cx.now);
        }
    }

    /// Notes how an exchange has ended, if that was not well or is being watched.
    #[cold]
    pub(super) fn note_finished(&self, packet_id: u16, dropped: Option<DropReason>, cx: &mut Context) {
        let topic = cx.tap.as_ref().and_then(|tap| tap.topic_of(&self.client_id, TraceKind::Out, packet_id));
        match dropped {
            None => cx
                .trace(TraceKind::Delivered, &self.client_id, topic, || format!("#{packet_id} acknowledged")),
            Some(reason) => {
                let topic = topic.map(Vec::from);
                cx.count_dropped(self.holder(), topic.as_deref(), reason, 1);
            }
        }
    }
}

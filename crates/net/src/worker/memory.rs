//! Charging connections for their buffers, and closing those that hold the most when memory runs out.
//!
//! New clients and new state are refused at `max_memory`. Buffers cannot be refused, as they fill with what
//! clients that are already connected send or leave unread.

use std::time::{Duration, Instant};

use weirmq_engine::{DisconnectReason, Time};

use super::{Attached, Command, Connection, State, Worker};

/// Connections are closed while their buffers together hold more than this part of the budget. So when other
/// state has used the budget up, ordinary traffic carries on.
const BUFFER_SHARE_DIVISOR: u64 = 8;
/// That part is at least this much, however small the budget is.
const LEAST_BUFFER_SHARE_BYTES: u64 = 2 << 20;
/// Closing stops this part of the budget below it, which leaves room for new clients.
const HEADROOM_DIVISOR: u64 = 16;
/// The connections are looked at again once use has grown by this part of the budget, or after the interval.
const GROWTH_DIVISOR: u64 = 32;
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// With many connections the interval is longer: this many times what looking at them has taken.
const SCAN_INTERVAL_FACTOR: u32 = 200;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct MemoryWatch {
    next_scan: Time,
    used_at_scan: u64,
    quiet_until: Time,
}

impl Default for MemoryWatch {
    fn default() -> Self {
        Self { next_scan: Time(0), used_at_scan: 0, quiet_until: Time(0) }
    }
}

impl Connection {
    /// Brings its charge up to date. The engine charges for what it holds itself.
    #[inline]
    pub(super) fn update_charge(&mut self) {
        let own = match &self.state {
            State::Attached(_) => 0,
            state => size_of::<Self>() + state.memory(),
        };
        self.charge.set(own + self.stream.memory());
    }
}

impl State {
    fn memory(&self) -> usize {
        match self {
            Self::Greeting(greeting) => greeting.memory(),
            Self::Deciding(_, candidate) => candidate.memory(),
            Self::Admitted(_, admitted) => admitted.candidate.memory(),
            Self::Attached(_) => 0,
            Self::Relayed(relay) => relay.memory(),
            Self::Closing(closing) => closing.output.memory(),
        }
    }
}

impl Worker {
    #[inline]
    pub(super) fn watch_memory(&mut self) {
        let memory = &self.shared.memory;
        if !memory.is_spent() {
            return;
        }
        let has_grown = memory.used() >= self.memory_watch.used_at_scan + memory.budget() / GROWTH_DIVISOR;
        if has_grown || self.now >= self.memory_watch.next_scan {
            self.close_largest_holders();
        }
    }

    #[cold]
    fn close_largest_holders(&mut self) {
        let began = Instant::now();
        // The largest holders may be on a worker that is idle.
        let others = self.shared.doors.iter().enumerate().filter(|(index, _)| *index != self.index);
        others.for_each(|(_, door)| door.send(Command::WatchMemory));
        let mut holders = self.buffer_holders();
        let scan_time = began.elapsed();
        let budget = self.shared.memory.budget();
        let share =
            (budget / BUFFER_SHARE_DIVISOR).max(LEAST_BUFFER_SHARE_BYTES) / self.shared.doors.len() as u64;
        let mut total: u64 = holders.iter().map(|&(bytes, _)| bytes as u64).sum();
        let mut closed = 0;
        if total > share {
            holders.sort_unstable();
        }
        while total > share
            && self.shared.memory.used() > budget - budget / HEADROOM_DIVISOR
            && let Some((bytes, token)) = holders.pop()
        {
            self.close_for_memory(token);
            total -= bytes as u64;
            closed += 1;
        }
        let watch = &mut self.memory_watch;
        watch.used_at_scan = self.shared.memory.used();
        watch.next_scan = self.now + SCAN_INTERVAL.max(scan_time * SCAN_INTERVAL_FACTOR);
        if closed > 0 && self.now >= watch.quiet_until {
            watch.quiet_until = self.now + WARNING_INTERVAL;
            tracing::warn!(
                closed,
                "the server is at max_memory, and is closing the connections whose buffers hold the most"
            );
        }
    }

    /// About what closing each connection would free of its buffers, with its token.
    fn buffer_holders(&mut self) -> Vec<(usize, u32)> {
        let mut holders = Vec::new();
        for (token, connection) in &self.connections {
            let bytes = match &connection.state {
                State::Attached(Attached { lane, link, .. }) => {
                    self.lanes[*lane as usize].shard.buffered_bytes(*link)
                        + connection.stream.buffered_bytes()
                }
                State::Relayed(relay) => relay.buffered_bytes() + connection.stream.buffered_bytes(),
                State::Closing(closing) => connection.charge.bytes().max(closing.output.len()),
                // Whatever a client holds before it has been let in counts.
                State::Greeting(_) | State::Deciding(..) | State::Admitted(..) => connection.charge.bytes(),
            };
            holders.extend((bytes > 0).then_some((bytes, token as u32)));
        }
        holders
    }

    fn close_for_memory(&mut self, token: u32) {
        let connection = &self.connections[token as usize];
        if let State::Attached(Attached { lane, link, .. }) = connection.state {
            self.lanes[lane as usize].shard.disconnect(link, DisconnectReason::MemoryShortage, self.now);
            self.handle_engine_events(lane);
            self.schedule_lane(lane);
        } else {
            tracing::debug!(peer = %connection.arrival.peer, "closed: {}", DisconnectReason::MemoryShortage);
            self.remove(token);
        }
    }
}

//! Closing the connections whose buffers hold the most, when memory runs out.
//!
//! New clients and new state are refused at `max_memory`. Buffers cannot be refused, as they fill with what
//! clients that are already connected send or leave unread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirmq_engine::{DisconnectReason, Memory, Time, Token};

use super::attached::disconnect;
use super::connection::{Attached, State};
use super::context::Context;
use super::handle::Command;

/// Connections are closed only while their buffers together hold more than this fraction of the budget. So
/// when other state has used the budget up, ordinary traffic carries on.
const BUFFER_SHARE_DIVISOR: u64 = 8;
/// The buffers' share is at least this much, however small the budget is.
const MIN_BUFFER_SHARE_BYTES: u64 = 2 << 20;
/// Closing stops once this fraction of the budget is free, which leaves room for new clients.
const HEADROOM_DIVISOR: u64 = 16;
/// The connections are scanned again once use has grown by this fraction of the budget, or after the interval.
const GROWTH_DIVISOR: u64 = 32;
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// With many connections the interval is longer: this many times what the last scan took.
const SCAN_INTERVAL_FACTOR: u32 = 200;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct MemoryWatch {
    memory: Arc<Memory>,
    next_scan: Time,
    used_at_scan: u64,
    next_warning: Time,
}

impl MemoryWatch {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self { memory, next_scan: Time(0), used_at_scan: 0, next_warning: Time(0) }
    }

    #[inline]
    pub fn check(&mut self, cx: &mut Context) {
        if !self.memory.is_spent() {
            return;
        }
        let has_grown = self.memory.used() >= self.used_at_scan + self.memory.budget() / GROWTH_DIVISOR;
        if has_grown || cx.now() >= self.next_scan {
            self.close_largest_holders(cx);
        }
    }

    #[cold]
    fn close_largest_holders(&mut self, cx: &mut Context) {
        let began = Instant::now();
        let workers = cx.pool().workers();
        // The largest holders may be on a worker that is idle.
        for worker in (0..workers).filter(|&worker| worker != cx.index()) {
            cx.pool().send(worker, Command::CheckMemory);
        }
        let mut holders = buffer_holders(cx);
        let scan_time = began.elapsed();
        let budget = self.memory.budget();
        let share = (budget / BUFFER_SHARE_DIVISOR).max(MIN_BUFFER_SHARE_BYTES) / workers as u64;
        let mut total: u64 = holders.iter().map(|&(bytes, _)| bytes as u64).sum();
        let mut closed = 0;
        if total > share {
            holders.sort_unstable_by_key(|&(bytes, token)| (bytes, token.0));
        }
        while total > share
            && self.memory.used() > budget - budget / HEADROOM_DIVISOR
            && let Some((bytes, token)) = holders.pop()
        {
            close_for_memory(token, cx);
            total -= bytes as u64;
            closed += 1;
        }
        let now = cx.now();
        self.used_at_scan = self.memory.used();
        self.next_scan = now + SCAN_INTERVAL.max(scan_time * SCAN_INTERVAL_FACTOR);
        if closed > 0 && now >= self.next_warning {
            self.next_warning = now + WARNING_INTERVAL;
            tracing::warn!(
                closed,
                "the server is at max_memory, and is closing the connections whose buffers hold the most"
            );
        }
    }
}

/// The connections that hold buffers, each with about how many bytes closing it would free.
fn buffer_holders(cx: &mut Context) -> Vec<(usize, Token)> {
    let mut holders = Vec::new();
    for (token, connection) in cx.connections.iter() {
        let bytes = match &connection.state {
            State::Attached(Attached { task, id, .. }) => {
                cx.scheduler[*task].shard_mut().buffered_bytes(*id) + connection.stream.buffered_bytes()
            }
            State::Relayed(relay) => relay.buffered_bytes() + connection.stream.buffered_bytes(),
            State::Closing(closing) => connection.charged_bytes().max(closing.output().len()),
            // Until a client is attached, all that it holds counts.
            State::Handshake(_) | State::Authenticating(..) | State::Admitted(..) => {
                connection.charged_bytes()
            }
        };
        if bytes > 0 {
            holders.push((bytes, token));
        }
    }
    holders
}

fn close_for_memory(token: Token, cx: &mut Context) {
    let connection = &cx.connections[token];
    if matches!(connection.state, State::Attached(_)) {
        disconnect(token, DisconnectReason::MemoryShortage, cx);
    } else {
        tracing::debug!(peer = %connection.source.peer, "closed: {}", DisconnectReason::MemoryShortage);
        cx.remove(token);
    }
}

//! One broker's work on one worker. It goes in rounds: read, route, flush.
//!
//! A round may span many slices. It writes to each connection once, at its end, so the busier the
//! broker is, the more each system call carries. A client that is busy subscribing, or owes many
//! acknowledgements, is read without waiting for a round.

use std::collections::VecDeque;
use std::sync::Arc;

use weirmq_engine::{Broker, Shard, Time, Token};

/// Calls to [`Shard::run`] between a round's reads and its writes. This is enough for a burst of a
/// hundred messages to a thousand subscribers, and keeps a backlog from holding up the reads.
const RUNS_PER_ROUND: usize = 128;
/// A round skips to its writes once it has made this much output, which is not yet charged to anyone.
const MAX_UNFLUSHED_BYTES: usize = 16 << 20;

/// A round may stop reading after this many connections, if it has no more recipients to write to than that. Going on
/// could then save few writes, and its sockets would leave the CPU's cache before they are written to.
const SHORT_ROUND_READS: usize = 64;

/// Work that another thread wants done on a shard, in its broker's turn. It is called until it returns `true`.
pub type ShardTask = Box<dyn FnMut(&mut Shard, Time) -> bool + Send>;

/// A shard, the work that waits for it, and how far its round has got.
pub(in crate::worker) struct BrokerTask {
    shard: Shard,
    /// Connections that have input, have room for output again, or wait to be attached.
    ready: VecDeque<Token>,
    /// Like `ready`, for those that are served between any two steps of a round.
    urgent: VecDeque<Token>,
    was_last_step_urgent: bool,
    shard_tasks: VecDeque<ShardTask>,
    phase: Phase,
    /// How many connections the round has read.
    reads: usize,
    /// The shard has work from another thread, or its deadline has come.
    is_woken: bool,
    attached_count: u32,
}

/// Each holds the number of steps that it has left.
#[derive(Clone, Copy)]
enum Phase {
    Read(usize),
    Route(usize),
    Flush(usize),
}

/// The I/O that the worker must do for one step of a round.
pub(in crate::worker) enum Step {
    /// Read from this connection, or attach it. The token may be stale.
    Serve(Token),
    /// Write this connection's output.
    Flush(Token),
    /// The step was within the shard.
    NoIo,
}

impl BrokerTask {
    pub(super) fn new(shard: Shard) -> Self {
        Self {
            shard,
            ready: VecDeque::new(),
            urgent: VecDeque::new(),
            was_last_step_urgent: false,
            reads: 0,
            shard_tasks: VecDeque::new(),
            phase: Phase::Flush(0),
            is_woken: false,
            attached_count: 0,
        }
    }

    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    #[inline]
    pub fn shard_mut(&mut self) -> &mut Shard {
        &mut self.shard
    }

    #[inline]
    pub fn broker(&self) -> &Arc<Broker> {
        self.shard.broker()
    }

    /// The number of connections in the state `Attached` that belong to it.
    #[inline]
    pub fn attached_count(&self) -> u32 {
        self.attached_count
    }

    pub fn record_attached(&mut self) {
        self.attached_count += 1;
    }

    pub fn record_detached(&mut self) {
        debug_assert!(self.attached_count > 0, "the engine closes each attached connection once");
        self.attached_count -= 1;
    }

    pub(super) fn wake(&mut self) {
        self.is_woken = true;
    }

    #[inline]
    pub(super) fn push_ready(&mut self, token: Token, is_urgent: bool) {
        if is_urgent { &mut self.urgent } else { &mut self.ready }.push_back(token);
    }

    pub(super) fn push_shard_task(&mut self, shard_task: ShardTask) {
        self.shard_tasks.push_back(shard_task);
    }

    /// Advances the round by one step. `None` if there is nothing to do.
    #[inline]
    pub fn next_step(&mut self, now: Time) -> Option<Step> {
        // Urgent connections take at most every other step, so that they cannot stop the round.
        self.was_last_step_urgent = !self.was_last_step_urgent && !self.urgent.is_empty();
        let step = if self.was_last_step_urgent { None } else { self.next_step_of_round(now) };
        step.or_else(|| self.urgent.pop_front().map(Step::Serve))
    }

    #[inline]
    fn next_step_of_round(&mut self, now: Time) -> Option<Step> {
        loop {
            let must_run = self.is_woken || self.shard.has_work() || !self.shard_tasks.is_empty();
            match self.phase {
                Phase::Read(_) | Phase::Route(_) if self.shard.unflushed_bytes() >= MAX_UNFLUSHED_BYTES => {
                    self.phase = Phase::Flush(self.shard.begin_flush());
                }
                Phase::Read(left @ 1..)
                    if self.reads < SHORT_ROUND_READS.max(self.shard.unflushed_recipients()) =>
                {
                    self.reads += 1;
                    self.phase = Phase::Read(left - 1);
                    return Some(Step::Serve(
                        self.ready.pop_front().expect("the round began with this many"),
                    ));
                }
                Phase::Read(_) => self.phase = Phase::Route(RUNS_PER_ROUND),
                Phase::Route(left @ 1..) if must_run => {
                    self.phase = Phase::Route(left - 1);
                    self.run_shard(now);
                    return Some(Step::NoIo);
                }
                Phase::Route(_) => self.phase = Phase::Flush(self.shard.begin_flush()),
                Phase::Flush(left @ 1..) => {
                    self.phase = Phase::Flush(left - 1);
                    return Some(self.shard.poll_dirty().map_or(Step::NoIo, Step::Flush));
                }
                Phase::Flush(_) if must_run || !self.ready.is_empty() || self.shard.dirty_count() > 0 => {
                    self.phase = Phase::Read(self.ready.len());
                    self.reads = 0;
                }
                Phase::Flush(_) => return None,
            }
        }
    }

    /// Runs the shard once, and then one of the tasks that other threads have submitted.
    #[inline]
    fn run_shard(&mut self, now: Time) {
        self.shard.run(now);
        if let Some(mut shard_task) = self.shard_tasks.pop_front() {
            let is_done = shard_task(&mut self.shard, now);
            if !is_done {
                self.shard_tasks.push_back(shard_task);
            }
        }
        self.is_woken = self.shard.next_deadline() <= now;
    }
}

//! Decides who runs next on a worker.
//!
//! Work is divided into *turns*: one for each broker that has something to do, and one for all the unattached
//! connections. They run round robin for a time slice, and the worker polls between slices, so that one broker's
//! flood is not another's latency. [`overrun`] deals with turns that take longer than a slice.

mod overrun;
mod task;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use weirmq_engine::{Broker, BrokerId, Shard, Time, Token};

pub(super) use self::overrun::LONG_TURN;
use self::overrun::{Contention, Overruns, thread_cpu_time};
pub use self::task::ShardTask;
pub(super) use self::task::{BrokerTask, Step};
use super::timers::{Timer, Timers};
use super::tokens::TaskId;

/// How long a worker runs turns before it polls again.
pub(super) const SLICE: Duration = Duration::from_micros(250);

/// It owns the broker tasks, and is indexed by [`TaskId`].
pub(super) struct Scheduler {
    worker: usize,
    tasks: Slab<Entry>,
    by_broker: HashMap<BrokerId, TaskId>,
    /// Unattached connections that have something to do.
    unattached: VecDeque<Token>,
    /// Their turn is queued or running.
    is_unattached_scheduled: bool,
    run_queue: VecDeque<Turn>,
    contention: Contention,
}

struct Entry {
    task: BrokerTask,
    /// Its turn is queued or running, or it is suspended. In each case it must not be queued again.
    is_scheduled: bool,
    /// The deadline of its [`Timer::Shard`], or [`Time::NEVER`].
    shard_deadline: Time,
    /// The deadline of its [`Timer::ResumeTask`], or [`Time::NEVER`].
    suspended_until: Time,
    overruns: Overruns,
}

#[derive(Clone, Copy)]
pub(super) enum Turn {
    Unattached,
    Broker(TaskId),
}

/// Why a turn has ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TurnEnd {
    /// It needs no other turn until something schedules it.
    Idle,
    /// The slice ran out first. Pass the turn to [`Scheduler::requeue`].
    Preempted,
}

/// The set of tasks.
impl Scheduler {
    pub fn new(worker: usize) -> Self {
        Self {
            worker,
            tasks: Slab::new(),
            by_broker: HashMap::new(),
            unattached: VecDeque::new(),
            is_unattached_scheduled: false,
            run_queue: VecDeque::new(),
            contention: Contention::default(),
        }
    }

    /// Creates the task, with an empty shard, if the broker has none on this worker.
    pub fn task_for(&mut self, broker: &Arc<Broker>) -> TaskId {
        match self.by_broker.get(&broker.id()) {
            Some(&id) => id,
            None => self.add(Shard::new(Arc::clone(broker), self.worker)),
        }
    }

    /// Adds shards that were recovered from the log. They run at once, as their deadlines may have passed.
    pub fn add_recovered(&mut self, shards: Vec<Shard>) {
        for shard in shards {
            let id = self.add(shard);
            self.wake(id);
        }
    }

    fn add(&mut self, shard: Shard) -> TaskId {
        let broker = shard.broker().id();
        let id = TaskId(self.tasks.insert(Entry {
            task: BrokerTask::new(shard),
            is_scheduled: false,
            shard_deadline: Time::NEVER,
            suspended_until: Time::NEVER,
            overruns: Overruns::default(),
        }) as u32);
        self.by_broker.insert(broker, id);
        id
    }

    /// The task must have no turn in the queue: see [`Self::cancel_turns`].
    pub fn remove(&mut self, id: TaskId, timers: &mut Timers) {
        let entry = self.tasks.remove(id.0 as usize);
        timers.cancel(entry.shard_deadline, Timer::Shard(id));
        timers.cancel(entry.suspended_until, Timer::ResumeTask(id));
        self.by_broker.remove(&entry.task.broker().id());
    }

    /// The result is sorted.
    pub fn tasks_where(&self, predicate: impl Fn(&BrokerTask) -> bool) -> Vec<TaskId> {
        let matching = self.tasks.iter().filter(|(_, entry)| predicate(&entry.task));
        matching.map(|(index, _)| TaskId(index as u32)).collect()
    }

    pub fn tasks_mut(&mut self) -> impl Iterator<Item = &mut BrokerTask> {
        self.tasks.iter_mut().map(|(_, entry)| &mut entry.task)
    }

    #[inline]
    fn entry(&mut self, id: TaskId) -> &mut Entry {
        &mut self.tasks[id.0 as usize]
    }
}

/// Asking for turns.
impl Scheduler {
    #[inline]
    pub fn schedule(&mut self, id: TaskId) {
        let entry = self.entry(id);
        if !entry.is_scheduled {
            entry.is_scheduled = true;
            self.run_queue.push_back(Turn::Broker(id));
        }
    }

    /// Schedules a task, and has it call [`Shard::run`] in that turn.
    pub fn wake(&mut self, id: TaskId) {
        self[id].wake();
        self.schedule(id);
    }

    pub fn wake_broker(&mut self, broker: BrokerId) {
        if let Some(&id) = self.by_broker.get(&broker) {
            self.wake(id);
        }
    }

    /// `shard_task` is dropped unless the broker's lease is open.
    pub fn submit(&mut self, broker: &Arc<Broker>, shard_task: ShardTask) {
        if !broker.partition().lease.is_open() {
            return;
        }
        let id = self.task_for(broker);
        self[id].push_shard_task(shard_task);
        self.schedule(id);
    }

    #[inline]
    pub fn enqueue_for_task(&mut self, id: TaskId, token: Token, is_urgent: bool) {
        self[id].push_ready(token, is_urgent);
        self.schedule(id);
    }

    pub fn enqueue_unattached(&mut self, token: Token) {
        self.unattached.push_back(token);
        self.schedule_unattached();
    }

    pub fn schedule_unattached(&mut self) {
        if !self.is_unattached_scheduled {
            self.is_unattached_scheduled = true;
            self.run_queue.push_back(Turn::Unattached);
        }
    }

    pub fn handle_shard_timer(&mut self, id: TaskId) {
        self.entry(id).shard_deadline = Time::NEVER;
        self.wake(id);
    }

    pub fn handle_resume_timer(&mut self, id: TaskId) {
        let entry = self.entry(id);
        debug_assert!(entry.is_scheduled, "nothing else may have queued a suspended task");
        entry.suspended_until = Time::NEVER;
        self.run_queue.push_back(Turn::Broker(id));
    }

    /// `ids` must be sorted.
    pub fn cancel_turns(&mut self, ids: &[TaskId]) {
        self.run_queue.retain(|turn| !matches!(turn, Turn::Broker(id) if ids.binary_search(id).is_ok()));
    }
}

/// Running turns.
impl Scheduler {
    #[inline]
    pub fn has_turns(&self) -> bool {
        !self.run_queue.is_empty()
    }

    #[inline]
    pub fn next_turn(&mut self) -> Option<Turn> {
        self.run_queue.pop_front()
    }

    /// Puts a preempted turn at the back of the queue.
    #[inline]
    pub fn requeue(&mut self, turn: Turn) {
        self.run_queue.push_back(turn);
    }

    pub fn next_unattached(&mut self) -> Option<Token> {
        self.unattached.pop_front()
    }

    pub fn set_unattached_idle(&mut self) {
        debug_assert!(self.unattached.is_empty());
        self.is_unattached_scheduled = false;
    }

    #[inline]
    pub fn begin_turn(&mut self, id: TaskId, now: Time) {
        self.contention.record_turn(id, now);
    }

    /// Submits what the shard has gathered, and sets a timer for its next deadline.
    #[inline]
    pub fn end_turn(&mut self, id: TaskId, end: TurnEnd, timers: &mut Timers) {
        let entry = self.entry(id);
        entry.is_scheduled = end == TurnEnd::Preempted;
        let shard = entry.task.shard_mut();
        shard.end_turn();
        let deadline = shard.next_deadline();
        // A timer that fires too early only costs a turn, so it is never postponed.
        if deadline < entry.shard_deadline {
            timers.cancel(entry.shard_deadline, Timer::Shard(id));
            timers.insert(deadline, Timer::Shard(id));
            entry.shard_deadline = deadline;
        }
    }

    /// Puts off a turn that has not begun.
    pub fn postpone_turn(&mut self, id: TaskId, until: Time, timers: &mut Timers) {
        let entry = self.entry(id);
        entry.suspended_until = until;
        timers.insert(until, Timer::ResumeTask(id));
    }

    /// Whether more than one broker has had a turn lately.
    #[inline]
    pub fn is_contended(&self, now: Time) -> bool {
        self.contention.is_contended(now)
    }

    /// The thread's CPU time before a turn, if this task's turns are being measured.
    #[inline]
    pub fn start_measuring(&mut self, id: TaskId, now: Time) -> Option<Duration> {
        self.entry(id).overruns.is_measured(now).then(thread_cpu_time)
    }

    /// Accounts for a turn that took longer than [`LONG_TURN`], and suspends the task if it has overrun too
    /// much. Returns `end`, or `Idle` if the task is now suspended.
    pub fn record_long_turn(
        &mut self,
        id: TaskId,
        end: TurnEnd,
        cpu_time_before: Option<Duration>,
        now: Time,
        timers: &mut Timers,
    ) -> TurnEnd {
        // The turn may have removed the task.
        let Some(entry) = self.tasks.get_mut(id.0 as usize) else { return end };
        let is_rate_limited = entry.task.shard().plan().messages_per_second != u64::MAX;
        let cpu_time = cpu_time_before.map(|before| thread_cpu_time().saturating_sub(before));
        let Some(until) = entry.overruns.add(cpu_time, is_rate_limited, now) else { return end };
        entry.is_scheduled = true;
        entry.suspended_until = until;
        timers.insert(until, Timer::ResumeTask(id));
        TurnEnd::Idle
    }
}

impl Index<TaskId> for Scheduler {
    type Output = BrokerTask;

    #[inline]
    fn index(&self, id: TaskId) -> &BrokerTask {
        &self.tasks[id.0 as usize].task
    }
}

impl IndexMut<TaskId> for Scheduler {
    #[inline]
    fn index_mut(&mut self, id: TaskId) -> &mut BrokerTask {
        &mut self.entry(id).task
    }
}

//! The worker threads, each with an event loop.
//!
//! [`Worker`] owns the parts and coordinates them. A new connection passes through `acceptor.rs`,
//! `handshakes.rs` and `logins.rs`. From then on `attached.rs` serves it, or `relays.rs` if its broker
//! runs on another node. `scheduler/` decides who runs when. Other threads come in through `pool.rs`.

mod acceptor;
mod attached;
mod connection;
mod context;
mod handle;
mod handover;
mod handshakes;
mod logins;
mod memory;
mod pool;
mod ready_channels;
mod relays;
mod scheduler;
mod server;
mod timers;
mod tokens;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::Events;
use mio::event::Event;
use weirmq_engine::{DisconnectReason, Partition, Token};

use self::acceptor::Acceptor;
use self::connection::{ClosingProgress, Connection, State};
use self::context::{Context, Interrupted};
use self::handle::Command;
use self::handover::Handover;
use self::handshakes::Handshakes;
use self::memory::MemoryWatch;
pub use self::pool::{Tunnel, WorkerPool};
use self::relays::Relays;
pub use self::scheduler::ShardTask;
use self::scheduler::{LONG_TURN, SLICE, Turn, TurnEnd};
pub use self::server::{Server, ServerBuilder};
use self::timers::Timer;
use self::tokens::{LISTENERS, TaskId, WAKER};
use crate::relay::RelayEnd;

const EVENTS_PER_POLL: usize = 4096;
/// How long a stop waits for the last acknowledgements, which a failed disk would hold back for ever.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
/// How often a paused task looks whether its lease has been renewed.
const LEASE_POLL: Duration = Duration::from_millis(50);

struct Worker {
    inbox: mpsc::Receiver<Command>,
    acceptor: Acceptor,
    handshakes: Handshakes,
    relays: Relays,
    memory_watch: MemoryWatch,
    /// The first partition, with which all others share their count of busy workers.
    partition: Arc<Partition>,
    cx: Context,
    /// It is dropped after the shards in `cx`, since other threads wait on it for those to be gone.
    handover: Handover,
}

/// The event loop. Events only queue work, which is then done in turns.
impl Worker {
    fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_POLL);
        let mut preempted = None;
        let mut was_busy = false;
        while !self.has_stopped() {
            let is_busy = preempted.is_some() || self.cx.scheduler.has_turns();
            if std::mem::replace(&mut was_busy, is_busy) != is_busy {
                self.partition.report_busy(is_busy);
            }
            let timeout =
                if is_busy { Some(Duration::ZERO) } else { self.cx.timers.time_until_next(self.cx.now()) };
            if let Err(Interrupted) = self.cx.poll(&mut events, timeout) {
                continue;
            }
            let slice_end = self.cx.read_clock() + SLICE;
            self.handle_events(&events);
            self.handle_timers();
            self.memory_watch.check(&mut self.cx);
            if self.has_stopped() {
                break;
            }
            // The turn that used up the last slice goes behind those that have just woken.
            if let Some(turn) = preempted {
                self.cx.scheduler.requeue(turn);
            }
            preempted = self.run_turns(slice_end);
        }
        for task in self.cx.scheduler.tasks_mut() {
            task.shard_mut().end_turn();
        }
    }

    fn handle_events(&mut self, events: &Events) {
        let mut has_commands = false;
        for event in events {
            match event.token() {
                WAKER => has_commands = true,
                LISTENERS => self.acceptor.wake(&mut self.cx),
                mio::Token(poll_token) => self.handle_socket_event(Token(poll_token as u32), event),
            }
        }
        while has_commands && let Ok(command) = self.inbox.try_recv() {
            self.handle_command(command);
        }
    }

    #[inline]
    fn handle_socket_event(&mut self, token: Token, event: &Event) {
        let Some(connection) = self.cx.connections.get_mut(token) else { return };
        let is_unblocked = connection.stream.handle_event(event);
        if connection.has_work_after_event(is_unblocked) {
            self.cx.enqueue(token);
        }
    }

    /// The token may be stale, which costs only a poll that finds nothing.
    fn handle_channel_event(&mut self, token: Token) {
        let Some(connection) = self.cx.connections.get_mut(token) else { return };
        let has_work = if let State::Relayed(relay) = &mut connection.state {
            relay.poll_channel();
            true
        } else {
            let is_unblocked = connection.stream.poll_channel();
            connection.has_work_after_event(is_unblocked)
        };
        // The input may have to wait for a long time, so it counts toward `max_memory`.
        connection.update_charge();
        if has_work {
            self.cx.enqueue(token);
        }
    }

    fn handle_command(&mut self, command: Command) {
        let cx = &mut self.cx;
        match command {
            Command::RecordHttpFailure(source, failure, connect) => {
                self.handshakes.record_http_failure(source, failure, &connect, &self.relays, cx)
            }
            Command::StartHandshake(connection) => self.handshakes.start(*connection, &self.relays, cx),
            Command::Adopt(connection, admitted) => {
                if let Some(token) = cx.insert(*connection) {
                    attached::queue_for_attach(token, admitted, cx);
                }
            }
            Command::AuthCompleted(ticket, result) => {
                self.handshakes.handle_auth_result(ticket, result, &self.relays, cx);
            }
            Command::RunOnShard(broker, shard_task) => cx.scheduler.submit(&broker, shard_task),
            Command::Wake(broker) => cx.scheduler.wake_broker(broker),
            Command::Resume(shards, _guard) => cx.scheduler.add_recovered(shards),
            Command::Release(partition, guard) => self.handover.release(&partition, &guard, cx),
            Command::KeepRelays(nodes) => self.relays.retain(&nodes, cx),
            Command::PollChannels => {
                for token in cx.ready_channels().take() {
                    self.handle_channel_event(token);
                }
            }
            Command::CheckMemory => {}
            Command::Stop => self.stop(),
        }
    }

    fn handle_timers(&mut self) {
        let now = self.cx.now();
        while let Some(timer) = self.cx.timers.pop_expired(now) {
            match timer {
                Timer::Connection(token) => self.handle_connection_timeout(Token(token)),
                Timer::Shard(task) => self.cx.scheduler.handle_shard_timer(task),
                Timer::ResumeTask(task) => self.cx.scheduler.handle_resume_timer(task),
                Timer::ResumeAccepting => self.acceptor.wake(&mut self.cx),
                Timer::StopDeadline => return self.cx.connections.drop_all(),
            }
        }
    }

    fn handle_connection_timeout(&mut self, token: Token) {
        let cx = &mut self.cx;
        match cx.connections[token].state {
            State::Handshake(_) | State::Authenticating(..) => {
                self.handshakes.handle_timeout(token, &self.relays, cx)
            }
            State::Relayed(_) => self.relays.end(token, RelayEnd::NodeLost, cx),
            _ => drop(cx.remove(token)),
        }
    }

    fn stop(&mut self) {
        let cx = &mut self.cx;
        cx.set_stopping();
        cx.timers.insert(cx.now() + STOP_TIMEOUT, Timer::StopDeadline);
        self.acceptor.close();
        for token in cx.connections.tokens_where(|_| true) {
            match cx.connections[token].state {
                State::Handshake(_) | State::Authenticating(..) => drop(cx.remove(token)),
                State::Attached(_) => {
                    attached::read_and_disconnect(token, DisconnectReason::ShuttingDown, cx)
                }
                State::Relayed(_) => self.relays.shut_down(token, cx),
                // The first is refused in its broker's turn, and the second ends by itself.
                State::Admitted(..) | State::Closing(_) => {}
            }
        }
    }

    fn has_stopped(&self) -> bool {
        self.cx.is_stopping() && self.cx.connections.is_empty()
    }
}

/// Turns. Each of these works until `slice_end` at the latest, give or take one step.
impl Worker {
    /// Returns the turn that the end of the slice has preempted, if any.
    fn run_turns(&mut self, slice_end: Instant) -> Option<Turn> {
        while let Some(turn) = self.cx.scheduler.next_turn() {
            let end = match turn {
                Turn::Unattached => self.run_unattached_turn(slice_end),
                Turn::Broker(task) => self.run_broker_turn(task, slice_end),
            };
            if end == TurnEnd::Preempted {
                return Some(turn);
            }
            if self.cx.scheduler.has_turns() && self.cx.read_clock() >= slice_end {
                break;
            }
        }
        None
    }

    /// Runs a task, and times it if other brokers want this worker too.
    #[inline]
    fn run_broker_turn(&mut self, task: TaskId, slice_end: Instant) -> TurnEnd {
        let now = self.cx.now();
        if !self.cx.scheduler[task].broker().partition().lease.holds(now) {
            self.pause_or_abandon(task);
            return TurnEnd::Idle;
        }
        self.cx.scheduler.begin_turn(task, now);
        if !self.cx.scheduler.is_contended(now) {
            return self.run_task(task, slice_end);
        }
        let began = self.cx.read_clock();
        let cpu_time_before = self.cx.scheduler.start_measuring(task, self.cx.now());
        let end = self.run_task(task, slice_end);
        if self.cx.read_clock() - began <= LONG_TURN {
            return end;
        }
        let now = self.cx.now();
        self.cx.scheduler.record_long_turn(task, end, cpu_time_before, now, &mut self.cx.timers)
    }

    /// For a task whose lease does not hold.
    #[cold]
    fn pause_or_abandon(&mut self, task: TaskId) {
        let cx = &mut self.cx;
        if cx.scheduler[task].broker().partition().lease.has_ended() {
            self.handover.abandon_ended(cx);
        } else {
            let until = cx.now() + LEASE_POLL;
            cx.scheduler.postpone_turn(task, until, &mut cx.timers);
        }
    }

    fn run_task(&mut self, task: TaskId, slice_end: Instant) -> TurnEnd {
        let cx = &mut self.cx;
        let end = loop {
            let now = cx.now();
            let Some(step) = cx.scheduler[task].next_step(now) else { break TurnEnd::Idle };
            attached::perform(step, task, cx);
            if cx.read_clock() >= slice_end {
                break TurnEnd::Preempted;
            }
        };
        cx.scheduler.end_turn(task, end, &mut cx.timers);
        if end == TurnEnd::Idle {
            self.handover.remove_if_done(task, cx);
        }
        end
    }

    /// Alternates between accepting and serving, so that neither can starve the other.
    fn run_unattached_turn(&mut self, slice_end: Instant) -> TurnEnd {
        loop {
            self.acceptor.accept(&self.handshakes, &self.relays, &mut self.cx);
            if let Some(token) = self.cx.scheduler.next_unattached() {
                self.serve_unattached(token);
            } else if !self.acceptor.is_ready() {
                self.cx.scheduler.set_unattached_idle();
                return TurnEnd::Idle;
            }
            if self.cx.read_clock() >= slice_end {
                return TurnEnd::Preempted;
            }
        }
    }

    fn serve_unattached(&mut self, token: Token) {
        let cx = &mut self.cx;
        let Some(connection) = cx.connections.get_mut(token) else { return };
        match connection.state {
            State::Handshake(_) => {
                connection.set_queued(false);
                self.handshakes.read(token, &self.relays, cx);
            }
            State::Relayed(_) => {
                connection.set_queued(false);
                self.relays.forward(token, cx);
            }
            State::Closing(_) => {
                connection.set_queued(false);
                continue_closing(token, cx);
            }
            // The entry is stale, and the connection may be in a task's queue by now.
            State::Authenticating(..) | State::Admitted(..) | State::Attached(_) => {}
        }
        if let Some(connection) = cx.connections.get_mut(token) {
            connection.update_charge();
        }
    }
}

fn continue_closing(token: Token, cx: &mut Context) {
    let Connection { stream, state: State::Closing(closing), .. } = &mut cx.connections[token] else {
        return;
    };
    match closing.advance(stream, &mut cx.buffers) {
        ClosingProgress::Done => drop(cx.remove(token)),
        ClosingProgress::Readable => cx.enqueue(token),
        ClosingProgress::Blocked => {}
    }
}

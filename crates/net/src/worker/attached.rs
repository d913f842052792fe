//! A broker's turn on this worker. It works in rounds: read, route, flush.
//!
//! A round may span many slices. It writes to each connection once, at its end, so the busier the
//! broker is, the more each system call carries.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use weirmq_engine::{Broker, Busy, Charge, DisconnectReason, Event, Flow, Refusal, Shard, Time, Token};

use super::handover::Pending;
use super::handshakes::Candidate;
use super::overrun::{LONG_TURN, Overruns, thread_time};
use super::{Attached, State, Timer, Turn, Worker};
use crate::{InputEnd, Received, ShardTask};

/// Calls into the engine between a round's reads and its writes. This is enough for a burst of a
/// hundred messages to a thousand subscribers, and keeps a backlog from holding up the reads.
const RUNS_PER_ROUND: usize = 128;
/// A round goes on to its writes once it has made this much output, which is not yet charged to anyone.
const UNFLUSHED_BYTES: usize = 16 << 20;
/// On a worker that brokers share, one step writes at most this much to a connection.
const SHARED_WRITE_BYTES: usize = 256 << 10;

pub(super) struct Lane {
    pub shard: Shard,
    /// Connections with input, with room for output again, or waiting to attach.
    pub ready: VecDeque<u32>,
    orders: VecDeque<ShardTask>,
    phase: Phase,
    has_turn: bool,
    /// The shard has mail, or a deadline has come.
    is_woken: bool,
    timer: Time,
    overruns: Overruns,
    /// While it sits out: until when. It counts as having a turn meanwhile, so that it is not given one.
    returns_at: Time,
    attached: u32,
    /// It goes once no connection is attached.
    pub leaving: Option<Pending>,
}

/// Each holds the number of steps that it has left.
#[derive(Clone, Copy)]
enum Phase {
    Read(usize),
    Route(usize),
    Flush(usize),
}

impl Worker {
    pub(super) fn lane_for(&mut self, broker: &Arc<Broker>) -> u32 {
        let known = self.lane_of.get(&broker.id()).copied();
        known.unwrap_or_else(|| self.add_lane(Shard::new(Arc::clone(broker), self.index)))
    }

    /// Takes on a shard from before the server or its lease started, whose deadlines may have passed.
    pub fn resume_lane(&mut self, shard: Shard) {
        let lane = self.add_lane(shard);
        self.wake_lane(lane);
    }

    fn add_lane(&mut self, shard: Shard) -> u32 {
        self.lane_of.insert(shard.broker().id(), self.lanes.vacant_key() as u32);
        let (ready, orders, phase) = (VecDeque::new(), VecDeque::new(), Phase::Flush(0));
        self.lanes.insert(Lane {
            shard,
            ready,
            orders,
            phase,
            has_turn: false,
            is_woken: false,
            timer: Time::NEVER,
            overruns: Overruns::default(),
            returns_at: Time::NEVER,
            attached: 0,
            leaving: None,
        }) as u32
    }

    #[inline]
    pub(super) fn schedule_lane(&mut self, lane: u32) {
        if !std::mem::replace(&mut self.lanes[lane as usize].has_turn, true) {
            self.turns.push_back(Turn::Lane(lane));
        }
    }

    pub(super) fn wake_lane(&mut self, lane: u32) {
        self.lanes[lane as usize].is_woken = true;
        self.schedule_lane(lane);
    }

    pub(super) fn take_order(&mut self, broker: &Arc<Broker>, order: ShardTask) {
        if !broker.partition().lease.is_open(self.now) {
            return;
        }
        let lane = self.lane_for(broker);
        self.lanes[lane as usize].orders.push_back(order);
        self.schedule_lane(lane);
    }

    pub(super) fn handle_lane_timer(&mut self, lane: u32) {
        self.lanes[lane as usize].timer = Time::NEVER;
        self.wake_lane(lane);
    }

    /// Gives a lane its turn, and says whether it is to have another soon.
    #[inline]
    pub(super) fn take_turn(&mut self, index: u32, slice_end: Instant) -> bool {
        self.sharing.note_turn(index, self.now);
        if !self.sharing.is_shared(self.now) {
            return self.run_lane(index, slice_end);
        }
        let began = self.tick();
        let cpu_before = self.lanes[index as usize].overruns.is_measured(self.now).then(thread_time);
        let has_more = self.run_lane(index, slice_end);
        let is_long = self.tick() - began > LONG_TURN;
        let Some(lane) = self.lanes.get_mut(index as usize).filter(|_| is_long) else { return has_more };
        let is_limited = lane.shard.plan().messages_per_second != u64::MAX;
        let cpu_time = cpu_before.map(|before| thread_time().saturating_sub(before));
        let Some(returns_at) = lane.overruns.add(cpu_time, is_limited, self.now) else { return has_more };
        lane.has_turn = true;
        lane.returns_at = returns_at;
        self.timers.insert((returns_at, Timer::Return(index)));
        false
    }

    pub(super) fn end_sitting_out(&mut self, lane: u32) {
        self.lanes[lane as usize].returns_at = Time::NEVER;
        self.turns.push_back(Turn::Lane(lane));
    }

    /// Works until `slice_end`, and says whether there is more to do.
    fn run_lane(&mut self, index: u32, slice_end: Instant) -> bool {
        if !self.lanes[index as usize].shard.broker().partition().lease.holds(self.now) {
            self.abandon_lapsed();
            return false;
        }
        let mut has_more = true;
        while has_more {
            has_more = self.step(index);
            if has_more && self.tick() >= slice_end {
                break;
            }
        }
        let lane = &mut self.lanes[index as usize];
        lane.has_turn = has_more;
        lane.shard.end_round();
        let deadline = lane.shard.next_deadline();
        if deadline < lane.timer {
            self.timers.remove(&(lane.timer, Timer::Lane(index)));
            self.timers.insert((deadline, Timer::Lane(index)));
            lane.timer = deadline;
        }
        if !has_more && (lane.shard.is_finished() || (lane.leaving.is_some() && lane.attached == 0)) {
            self.remove_lane(index);
        }
        has_more
    }

    pub(super) fn remove_lane(&mut self, index: u32) {
        let lane = self.lanes.remove(index as usize);
        self.timers.remove(&(lane.timer, Timer::Lane(index)));
        self.timers.remove(&(lane.returns_at, Timer::Return(index)));
        self.lane_of.remove(&lane.shard.broker().id());
    }

    /// Does the next piece of the round. Returns `false` if there is none.
    #[inline]
    fn step(&mut self, index: u32) -> bool {
        let lane = &mut self.lanes[index as usize];
        loop {
            let must_run = lane.is_woken || lane.shard.has_work() || !lane.orders.is_empty();
            match lane.phase {
                Phase::Read(_) | Phase::Route(_) if lane.shard.unflushed_bytes() >= UNFLUSHED_BYTES => {
                    lane.phase = Phase::Flush(lane.shard.begin_flush());
                }
                Phase::Read(left @ 1..) => {
                    lane.phase = Phase::Read(left - 1);
                    let token = lane.ready.pop_front().expect("the round began with this many");
                    self.serve(index, token);
                    break;
                }
                Phase::Read(_) => lane.phase = Phase::Route(RUNS_PER_ROUND),
                Phase::Route(left @ 1..) if must_run => {
                    lane.phase = Phase::Route(left - 1);
                    lane.shard.run(self.now);
                    if let Some(mut order) = lane.orders.pop_front()
                        && !order(&mut lane.shard, self.now)
                    {
                        lane.orders.push_back(order);
                    }
                    lane.is_woken = lane.shard.next_deadline() <= self.now;
                    break;
                }
                Phase::Route(_) => lane.phase = Phase::Flush(lane.shard.begin_flush()),
                Phase::Flush(left @ 1..) => {
                    lane.phase = Phase::Flush(left - 1);
                    if let Some(Token(token)) = lane.shard.poll_dirty() {
                        self.flush(token);
                    }
                    break;
                }
                Phase::Flush(_) if must_run || !lane.ready.is_empty() || lane.shard.dirty_count() > 0 => {
                    lane.phase = Phase::Read(lane.ready.len());
                }
                Phase::Flush(_) => return false,
            }
        }
        self.handle_engine_events(index);
        true
    }

    #[inline]
    pub(super) fn handle_engine_events(&mut self, lane: u32) {
        while let Some(event) = self.lanes[lane as usize].shard.poll_event() {
            match event {
                Event::Flush(Token(token)) => self.flush(token),
                Event::Read(Token(token)) => {
                    let connection = &mut self.connections[token as usize];
                    if let State::Attached(attached) = &mut connection.state {
                        attached.is_held = false;
                    }
                    if connection.stream.is_readable() {
                        self.list(token);
                    }
                }
                Event::Close { token: Token(token), output, reason: cause } => {
                    tracing::debug!(peer = %self.connections[token as usize].arrival.peer, "disconnected: {cause}");
                    self.lanes[lane as usize].attached -= 1;
                    self.close(token, output);
                }
            }
        }
    }

    #[inline]
    fn serve(&mut self, lane: u32, token: u32) {
        let Some(connection) = self.connections.get_mut(token as usize) else { return };
        match &mut connection.state {
            State::Attached(attached) if attached.lane == lane => {
                connection.is_listed = false;
                if std::mem::take(&mut attached.is_unblocked) {
                    self.flush(token);
                }
                self.read(token);
            }
            State::Admitted(own, _) if *own == lane => self.attach(lane, token),
            _ => {}
        }
    }

    #[inline]
    fn read(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        let State::Attached(attached) = &mut connection.state else { return };
        if attached.is_held || attached.has_ended || !connection.stream.is_readable() {
            return;
        }
        let Received { bytes, ending } = connection.stream.read(&mut self.buffers);
        self.lanes[attached.lane as usize].receive(attached, bytes, ending, self.now);
        connection.stream.flush();
        connection.update_charge();
        if connection.stream.is_readable() {
            self.list(token);
        }
    }

    #[inline]
    fn flush(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        let State::Attached(attached) = &mut connection.state else { return };
        let (shard, link) = (&mut self.lanes[attached.lane as usize].shard, attached.link);
        let mut allowed = if self.sharing.is_shared(self.now) { SHARED_WRITE_BYTES } else { usize::MAX };
        while let Some(mut output) = shard.output(link) {
            let length = output.len;
            output.len = length.min(allowed);
            let count = connection.stream.write(output.slices());
            if count == 0 {
                shard.handle_blocked(link);
                break;
            }
            shard.handle_written(link, count);
            allowed -= count;
            if count == length {
                break;
            }
            // The rest follows in the next round.
            attached.is_unblocked |= allowed == 0;
        }
        let has_more = attached.is_unblocked;
        connection.update_charge();
        if has_more || connection.stream.is_broken() {
            // What it sent before it went is still to be read.
            self.list(token);
        }
    }

    fn attach(&mut self, index: u32, token: u32) {
        let State::Admitted(_, admitted) = self.take_state(token) else {
            unreachable!("the caller has matched the state");
        };
        let Candidate { hello, input, ending, .. } = admitted.candidate;
        let capabilities = hello.capabilities;
        if self.stopping {
            return self.refuse(token, capabilities, &Refusal::ShuttingDown);
        }
        if !self.lanes[index as usize].shard.broker().partition().lease.is_open(self.now) {
            return self.refuse(token, capabilities, &Busy::BrokerMoving.into());
        }
        if let Some(Token(old)) = self.lanes[index as usize].shard.connection_of(&hello.client_id) {
            self.read_last(old);
        }
        let (connection, lane) = (&mut self.connections[token as usize], &mut self.lanes[index as usize]);
        tracing::debug!(peer = %connection.arrival.peer, client_id = ?hello.client_id, "connecting with MQTT {}", capabilities.version);
        let link = match lane.shard.attach(hello, connection.arrival.peer, Token(token), self.now) {
            Ok(link) => link,
            Err(refusal) => return self.refuse(token, capabilities, &refusal),
        };
        lane.attached += 1;
        connection.charge = Charge::new(lane.shard.broker().gauge());
        let mut attached =
            Attached { lane: index, link, is_held: false, has_ended: false, is_unblocked: false };
        lane.receive(&mut attached, &input, ending, self.now);
        connection.state = State::Attached(attached);
        connection.ticket = None;
        connection.update_charge();
        if connection.stream.is_readable() {
            self.list(token);
        }
    }

    /// Reads once more from a connection that is about to be closed, in case its last
    /// acknowledgements have arrived unnoticed.
    fn read_last(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        if let State::Attached(attached) = &mut connection.state {
            attached.is_held = false;
            connection.stream.expect_input();
            self.read(token);
        }
    }

    /// Disconnects a client because its broker is stopping here.
    pub(super) fn shut_out(&mut self, token: u32, cause: DisconnectReason) {
        let State::Attached(Attached { lane, link, .. }) = self.connections[token as usize].state else {
            return;
        };
        self.read_last(token);
        self.lanes[lane as usize].shard.disconnect(link, cause, self.now);
        self.handle_engine_events(lane);
        self.schedule_lane(lane);
    }
}

impl Lane {
    /// Gives the engine what a read has brought.
    #[inline]
    fn receive(&mut self, attached: &mut Attached, bytes: &[u8], ending: Option<InputEnd>, now: Time) {
        if !bytes.is_empty() {
            attached.is_held = self.shard.handle_input(attached.link, bytes, now) == Flow::Hold;
        }
        let Some(ending) = ending else { return };
        attached.has_ended = true;
        match cause_of(&ending) {
            Some(cause) => self.shard.disconnect(attached.link, cause, now),
            None => self.shard.handle_closed(attached.link, now),
        }
    }
}

/// `None` if the client has simply gone.
fn cause_of(ending: &InputEnd) -> Option<DisconnectReason> {
    Some(match *ending {
        InputEnd::Closed | InputEnd::Socket(_) => return None,
        InputEnd::Severed => DisconnectReason::NodeLost,
        InputEnd::Tls(_) => DisconnectReason::Transport("the client broke the TLS protocol"),
        InputEnd::WebSocket(_) => {
            DisconnectReason::Transport("the client broke the rules of MQTT over WebSocket")
        }
    })
}

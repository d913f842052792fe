//! Moving bytes between sockets and shards. Every packet of a connected client passes through here.

use std::sync::Arc;

use weirmq_engine::{Busy, DisconnectReason, Event, Flow, Reauthentication, Refusal, Shard, Time, Token};

use super::connection::{Admitted, Attached, PendingClient, State};
use super::context::Context;
use super::scheduler::Step;
use super::tokens::TaskId;
use crate::transport::{InputEnd, Received};

/// While brokers contend for a worker, one step writes at most this much to a connection.
const CONTENDED_WRITE_BYTES: usize = 256 << 10;
/// A client with this many messages in flight is read ahead of others. Their memory is then freed, and used again,
/// while it is still in the CPU's cache.
const MANY_IN_FLIGHT: u16 = 64;

/// Does the I/O for one step of a task's round, and whatever the shard asks for after it.
#[inline]
pub(super) fn perform(step: Step, task: TaskId, cx: &mut Context) {
    match step {
        Step::Serve(token) => serve(token, task, cx),
        Step::Flush(token) => flush(token, cx),
        Step::NoIo => {}
    }
    handle_shard_events(task, cx);
}

#[inline]
fn handle_shard_events(task: TaskId, cx: &mut Context) {
    while let Some(event) = cx.scheduler[task].shard_mut().poll_event() {
        match event {
            Event::Flush(token) => flush(token, cx),
            Event::FlushSubscribeAck(token) => {
                if let State::Attached(attached) = &mut cx.connections[token].state {
                    attached.is_subscribing = true;
                }
                flush(token, cx);
            }
            Event::Read(token) => {
                let connection = &mut cx.connections[token];
                if let State::Attached(attached) = &mut connection.state {
                    attached.is_read_paused = false;
                }
                if connection.stream.is_readable() {
                    cx.enqueue(token);
                }
            }
            Event::KeepAliveDue(token) => check_keep_alive(token, cx),
            Event::Close { token, output, reason } => {
                tracing::debug!(peer = %cx.connections[token].source.peer, "disconnected: {reason}");
                cx.scheduler[task].record_detached();
                cx.close(token, output);
            }
            Event::Reauthenticate(request) => reauthenticate(request, task, cx),
        }
    }
}

/// A busy or stalled server must not disconnect a client whose packet it has yet to read.
#[cold]
fn check_keep_alive(token: Token, cx: &mut Context) {
    let State::Attached(Attached { task, id, .. }) = cx.connections[token].state else { return };
    read_before_disconnect(token, cx);
    let now = cx.now();
    cx.scheduler[task].shard_mut().check_keep_alive(id, now);
}

/// The result comes back to the shard in its broker's turn.
#[cold]
fn reauthenticate(request: Reauthentication, task: TaskId, cx: &Context) {
    let broker = cx.scheduler[task].broker();
    let (pool, worker, own_broker) = (cx.pool().clone(), cx.index(), Arc::clone(broker));
    let answer = move |request, result| {
        let mut result = Some(result);
        let deliver = move |shard: &mut Shard, now| {
            if let Some(result) = result.take() {
                shard.handle_reauthentication(&request, result, now);
            }
            true
        };
        pool.submit(worker, &own_broker, Box::new(deliver));
    };
    cx.auth().reauthenticate(broker, request, Box::new(answer));
}

/// Does nothing if the token is stale: the connection may have closed, and another may have its token.
#[inline]
fn serve(token: Token, task: TaskId, cx: &mut Context) {
    let Some(connection) = cx.connections.get_mut(token) else { return };
    match &mut connection.state {
        State::Attached(attached) if attached.task == task => {
            let needs_flush = std::mem::take(&mut attached.needs_flush);
            attached.is_subscribing = false;
            connection.set_queued(false);
            if needs_flush {
                flush(token, cx);
            }
            read(token, cx);
        }
        State::Admitted(own_task, _) if *own_task == task => attach(token, task, cx),
        _ => {}
    }
}

/// Reads once, and queues the connection again if there may be more.
#[inline]
fn read(token: Token, cx: &mut Context) {
    let now = cx.now();
    let connection = &mut cx.connections[token];
    let State::Attached(attached) = &mut connection.state else { return };
    if attached.is_read_paused || attached.has_input_ended || !connection.stream.is_readable() {
        return;
    }
    let received = connection.stream.read(&mut cx.buffers);
    pass_input(received, attached, cx.scheduler[attached.task].shard_mut(), now);
    connection.stream.flush();
    connection.update_charge();
    if connection.stream.is_readable() {
        cx.enqueue(token);
    }
}

#[inline]
fn pass_input(Received { bytes, ending }: Received, attached: &mut Attached, shard: &mut Shard, now: Time) {
    if !bytes.is_empty() {
        attached.is_read_paused = shard.handle_input(attached.id, bytes, now) == Flow::Hold;
    }
    let Some(ending) = ending else { return };
    attached.has_input_ended = true;
    match disconnect_reason(&ending) {
        Some(reason) => shard.disconnect(attached.id, reason, now),
        None => shard.handle_closed(attached.id, now),
    }
}

/// `None` if the client has simply gone.
fn disconnect_reason(ending: &InputEnd) -> Option<DisconnectReason> {
    match ending {
        InputEnd::Closed | InputEnd::Socket(_) => None,
        InputEnd::Truncated => Some(DisconnectReason::NodeLost),
        InputEnd::Tls(_) => Some(DisconnectReason::Transport("the client broke the TLS protocol")),
        InputEnd::WebSocket(_) | InputEnd::MqttBeforeUpgrade(_) => {
            Some(DisconnectReason::Transport("the client broke the rules of MQTT over WebSocket"))
        }
    }
}

/// Writes what the shard has for a connection, as far as the socket takes it.
#[inline]
fn flush(token: Token, cx: &mut Context) {
    let mut allowed = if cx.scheduler.is_contended(cx.now()) { CONTENDED_WRITE_BYTES } else { usize::MAX };
    let connection = &mut cx.connections[token];
    let State::Attached(attached) = &mut connection.state else { return };
    let shard = cx.scheduler[attached.task].shard_mut();
    let id = attached.id;
    while let Some(mut output) = shard.output(id) {
        let length = output.len;
        output.len = length.min(allowed);
        let count = connection.stream.write(output.slices());
        if count == 0 {
            shard.handle_blocked(id);
            break;
        }
        attached.owes_many_acks = shard.handle_written(id, count) >= MANY_IN_FLIGHT;
        allowed -= count;
        if count == length {
            break;
        }
        // At the limit for one step, the rest follows in the next round.
        attached.needs_flush |= allowed == 0;
    }
    let needs_flush = attached.needs_flush;
    connection.update_charge();
    // After a failed write, what the client sent before it went is still to be read.
    if needs_flush || connection.stream.is_broken() {
        cx.enqueue(token);
    }
}

/// Has an admitted client attached in its broker's next turn on this worker.
pub(super) fn queue_for_attach(token: Token, admitted: Box<Admitted>, cx: &mut Context) {
    if !admitted.broker.partition().lease.is_open() {
        return cx.refuse(token, Some(admitted.broker), &admitted.client.request, Busy::BrokerMoving.into());
    }
    let task = cx.scheduler.task_for(&admitted.broker);
    cx.set_state(token, State::Admitted(task, admitted), Time::NEVER);
    cx.enqueue(token);
}

/// Gives an admitted client's CONNECT to the shard, and then whatever it has sent after that.
fn attach(token: Token, task: TaskId, cx: &mut Context) {
    let now = cx.now();
    let State::Admitted(_, admitted) = cx.take_state(token) else {
        unreachable!("the caller has matched the state");
    };
    let Admitted { broker, client: PendingClient { request, later_input, ending, .. } } = *admitted;
    if cx.is_stopping() {
        return cx.refuse(token, Some(broker), &request, Refusal::ShuttingDown);
    }
    if !cx.scheduler[task].broker().partition().lease.is_open() {
        return cx.refuse(token, Some(broker), &request, Busy::BrokerMoving.into());
    }
    if let Some(taken_over) = cx.scheduler[task].shard().connection_of(&request.client_id) {
        read_before_disconnect(taken_over, cx);
    }
    let connection = &mut cx.connections[token];
    let broker_task = &mut cx.scheduler[task];
    let peer = connection.source.peer;
    tracing::debug!(%peer, client_id = ?request.client_id, "connecting with MQTT {}", request.capabilities.version);
    let mut attached = match broker_task.shard_mut().attach(&request, peer, token, now) {
        Ok(id) => Attached::new(task, id),
        Err(refusal) => return cx.refuse(token, Some(broker), &request, refusal),
    };
    broker_task.record_attached();
    connection.charge_to(broker_task.broker().gauge());
    pass_input(Received { bytes: &later_input, ending }, &mut attached, broker_task.shard_mut(), now);
    connection.state = State::Attached(attached);
    connection.release_socket_ticket();
    connection.update_charge();
    if connection.stream.is_readable() {
        cx.enqueue(token);
    }
}

/// Reads once more from a connection that is about to be closed, in case its last packets have
/// arrived since the last poll.
fn read_before_disconnect(token: Token, cx: &mut Context) {
    let connection = &mut cx.connections[token];
    if let State::Attached(attached) = &mut connection.state {
        attached.is_read_paused = false;
        connection.stream.expect_input();
        read(token, cx);
    }
}

/// Disconnects a client whose broker is stopping on this node.
pub(super) fn read_and_disconnect(token: Token, reason: DisconnectReason, cx: &mut Context) {
    read_before_disconnect(token, cx);
    disconnect(token, reason, cx);
}

/// Disconnects a client from outside its broker's turn. Does nothing unless it is attached.
pub(super) fn disconnect(token: Token, reason: DisconnectReason, cx: &mut Context) {
    let State::Attached(Attached { task, id, .. }) = cx.connections[token].state else { return };
    let now = cx.now();
    cx.scheduler[task].shard_mut().disconnect(id, reason, now);
    handle_shard_events(task, cx);
    cx.scheduler.schedule(task);
}

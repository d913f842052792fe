//! Accepting connections, and distributing them among the workers.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpListener;
use mio::{Interest, Registry};
use parking_lot::RwLock;
use weirmq_engine::Time;

use super::connection::{Connection, Stage};
use super::context::Context;
use super::handshakes::Handshakes;
use super::pool::WorkerPool;
use super::relays::Relays;
use super::timers::Timer;
use super::tokens::LISTENERS;
use crate::admission::ConnectionSource;
use crate::transport::{HttpProxy, Listener, ListenerOptions, Stream};

/// How long to leave clients in the kernel's backlog after running out of descriptors or memory.
const PAUSE: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Only the first worker's has any listeners. It works in the turn of the unattached connections.
pub(super) struct Acceptor {
    listeners: Vec<PolledListener>,
    next_worker: usize,
    paused_until: Time,
    next_warning: Time,
}

struct PolledListener {
    socket: TcpListener,
    options: Arc<RwLock<ListenerOptions>>,
    websocket: bool,
    /// It may have connections waiting.
    is_ready: bool,
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, registry: &Registry) -> io::Result<Self> {
        let listeners = listeners.into_iter().map(|Listener { socket, options, websocket }| {
            let mut socket = TcpListener::from_std(socket);
            registry.register(&mut socket, LISTENERS, Interest::READABLE)?;
            Ok(PolledListener { socket, options, websocket, is_ready: false })
        });
        Ok(Self {
            listeners: listeners.collect::<io::Result<_>>()?,
            next_worker: 0,
            paused_until: Time(0),
            next_warning: Time(0),
        })
    }

    pub fn close(&mut self) {
        self.listeners.clear();
    }

    /// Has every listener tried in the next turn, unless accepting is paused.
    pub fn wake(&mut self, cx: &mut Context) {
        if cx.now() >= self.paused_until {
            self.set_all_ready(true);
            cx.scheduler.schedule_unattached();
        }
    }

    /// Whether any listener may have connections waiting.
    pub fn is_ready(&self) -> bool {
        self.listeners.iter().any(|listener| listener.is_ready)
    }

    /// Accepts one connection from each listener that has any.
    pub fn accept(&mut self, handshakes: &Handshakes, relays: &Relays, cx: &mut Context) {
        for index in 0..self.listeners.len() {
            let listener = &mut self.listeners[index];
            if !listener.is_ready {
                continue;
            }
            match listener.accept(index, cx.pool()) {
                Ok(connection) => self.distribute(connection, handshakes, relays, cx),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => listener.is_ready = false,
                    ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset => {}
                    _ => self.pause(&error, cx),
                },
            }
        }
    }

    /// Goes round robin, which spreads the cost of TLS handshakes.
    fn distribute(
        &mut self,
        connection: Connection,
        handshakes: &Handshakes,
        relays: &Relays,
        cx: &mut Context,
    ) {
        let worker = self.next_worker;
        self.next_worker = (worker + 1) % cx.pool().workers();
        if worker == cx.index() {
            handshakes.start(connection, relays, cx);
        } else {
            cx.pool().start_handshake(worker, connection);
        }
    }

    fn pause(&mut self, error: &io::Error, cx: &mut Context) {
        let now = cx.now();
        self.set_all_ready(false);
        self.paused_until = now + PAUSE;
        cx.timers.insert(self.paused_until, Timer::ResumeAccepting);
        if now >= self.next_warning {
            self.next_warning = now + WARNING_INTERVAL;
            tracing::warn!(
                "cannot accept connections: {error}. New clients wait until others leave; raise the limit on \
                 open files (ulimit -n, or LimitNOFILE in a systemd unit)"
            );
        }
    }

    fn set_all_ready(&mut self, is_ready: bool) {
        for listener in &mut self.listeners {
            listener.is_ready = is_ready;
        }
    }
}

impl PolledListener {
    fn accept(&self, index: usize, pool: &WorkerPool) -> io::Result<Connection> {
        let permit = pool.fd_budget().acquire()?;
        let (socket, mut peer) = self.socket.accept()?;
        peer.set_ip(peer.ip().to_canonical());
        let options = self.options.read();
        let mut stream = Stream::accept(socket, options.tls.as_ref(), self.websocket, permit)?;
        let is_proxy = options.trusted_proxies.iter().any(|range| range.contains(&peer.ip()));
        if is_proxy && self.websocket {
            stream.set_http_proxy(Some(Box::new(HttpProxy {
                client: peer,
                trusted: options.trusted_proxies.clone(),
            })));
        }
        let stage = if is_proxy { Stage::ProxyHeader } else { Stage::Connect };
        Ok(Connection::new(stream, ConnectionSource { listener: index, peer }, stage, pool.gauge()))
    }
}

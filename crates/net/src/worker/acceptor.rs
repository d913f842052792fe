//! Accepting connections and dealing them out to the workers.

use std::io::{self, ErrorKind};

use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpListener;
use mio::{Interest, Registry};
use parking_lot::RwLock;
use rustls::ServerConnection;
use weirmq_engine::{Gauge, Time};

use super::{Command, Connection, LISTENERS, Stage, Timer, Worker};
use crate::{ConnectionSource, Listener, ListenerOptions, Stream};

/// How long to leave clients in the kernel's backlog after running out of descriptors or memory.
const PAUSE: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Acceptor {
    ports: Vec<Port>,
    next_worker: usize,
    paused_until: Time,
    quiet_until: Time,
}

struct Port {
    socket: TcpListener,
    options: Arc<RwLock<ListenerOptions>>,
    websocket: bool,
    may_have_more: bool,
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, registry: &Registry) -> io::Result<Self> {
        let ports = listeners.into_iter().map(|Listener { socket, options, websocket }| {
            let mut socket = TcpListener::from_std(socket);
            registry.register(&mut socket, LISTENERS, Interest::READABLE)?;
            Ok(Port { socket, options, websocket, may_have_more: false })
        });
        Ok(Self {
            ports: ports.collect::<io::Result<_>>()?,
            next_worker: 0,
            paused_until: Time(0),
            quiet_until: Time(0),
        })
    }

    pub(super) fn close(&mut self) {
        self.ports.clear();
    }
}

impl Port {
    fn accept(&self, listener: usize, seat: Arc<()>, gauge: &Arc<Gauge>) -> io::Result<Connection> {
        let (socket, mut peer) = self.socket.accept()?;
        peer.set_ip(peer.ip().to_canonical());
        let options = self.options.read();
        let tls = options.tls.clone().map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        let stream = Stream::accept(socket, tls, self.websocket, seat);
        let is_proxy = options.trusted_proxies.iter().any(|range| range.contains(&peer.ip()));
        let stage = if is_proxy { Stage::ProxyHeader } else { Stage::Connect };
        Ok(Connection::new(stream, ConnectionSource { listener, peer }, stage, gauge))
    }
}

impl Worker {
    pub(super) fn wake_acceptor(&mut self) {
        if self.now >= self.acceptor.paused_until {
            self.acceptor.ports.iter_mut().for_each(|port| port.may_have_more = true);
            self.schedule_lobby();
        }
    }

    /// Accepts one connection from each listener that has any, and says whether there may be more.
    pub(super) fn accept(&mut self) -> bool {
        for listener in 0..self.acceptor.ports.len() {
            let port = &mut self.acceptor.ports[listener];
            if !port.may_have_more {
                continue;
            }
            match self.shared.seats.take().and_then(|seat| port.accept(listener, seat, &self.shared.gauge)) {
                Ok(connection) => self.deal(connection),
                Err(error) if error.kind() == ErrorKind::WouldBlock => port.may_have_more = false,
                Err(error)
                    if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                Err(error) => self.pause_accepting(&error),
            }
        }
        self.acceptor.ports.iter().any(|port| port.may_have_more)
    }

    /// Takes the workers in turn, which spreads the cost of TLS handshakes.
    fn deal(&mut self, connection: Connection) {
        let worker = self.acceptor.next_worker;
        self.acceptor.next_worker = (worker + 1) % self.shared.doors.len();
        if worker == self.index {
            self.greet(connection);
        } else {
            self.shared.doors[worker].send(Command::Greet(Box::new(connection)));
        }
    }

    fn pause_accepting(&mut self, error: &io::Error) {
        let acceptor = &mut self.acceptor;
        acceptor.ports.iter_mut().for_each(|port| port.may_have_more = false);
        acceptor.paused_until = self.now + PAUSE;
        self.timers.insert((acceptor.paused_until, Timer::Accept));
        if self.now >= acceptor.quiet_until {
            acceptor.quiet_until = self.now + WARNING_INTERVAL;
            tracing::warn!(
                "cannot accept connections: {error}. New clients wait until others leave; raise the limit on \
                 open files (ulimit -n, or LimitNOFILE in a systemd unit)"
            );
        }
    }
}

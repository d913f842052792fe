//! Driving a worker's relays: their sockets, turns and deadlines. [`crate::relay`] moves the bytes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mio::event::Event;
use weirmq_engine::{Broker, Busy, Refusal, Time, Token};

use super::connection::{Connection, LINGER_TIME, PendingClient, State};
use super::context::Context;
use super::tokens::LINK_BIT;
use crate::admission::Authenticated;
use crate::relay::{ClusterRouter, NodeId, RELAY_READ_BYTES, Relay, RelayEnd, RelayHeader, open_link};
use crate::transport::{Buffers, Stream};

/// The time allowed for connecting to another node, with the TLS handshake.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Relays {
    /// `None` outside a cluster.
    router: Option<Arc<dyn ClusterRouter>>,
    /// Smaller than the worker's own, because a relay may have to keep all that it reads.
    buffers: Buffers,
}

impl Relays {
    pub fn new(router: Option<Arc<dyn ClusterRouter>>) -> Self {
        Self { router, buffers: Buffers::with_size(RELAY_READ_BYTES) }
    }

    /// Only for a broker that [is remote](Self::is_remote), or a client that another node has relayed here.
    pub fn router(&self) -> &dyn ClusterRouter {
        self.router.as_deref().expect("only a cluster's node has remote brokers and links")
    }

    pub fn check_node_is_open(&self) -> Result<(), Refusal> {
        self.router.as_ref().map_or(Ok(()), |router| router.check_is_open())
    }

    /// Whether this is a cluster's node that does not run the broker.
    pub fn is_remote(&self, broker: &Broker, now: Time) -> bool {
        self.router.is_some() && !broker.partition().lease.is_open(now)
    }

    /// Relays a client to the node that runs its broker, or refuses it if that cannot be reached.
    pub fn start(&self, token: Token, client: PendingClient, authenticated: Authenticated, cx: &mut Context) {
        let PendingClient { request, connect_bytes, later_input, ending } = client;
        let Authenticated { broker, credential, client_id } = authenticated;
        let (node, address) = match self.router().route(broker.id()) {
            Ok(route) => route,
            Err(refusal) => return cx.refuse(token, Some(broker), &request, refusal),
        };
        let link = match self.connect(token, address, cx) {
            Ok(link) => link,
            Err(error) => {
                tracing::warn!("cannot open a link to the node at {address}: {error}");
                return cx.refuse(token, Some(broker), &request, Busy::NodeUnreachable.into());
            }
        };
        let connection = &mut cx.connections[token];
        connection.release_socket_ticket();
        let header = RelayHeader { broker: broker.id(), credential, client_id, peer: connection.source.peer };
        let first_bytes = [header.encode(), connect_bytes, later_input].concat();
        let relay = Relay::new(node, link, request.capabilities, first_bytes, ending);
        cx.set_state(token, State::Relayed(Box::new(relay)), cx.now() + LINK_TIMEOUT);
        cx.enqueue(token);
    }

    fn connect(&self, token: Token, address: SocketAddr, cx: &Context) -> io::Result<Stream> {
        let mut link = open_link(address, self.router().keys(), cx.pool().fd_budget().acquire()?)?;
        link.register(cx.registry(), token.0 as usize | LINK_BIT)?;
        Ok(link)
    }

    /// Takes an event whose poll token is no client's. It is ignored unless it is for a relay's link.
    pub fn handle_link_event(&self, poll_token: usize, event: &Event, cx: &mut Context) {
        let token = Token((poll_token ^ LINK_BIT) as u32);
        if let Some(Connection { state: State::Relayed(relay), .. }) = cx.connections.get_mut(token) {
            relay.handle_link_event(event);
            cx.enqueue(token);
        }
    }

    /// Reads once in each direction, and passes the bytes on.
    pub fn forward(&mut self, token: Token, cx: &mut Context) {
        let Connection { stream, state: State::Relayed(relay), .. } = &mut cx.connections[token] else {
            return;
        };
        let was_connecting = relay.is_connecting();
        if let Some(end) = relay.forward(stream, &mut self.buffers) {
            return self.end(token, end, cx);
        }
        let has_work = relay.has_work(stream);
        if !relay.is_draining() {
            if relay.has_node_closed() {
                // A client that does not read must not keep a relay whose broker has closed.
                relay.start_draining();
                cx.set_deadline(token, cx.now() + LINGER_TIME);
            } else if was_connecting && !relay.is_connecting() {
                cx.set_deadline(token, Time::NEVER);
            }
        }
        if has_work {
            cx.enqueue(token);
        }
    }

    /// Closes the link at once, and the client's connection after its last bytes.
    pub fn end(&self, token: Token, end: RelayEnd, cx: &mut Context) {
        if let State::Relayed(relay) = cx.take_state(token) {
            cx.close(token, relay.into_last_bytes(end).into());
        }
    }

    /// Tells the broker that this node is stopping. Its last answers and its DISCONNECT still come through.
    pub fn shut_down(&self, token: Token, cx: &mut Context) {
        if let State::Relayed(relay) = &mut cx.connections[token].state {
            relay.shut_down();
            cx.set_deadline(token, cx.now() + LINGER_TIME);
        }
    }

    /// Ends every relay except those to these nodes.
    pub fn retain(&self, nodes: &[NodeId], cx: &mut Context) {
        let is_lost =
            |state: &State| matches!(state, State::Relayed(relay) if !nodes.contains(&relay.node()));
        for token in cx.connections.tokens_where(is_lost) {
            self.end(token, RelayEnd::NodeLost, cx);
        }
    }
}

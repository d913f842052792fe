//! Driving a worker's relays: their turns and deadlines. [`crate::relay`] moves the bytes.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::{Broker, Refusal, Time, Token};

use super::connection::{Connection, LINGER_TIME, PendingClient, State};
use super::context::Context;
use crate::admission::Authenticated;
use crate::relay::{ClusterRouter, NodeId, Relay, RelayEnd, RelayHeader};

/// The time allowed for opening a channel, and the link for it if there is none.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Relays {
    /// `None` outside a cluster.
    router: Option<Arc<dyn ClusterRouter>>,
}

impl Relays {
    pub fn new(router: Option<Arc<dyn ClusterRouter>>) -> Self {
        Self { router }
    }

    /// Only for a broker that [is remote](Self::is_remote), or a client that another node has relayed here.
    pub fn router(&self) -> &dyn ClusterRouter {
        self.router.as_deref().expect("only a cluster's node has remote brokers and channels")
    }

    pub fn check_node_is_open(&self) -> Result<(), Refusal> {
        self.router.as_ref().map_or(Ok(()), |router| router.check_is_open())
    }

    /// Whether this is a cluster's node that does not run the broker.
    pub fn is_remote(&self, broker: &Broker) -> bool {
        self.router.is_some() && !broker.partition().lease.is_open()
    }

    /// Relays a client to the node that runs its broker, or refuses it if that cannot be reached.
    pub fn start(&self, token: Token, client: PendingClient, authenticated: Authenticated, cx: &mut Context) {
        let PendingClient { request, connect_bytes, later_input, ending } = client;
        let Authenticated { broker, login, client_id } = authenticated;
        let (node, opening) = match self.router().open_channel(broker.id()) {
            Ok(opened) => opened,
            Err(refusal) => return cx.refuse(token, Some(broker), &request, refusal),
        };
        let waker = cx.ready_channels().waker_for(token);
        let connection = &mut cx.connections[token];
        connection.release_socket_ticket();
        let header = RelayHeader { broker: broker.id(), login, client_id, peer: connection.source.peer };
        let first_bytes = [header.encode(), connect_bytes, later_input].concat();
        let relay = Relay::new(node, opening, waker, request.capabilities, first_bytes, ending);
        cx.set_state(token, State::Relayed(Box::new(relay)), cx.now() + OPEN_TIMEOUT);
    }

    /// Reads once in each direction, and passes the bytes on.
    pub fn forward(&self, token: Token, cx: &mut Context) {
        let Connection { stream, state: State::Relayed(relay), .. } = &mut cx.connections[token] else {
            return;
        };
        let was_opening = relay.is_opening();
        if let Some(end) = relay.forward(stream, &mut cx.buffers) {
            return self.end(token, end, cx);
        }
        let has_work = relay.has_work(stream);
        if !relay.is_draining() {
            if relay.has_node_closed() {
                // A client that does not read must not keep a relay whose broker has closed.
                relay.start_draining();
                cx.set_deadline(token, cx.now() + LINGER_TIME);
            } else if was_opening && !relay.is_opening() {
                cx.set_deadline(token, Time::NEVER);
            }
        }
        if has_work {
            cx.enqueue(token);
        }
    }

    /// Closes the channel at once, and the client's connection after its last bytes.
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

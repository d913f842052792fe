//! A connection's way in: the PROXY header, its address's limits, its CONNECT, and the gatekeeper.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use weirmq_engine::{
    Broker, Busy, Charge, ClientCapabilities, ConnectRequest, Gauge, Output, Refusal, RefusedConnect, Time,
};

use super::{Command, Connection, State, Worker};
use crate::admission::auth::Case;
use crate::relay::router::RelayHeader;
use crate::transport::stream::Proxied;
use crate::{
    AuthRequest, AuthResult, Authenticated, ClusterRouter, ConnectionSource, InputEnd, Received, Stream,
};

/// The time for the TLS and WebSocket handshakes and the CONNECT, and again for the gatekeeper.
const GREETING_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Greeting {
    stage: Stage,
    /// What has come of its CONNECT.
    input: Vec<u8>,
    /// The `connections_per_minute` that its address is over.
    over_rate: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    ProxyHeader,
    /// It comes from another node, which has admitted its client.
    RelayHeader,
    /// Its address is connecting too fast. Its deadline is its turn.
    Delayed,
    #[default]
    Connect,
}

/// A client that has sent its CONNECT.
pub(super) struct Candidate {
    pub hello: ConnectRequest,
    pub connect: Vec<u8>,
    /// What it sent after that, and whether that was the last.
    pub input: Vec<u8>,
    pub ending: Option<InputEnd>,
}

/// A client that may join a broker.
pub(crate) struct Admitted {
    broker: Arc<Broker>,
    pub(super) candidate: Candidate,
}

impl Connection {
    pub(crate) fn new(stream: Stream, arrival: ConnectionSource, stage: Stage, gauge: &Arc<Gauge>) -> Self {
        let state = State::Greeting(Greeting { stage, ..Greeting::default() });
        Self {
            stream,
            arrival,
            ticket: None,
            state,
            is_listed: false,
            deadline: Time::NEVER,
            charge: Charge::new(gauge),
        }
    }
}

impl Greeting {
    pub fn memory(&self) -> usize {
        self.input.capacity()
    }
}

impl Candidate {
    /// Its `hello` holds most of the CONNECT once more.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.connect.capacity() + self.connect.len() + self.input.capacity()
    }
}

impl Worker {
    pub(super) fn greet(&mut self, connection: Connection) {
        let State::Greeting(Greeting { stage, .. }) = connection.state else { return };
        match (!self.stopping).then(|| self.insert(connection)).flatten() {
            Some(token) if stage == Stage::Connect => self.pass_guard(token),
            Some(token) => self.set_stage(token, stage, None, self.now + GREETING_TIME),
            None => {}
        }
    }

    pub(super) fn adopt(&mut self, connection: Connection, admitted: Box<Admitted>) {
        if let Some(token) = self.insert(connection) {
            self.line_up(token, admitted);
        }
    }

    /// Has a client wait for its broker's turn on this worker.
    fn line_up(&mut self, token: u32, admitted: Box<Admitted>) {
        if !admitted.broker.partition().lease.is_open(self.now) {
            return self.refuse(token, admitted.candidate.hello.capabilities, &Busy::BrokerMoving.into());
        }
        let lane = self.lane_for(&admitted.broker);
        self.set_state(token, State::Admitted(lane, admitted), Time::NEVER);
        self.list(token);
    }

    fn insert(&mut self, mut connection: Connection) -> Option<u32> {
        let token = self.connections.vacant_key();
        if let Err(error) = connection.stream.register(self.poll.registry(), token) {
            tracing::warn!(peer = %connection.arrival.peer, %error, "cannot watch a new connection");
            return None;
        }
        Some(self.connections.insert(Connection { deadline: Time::NEVER, ..connection }) as u32)
    }

    /// Counts a connection against its address, now that that is known.
    fn pass_guard(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        let Some(entry) = self.shared.guard.enter(connection.arrival.peer.ip(), self.now) else {
            return drop(self.remove(token));
        };
        connection.ticket = Some(Box::new(entry.ticket));
        match entry.turn > self.now {
            true => self.set_stage(token, Stage::Delayed, entry.over_rate, entry.turn),
            false => self.set_stage(token, Stage::Connect, None, self.now + GREETING_TIME),
        }
    }

    fn set_stage(&mut self, token: u32, stage: Stage, over_rate: Option<u64>, deadline: Time) {
        self.set_state(token, State::Greeting(Greeting { stage, input: Vec::new(), over_rate }), deadline);
        if self.connections[token as usize].stream.is_readable() {
            self.list(token);
        }
    }

    pub(super) fn read_greeting(&mut self, token: u32) {
        let Connection { stream, arrival, state: State::Greeting(greeting), .. } =
            &mut self.connections[token as usize]
        else {
            return;
        };
        match greeting.stage {
            Stage::Delayed => {}
            Stage::Connect | Stage::RelayHeader => self.read_connect(token),
            Stage::ProxyHeader => match stream.read_proxy_header(&mut self.buffers) {
                Proxied::Incomplete => {}
                Proxied::From(client) => {
                    arrival.peer = client.unwrap_or(arrival.peer);
                    self.pass_guard(token);
                }
                Proxied::Invalid => {
                    tracing::debug!(peer = %arrival.peer, "is among trusted_proxies, and sent no valid PROXY header");
                    self.remove(token);
                }
            },
        }
    }

    fn read_connect(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        let State::Greeting(Greeting { stage, input, over_rate }) = &mut connection.state else { return };
        let Received { bytes, ending } = connection.stream.read(&mut self.buffers);
        input.extend_from_slice(bytes);
        connection.stream.flush();
        let (introduction, parsed) = match (*stage == Stage::RelayHeader).then(|| RelayHeader::parse(input)) {
            None => (None, ConnectRequest::parse(input)),
            Some(Ok(Some((introduction, start)))) => {
                let parsed = ConnectRequest::parse(&input[start..]);
                (Some(introduction), parsed.map(|whole| whole.map(|(hello, used)| (hello, start + used))))
            }
            Some(Ok(None)) => (None, Ok(None)),
            Some(Err(error)) => {
                tracing::warn!(peer = %connection.arrival.peer, "cannot read what another node has sent: {error}");
                return drop(self.remove(token));
            }
        };
        match (parsed, ending) {
            (Ok(Some((hello, _))), _) if let Some(limit) = *over_rate => {
                self.turn_away(token, &hello, Refusal::TooManyConnects(limit));
            }
            (Ok(Some((hello, used))), ending) => {
                let rest = input.split_off(used);
                let candidate = Candidate { hello, connect: std::mem::take(input), input: rest, ending };
                match introduction {
                    Some(introduction) => self.receive_relayed(token, candidate, introduction),
                    None => self.apply(token, candidate),
                }
            }
            (Err((capabilities, refusal)), _) => self.refuse(token, capabilities, &refusal),
            (Ok(None), Some(ending)) => {
                tracing::debug!(peer = %connection.arrival.peer, "ended before CONNECT: {ending}");
                self.close(token, Output::default());
            }
            (Ok(None), None) if connection.stream.is_readable() => self.list(token),
            (Ok(None), None) => {}
        }
    }

    fn apply(&mut self, token: u32, candidate: Candidate) {
        if let Some(Err(refusal)) = self.shared.switchboard.as_ref().map(|cluster| cluster.check_is_open()) {
            return self.refuse(token, candidate.hello.capabilities, &refusal);
        }
        self.cases += 1;
        let web_request = self.connections[token as usize].stream.take_web_request();
        let (case, connection) =
            (Case { worker: self.index, token, number: self.cases }, &self.connections[token as usize]);
        let applicant = AuthRequest {
            hello: &candidate.hello,
            arrival: connection.arrival,
            certificate: connection.stream.peer_certificate(),
            web_request: web_request.as_deref(),
            now: self.now,
            doors: &self.shared.doors,
            case,
        };
        match self.shared.gatekeeper.admit(&applicant) {
            Poll::Ready(verdict) => self.follow(token, candidate, verdict),
            Poll::Pending => {
                _ = self.set_state(
                    token,
                    State::Deciding(case, Box::new(candidate)),
                    self.now + GREETING_TIME,
                )
            }
        }
    }

    pub(super) fn handle_verdict(&mut self, case: Case, verdict: AuthResult) {
        let state = self.connections.get(case.token as usize).map(|connection| &connection.state);
        if matches!(state, Some(State::Deciding(own, _)) if *own == case)
            && let State::Deciding(_, candidate) = self.take_state(case.token)
        {
            self.follow(case.token, *candidate, verdict);
        }
    }

    /// Refuses a client, or sends it on to its broker, here or on another node.
    fn follow(&mut self, token: u32, candidate: Candidate, verdict: AuthResult) {
        let welcome = match verdict {
            Ok(welcome) => welcome,
            Err(refusal) => return self.turn_away(token, &candidate.hello, refusal),
        };
        match self.elsewhere(&welcome.broker).map(|cluster| cluster.route(welcome.broker.id())) {
            None => self.send_home(token, candidate, welcome),
            Some(Err(refusal)) => self.refuse(token, candidate.hello.capabilities, &refusal),
            Some(Ok(route)) => {
                let (Authenticated { broker, credential, client_id }, peer) =
                    (welcome, self.connections[token as usize].arrival.peer);
                let introduction = RelayHeader { broker: broker.id(), credential, client_id, peer };
                self.begin_relay(token, route, &introduction, candidate);
            }
        }
    }

    /// The switchboard, unless this node runs the broker.
    fn elsewhere(&self, broker: &Broker) -> Option<&dyn ClusterRouter> {
        self.shared.switchboard.as_deref().filter(|_| !broker.partition().lease.is_open(self.now))
    }

    fn receive_relayed(&mut self, token: u32, candidate: Candidate, introduction: RelayHeader) {
        let RelayHeader { broker, credential, client_id, peer } = introduction;
        self.connections[token as usize].arrival.peer = peer;
        let switchboard = self.shared.switchboard.as_ref().expect("only a cluster's node has links");
        match switchboard.receive(broker, credential) {
            Ok(broker) => self.send_home(token, candidate, Authenticated { broker, credential, client_id }),
            Err(refusal) => self.refuse(token, candidate.hello.capabilities, &refusal),
        }
    }

    /// Moves a client to the worker that holds its session.
    fn send_home(&mut self, token: u32, mut candidate: Candidate, welcome: Authenticated) {
        let (Authenticated { broker, credential, client_id }, hello) = (welcome, &mut candidate.hello);
        hello.credential = credential;
        match client_id {
            _ if !hello.client_id.is_empty() => {}
            Some(client_id) => hello.assign(client_id),
            None => {
                let mut random = [0; 16];
                getrandom::fill(&mut random).expect("the system has a source of randomness");
                hello.assign_client_id(u128::from_le_bytes(random));
            }
        }
        let home = broker.worker_of(&hello.client_id);
        let admitted = Box::new(Admitted { broker, candidate });
        if home == self.index {
            return self.line_up(token, admitted);
        }
        let mut connection = self.remove(token);
        connection.stream.deregister(self.poll.registry()).expect("it was registered here");
        self.shared.doors[home].send(Command::Adopt(Box::new(connection), admitted));
    }

    /// Refuses a client that has reached no broker, and tells the one that it was meant for.
    fn turn_away(&mut self, token: u32, hello: &ConnectRequest, refusal: Refusal) {
        let Connection { arrival, stream, .. } = &self.connections[token as usize];
        if let Some((broker, claim)) =
            self.shared.gatekeeper.attribute_refusal(hello, *arrival, stream.peer_certificate())
        {
            let rebuff = RefusedConnect { peer: arrival.peer, refusal: refusal.clone(), identity: claim };
            match self.elsewhere(&broker) {
                Some(cluster) => cluster.report(broker.id(), &hello.client_id, rebuff),
                None => crate::worker::server::record_refused_connect(
                    &self.shared.doors,
                    broker,
                    hello.client_id.clone(),
                    rebuff,
                ),
            }
        }
        self.refuse(token, hello.capabilities, &refusal);
    }

    pub(super) fn refuse(&mut self, token: u32, capabilities: ClientCapabilities, refusal: &Refusal) {
        let peer = self.connections[token as usize].arrival.peer;
        tracing::debug!(%peer, "refused with {}: {}", refusal.code(), refusal);
        self.close(token, capabilities.encode_refusal(refusal).into());
    }

    /// The caller gives it its next state.
    pub(super) fn take_state(&mut self, token: u32) -> State {
        self.set_state(token, State::Greeting(Greeting::default()), Time::NEVER)
    }

    pub(super) fn time_out(&mut self, token: u32) {
        let connection = &self.connections[token as usize];
        match connection.state {
            State::Greeting(Greeting { stage: Stage::Delayed, over_rate, .. }) => {
                return self.set_stage(token, Stage::Connect, over_rate, self.now + GREETING_TIME);
            }
            State::Greeting(_) => {
                tracing::debug!(peer = %connection.arrival.peer, "sent no CONNECT within {GREETING_TIME:?}");
            }
            State::Relayed(_) => return self.end_relay(token, true),
            _ => {}
        }
        self.remove(token);
    }
}

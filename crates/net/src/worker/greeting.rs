//! A connection's way in: the PROXY header, its address's limits, its CONNECT, and the gatekeeper.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use weirmq_codec::ReasonCode;
use weirmq_engine::{Broker, Dialect, Hello, Output, Rebuff, Refusal, Shard, Time};

use super::{Command, Connection, State, Worker};
use crate::gate::Case;
use crate::stream::Proxied;
use crate::{Applicant, Arrival, Ending, Received, Stream, Verdict, Welcome};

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
enum Stage {
    ProxyHeader,
    /// Its address is connecting too fast. Its deadline is its turn.
    Delayed,
    #[default]
    Connect,
}

/// A client that has sent its CONNECT.
pub(super) struct Candidate {
    pub hello: Hello,
    /// What it sent after that, and whether that was the last.
    pub input: Vec<u8>,
    pub ending: Option<Ending>,
}

/// A client that may join a broker.
pub(crate) struct Admitted {
    broker: Arc<Broker>,
    pub(super) candidate: Candidate,
}

impl Connection {
    pub(crate) fn new(stream: Stream, arrival: Arrival, is_proxy: bool) -> Self {
        let stage = if is_proxy { Stage::ProxyHeader } else { Stage::Connect };
        let state = State::Greeting(Greeting { stage, ..Greeting::default() });
        Self { stream, arrival, ticket: None, state, is_listed: false, deadline: Time::NEVER }
    }
}

impl Worker {
    pub(super) fn greet(&mut self, connection: Connection) {
        let is_proxy =
            matches!(connection.state, State::Greeting(Greeting { stage: Stage::ProxyHeader, .. }));
        match (!self.stopping).then(|| self.insert(connection)).flatten() {
            Some(token) if is_proxy => {
                self.set_stage(token, Stage::ProxyHeader, None, self.now + GREETING_TIME)
            }
            Some(token) => self.pass_guard(token),
            None => {}
        }
    }

    pub(super) fn adopt(&mut self, connection: Connection, admitted: Box<Admitted>) {
        if let Some(token) = self.insert(connection) {
            let lane = self.lane_for(&admitted.broker);
            self.set_state(token, State::Admitted(lane, admitted), Time::NEVER);
            self.list(token);
        }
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
            Stage::Connect => self.read_connect(token),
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
        let State::Greeting(Greeting { input, over_rate, .. }) = &mut connection.state else { return };
        let Received { bytes, ending } = connection.stream.read(&mut self.buffers);
        input.extend_from_slice(bytes);
        connection.stream.flush();
        match (Hello::parse(input), ending) {
            (Ok(Some((hello, _))), _) if let Some(limit) = *over_rate => {
                let reason = format_args!(
                    "this address is over {limit} connections a minute (connections_per_minute)"
                );
                self.turn_away(token, &hello, Refusal::new(ReasonCode::CONNECTION_RATE_EXCEEDED, reason));
            }
            (Ok(Some((hello, used))), ending) => {
                let input = input.split_off(used);
                self.apply(token, Candidate { hello, input, ending });
            }
            (Err((dialect, refusal)), _) => self.refuse(token, dialect, &refusal),
            (Ok(None), Some(ending)) => {
                tracing::debug!(peer = %connection.arrival.peer, "ended before CONNECT: {ending}");
                self.close(token, Output::default());
            }
            (Ok(None), None) if connection.stream.is_readable() => self.list(token),
            (Ok(None), None) => {}
        }
    }

    fn apply(&mut self, token: u32, candidate: Candidate) {
        self.cases += 1;
        let (case, connection) =
            (Case { worker: self.index, token, number: self.cases }, &self.connections[token as usize]);
        let applicant = Applicant {
            hello: &candidate.hello,
            arrival: connection.arrival,
            certificate: connection.stream.peer_certificate(),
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

    pub(super) fn handle_verdict(&mut self, case: Case, verdict: Verdict) {
        let state = self.connections.get(case.token as usize).map(|connection| &connection.state);
        if matches!(state, Some(State::Deciding(own, _)) if *own == case)
            && let State::Deciding(_, candidate) = self.take_state(case.token)
        {
            self.follow(case.token, *candidate, verdict);
        }
    }

    /// Refuses a client, or sends it on to the worker that holds its session.
    fn follow(&mut self, token: u32, mut candidate: Candidate, verdict: Verdict) {
        let hello = &mut candidate.hello;
        let Welcome { broker, credential, client_id } = match verdict {
            Ok(welcome) => welcome,
            Err(refusal) => return self.turn_away(token, hello, refusal),
        };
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
            let lane = self.lane_for(&admitted.broker);
            self.set_state(token, State::Admitted(lane, admitted), Time::NEVER);
            return self.list(token);
        }
        let mut connection = self.remove(token);
        connection.stream.deregister(self.poll.registry()).expect("it was registered here");
        self.shared.doors[home].send(Command::Adopt(Box::new(connection), admitted));
    }

    /// Refuses a client that has reached no broker, and tells the one that it was meant for.
    fn turn_away(&mut self, token: u32, hello: &Hello, refusal: Refusal) {
        let Connection { arrival, stream, .. } = &self.connections[token as usize];
        if let Some((broker, claim)) =
            self.shared.gatekeeper.file_under(hello, *arrival, stream.peer_certificate())
        {
            let (client_id, home) = (hello.client_id.clone(), broker.worker_of(&hello.client_id));
            let mut rebuff = Some(Rebuff { peer: arrival.peer, refusal: refusal.clone(), claim });
            let order = move |shard: &mut Shard, now| {
                rebuff.take().map(|rebuff| shard.note_refusal(&client_id, rebuff, now)).is_some()
            };
            self.shared.doors[home].send(Command::Order(broker, Box::new(order)));
        }
        self.refuse(token, hello.dialect, &refusal);
    }

    pub(super) fn refuse(&mut self, token: u32, dialect: Dialect, refusal: &Refusal) {
        let peer = self.connections[token as usize].arrival.peer;
        tracing::debug!(%peer, "refused with {}: {}", refusal.code, refusal.reason);
        self.close(token, dialect.refuse(refusal).into());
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
            _ => {}
        }
        self.remove(token);
    }
}

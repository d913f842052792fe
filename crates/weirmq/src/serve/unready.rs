//! Answering clients while a node waits for its cluster: 0x89 over MQTT, and 503 over HTTP.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use anyhow::Result;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinSet;
use weirmq_codec::ConnectNames;
use weirmq_engine::{Broker, Busy, ClaimedIdentity, Clock, Reauthentication, Refusal, Time};
use weirmq_net::{
    AuthRequest, AuthResult, AuthService, ConnectionSource, Listener, ListenerOptions, ReauthCallback,
    Server, ServerBuilder, TlsPeer,
};

use super::ca;
use super::certificates::{Certificates, uses_local_ca};
use super::sockets::Sockets;
use crate::config::Settings;

pub struct UnreadyServer {
    server: Server,
    http: JoinSet<std::io::Result<()>>,
}

impl UnreadyServer {
    /// A listener whose certificate the node has yet to get from its cluster stays silent.
    pub fn start(settings: &Settings, sockets: &Sockets, why: watch::Receiver<String>) -> Result<Self> {
        let has_ca = ca::files(&settings.data_dir)[0].exists();
        let usable = sockets.mqtt.iter().zip(settings.listeners.iter().cloned());
        let (mqtt, listeners): (Vec<_>, _) = usable
            .filter(|(_, listener)| !listener.uses_acme && (has_ca || !uses_local_ca(listener)))
            .unzip();
        let settings = Settings { listeners, ..settings.clone() };
        let certificates = Certificates::load(&settings, &[])?;
        let mut listeners = Vec::new();
        for (index, (socket, listener)) in mqtt.into_iter().zip(settings.listeners).enumerate() {
            let options = ListenerOptions {
                tls: certificates.for_listener(index, |_| false),
                trusted_proxies: listener.trusted_proxies,
            };
            let websocket = listener.url.transport.is_websocket();
            let options = Arc::new(RwLock::new(options));
            listeners.push(Listener { socket: socket.try_clone()?, websocket, options });
        }
        let clock = Clock::new(Instant::now(), Time(weirmq_store::wall_clock()));
        let server = ServerBuilder::new(1)?.start(
            listeners,
            Arc::new(RefuseAll),
            None,
            Arc::default(),
            clock,
            Vec::new(),
        )?;
        let mut http = JoinSet::new();
        let socket = sockets.http.try_clone()?;
        http.spawn(weirmq_api::serve_unready(
            why,
            socket,
            certificates.for_http(),
            weirmq_net::http_connection_limit(),
        ));
        Ok(Self { server, http })
    }

    pub async fn stop(mut self) {
        self.http.shutdown().await;
        let _ = tokio::task::spawn_blocking(|| self.server.stop()).await;
    }
}

struct RefuseAll;

impl AuthService for RefuseAll {
    fn admit(&self, _: &AuthRequest) -> Poll<AuthResult> {
        Poll::Ready(Err(Busy::NodeJoining.into()))
    }

    /// No client is connected.
    fn reauthenticate(&self, _: &Broker, _: Reauthentication, _: ReauthCallback) {}

    fn attribute_refusal(
        &self,
        _: ConnectNames,
        _: ConnectionSource,
        _: TlsPeer,
        _: &Refusal,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)> {
        None
    }
}

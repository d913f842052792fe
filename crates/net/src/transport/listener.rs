//! Listening sockets.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};

use ipnet::IpNet;
use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

/// Connections that the kernel may hold for us while a fleet reconnects. It applies its own cap.
const BACKLOG: i32 = 8192;

/// Descriptors that no connection may take, so that the log and local commands can always open theirs.
const SPARE_FILES: usize = 16;

/// A way to carry MQTT. It displays as its URL scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Tls,
    WebSocket,
    SecureWebSocket,
}

impl Transport {
    pub const ALL: [Self; 4] = [Self::Tcp, Self::Tls, Self::WebSocket, Self::SecureWebSocket];

    pub fn scheme(self) -> &'static str {
        ["mqtt", "mqtts", "ws", "wss"][self as usize]
    }

    pub fn default_port(self) -> u16 {
        [1883, 8883, 8083, 8084][self as usize]
    }

    pub fn is_secure(self) -> bool {
        matches!(self, Self::Tls | Self::SecureWebSocket)
    }

    pub fn is_websocket(self) -> bool {
        matches!(self, Self::WebSocket | Self::SecureWebSocket)
    }
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.scheme())
    }
}

/// A socket from [`bind`], and the layers that its clients speak.
pub struct Listener {
    pub socket: TcpListener,
    pub websocket: bool,
    pub options: Arc<RwLock<ListenerOptions>>,
}

/// What can change while a listener serves. It applies to later connections.
#[derive(Clone, Default)]
pub struct ListenerOptions {
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// A connection from one of these must begin with a PROXY protocol header, which is believed.
    pub trusted_proxies: Vec<IpNet>,
}

/// Opens a non-blocking listening socket. With `dual_stack`, one on `[::]` takes IPv4 clients too.
pub fn bind(address: SocketAddr, dual_stack: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!dual_stack)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// The descriptors that MQTT connections may have.
#[derive(Default)]
pub(crate) struct Seats {
    /// Each seat is a clone.
    taken: Arc<()>,
    count: OnceLock<usize>,
}

impl Seats {
    /// Makes as many as fit within the limit on open files, beside those that are open now.
    pub fn set_out(&self) {
        let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count);
        self.count.get_or_init(|| file_limit().saturating_sub(open + SPARE_FILES + http_connection_limit()));
    }

    /// It is free again when it is dropped.
    pub fn take(&self) -> io::Result<Arc<()>> {
        match self.count.get().is_some_and(|&count| Arc::strong_count(&self.taken) <= count) {
            true => Ok(Arc::clone(&self.taken)),
            false => Err(io::Error::other("the limit on open files has been reached")),
        }
    }
}

/// The descriptors that are set aside for HTTP, so that neither kind of client can crowd out the other.
pub fn http_connection_limit() -> usize {
    (file_limit() / 32).clamp(4, 4096)
}

fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Raises the limit on open files, and so on connections, as far as this process may.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "the limit on open files stays as it is");
    }
}

//! Listening sockets.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::ListenerTls;
use ipnet::IpNet;
use parking_lot::RwLock;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

/// Connections that the kernel may hold for us while a fleet reconnects. It applies its own cap.
const BACKLOG: i32 = 8192;

/// A peer that has vanished is noticed after four minutes of silence.
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(120))
    .with_interval(Duration::from_secs(30))
    .with_retries(4);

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

/// The settings that can change while a listener serves. A change applies to later connections.
#[derive(Clone, Default)]
pub struct ListenerOptions {
    pub tls: Option<ListenerTls>,
    /// A connection from one of these must begin with a PROXY protocol header, and the address in that is trusted.
    /// On a WebSocket listener it may have `X-Forwarded-For` instead.
    pub trusted_proxies: Vec<IpNet>,
}

/// Has the kernel probe an idle connection, and end it if the peer is gone.
pub fn enable_tcp_keepalive(socket: &impl AsFd) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TCP_KEEPALIVE)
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

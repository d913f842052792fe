//! The two ends of a relay's connection between nodes.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use rustls::{ClientConnection, ServerConnection};
use socket2::{SockRef, TcpKeepalive};

use super::Stream;
use super::tls::Tls;
use crate::{LINK_NAME, LinkKeys};

/// A machine that has vanished is noticed within about a minute, even if its client has no keep alive.
const PROBES: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

impl Stream {
    /// It connects in the background.
    pub(crate) fn open_link(address: SocketAddr, keys: &LinkKeys, seat: Arc<()>) -> io::Result<Self> {
        let name = LINK_NAME.try_into().expect("it is a host name");
        let tls = ClientConnection::new(Arc::clone(&keys.client), name).map_err(io::Error::other)?;
        Self::link(TcpStream::connect(address)?, Tls::new(tls), seat)
    }

    pub(crate) fn accept_link(socket: TcpStream, keys: &LinkKeys, seat: Arc<()>) -> io::Result<Self> {
        let tls = ServerConnection::new(Arc::clone(&keys.server)).map_err(io::Error::other)?;
        Self::link(socket, Tls::new(tls), seat)
    }

    fn link(socket: TcpStream, tls: Tls, seat: Arc<()>) -> io::Result<Self> {
        SockRef::from(&socket).set_tcp_keepalive(&PROBES)?;
        Ok(Self { is_link: true, _seat: Some(seat), ..Self::new(socket, Some(tls), None) })
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.layers.as_ref().and_then(|layers| layers.tls.as_ref()).is_some_and(Tls::is_handshaking)
    }

    /// There may still be input to read.
    pub(crate) fn has_peer_closed(&self) -> bool {
        self.read_closed
    }

    /// Closes the sending half without a goodbye, which the other end sees as [`super::InputEnd::Severed`].
    pub(crate) fn sever(&mut self) {
        // It fails only if the peer has gone already.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

//! A non-blocking connection that carries MQTT bytes: TCP, with TLS and WebSocket where wanted, a
//! channel from another node, or a connector's pipe.
//!
//! The layers work on memory alone, so each `read` here is one system call however many records or
//! frames it brings.

mod channel;
mod frames;
mod pipe;
mod proxy;
mod socket;
mod tls;
mod websocket;

use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::SocketAddr;
use std::task::Waker;

use mio::event::Event;
use mio::net::TcpStream;

pub use self::channel::Channel;
pub(crate) use self::pipe::Pipe;
pub(crate) use self::proxy::ProxyOutcome;
use self::socket::Socket;
use self::tls::Tls;
pub(crate) use self::websocket::HttpProxy;
use self::websocket::WebSocket;
pub use self::websocket::answer_upgrade;
use super::{FdPermit, ListenerTls, TlsPeer, WebRequest, enable_tcp_keepalive};

/// The most taken from a socket in one read.
const READ_BYTES: usize = 256 << 10;
/// The most handed to TLS or WebSocket at once, which bounds what a stalled connection holds there.
const MAX_LAYER_WRITE_BYTES: usize = 64 << 10;
/// The most buffers in one vectored write.
const MAX_SLICES: usize = 64;

/// A socket with its layers. Events are edge-triggered, so it remembers whether it can be read and written.
pub struct Stream {
    socket: Socket,
    layers: Option<Box<Layers>>,
    is_readable: bool,
    /// The peer has closed, so even after a short read, another is needed to find the end.
    has_peer_closed: bool,
    is_writable: bool,
    /// A write has failed, and nothing more can be sent.
    is_broken: bool,
    /// `None` on the client's end, and for a channel.
    _permit: Option<FdPermit>,
}

struct Layers {
    tls: Option<Tls>,
    websocket: Option<WebSocket>,
    /// The TLS server name of a WebSocket whose TLS the HTTP server does.
    server_name: Option<Box<str>>,
}

/// Scratch space for reading, shared by all the streams of one thread.
pub struct Buffers {
    raw: Box<[u8]>,
    from_channel: Vec<u8>,
    decrypted: Vec<u8>,
    unframed: Vec<u8>,
}

impl Default for Buffers {
    fn default() -> Self {
        Self {
            raw: vec![0; READ_BYTES].into(),
            from_channel: Vec::new(),
            decrypted: Vec::new(),
            unframed: Vec::new(),
        }
    }
}

/// What one read brought.
pub struct Received<'a> {
    pub bytes: &'a [u8],
    /// Set if nothing can follow `bytes`.
    pub ending: Option<InputEnd>,
}

/// How a stream's input ended.
#[derive(Debug, thiserror::Error)]
pub enum InputEnd {
    #[error("the connection was closed")]
    Closed,
    #[error(transparent)]
    Socket(io::Error),
    #[error("TLS: {0}")]
    Tls(rustls::Error),
    #[error("WebSocket: {0}")]
    WebSocket(String),
    /// With what has come in place of the upgrade.
    #[error("WebSocket: the client has sent MQTT without an upgrade")]
    MqttBeforeUpgrade(Box<[u8]>),
    /// A channel has ended, and neither its client nor its broker has closed it.
    #[error("the node at the other end has gone")]
    Truncated,
}

impl Stream {
    /// The server's end.
    pub(crate) fn accept(
        socket: TcpStream,
        tls: Option<&ListenerTls>,
        websocket: bool,
        permit: FdPermit,
    ) -> io::Result<Self> {
        let tls = tls.map(Tls::accept).transpose()?;
        let websocket = websocket.then(WebSocket::accept);
        Ok(Self { _permit: Some(permit), ..Self::new(socket, tls, websocket) })
    }

    /// The server's end of a WebSocket whose upgrade has been answered elsewhere.
    pub(crate) fn upgraded(
        socket: TcpStream,
        request: Option<Box<WebRequest>>,
        server_name: Option<Box<str>>,
        permit: FdPermit,
    ) -> Self {
        let layers = Layers { tls: None, websocket: Some(WebSocket::upgraded(request)), server_name };
        Self { _permit: Some(permit), ..Self::over(Socket::Tcp(socket), Some(Box::new(layers))) }
    }

    /// The broker's end of a relayed client's channel.
    pub(crate) fn over_channel(channel: Channel) -> Self {
        Self::over(Socket::Channel(Box::new(channel)), None)
    }

    /// The broker's end of a connector's pipe.
    pub(crate) fn over_pipe(pipe: Pipe) -> Self {
        Self::over(Socket::Pipe(Box::new(pipe)), None)
    }

    /// The client's end, on a socket that is connected. With a `websocket` URL, nothing can be
    /// written until the server's answer has been read.
    pub fn connect(
        socket: TcpStream,
        tls: Option<rustls::ClientConnection>,
        websocket: Option<&str>,
    ) -> Result<Self, InputEnd> {
        Ok(Self::new(socket, tls.map(Tls::new), websocket.map(WebSocket::connect).transpose()?))
    }

    fn new(socket: TcpStream, tls: Option<Tls>, websocket: Option<WebSocket>) -> Self {
        // Writes are already batched by round, so Nagle's algorithm could only add delay.
        // It fails only on a connection that is already dead, which the first read reports.
        let _ = socket.set_nodelay(true);
        let layers = (tls.is_some() || websocket.is_some())
            .then(|| Box::new(Layers { tls, websocket, server_name: None }));
        Self::over(Socket::Tcp(socket), layers)
    }

    fn over(socket: Socket, layers: Option<Box<Layers>>) -> Self {
        Self {
            socket,
            layers,
            is_readable: false,
            has_peer_closed: false,
            is_writable: true,
            is_broken: false,
            _permit: None,
        }
    }

    /// It does nothing for a channel or a pipe, which needs a waker instead.
    pub fn register(&mut self, registry: &mio::Registry, token: usize) -> io::Result<()> {
        let interest = mio::Interest::READABLE | mio::Interest::WRITABLE;
        self.socket.tcp().map_or(Ok(()), |socket| registry.register(socket, mio::Token(token), interest))
    }

    pub fn deregister(&mut self, registry: &mio::Registry) -> io::Result<()> {
        self.socket.tcp().map_or(Ok(()), |socket| registry.deregister(socket))
    }

    /// The waker must lead to [`Self::poll_channel`]. None is made for a socket.
    pub(crate) fn set_waker(&mut self, waker: impl FnOnce() -> Waker) {
        match &mut self.socket {
            Socket::Channel(channel) => channel.set_waker(waker()),
            Socket::Pipe(pipe) => pipe.set_waker(waker()),
            Socket::Tcp(_) => {}
        }
    }

    pub(crate) fn tls_peer(&self) -> TlsPeer<'_> {
        match self.layers.as_deref() {
            Some(Layers { tls: Some(tls), .. }) => tls.peer(),
            Some(Layers { server_name, .. }) => {
                TlsPeer { server_name: server_name.as_deref(), ..TlsPeer::default() }
            }
            None => TlsPeer::default(),
        }
    }

    /// Its WebSocket upgrade, if that had an `Origin` header. Later calls return `None`.
    pub fn take_web_request(&mut self) -> Option<Box<WebRequest>> {
        self.websocket()?.take_request()
    }

    /// With `Some`, its WebSocket upgrade may name the client in `X-Forwarded-For`. Other streams ignore it.
    pub(crate) fn set_http_proxy(&mut self, proxy: Option<Box<HttpProxy>>) {
        if let Some(websocket) = self.websocket() {
            websocket.set_proxy(proxy);
        }
    }

    /// The client's address as far as its HTTP proxy has told. Later calls return `None`.
    pub(crate) fn take_forwarded_client(&mut self) -> Option<SocketAddr> {
        self.websocket()?.take_forwarded_client()
    }

    /// Whether it is a WebSocket whose HTTP upgrade is not complete.
    pub(crate) fn is_upgrading(&self) -> bool {
        self.layers.as_ref().and_then(|layers| layers.websocket.as_ref()).is_some_and(WebSocket::is_upgrading)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.layers.as_ref().is_some_and(|layers| layers.tls.is_some())
    }

    pub(crate) fn enable_tcp_keepalive(&mut self) {
        // It fails on a connection that is dead, and on a tunnel from the HTTP server, which has set it itself.
        let _ = self.socket.tcp().map(|socket| enable_tcp_keepalive(&*socket));
    }

    fn websocket(&mut self) -> Option<&mut WebSocket> {
        self.layers.as_mut()?.websocket.as_mut()
    }

    /// The bytes of memory that its layers or its channel hold.
    #[inline]
    pub fn memory(&self) -> usize {
        if let Socket::Channel(channel) = &self.socket {
            return Channel::FIXED_BYTES + channel.buffered_bytes();
        }
        let Some(layers) = &self.layers else { return 0 };
        size_of::<Layers>() + layers.tls.as_ref().map_or(0, Tls::fixed_bytes) + self.buffered_bytes()
    }

    /// The part of [`Self::memory`] that is data on its way in or out.
    pub fn buffered_bytes(&self) -> usize {
        if let Socket::Channel(channel) = &self.socket {
            return channel.buffered_bytes();
        }
        let Some(layers) = &self.layers else { return 0 };
        layers.tls.as_ref().map_or(0, Tls::buffered_bytes)
            + layers.websocket.as_ref().map_or(0, WebSocket::buffered_bytes)
    }

    /// Records an event. Returns `true` if the socket was full and now has room.
    #[inline]
    pub fn handle_event(&mut self, event: &Event) -> bool {
        self.has_peer_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.has_peer_closed;
        let is_unblocked = event.is_writable() && !self.is_writable && !self.is_broken;
        self.is_writable |= is_unblocked;
        is_unblocked
    }

    /// What [`Self::handle_event`] is for a socket. The event does not say what it is about, so a channel or a
    /// pipe that was full counts as having room again.
    pub(crate) fn poll_channel(&mut self) -> bool {
        match &mut self.socket {
            Socket::Tcp(_) => return false,
            Socket::Channel(channel) => {
                channel.receive();
                self.is_readable |= channel.is_readable();
            }
            Socket::Pipe(_) => self.is_readable = true,
        }
        let is_unblocked = !self.is_writable && !self.is_broken;
        self.is_writable |= is_unblocked;
        is_unblocked
    }

    /// Whether a read may find something.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.is_readable
    }

    /// Makes the stream count as readable without an event, until a read finds nothing.
    pub fn expect_input(&mut self) {
        self.is_readable = true;
    }

    /// Whether a write has failed. What the peer sent before that can still be read.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn has_resumed_tls(&self) -> bool {
        self.layers.as_ref().and_then(|layers| layers.tls.as_ref()).is_some_and(Tls::is_resumed)
    }

    pub(crate) fn is_tls_handshaking(&self) -> bool {
        self.layers.as_ref().and_then(|layers| layers.tls.as_ref()).is_some_and(Tls::is_handshaking)
    }

    /// Reads once. A layer may have an answer to send afterwards, for [`Self::flush`].
    #[inline]
    pub fn read<'b>(&mut self, buffers: &'b mut Buffers) -> Received<'b> {
        self.read_with_raw(buffers).0
    }

    /// Also returns the bytes as they came from the socket.
    #[inline]
    pub(crate) fn read_with_raw<'b>(&mut self, buffers: &'b mut Buffers) -> (Received<'b>, &'b [u8]) {
        let Received { bytes: raw, mut ending } =
            self.read_socket(&mut buffers.raw, &mut buffers.from_channel);
        let mut bytes = raw;
        let Some(layers) = &mut self.layers else { return (Received { bytes, ending }, raw) };
        if let Some(tls) = &mut layers.tls {
            buffers.decrypted.clear();
            ending = tls.decrypt(bytes, &mut buffers.decrypted).err().or(ending);
            bytes = &buffers.decrypted;
        }
        if let Some(websocket) = &mut layers.websocket {
            buffers.unframed.clear();
            ending = websocket.unframe(bytes, &mut buffers.unframed).err().or(ending);
            bytes = &buffers.unframed;
        }
        (Received { bytes, ending }, raw)
    }

    /// Reads once and throws the bytes away. Returns how the input has ended, if it has.
    pub(crate) fn discard_input(&mut self, buffers: &mut Buffers) -> Option<InputEnd> {
        self.read_socket(&mut buffers.raw, &mut buffers.from_channel).ending
    }

    #[inline]
    fn read_socket<'b>(&mut self, buffer: &'b mut [u8], from_channel: &'b mut Vec<u8>) -> Received<'b> {
        let outcome = match &mut self.socket {
            Socket::Tcp(socket) => socket::receive(socket, buffer),
            Socket::Pipe(pipe) => pipe.read(buffer),
            Socket::Channel(channel) => {
                channel.receive();
                let (bytes, ending) = channel.read();
                *from_channel = bytes;
                self.is_readable = false;
                return Received { bytes: from_channel, ending };
            }
        };
        let (count, ending) = match outcome {
            Ok(0) => (0, Some(InputEnd::Closed)),
            Ok(count) => (count, None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => (0, None),
            Err(error) => (0, Some(InputEnd::Socket(error))),
        };
        // A short read has emptied the socket, so no further read is needed to find that out.
        self.is_readable = count == buffer.len() || (count > 0 && self.has_peer_closed);
        Received { bytes: &buffer[..count], ending }
    }

    /// Writes bytes from the front of `slices`, and returns their number, which is 0 while the socket is full.
    #[inline]
    pub fn write<'s>(&mut self, mut slices: impl Iterator<Item = &'s [u8]>) -> usize {
        if !self.flush() {
            return 0;
        }
        if let Some(layers) = &mut self.layers {
            let count = layers.encode(slices);
            self.flush();
            return count;
        }
        let Some(first) = slices.next() else { return 0 };
        let Some(second) = slices.next() else {
            let result = self.socket.write(first);
            return self.record_write(result, first.len());
        };
        let mut vector = [IoSlice::new(&[]); MAX_SLICES];
        let mut used = 0;
        let mut offered = 0;
        for (place, slice) in vector.iter_mut().zip([first, second].into_iter().chain(slices)) {
            *place = IoSlice::new(slice);
            used += 1;
            offered += slice.len();
        }
        let result = self.socket.write_vectored(&vector[..used]);
        self.record_write(result, offered)
    }

    /// Sends what the layers hold. Returns `true` if all of it has gone, and more can be written.
    #[inline]
    pub fn flush(&mut self) -> bool {
        while self.is_writable
            && let Some(result) = self.layers.as_mut().and_then(|layers| layers.send(&mut self.socket))
        {
            self.record_write(result, 1);
        }
        self.is_writable
    }

    /// Returns the number of bytes written. Fewer than `expected` means that the socket is full.
    #[inline]
    fn record_write(&mut self, result: io::Result<usize>, expected: usize) -> usize {
        self.is_broken = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock);
        if self.is_broken {
            self.is_readable = true;
            self.has_peer_closed = true;
        }
        let count = result.unwrap_or(0);
        self.is_writable = count >= expected;
        count
    }

    /// Sends WebSocket's Close frame and TLS's `close_notify`, and closes the sending half. Returns `false` if the
    /// socket is full, and it must be called again.
    pub fn finish(&mut self) -> bool {
        if let Some(websocket) = self.websocket() {
            websocket.close();
        }
        if self.flush()
            && let Some(tls) = self.layers.as_mut().and_then(|layers| layers.tls.as_mut())
        {
            tls.close();
        }
        let is_done = self.flush();
        if is_done {
            self.socket.shut_down_writing();
        }
        is_done
    }
}

impl Layers {
    /// Passes bytes from the front of `slices` to the top layer, and returns their number.
    fn encode<'s>(&mut self, slices: impl Iterator<Item = &'s [u8]>) -> usize {
        let mut room = MAX_LAYER_WRITE_BYTES;
        let parts = slices.take(MAX_SLICES).map_while(|slice| {
            let part = &slice[..slice.len().min(room)];
            room -= part.len();
            (!part.is_empty()).then(|| IoSlice::new(part))
        });
        let parts: Vec<_> = parts.collect();
        match (&mut self.websocket, &mut self.tls) {
            (Some(websocket), _) => websocket.frame(&parts),
            (None, Some(tls)) => tls.encrypt(&parts),
            (None, None) => unreachable!("a stream without layers writes to its socket"),
        }
    }

    /// Writes once, if there is anything to write.
    fn send(&mut self, socket: &mut Socket) -> Option<io::Result<usize>> {
        let framed = self.websocket.as_mut().map(WebSocket::outgoing).filter(|framed| !framed.is_empty());
        let Some(tls) = &mut self.tls else {
            let framed = framed?;
            let result = socket.write(framed);
            if let Ok(count) = result {
                remove_sent(framed, count);
            }
            return Some(result);
        };
        if let Some(framed) = framed
            && !tls.has_unsent()
        {
            let count = tls.encrypt(&[IoSlice::new(framed)]);
            remove_sent(framed, count);
        }
        tls.has_unsent().then(|| tls.send(socket))
    }
}

/// Frees the buffer once it is empty, so that an idle connection holds none.
fn remove_sent(buffer: &mut Vec<u8>, count: usize) {
    buffer.drain(..count);
    if buffer.is_empty() {
        *buffer = Vec::new();
    }
}

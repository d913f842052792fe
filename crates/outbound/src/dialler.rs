//! Resolving a host once, checking its addresses, and connecting to one that has passed.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::RwLock;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use weirmq_net::{FdBudget, FdPermit};

use crate::addresses::is_public;

/// For each address but the last, so that one that drops packets leaves time for the next.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ADDRESSES: usize = 8;
/// A look-up holds a thread until it ends, whatever the caller's timeout.
const LOOKUPS_PER_REACH: usize = 2;

type Resolver = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

pub struct Dialler {
    /// `egress.allow`
    allowed: RwLock<Arc<[IpNet]>>,
    resolver: Arc<Resolver>,
    descriptors: Arc<FdBudget>,
}

/// Where one authenticator or connector may connect, and its share of the threads that resolve names.
#[derive(Clone)]
pub struct Reach {
    is_restricted: bool,
    lookups: Arc<Semaphore>,
}

/// A TCP connection, which counts among the server's open files.
pub struct Socket {
    stream: TcpStream,
    _permit: FdPermit,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("the host {0} cannot be found ({1})")]
    Unresolved(String, io::Error),
    #[error("{0} is not a public address, and the operator has not listed it in egress.allow")]
    NotAllowed(String),
    #[error("cannot connect to {0}: {1}")]
    Connect(SocketAddr, io::Error),
    #[error("{0} has not accepted the connection in time")]
    Timeout(String),
    #[error("TLS with {0} has failed: {1}")]
    Tls(String, String),
}

impl Reach {
    /// What the operator has configured may reach any address. An account's is restricted to those that are
    /// public or in `egress.allow`.
    pub fn new(is_operators: bool) -> Self {
        Self { is_restricted: !is_operators, lookups: Arc::new(Semaphore::new(LOOKUPS_PER_REACH)) }
    }

    fn permits(&self, address: IpAddr, allowed: &[IpNet]) -> bool {
        !self.is_restricted
            || is_public(address)
            || allowed.iter().any(|range| range.contains(&address.to_canonical()))
    }

    /// Refuses a host that is an address out of reach, so that the mistake shows when it is configured.
    pub fn check_host(&self, host: &str, allowed: &[IpNet]) -> Result<(), DialError> {
        match parse_address(host) {
            Some(address) if !self.permits(address, allowed) => Err(DialError::NotAllowed(host.into())),
            _ => Ok(()),
        }
    }
}

impl Dialler {
    pub fn new(descriptors: &Arc<FdBudget>) -> Self {
        Self::with_resolver(descriptors, |host| {
            Ok((host, 0).to_socket_addrs()?.map(|found| found.ip()).collect())
        })
    }

    fn with_resolver(
        descriptors: &Arc<FdBudget>,
        resolver: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            allowed: RwLock::default(),
            resolver: Arc::new(resolver),
            descriptors: Arc::clone(descriptors),
        }
    }

    /// The ranges of `egress.allow`. It is another allocation whenever they have changed.
    pub fn allowed(&self) -> Arc<[IpNet]> {
        Arc::clone(&self.allowed.read())
    }

    pub fn set_allowed(&self, ranges: &[IpNet]) {
        let mut allowed = self.allowed.write();
        if **allowed != *ranges {
            *allowed = ranges.into();
        }
    }

    /// `host` is a name or an address, with or without brackets. The caller sets the timeout.
    pub async fn connect(&self, host: &str, port: u16, reach: &Reach) -> Result<Socket, DialError> {
        let mut addresses =
            self.resolve(host, reach).await.map_err(|error| DialError::Unresolved(host.into(), error))?;
        let allowed = self.allowed();
        addresses.retain(|&address| reach.permits(address, &allowed));
        addresses.truncate(MAX_ADDRESSES);
        let last = addresses.pop().ok_or_else(|| DialError::NotAllowed(host.into()))?;
        for address in addresses {
            if let Ok(Ok(socket)) = timeout(ATTEMPT_TIMEOUT, self.open((address, port).into())).await {
                return Ok(socket);
            }
        }
        let last = SocketAddr::new(last, port);
        self.open(last).await.map_err(|error| DialError::Connect(last, error))
    }

    async fn resolve(&self, host: &str, reach: &Reach) -> io::Result<Vec<IpAddr>> {
        if let Some(address) = parse_address(host) {
            return Ok(vec![address]);
        }
        let permit = Arc::clone(&reach.lookups).acquire_owned().await.expect("the semaphore is never closed");
        let (resolver, host) = (Arc::clone(&self.resolver), host.to_owned());
        let lookup = move || {
            let _permit = permit;
            resolver(&host)
        };
        tokio::task::spawn_blocking(lookup).await?
    }

    async fn open(&self, address: SocketAddr) -> io::Result<Socket> {
        let _permit = self.descriptors.acquire()?;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        weirmq_net::enable_tcp_keepalive(&stream)?;
        Ok(Socket { stream, _permit })
    }
}

fn parse_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Every address here is on loopback, so a check that failed would still send nothing elsewhere.
#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    fn dialler(resolver: impl Fn(&str) -> Vec<IpAddr> + Send + Sync + 'static) -> Dialler {
        let descriptors = Arc::<FdBudget>::default();
        descriptors.set_from_file_limit();
        Dialler::with_resolver(&descriptors, move |host| Ok(resolver(host)))
    }

    #[tokio::test]
    async fn an_account_reaches_only_what_is_allowed() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let dialler = dialler(|_| vec![[127, 0, 0, 1].into()]);
        for host in ["inside.example", "127.0.0.1", "[::ffff:127.0.0.1]"] {
            let outcome = dialler.connect(host, port, &Reach::new(false)).await;
            assert!(matches!(outcome, Err(DialError::NotAllowed(_))), "{host}");
        }
        assert!(listener.accept().is_err());

        assert!(dialler.connect("inside.example", port, &Reach::new(true)).await.is_ok());
        dialler.set_allowed(&["127.0.0.1/32".parse().unwrap()]);
        assert!(dialler.connect("inside.example", port, &Reach::new(false)).await.is_ok());
    }

    #[tokio::test]
    async fn it_connects_to_the_address_that_it_has_checked() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        // The first answer also has an address that is allowed, and later ones do not.
        let lookups = AtomicU8::new(0);
        let dialler = dialler(move |_| match lookups.fetch_add(1, Ordering::Relaxed) {
            0 => vec![[127, 0, 0, 1].into(), [127, 0, 0, 2].into()],
            _ => vec![[127, 0, 0, 2].into()],
        });
        dialler.set_allowed(&["127.0.0.1/32".parse().unwrap()]);
        let connect = async || dialler.connect("changing.example", address.port(), &Reach::new(false)).await;
        assert_eq!(connect().await.unwrap().stream.peer_addr().unwrap(), address);
        assert!(matches!(connect().await, Err(DialError::NotAllowed(_))));
    }
}

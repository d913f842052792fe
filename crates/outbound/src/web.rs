//! HTTP requests. No redirect is followed and no proxy is used, so each goes where the dialler has allowed it to.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use ipnet::IpNet;
use parking_lot::Mutex;
use tower::util::BoxCloneSyncService;

use crate::describe_error;
use crate::dialler::{DialError, Dialler, Reach};
use crate::tls::{ClientTls, Stream};

const MAX_URL_BYTES: usize = 2048;
const MAX_HEADERS: usize = 32;
const MAX_HEADER_BYTES: usize = 8 << 10;
/// Under the 5 s after which Node.js and Uvicorn close an idle connection, which would fail a request on its way.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// A connection that is still being made when its request has ended is given up after this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Pool = Client<BoxCloneSyncService<Uri, Io, DialError>, Full<Bytes>>;

/// The connections of one authenticator or connector.
pub struct HttpClient {
    reach: Reach,
    tls: ClientTls,
    /// With the ranges that were allowed when it was made. Its connections must not outlast those.
    pool: Mutex<Option<(Arc<[IpNet]>, Pool)>>,
}

/// None of these names more of a URL than its host.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("it has not answered within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("its answer is longer than {0} bytes")]
    TooLong(usize),
    #[error("{0}")]
    Failed(String),
}

impl HttpClient {
    pub fn new(reach: Reach, tls: ClientTls) -> Self {
        Self { reach, tls, pool: Mutex::default() }
    }

    /// Sends a request, and reads all of the answer.
    pub async fn send(
        &self,
        dialler: &Arc<Dialler>,
        request: Request<Bytes>,
        timeout: Duration,
        max_body_bytes: usize,
    ) -> Result<Response<Bytes>, HttpError> {
        let answer = self.send_and_peek(dialler, request, timeout, max_body_bytes + 1).await?;
        if answer.body().len() > max_body_bytes {
            Err(HttpError::TooLong(max_body_bytes))
        } else {
            Ok(answer)
        }
    }

    /// Sends a request, and reads no more than `body_bytes` of the answer's body.
    pub async fn send_and_peek(
        &self,
        dialler: &Arc<Dialler>,
        mut request: Request<Bytes>,
        timeout: Duration,
        body_bytes: usize,
    ) -> Result<Response<Bytes>, HttpError> {
        request.headers_mut().entry(header::USER_AGENT).or_insert(HeaderValue::from_static("WeirMQ"));
        let exchange = async {
            let response = self.pool(dialler).request(request.map(Full::new)).await.map_err(|error| {
                HttpError::Failed(describe_error(std::error::Error::source(&error).unwrap_or(&error)))
            })?;
            let (head, mut body) = response.into_parts();
            let mut read = Vec::new();
            while read.len() < body_bytes
                && let Some(frame) = body.frame().await
            {
                let frame = frame.map_err(|error| HttpError::Failed(describe_error(&error)))?;
                read.extend(frame.into_data().unwrap_or_default().iter().take(body_bytes - read.len()));
            }
            Ok(Response::from_parts(head, read.into()))
        };
        tokio::time::timeout(timeout, exchange).await.map_err(|_| HttpError::Timeout(timeout))?
    }

    /// Connects to the URL's host, with any TLS, and sends nothing.
    pub async fn probe(&self, dialler: &Dialler, url: &Uri) -> Result<(), DialError> {
        connect(url, dialler, &self.reach, &self.tls).await.map(drop)
    }

    fn pool(&self, dialler: &Arc<Dialler>) -> Pool {
        let allowed = dialler.allowed();
        let mut pool = self.pool.lock();
        pool.take_if(|(then, _)| !Arc::ptr_eq(then, &allowed));
        pool.get_or_insert_with(|| (allowed, self.new_pool(dialler))).1.clone()
    }

    fn new_pool(&self, dialler: &Arc<Dialler>) -> Pool {
        let parts = (Arc::clone(dialler), self.reach.clone(), self.tls.clone());
        let connector = tower::service_fn(move |url: Uri| {
            let (dialler, reach, tls) = parts.clone();
            async move { connect(&url, &dialler, &reach, &tls).await }
        });
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        builder.build(BoxCloneSyncService::new(connector))
    }
}

async fn connect(url: &Uri, dialler: &Dialler, reach: &Reach, tls: &ClientTls) -> Result<Io, DialError> {
    let host = url.host().unwrap_or_default();
    let is_secure = url.scheme_str() == Some("https");
    let connecting = async {
        let socket =
            dialler.connect(host, url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }), reach).await?;
        Ok(Io(TokioIo::new(if is_secure {
            Box::new(tls.handshake(host, socket).await?)
        } else {
            Box::new(socket)
        })))
    };
    tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| DialError::Timeout(host.into()))?
}

/// The error says what to give instead.
pub fn parse_web_url(text: &str) -> Result<Uri, &'static str> {
    let fix = "give a URL of up to 2,048 bytes, such as https://auth.example.com/mqtt";
    let url: Uri = text.parse().map_err(|_| fix)?;
    let authority = url.authority().filter(|authority| !authority.host().is_empty()).ok_or(fix)?;
    if authority.as_str().contains('@') {
        return Err("leave the username and password out of the URL, and send an Authorization header");
    }
    let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
    if text.len() > MAX_URL_BYTES || has_bad_port || !matches!(url.scheme_str(), Some("http" | "https")) {
        return Err(fix);
    }
    Ok(url)
}

/// The error names no value, as those are secrets.
pub fn parse_headers(headers: &BTreeMap<String, String>) -> Result<HeaderMap, String> {
    if headers.len() > MAX_HEADERS {
        return Err(format!("give at most {MAX_HEADERS} headers"));
    }
    let mut parsed = HeaderMap::new();
    for (text, value) in headers {
        let name = HeaderName::try_from(text).map_err(|_| format!("{text:?} is not the name of a header"))?;
        if [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION, header::UPGRADE]
            .contains(&name)
        {
            return Err(format!("leave out {name}, which the server sets"));
        }
        let value = HeaderValue::try_from(value.trim()).ok().filter(|value| value.len() <= MAX_HEADER_BYTES);
        let mut value =
            value.ok_or_else(|| format!("the value of {name} must be one line of up to 8 KiB"))?;
        value.set_sensitive(true);
        parsed.insert(name, value);
    }
    Ok(parsed)
}

/// A [`Stream`] with the traits that `hyper` needs.
struct Io(TokioIo<Box<dyn Stream>>);

impl Connection for Io {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Io {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: ReadBufCursor) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Write for Io {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

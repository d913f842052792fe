//! Sockets, and the layers that carry MQTT over them.

mod certificates;
mod fd_budget;
mod forwarded;
mod listener;
mod stream;
mod web_request;

pub use self::certificates::{
    CertificateError, ClientCas, ListenerTls, ServerCertificate, crypto, read_certificates, read_key,
    tidy_pem,
};
pub(crate) use self::fd_budget::FdBudget;
pub use self::fd_budget::{FdPermit, http_connection_limit, raise_open_file_limit};
pub use self::forwarded::forwarded_client;
pub use self::listener::{Listener, ListenerOptions, Transport, bind, enable_tcp_keepalive};
pub use self::stream::{Buffers, InputEnd, Received, Stream, answer_upgrade};
pub(crate) use self::stream::{HttpProxy, ProxyOutcome};
pub use self::web_request::WebRequest;

//! Sockets, and the layers that carry MQTT over them.

mod fd_budget;
mod forwarded;
mod listener;
mod stream;
mod tls;
mod web_request;

pub use self::fd_budget::{FdBudget, FdPermit, http_connection_limit, raise_open_file_limit};
pub use self::forwarded::forwarded_client;
pub use self::listener::{Listener, ListenerOptions, Transport, bind, enable_tcp_keepalive};
pub(crate) use self::stream::Pipe;
pub use self::stream::{Buffers, Channel, InputEnd, Received, Stream, answer_upgrade};
pub(crate) use self::stream::{HttpProxy, ProxyOutcome};
pub use self::tls::{
    AnyServer, CertificateError, CertificateInUse, CertificatePolicy, CertificateRole, ClientCas, Device,
    DeviceCas, DeviceRefusal, KeyKind, ListenerTls, PemError, PublicKey, Revocations, ServerCas,
    ServerCertificate, SubjectField, TlsPeer, Validity, crypto, describe_certificate_error, identity,
    parse_certificates, parse_key, parse_public_keys, public_pem, read_certificates, read_identity, read_key,
};
pub use self::web_request::WebRequest;

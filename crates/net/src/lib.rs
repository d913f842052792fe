//! Worker threads, listeners, TLS and WebSocket: sockets in, engine calls out.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A [`ServerBuilder`] starts the workers. Each has its own event loop, its own connections, and one shard of
//! each broker that it serves. Other threads reach them through a [`WorkerPool`]. An [`AuthService`] decides
//! which broker a client joins, and in a cluster a [`ClusterRouter`] says which node runs it.
//!
//! Each module imports only those above it in this table. A test checks that.
//!
//! | Module | Contents |
//! |---|---|
//! | `transport` | Listeners, certificates, the budget of file descriptors, and streams over TCP, TLS, WebSocket and channels between nodes |
//! | `admission` | Who may connect: limits for each address, allowed origins, the interface to authentication, and explaining refusals |
//! | `relay` | Forwarding a client's bytes to the node that runs its broker |
//! | `worker` | The threads: accepting, handshakes, scheduling, I/O for the shards, and hand-over |

mod admission;
mod relay;
mod transport;
mod worker;

pub use admission::{
    AddressLimiter, AddressLimits, AllowedOrigins, AuthRequest, AuthResult, AuthService, Authenticated,
    ChosenClientId, ConnectionSource, KeyedRates, OpenSockets, Origin, OriginPolicy, ReauthCallback,
    SocketTicket, fix_for_refusal, is_loopback,
};
pub use relay::{ClusterRouter, NodeId, OpeningChannel};
pub use transport::{
    AnyServer, Buffers, CertificateError, CertificateInUse, CertificatePolicy, CertificateRole, Channel,
    ClientCas, Device, DeviceCas, DeviceRefusal, FdBudget, FdPermit, InputEnd, KeyKind, Listener,
    ListenerOptions, ListenerTls, PemError, PublicKey, Received, Revocations, ServerCas, ServerCertificate,
    Stream, SubjectField, TlsPeer, Transport, Validity, WebRequest, answer_upgrade, bind, crypto,
    describe_certificate_error, enable_tcp_keepalive, forwarded_client, http_connection_limit, identity,
    parse_certificates, parse_key, parse_public_keys, public_pem, raise_open_file_limit, read_certificates,
    read_identity, read_key,
};
pub use worker::{Server, ServerBuilder, ShardTask, Tunnel, WorkerPool};

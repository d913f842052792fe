//! Certificates, keys and the settings of TLS listeners. The TLS layer of a connection is in `stream`.

mod chain;
mod client_cas;
mod device_cas;
mod diagnosis;
mod error;
mod expiry;
mod fragments;
mod hello;
mod identity;
mod listener;
mod pem_files;
mod public_keys;
mod resumption;
mod revocation;
mod server_cas;
mod signatures;
mod x509;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

pub use self::client_cas::ClientCas;
pub use self::device_cas::{Device, DeviceCas, DeviceRefusal, SubjectField};
pub use self::diagnosis::describe_certificate_error;
pub use self::error::{CertificateError, PemError};
pub use self::expiry::{CertificateInUse, CertificateRole, Validity};
pub(super) use self::fragments::align_handshake_records;
pub(super) use self::hello::read_hello;
pub use self::identity::{ServerCertificate, identity, read_identity};
pub use self::listener::{CertificatePolicy, ListenerTls, TlsPeer};
pub use self::pem_files::{parse_certificates, parse_key, public_pem, read_certificates, read_key};
pub use self::public_keys::{KeyKind, PublicKey, parse_public_keys};
pub use self::revocation::Revocations;
pub use self::server_cas::{AnyServer, ServerCas};

/// The one provider of cryptography for all TLS in the program.
pub fn crypto() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    Arc::clone(&PROVIDER)
}

//! Certificates, keys and the settings of TLS listeners. The TLS layer of a connection is in `stream`.

mod chain;
mod client_cas;
mod diagnosis;
mod error;
mod expiry;
mod fragments;
mod identity;
mod listener;
mod pem_files;
mod resumption;
mod server_cas;
mod signatures;
mod x509;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

pub use self::client_cas::ClientCas;
pub use self::diagnosis::describe_certificate_error;
pub use self::error::{CertificateError, PemError};
pub use self::expiry::{CertificateInUse, CertificateRole, Validity};
pub(super) use self::fragments::{Hello, align_handshake_records, read_hello};
pub use self::identity::{ServerCertificate, read_identity};
pub use self::listener::ListenerTls;
pub use self::pem_files::{parse_certificates, read_certificates, read_key};
pub use self::server_cas::ServerCas;

/// The one provider of cryptography for all TLS in the program.
pub fn crypto() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    Arc::clone(&PROVIDER)
}

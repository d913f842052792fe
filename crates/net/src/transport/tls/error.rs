//! Why a certificate or key cannot be loaded.

use std::io;
use std::path::PathBuf;

pub const SUPPORTED_KEYS: &str = "RSA (2048 to 8192 bits), P-256, P-384, P-521 or Ed25519";

/// Each message names the file and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot read {0}: {1}. Check the path, and that this user may read the file")]
    Unreadable(PathBuf, io::Error),
    #[error("{} {}", .0.display(), .1.to_string().replace("FILE", &.0.to_string_lossy()))]
    Content(PathBuf, PemError),
    #[error("{0} holds a certificate that cannot be used as a CA ({1}). Give the CA's X.509 certificate")]
    InvalidCa(PathBuf, rustls::Error),
    #[error("the key in {key} does not belong to the first certificate in {cert}. Give a matching pair")]
    Mismatch { cert: PathBuf, key: PathBuf },
    #[error(
        "the chain in {cert} is in the wrong order: the key in {key} belongs to certificate number {number}. \
         Put that one first, and its issuers after it"
    )]
    WrongOrder { cert: PathBuf, key: PathBuf, number: usize },
    #[error("the certificate in {cert} is for {kind}, which is not supported. Use {SUPPORTED_KEYS}")]
    UnsupportedKey { cert: PathBuf, kind: String },
    #[error(
        "the key in {key} is damaged, or is not the key of the certificate in {cert}. Give a matching pair \
         that uses {SUPPORTED_KEYS}"
    )]
    UnusableKey { cert: PathBuf, key: PathBuf },
}

/// What is wrong with text that should be PEM. Each message follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("is empty. Copy it again")]
    Empty,
    #[error("is UTF-16 text. Save it as UTF-8")]
    Utf16,
    #[error("is DER, not PEM; convert it with `openssl {0} -inform DER -in FILE -out new.pem`")]
    Der(&'static str),
    #[error("is PKCS#12, not PEM; convert it with `openssl pkcs12 -in FILE -nodes -out new.pem`")]
    Pkcs12,
    #[error("holds a PKCS#7 bundle; convert it with `openssl pkcs7 -print_certs -in FILE -out new.pem`")]
    Pkcs7,
    #[error("is cut short or damaged ({0}). Copy it again, whole")]
    Damaged(String),
    #[error("is protected by a passphrase. Remove it with `openssl pkey -in FILE -out plain.pem`")]
    Encrypted,
    #[error(
        "holds a certificate that is marked as rejected for some uses. Take it out, or clear the mark with \
         `openssl x509 -clrreject`"
    )]
    Rejected,
    #[error("is not PEM, which has lines that start with -----BEGIN")]
    NotPem,
    #[error(
        "holds only a private key. Give its certificate, or the public key that `openssl pkey -in FILE -pubout` prints"
    )]
    OnlyPrivateKey,
    #[error("holds no public key. Give PEM text with BEGIN PUBLIC KEY or BEGIN CERTIFICATE in it")]
    NoPublicKey,
    #[error("holds a key that cannot verify tokens. Use RSA of 2048 to 8192 bits, P-256, P-384 or Ed25519")]
    UnsupportedTokenKey,
    #[error("holds no CRL. Give PEM text with BEGIN X509 CRL in it, as `openssl ca -gencrl` writes")]
    NoCrl,
    #[error(
        "holds a CRL from {0:?} that no certificate in `ca` has signed. Add that CA there, and sign with SHA-256"
    )]
    ForeignCrl(String),
    #[error("holds no certificate{0}")]
    NoCertificate(&'static str),
    #[error("holds no private key{0}")]
    NoKey(&'static str),
}

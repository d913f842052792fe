//! The handshake and resumption of a client that is asked for a certificate.
//!
//! `rustls` does not verify the certificate of a resumed session again, and each resumption earns a new ticket. So
//! every stored session here begins with the time at which its certificate expires. After that time it is not
//! found, and the client makes a full handshake, with its renewed certificate if it has one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ProducesTickets, StoresServerSessions};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::diagnosis::{blame_algorithm, unsupported_key};
use super::{ClientCas, crypto, signatures, x509};

/// A session holds the client's chain. One that is larger than this is neither cached nor made a ticket.
const MAX_SESSION_BYTES: usize = 8 << 10;
/// What encryption and the handshake message add to a session in a ticket, at most.
const TICKET_OVERHEAD_BYTES: usize = 160;

/// The verifier, tickets and session cache of one connection, which share its certificate's expiry.
#[derive(Debug)]
pub struct ExpiringSession {
    /// With `None`, a certificate is optional, and it is left to [`super::DeviceCas`] to verify it.
    cas: Option<Arc<ClientCas>>,
    tickets: Arc<dyn ProducesTickets>,
    cache: Arc<dyn StoresServerSessions>,
    /// The client's limit on the size of a record.
    fragment_bytes: Option<usize>,
    /// In seconds since 1970.
    expires_at: AtomicU64,
}

impl ExpiringSession {
    pub fn new(
        cas: Option<Arc<ClientCas>>,
        tickets: Arc<dyn ProducesTickets>,
        cache: Arc<dyn StoresServerSessions>,
        fragment_bytes: Option<usize>,
    ) -> Self {
        Self { cas, tickets, cache, fragment_bytes, expires_at: u64::MAX.into() }
    }

    /// An optional certificate with an unsupported key must not keep out a device that has a password too. The
    /// handshake goes on, and [`super::DeviceCas`] refuses such a certificate.
    fn check_signature(
        &self,
        leaf: &CertificateDer,
        outcome: Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        let has_unsupported_key = || x509::parse(leaf).is_ok_and(|leaf| unsupported_key(&leaf).is_some());
        match outcome {
            Err(_) if self.cas.is_none() && has_unsupported_key() => Ok(HandshakeSignatureValid::assertion()),
            outcome => outcome.map_err(|error| blame_algorithm(error, leaf, &[], &[])),
        }
    }

    fn add_expiry(&self, session: &[u8]) -> Option<Vec<u8>> {
        let expires_at = self.expires_at.load(Ordering::Relaxed).to_be_bytes();
        (session.len() <= MAX_SESSION_BYTES).then(|| [&expires_at, session].concat())
    }

    fn check_expiry(&self, stored: &[u8]) -> Option<Vec<u8>> {
        let (expires_at, session) = stored.split_first_chunk()?;
        let expires_at = u64::from_be_bytes(*expires_at);
        if UnixTime::now().as_secs() > expires_at {
            return None;
        }
        // A client may offer several tickets, and it is not known here which one is used.
        self.expires_at.fetch_min(expires_at, Ordering::Relaxed);
        Some(session.into())
    }
}

impl ClientCertVerifier for ExpiringSession {
    fn client_auth_mandatory(&self) -> bool {
        self.cas.is_some()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if let Some(cas) = &self.cas {
            cas.verify(leaf, intermediates, now)?;
        }
        let expiry = |der: &CertificateDer| {
            x509::parse(der)
                .map_or(0, |certificate| certificate.validity().not_after.timestamp().max(0) as u64)
        };
        // An intermediate that has expired already was not part of the path.
        let current = intermediates.iter().map(expiry).filter(|&seconds| seconds >= now.as_secs());
        self.expires_at.store(current.fold(expiry(leaf), u64::min), Ordering::Relaxed);
        Ok(ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        // The names of one tenant's CAs are not for others to see.
        self.cas.as_ref().map_or(&[], |cas| cas.subjects())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(leaf, signatures::verify_tls12(message, leaf, signed))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(leaf, signatures::verify_tls13(message, leaf, signed))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}

impl ProducesTickets for ExpiringSession {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.tickets.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        // Mbed TLS would end the handshake over a ticket that spans two records.
        if self.fragment_bytes.is_some_and(|limit| session.len() + TICKET_OVERHEAD_BYTES > limit) {
            return None;
        }
        self.tickets.encrypt(&self.add_expiry(session)?)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.check_expiry(&self.tickets.decrypt(ticket)?)
    }
}

impl StoresServerSessions for ExpiringSession {
    fn put(&self, id: Vec<u8>, session: Vec<u8>) -> bool {
        self.add_expiry(&session).is_some_and(|stored| self.cache.put(id, stored))
    }

    fn get(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.check_expiry(&self.cache.get(id)?)
    }

    fn take(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.check_expiry(&self.cache.take(id)?)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

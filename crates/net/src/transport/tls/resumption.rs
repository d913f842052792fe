//! Resumption on a listener that wants client certificates.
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

use super::{ClientCas, x509};

/// A session holds the client's chain. One that is larger than this is neither cached nor made a ticket.
const MAX_SESSION_BYTES: usize = 8 << 10;
/// What encryption and the handshake message add to a session in a ticket, at most.
const TICKET_OVERHEAD_BYTES: usize = 160;

/// The verifier, tickets and session cache of one connection, which share its certificate's expiry.
#[derive(Debug)]
pub struct ExpiringSession {
    cas: Arc<ClientCas>,
    tickets: Arc<dyn ProducesTickets>,
    cache: Arc<dyn StoresServerSessions>,
    /// The client's limit on the size of a record.
    fragment_bytes: Option<usize>,
    /// In seconds since 1970.
    expires_at: AtomicU64,
}

impl ExpiringSession {
    pub fn new(
        cas: Arc<ClientCas>,
        tickets: Arc<dyn ProducesTickets>,
        cache: Arc<dyn StoresServerSessions>,
        fragment_bytes: Option<usize>,
    ) -> Self {
        Self { cas, tickets, cache, fragment_bytes, expires_at: u64::MAX.into() }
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
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.cas.verify_client_cert(leaf, intermediates, now)?;
        let expiry = |der: &CertificateDer| {
            x509::parse(der)
                .map_or(0, |certificate| certificate.validity().not_after.timestamp().max(0) as u64)
        };
        // An intermediate that has expired already was not part of the path.
        let current = intermediates.iter().map(expiry).filter(|&seconds| seconds >= now.as_secs());
        self.expires_at.store(current.fold(expiry(leaf), u64::min), Ordering::Relaxed);
        Ok(verified)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.cas.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.cas.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.cas.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.cas.supported_verify_schemes()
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

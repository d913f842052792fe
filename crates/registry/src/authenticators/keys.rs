//! The keys that verify tokens. A key decides which algorithms it is for, and a token never does.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use weirmq_net::{KeyKind, PublicKey};

/// For one authenticator. A token without a key id is tried with each.
pub(super) const MAX_KEYS: usize = 64;

pub(super) struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    pub material: DecodingKey,
}

impl Key {
    pub fn from_secret(secret: &str) -> Option<Self> {
        let material = DecodingKey::from_secret(secret.as_bytes()).ok()?;
        Some(Self { id: None, algorithms: AlgorithmFamily::Hmac.algorithms().into(), material })
    }

    pub fn from_public_key(PublicKey { kind, bytes }: &PublicKey) -> Self {
        let material = match kind {
            KeyKind::Rsa => DecodingKey::from_rsa_der(bytes),
            KeyKind::P256 | KeyKind::P384 => DecodingKey::from_ec_der(bytes),
            KeyKind::Ed25519 => DecodingKey::from_ed_der(bytes),
        };
        Self { id: None, algorithms: algorithms_for(*kind), material }
    }

    /// `None` for a key that is not for signatures, is not supported, or is a secret and so known to anyone.
    pub fn from_jwk(jwk: &Jwk) -> Option<Self> {
        let kind = match &jwk.algorithm {
            AlgorithmParameters::RSA(_) => KeyKind::Rsa,
            AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P256 => KeyKind::P256,
            AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P384 => KeyKind::P384,
            AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => KeyKind::Ed25519,
            _ => return None,
        };
        let mut algorithms = algorithms_for(kind);
        if let Some(stated) = jwk.common.key_algorithm {
            let stated = Algorithm::try_from(stated).ok()?;
            algorithms.retain(|algorithm| *algorithm == stated);
        }
        let is_for_signatures = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        let material = DecodingKey::from_jwk(jwk).ok().filter(|_| is_for_signatures)?;
        Some(Self { id: jwk.common.key_id.clone(), algorithms, material })
    }

    /// Whether a token with this key id may mean it.
    pub fn may_be(&self, id: Option<&str>) -> bool {
        id.is_none() || self.id.is_none() || self.id.as_deref() == id
    }

    pub fn is_for(&self, algorithm: Algorithm) -> bool {
        self.algorithms.contains(&algorithm)
    }
}

fn algorithms_for(kind: KeyKind) -> Vec<Algorithm> {
    match kind {
        KeyKind::Rsa => AlgorithmFamily::Rsa.algorithms().into(),
        KeyKind::P256 => vec![Algorithm::ES256],
        KeyKind::P384 => vec![Algorithm::ES384],
        KeyKind::Ed25519 => vec![Algorithm::EdDSA],
    }
}

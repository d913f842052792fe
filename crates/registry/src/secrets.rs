//! Making, storing and checking secrets.

use std::num::NonZeroU32;

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::pbkdf2;
use serde::{Deserialize, Serialize};
use weirmq_engine::CredentialId;

use crate::mosquitto_hash::MosquittoHash;

/// It survives any shell, URL and source file unquoted, and has no letter that looks like a digit.
const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";

/// 160 bits.
const SECRET_LENGTH: usize = 32;

/// A broker with more passwords than this is a fleet, whose passwords get [`HashedPassword::for_fleet`].
pub const FLEET_PASSWORDS: usize = 200;
/// What OWASP advises for PBKDF2 with HMAC-SHA-512, as an equal of Argon2.
const STRONG_ITERATIONS: u32 = 210_000;
/// For [`HashedPassword::for_fleet`].
const FLEET_ITERATIONS: NonZeroU32 = NonZeroU32::new(1000).unwrap();
/// The shortest header, claims and signature together are longer.
const MIN_TOKEN_BYTES: usize = 40;

/// Five bits for each character.
pub fn random_text(length: usize) -> String {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes.into_iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub fn random_secret() -> String {
    random_text(SECRET_LENGTH)
}

/// An id for a credential or an authenticator. It is random, so that not even a lost metadata store can give a
/// session to another.
pub fn random_id() -> CredentialId {
    CredentialId(getrandom::u64().expect("the system has a source of randomness").max(1))
}

/// Whether a text holds a JWT, or something that [`random_secret`] could have made.
pub fn may_hold_secret(text: &str) -> bool {
    text.as_bytes().split(|byte| !ALPHABET.contains(byte)).any(|run| run.len() >= SECRET_LENGTH)
        || text.find("eyJ").is_some_and(|start| text.len() - start >= MIN_TOKEN_BYTES)
}

/// Whether a password has the shape of a JWT: three parts, of which the first is a JSON object in Base64.
pub fn looks_like_jwt(password: &[u8]) -> bool {
    let token = password.trim_ascii();
    (token.starts_with(b"ey") || token.starts_with(b"ew"))
        && token.len() >= MIN_TOKEN_BYTES
        && token.split(|&byte| byte == b'.').count() == 3
}

/// A SHA-256 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct Digest(#[serde(with = "hex")] [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Compares in constant time.
    pub fn is_of(&self, bytes: &[u8]) -> bool {
        verify_slices_are_equal(&self.0, &Self::of(bytes).0).is_ok()
    }
}

/// How a password is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HashedPassword {
    /// A generated password cannot be guessed, so a fast hash serves and a reconnect storm stays cheap.
    Sha256(Digest),
    /// A password that a person has chosen, as a PHC string.
    Argon2(String),
    /// One of a fleet's chosen passwords, by PBKDF2 with HMAC-SHA-256.
    Pbkdf2 { iterations: NonZeroU32, salt: String, hash: Digest },
    /// An imported one, as in Mosquitto's password file.
    Mosquitto(String),
}

impl HashedPassword {
    /// Takes tens of milliseconds and 19 MiB.
    pub fn chosen(password: &str) -> Self {
        let hash = Argon2::default().hash_password(password.as_bytes());
        Self::Argon2(hash.expect("the default parameters are valid").to_string())
    }

    /// Takes a fraction of a millisecond. With Argon2, 50,000 devices would need 20 minutes to reconnect.
    pub fn for_fleet(password: &str) -> Self {
        let salt = random_secret();
        let mut hash = [0; 32];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            FLEET_ITERATIONS,
            salt.as_bytes(),
            password.as_bytes(),
            &mut hash,
        );
        Self::Pbkdf2 { iterations: FLEET_ITERATIONS, salt, hash: Digest(hash) }
    }

    /// A stronger hash of the same password, if this one is an imported one that is weak.
    pub(crate) fn strengthened(&self, password: &str, is_fleet: bool) -> Option<Self> {
        let Self::Mosquitto(text) = self else { return None };
        let hash = MosquittoHash::parse(text)?;
        if is_fleet {
            hash.is_weaker_than(FLEET_ITERATIONS.get()).then(|| Self::for_fleet(password))
        } else {
            hash.is_weaker_than(STRONG_ITERATIONS).then(|| Self::chosen(password))
        }
    }

    /// Whether checking it takes too long for a worker.
    pub(crate) fn is_slow(&self) -> bool {
        !matches!(self, Self::Sha256(_))
    }

    /// Whether it is the hash of this password. This takes as long as making it did.
    pub fn is_of(&self, password: &[u8]) -> bool {
        match self {
            Self::Sha256(digest) => digest.is_of(password),
            Self::Pbkdf2 { iterations, salt, hash } => {
                pbkdf2::verify(pbkdf2::PBKDF2_HMAC_SHA256, *iterations, salt.as_bytes(), password, &hash.0)
                    .is_ok()
            }
            Self::Mosquitto(text) => MosquittoHash::parse(text).is_some_and(|hash| hash.is_of(password)),
            Self::Argon2(text) => PasswordHash::new(text)
                .is_ok_and(|hash| Argon2::default().verify_password(password, &hash).is_ok()),
        }
    }
}

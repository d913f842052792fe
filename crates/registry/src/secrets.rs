//! Making, storing and checking secrets.

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// It survives any shell, URL and source file unquoted, and has no letter that looks like a digit.
const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";

/// 160 bits.
const SECRET_LENGTH: usize = 32;

/// Five bits for each character.
pub fn random_text(length: usize) -> String {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes.into_iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub fn random_secret() -> String {
    random_text(SECRET_LENGTH)
}

/// Whether a text holds something that [`random_secret`] could have made, as passwords and tokens do.
pub fn may_hold_secret(text: &str) -> bool {
    text.as_bytes().split(|byte| !ALPHABET.contains(byte)).any(|run| run.len() >= SECRET_LENGTH)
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
}

impl HashedPassword {
    /// Takes tens of milliseconds and 19 MiB.
    pub fn chosen(password: &str) -> Self {
        let hash = Argon2::default().hash_password(password.as_bytes());
        Self::Argon2(hash.expect("the default parameters are valid").to_string())
    }

    /// Whether it is the hash of this password. This takes as long as making it did.
    pub fn is_of(&self, password: &[u8]) -> bool {
        match self {
            Self::Sha256(digest) => digest.is_of(password),
            Self::Argon2(text) => PasswordHash::new(text)
                .is_ok_and(|hash| Argon2::default().verify_password(password, &hash).is_ok()),
        }
    }
}

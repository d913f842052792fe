//! Password hashes in the forms that Mosquitto writes.

use std::num::NonZeroU32;

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA512, SHA512_OUTPUT_LEN, digest};
use aws_lc_rs::pbkdf2;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};

/// Beyond these, one login would take seconds.
const MAX_ITERATIONS: u32 = 5_000_000;
const MAX_ARGON2_KIB: u32 = 1 << 20;
const MAX_ARGON2_PASSES: u32 = 16;

pub struct MosquittoHash {
    method: Method,
    salt: Vec<u8>,
    digest: Vec<u8>,
}

enum Method {
    /// Of the password followed by the salt.
    Sha512,
    /// With HMAC-SHA-512.
    Pbkdf2(NonZeroU32),
    Argon2id(Params),
}

impl MosquittoHash {
    pub fn parse(text: &str) -> Option<Self> {
        let (method, salt, digest, base64) = match Vec::from_iter(text.split('$'))[..] {
            ["", "6", salt, digest] => (Method::Sha512, salt, digest, BASE64_STANDARD),
            ["", "7", iterations, salt, digest] => {
                let iterations = iterations.parse().ok().filter(|count| *count <= MAX_ITERATIONS)?;
                (Method::Pbkdf2(NonZeroU32::new(iterations)?), salt, digest, BASE64_STANDARD)
            }
            ["", "argon2id", "v=19", costs, salt, digest] => {
                (Method::Argon2id(argon2_params(costs)?), salt, digest, BASE64_STANDARD_NO_PAD)
            }
            _ => return None,
        };
        let (salt, digest) = (base64.decode(salt).ok()?, base64.decode(digest).ok()?);
        (digest.len() == SHA512_OUTPUT_LEN).then_some(Self { method, salt, digest })
    }

    /// As in Mosquitto, an empty password is never right, and the bytes from a NUL on do not count.
    pub(crate) fn is_of(&self, password: &[u8]) -> bool {
        if password.is_empty() {
            return false;
        }
        let password = password.split(|byte| *byte == 0).next().unwrap_or_default();
        let mut found = [0; SHA512_OUTPUT_LEN];
        match &self.method {
            Method::Sha512 => {
                found.copy_from_slice(digest(&SHA512, &[password, &self.salt].concat()).as_ref())
            }
            Method::Pbkdf2(iterations) => {
                pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA512, *iterations, &self.salt, password, &mut found);
            }
            Method::Argon2id(params) => {
                let argon2 = Argon2::new(Algorithm::Argon2id, Version::V0x13, params.clone());
                if argon2.hash_password_into(password, &self.salt, &mut found).is_err() {
                    return false;
                }
            }
        }
        verify_slices_are_equal(&found, &self.digest).is_ok()
    }

    /// Whether it takes less work than this many iterations of PBKDF2.
    pub(crate) fn is_weaker_than(&self, iterations: u32) -> bool {
        match self.method {
            Method::Sha512 => true,
            Method::Pbkdf2(own) => own.get() < iterations,
            Method::Argon2id(_) => false,
        }
    }
}

/// From `m=47104,t=1,p=1`.
fn argon2_params(costs: &str) -> Option<Params> {
    let cost = |name: &str| costs.split(',').find_map(|cost| cost.strip_prefix(name)?.parse::<u32>().ok());
    let memory = cost("m=").filter(|kib| *kib <= MAX_ARGON2_KIB)?;
    let passes = cost("t=").filter(|passes| *passes <= MAX_ARGON2_PASSES)?;
    Params::new(memory, passes, cost("p=").filter(|lanes| *lanes <= 64)?, None).ok()
}

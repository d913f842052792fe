//! Checking a credential's password.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weirmq_engine::Busy;
use weirmq_net::AuthResult;

use super::Answer;
use super::applicant::Applicant;
use super::failures::{Attempt, FailedLogins};
use super::rehash::Rehasher;
use super::threads::{CheckThreads, Turn};
use crate::secrets::{Digest, HashedPassword};
use crate::state::{Credential, QuickCheck};

/// Longer than any password that a credential can have.
pub const MAX_PASSWORD_BYTES: usize = 1024;
/// For this long, the duration of the last hash serves as the delay for a login that has failed already.
const TIMING_LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Passwords {
    failures: Arc<FailedLogins>,
    threads: Arc<CheckThreads>,
    rehasher: Rehasher,
    /// When a hash last ended, and how long it took.
    last_hash: Mutex<Option<(Instant, Duration)>>,
}

impl Passwords {
    pub fn start(failures: Arc<FailedLogins>, rehasher: Rehasher) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            failures,
            rehasher,
            threads: CheckThreads::start("passwords")?,
            last_hash: Mutex::default(),
        }))
    }

    /// With [`Poll::Pending`], it is left to [`Self::check_slowly`].
    ///
    /// A refusal takes as long whether or not the username exists. So if any credential has a chosen password,
    /// every wrong one waits as if it were being hashed.
    pub fn check_quickly(
        &self,
        applicant: &Applicant,
        credential: Option<&Credential>,
        has_chosen_passwords: bool,
    ) -> Poll<AuthResult> {
        let now = applicant.now();
        let refuse = || Poll::Ready(Err(self.failures.add_for_address(applicant.address, now)));
        let Some(password) = password_of(applicant) else { return refuse() };
        let check_lock = || self.failures.check_lock(self.attempt(applicant), now);
        match credential {
            Some(credential) if credential.check_quickly(password) == QuickCheck::Right => {
                if credential.has_chosen_password() {
                    check_lock()?;
                }
                return Poll::Ready(applicant.admit_as(credential));
            }
            Some(_) => {}
            None => {
                // As long as checking a generated password takes.
                std::hint::black_box(Digest::of(password));
            }
        }
        if !has_chosen_passwords {
            return refuse();
        }
        check_lock()?;
        Poll::Pending
    }

    pub fn check_slowly(
        self: &Arc<Self>,
        applicant: Applicant,
        credential: Option<Arc<Credential>>,
        answer: Answer,
    ) {
        let own = Arc::clone(self);
        let (broker, address) = (applicant.broker.id(), applicant.address);
        self.threads
            .add(broker, address, move |turn| answer(own.decide(&applicant, credential.as_ref(), turn)));
    }

    fn decide(&self, applicant: &Applicant, credential: Option<&Arc<Credential>>, turn: Turn) -> AuthResult {
        let (attempt, now) = (self.attempt(applicant), applicant.now());
        let password = password_of(applicant).unwrap_or_default();
        // Failures may have added up while it waited, and another client may have given the same password.
        self.failures.check_lock(attempt, now)?;
        let quick = credential.map_or(QuickCheck::Wrong, |credential| credential.check_quickly(password));
        let is_right = match (quick, credential) {
            (QuickCheck::Right, _) => true,
            _ if turn == Turn::Missed => {
                self.failures.check_address(attempt.address, now)?;
                return Err(Busy::LoginsBehind.into());
            }
            (QuickCheck::NeedsHash, Some(credential)) => {
                let is_right = self.timed(|| credential.check(password));
                if is_right {
                    self.rehasher.offer(credential, password);
                }
                is_right
            }
            _ => {
                self.take_as_long_as_a_hash();
                false
            }
        };
        match credential {
            Some(credential) if is_right => applicant.admit_as(credential),
            _ => Err(self.failures.add(attempt, now)),
        }
    }

    fn attempt(&self, applicant: &Applicant) -> Attempt {
        self.failures.attempt(
            applicant.address,
            applicant.broker.id(),
            applicant.short_name().unwrap_or_default(),
        )
    }

    fn timed<T>(&self, hash: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = hash();
        *self.last_hash.lock() = Some((Instant::now(), began.elapsed()));
        outcome
    }

    /// It mostly sleeps, so that strangers cannot use up a core with names that they make up.
    fn take_as_long_as_a_hash(&self) {
        let recent = self.last_hash.lock().filter(|(ended, _)| ended.elapsed() < TIMING_LIFETIME);
        match recent {
            Some((_, took)) => thread::sleep(took),
            None => drop(self.timed(|| HashedPassword::chosen("only for its time"))),
        }
    }
}

fn password_of(applicant: &Applicant) -> Option<&[u8]> {
    applicant.password.as_deref().filter(|password| password.len() <= MAX_PASSWORD_BYTES)
}

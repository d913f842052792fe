//! Checking a token against a broker's JWT authenticators, and fetching their keys where that is needed.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use weirmq_engine::{BrokerId, Login, Rejection, RejectionCause};
use weirmq_outbound::Dialler;

use super::threads::{CheckThreads, Turn};
use crate::authenticators::{Authenticator, Jwt, KeyRefresh, Method, Rejected, TokenOutcome, issuer_of};

/// The authenticator that admits a token, or why none does. The latter is `None` if the server is too busy.
pub(super) type TokenResult = Result<(Arc<Authenticator>, Login), Option<Rejection>>;

/// One token on its way between the threads that verify signatures and those that fetch keys.
pub(super) struct TokenCheck {
    pub broker: BrokerId,
    pub address: IpAddr,
    /// At least one of them is of the type jwt. The others are passed over.
    pub authenticators: Vec<Arc<Authenticator>>,
    pub token: Arc<[u8]>,
    pub client_id: String,
    pub answer: Box<dyn FnOnce(TokenResult) + Send>,
}

#[derive(Clone)]
pub(super) struct Tokens {
    pub threads: Arc<CheckThreads>,
    pub dialler: Arc<Dialler>,
}

impl Tokens {
    pub fn check(&self, check: TokenCheck) {
        self.enqueue(check, KeyRefresh::Possible);
    }

    fn enqueue(&self, check: TokenCheck, refresh: KeyRefresh) {
        let own = self.clone();
        let queued_at = Instant::now();
        self.threads.add(check.broker, check.address, move |turn| {
            if turn == Turn::Missed {
                return (check.answer)(Err(None));
            }
            match check.verify(refresh) {
                Verdict::Decided(result) => (check.answer)(result),
                Verdict::NeedsKeys(of) => {
                    drop(weirmq_outbound::runtime().spawn(own.fetch_keys(of, queued_at, check)))
                }
            }
        });
    }

    async fn fetch_keys(self, authenticators: Vec<Arc<Jwt>>, wanted_at: Instant, check: TokenCheck) {
        for jwks in authenticators.iter().filter_map(|jwt| jwt.jwks()) {
            jwks.refresh(&self.dialler, wanted_at).await;
        }
        self.enqueue(check, KeyRefresh::Done);
    }
}

enum Verdict {
    Decided(TokenResult),
    NeedsKeys(Vec<Arc<Jwt>>),
}

impl TokenCheck {
    fn verify(&self, refresh: KeyRefresh) -> Verdict {
        let token = self.token.trim_ascii();
        let issuer = issuer_of(token);
        let mut needing_keys = Vec::new();
        let mut rejections = Vec::new();
        for authenticator in &self.authenticators {
            let Method::Jwt(jwt) = authenticator.method() else { continue };
            let outcome = match &issuer {
                Ok(issuer) => jwt.verify(token, issuer.as_deref(), &self.client_id, refresh),
                Err(Rejected(cause, detail)) => TokenOutcome::Decided(Err(Rejected(*cause, detail.clone()))),
            };
            match outcome {
                TokenOutcome::NeedsKeys => needing_keys.push(Arc::clone(jwt)),
                TokenOutcome::Decided(outcome) => match authenticator.conclude(outcome) {
                    Ok(login) => return Verdict::Decided(Ok((Arc::clone(authenticator), login))),
                    Err(rejection) => rejections.push(rejection),
                },
            }
        }
        if needing_keys.is_empty() {
            Verdict::Decided(Err(rejections.into_iter().min_by_key(|rejection| distance(rejection.cause))))
        } else {
            Verdict::NeedsKeys(needing_keys)
        }
    }
}

/// The authenticator that came nearest to admitting a token is the one that the token was meant for.
fn distance(cause: RejectionCause) -> u8 {
    match cause {
        RejectionCause::WrongIssuer => 4,
        RejectionCause::WrongAlgorithm | RejectionCause::UnknownKey | RejectionCause::WrongSignature => 3,
        RejectionCause::WrongAudience => 2,
        // The token may be right, so its client must not give up.
        RejectionCause::BackEndDown => 1,
        _ => 0,
    }
}

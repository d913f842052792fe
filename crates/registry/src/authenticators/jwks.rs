//! An issuer's published keys. They are fetched when logins need them, once for all the logins that wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Uri};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use weirmq_engine::{Clock, Rate, Schedule, Time};
use weirmq_outbound::{Dialler, HttpClient};

use super::keys::{Key, MAX_KEYS};

/// So a key that the issuer has withdrawn admits nobody after this long.
const FRESH_TIME: Duration = Duration::from_secs(60);
/// While the issuer is down, its last keys serve until they are this old.
const STALE_TIME: Duration = Duration::from_secs(60 * 60);
/// After a failure, logins that have a stale key do not wait for another try until this has passed.
const STALE_RETRY_PAUSE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Anyone can send a token with a key id that they have made up, so those cause only this many fetches.
const EARLY_FETCHES: (u64, Duration) = (3, Duration::from_secs(15));
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub(crate) struct Jwks {
    url: Uri,
    client: HttpClient,
    cache: Mutex<Cache>,
    /// Held for the whole of a fetch.
    fetching: tokio::sync::Mutex<()>,
    clock: Clock,
}

#[derive(Default)]
struct Cache {
    keys: Arc<[Key]>,
    fetched_at: Option<Instant>,
    /// When the last fetch ended and why, if it failed.
    failure: Option<(Instant, String)>,
    early_fetches: Schedule,
}

/// What is known without waiting.
pub(super) struct CachedKeys {
    pub keys: Arc<[Key]>,
    /// They are not to be used before [`Jwks::refresh`].
    pub is_due: bool,
    pub failure: Option<String>,
}

#[derive(Deserialize)]
struct Document {
    /// Each is read on its own, so that one of an unknown kind does not spoil the rest.
    keys: Vec<Value>,
}

impl Jwks {
    pub fn new(url: Uri, client: HttpClient) -> Self {
        let clock = Clock::new(Instant::now(), Time(0) + STALE_TIME);
        Self { url, client, cache: Mutex::default(), fetching: Default::default(), clock }
    }

    pub(super) fn cached(&self) -> CachedKeys {
        let cache = self.cache.lock();
        CachedKeys {
            keys: if cache.is_within(STALE_TIME) { Arc::clone(&cache.keys) } else { Arc::default() },
            is_due: !cache.is_within(FRESH_TIME) && !cache.has_failed_within(STALE_RETRY_PAUSE),
            failure: cache.failure.as_ref().map(|(_, why)| why.clone()),
        }
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        self.cached().failure
    }

    /// Fetches the keys, unless a fetch has ended since `wanted_at` or there have been too many.
    pub async fn refresh(&self, dialler: &Arc<Dialler>, wanted_at: Instant) {
        let _fetching = self.fetching.lock().await;
        if !self.may_fetch(wanted_at) {
            return;
        }
        let outcome = self.fetch(dialler).await;
        let mut cache = self.cache.lock();
        match outcome {
            Ok(keys) => {
                cache.keys = keys;
                cache.fetched_at = Some(Instant::now());
                cache.failure = None;
            }
            Err(why) => cache.failure = Some((Instant::now(), format!("its keys cannot be fetched: {why}"))),
        }
    }

    fn may_fetch(&self, wanted_at: Instant) -> bool {
        let cache = &mut *self.cache.lock();
        let last_end = cache.failure.as_ref().map(|(at, _)| *at).or(cache.fetched_at);
        if last_end.is_some_and(|at| at >= wanted_at) || cache.has_failed_within(RETRY_PAUSE) {
            return false;
        }
        if cache.failure.is_some() || !cache.is_within(FRESH_TIME) {
            return true;
        }
        let (rate, now) = (Rate::new(EARLY_FETCHES.0, EARLY_FETCHES.1), self.clock.at(Instant::now()));
        cache.early_fetches.next_allowed(rate, now) <= now && cache.early_fetches.book(rate, now) <= now
    }

    async fn fetch(&self, dialler: &Arc<Dialler>) -> Result<Arc<[Key]>, String> {
        let request = Request::get(&self.url).body(Bytes::new()).expect("the URL has been parsed");
        let response = self.client.send(dialler, request, TIMEOUT, MAX_DOCUMENT_BYTES).await;
        let response = response.map_err(|error| error.to_string())?;
        if !response.status().is_success() {
            return Err(format!("it has answered {}", response.status()));
        }
        let Document { keys } = serde_json::from_slice(response.body())
            .map_err(|_| "its answer is not a JWKS. Give the issuer's jwks_uri")?;
        let usable = keys.into_iter().filter_map(|key| Key::from_jwk(&serde_json::from_value(key).ok()?));
        Ok(usable.take(MAX_KEYS).collect())
    }
}

impl Cache {
    fn is_within(&self, age: Duration) -> bool {
        self.fetched_at.is_some_and(|at| at.elapsed() < age)
    }

    fn has_failed_within(&self, time: Duration) -> bool {
        self.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < time)
    }
}

#[test]
fn keys_are_fetched_again_after_a_minute_and_outlast_an_outage_by_an_hour() {
    let client = HttpClient::new(weirmq_outbound::Reach::new(true), Default::default());
    let jwks = Jwks::new(Uri::from_static("http://127.0.0.1/"), client);
    // On a machine that has just started, the monotonic clock may not reach back that far.
    let ago = |seconds| Instant::now().checked_sub(Duration::from_secs(seconds));
    let state = |fetched, failed: Option<u64>| {
        *jwks.cache.lock() = Cache {
            keys: [Key::from_secret("any").unwrap()].into(),
            fetched_at: ago(fetched),
            failure: failed.map(|seconds| (ago(seconds).unwrap(), "down".into())),
            early_fetches: Schedule::default(),
        };
        let cached = jwks.cached();
        (cached.keys.len(), cached.is_due)
    };
    assert_eq!(state(5, None), (1, false));
    assert_eq!(state(61, None), (1, true));
    assert_eq!(state(61, Some(2)), (1, false));
    assert_eq!(state(61, Some(31)), (1, true));
    assert_eq!(state(3601, Some(2)), (0, false));

    state(5, None);
    assert_eq!((0..100).filter(|_| jwks.may_fetch(Instant::now())).count(), 3);
}

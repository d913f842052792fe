//! Admitting clients by asking a web service.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use hashbrown::HashSet;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use http::{Request, Response, StatusCode, Uri};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use weirmq_engine::RejectionCause;
use weirmq_outbound::{Dialler, HttpClient, parse_headers};

use super::{Admitted, Rejected, acl, is_usable_name, printable, web_client};
use crate::error::{Error, Result};
use crate::rows::AuthenticatorRow;

/// A broker has at most one hook, so this is its limit too.
const MAX_CALLS: usize = 64;
/// How long a login may wait for one of those, and then for its answer. Together they are within the 10 s that a
/// worker waits.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(4);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 64 << 10;
/// A login that has been refused is refused again without a call for this long.
const REFUSAL_MEMORY: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 4096;

pub(crate) struct Hook {
    url: Uri,
    headers: HeaderMap,
    client: HttpClient,
    calls: Semaphore,
    refusals: Mutex<RecentRefusals>,
    last_failure: Mutex<Option<String>>,
}

/// The body of a call, with EMQX's names.
#[derive(Hash, Serialize)]
pub(crate) struct HookRequest<'a> {
    pub username: &'a str,
    pub password: &'a str,
    pub clientid: &'a str,
    pub peerhost: IpAddr,
}

#[derive(Default)]
struct RecentRefusals {
    hasher: RandomState,
    hashes: HashSet<u64>,
    oldest_first: VecDeque<(Instant, u64)>,
}

impl Hook {
    pub(super) fn new(row: &AuthenticatorRow) -> Result<Self> {
        let (url, client) = web_client(row, "url", row.settings.url.as_deref().unwrap_or_default())?;
        let headers = row.settings.headers.as_ref().map(parse_headers).transpose();
        let mut headers = headers.map_err(|fix| Error::invalid("headers", fix))?.unwrap_or_default();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let calls = Semaphore::new(MAX_CALLS);
        Ok(Self { url, headers, client, calls, refusals: Mutex::default(), last_failure: Mutex::default() })
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        self.last_failure.lock().clone()
    }

    pub async fn ask(&self, dialler: &Arc<Dialler>, login: &HookRequest<'_>) -> Result<Admitted, Rejected> {
        if !is_usable_name(login.username) {
            return Err(refused("it was not called, as the username is empty or over 256 bytes".into()));
        }
        if self.refusals.lock().contains(login, Instant::now()) {
            return Err(refused("it refused the same login a moment ago".into()));
        }
        let outcome = self.call(dialler, login).await.and_then(|answer| read_answer(&answer, login));
        *self.last_failure.lock() = match &outcome {
            Err(Rejected(RejectionCause::BackEndDown, why)) => Some(printable(why)),
            _ => None,
        };
        if let Err(Rejected(RejectionCause::RefusedByHook, _)) = outcome {
            self.refusals.lock().add(login, Instant::now());
        }
        outcome
    }

    async fn call(
        &self,
        dialler: &Arc<Dialler>,
        login: &HookRequest<'_>,
    ) -> Result<Response<Bytes>, Rejected> {
        let _permit = timeout(QUEUE_TIMEOUT, self.calls.acquire())
            .await
            .map_err(|_| down(format!("it is too slow, with {MAX_CALLS} calls unanswered")))?;
        let body = serde_json::to_vec(login).expect("this type always encodes");
        let mut request = Request::post(&self.url).body(body.into()).expect("the URL has been parsed");
        *request.headers_mut() = self.headers.clone();
        let answer = self.client.send(dialler, request, CALL_TIMEOUT, MAX_ANSWER_BYTES).await;
        answer.map_err(|error| down(error.to_string()))
    }
}

/// Nothing of the body is quoted, because a back end may echo the password.
fn read_answer(answer: &Response<Bytes>, login: &HookRequest) -> Result<Admitted, Rejected> {
    let answered = || format!("it has answered {}", answer.status());
    match answer.status() {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Err(refused(answered())),
        status if !status.is_success() => return Err(down(answered())),
        _ => {}
    }
    let body = answer.body().strip_prefix("\u{feff}".as_bytes()).unwrap_or(answer.body()).trim_ascii();
    let members: Map<String, Value> = match body {
        [b'{', ..] => serde_json::from_slice(body).map_err(|_| down("its answer is broken JSON".into()))?,
        // As back ends for EMQX 4 answer.
        b"deny" | b"ignore" => return Err(refused("its answer is deny or ignore".into())),
        _ => Map::new(),
    };
    if members.get("result").is_some_and(|result| result != "allow") {
        return Err(refused("its result is not \"allow\"".into()));
    }
    let rules = acl::read(members.get("acl"), login.username, login.clientid).map_err(down)?;
    let lifetime = members.get("expire_at").filter(|value| !value.is_null()).map(time_until).transpose()?;
    Ok(Admitted { name: login.username.into(), rules, certificates: Box::default(), lifetime })
}

fn time_until(expire_at: &Value) -> Result<Duration, Rejected> {
    let end = expire_at.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let end = end.ok_or_else(|| down("its expire_at is not a number of seconds since 1970".into()))?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    end.checked_sub(now).ok_or_else(|| refused("its expire_at has passed".into()))
}

fn refused(detail: String) -> Rejected {
    Rejected(RejectionCause::RefusedByHook, detail)
}

fn down(detail: String) -> Rejected {
    Rejected(RejectionCause::BackEndDown, detail)
}

impl RecentRefusals {
    fn contains(&mut self, login: &HookRequest, now: Instant) -> bool {
        while self.oldest_first.front().is_some_and(|(at, _)| now - *at >= REFUSAL_MEMORY) {
            self.forget_oldest();
        }
        self.hashes.contains(&self.hasher.hash_one(login))
    }

    fn add(&mut self, login: &HookRequest, now: Instant) {
        if self.oldest_first.len() == MAX_REMEMBERED {
            self.forget_oldest();
        }
        let hash = self.hasher.hash_one(login);
        if self.hashes.insert(hash) {
            self.oldest_first.push_back((now, hash));
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, hash)) = self.oldest_first.pop_front() {
            self.hashes.remove(&hash);
        }
    }
}

#[test]
fn a_refusal_is_remembered_briefly_and_only_for_the_same_login() {
    let login =
        |password| HookRequest { username: "u", password, clientid: "c", peerhost: [127, 0, 0, 1].into() };
    let mut refusals = RecentRefusals::default();
    let start = Instant::now();
    refusals.add(&login("wrong"), start);
    assert!(refusals.contains(&login("wrong"), start + REFUSAL_MEMORY / 2));
    assert!(!refusals.contains(&login("right"), start + REFUSAL_MEMORY / 2));
    assert!(!refusals.contains(&login("wrong"), start + REFUSAL_MEMORY));

    let passwords = Vec::from_iter((0..2 * MAX_REMEMBERED).map(|number| number.to_string()));
    passwords.iter().for_each(|password| refusals.add(&login(password), start));
    assert_eq!(refusals.hashes.len(), MAX_REMEMBERED);
}

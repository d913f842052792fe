//! What a running connector reports, and how it waits after a failure.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use crate::message::Message;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MAX_TEXT_CHARS: usize = 500;
/// A larger message is not kept as the last one.
const MAX_SAMPLE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ConnectorState)]
pub enum State {
    Connected,
    /// Also while it connects for the first time.
    #[default]
    Retrying,
    Paused,
}

/// It lasts through changes of the connector, for as long as this node runs its broker.
#[derive(Default)]
pub struct Status {
    /// The connector and its broker, for the log.
    label: String,
    pub(crate) counts: Counts<AtomicU64>,
    pub(crate) queued: AtomicU64,
    /// With its present settings.
    has_delivered: AtomicBool,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub struct Counts<T = u64> {
    pub delivered: T,
    /// What a bridge has brought in.
    pub received: T,
    pub dead_letters: T,
    /// QoS 0 messages that it had taken, and could not pass on.
    pub lost_qos0: T,
    pub failures: T,
}

#[derive(Default)]
struct Facts {
    state: State,
    /// Since it was last connected or changed.
    is_failing: bool,
    last_error: Option<Incident>,
    last_dead_letter: Option<Incident>,
    refused_filters: Option<String>,
    lacks_acknowledgements: bool,
    last_message: Option<Message>,
    secrets: Vec<String>,
}

#[derive(Clone)]
pub struct Incident {
    pub message: String,
    pub at: SystemTime,
}

/// Why a connector must stop for now. Whatever it has not finished stays in its queue.
#[derive(Debug)]
pub(crate) struct Failure {
    pub why: String,
    /// The far side has asked for this pause.
    pub retry_after: Option<Duration>,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Connected, Self::Retrying, Self::Paused];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Retrying => "retrying",
            Self::Paused => "paused",
        }
    }
}

/// Pauses that double until the connector makes progress, or runs for a minute.
#[derive(Default)]
pub(crate) struct Backoff {
    pause: Duration,
    progress: u64,
    resumed_at: Option<Instant>,
}

impl<T: std::fmt::Display> From<T> for Failure {
    fn from(why: T) -> Self {
        Self { why: why.to_string(), retry_after: None }
    }
}

impl Status {
    pub(crate) fn new(label: String) -> Self {
        Self { label, ..Self::default() }
    }

    pub fn counts(&self) -> Counts {
        let Counts { delivered, received, dead_letters, lost_qos0, failures } = &self.counts;
        let [delivered, received, dead_letters, lost_qos0, failures] =
            [delivered, received, dead_letters, lost_qos0, failures].map(|count| count.load(Relaxed));
        Counts { delivered, received, dead_letters, lost_qos0, failures }
    }

    /// The messages in its session, as of the last second.
    pub fn queued(&self) -> u64 {
        self.queued.load(Relaxed)
    }

    pub fn state(&self) -> State {
        self.facts.lock().state
    }

    /// Whether [`Self::last_error`] is why it is not connected now.
    pub fn is_failing(&self) -> bool {
        self.facts.lock().is_failing
    }

    pub fn last_error(&self) -> Option<Incident> {
        self.facts.lock().last_error.clone()
    }

    pub fn last_dead_letter(&self) -> Option<Incident> {
        self.facts.lock().last_dead_letter.clone()
    }

    /// A sentence, if the far broker has refused any of a bridge's subscriptions.
    pub fn refused_filters(&self) -> Option<String> {
        self.facts.lock().refused_filters.clone()
    }

    /// Whether a bridge's far broker has announced a Maximum QoS of 0.
    pub fn lacks_acknowledgements(&self) -> bool {
        self.facts.lock().lacks_acknowledgements
    }

    /// For a sink, one that it has lately taken from its queue.
    pub fn last_message(&self) -> Option<Message> {
        self.facts.lock().last_message.clone()
    }

    /// For a connector that starts with new settings.
    pub(crate) fn restart(&self, state: State, secrets: Vec<String>) {
        let mut facts = self.facts.lock();
        facts.state = state;
        facts.is_failing = false;
        facts.refused_filters = None;
        facts.lacks_acknowledgements = false;
        facts.secrets = secrets;
        self.has_delivered.store(false, Relaxed);
    }

    pub(crate) fn has_delivered(&self) -> bool {
        self.has_delivered.load(Relaxed)
    }

    pub(crate) fn record_delivery(&self) {
        self.counts.delivered.fetch_add(1, Relaxed);
        self.has_delivered.store(true, Relaxed);
    }

    pub(crate) fn set_lacks_acknowledgements(&self, lacks: bool) {
        self.facts.lock().lacks_acknowledgements = lacks;
    }

    pub(crate) fn set_connected(&self) {
        let mut facts = self.facts.lock();
        facts.state = State::Connected;
        if std::mem::take(&mut facts.is_failing) {
            tracing::info!("{} works again", self.label);
        }
    }

    pub(crate) fn record_failure(&self, why: &str) {
        self.counts.failures.fetch_add(1, Relaxed);
        let incident = self.incident(why);
        let mut facts = self.facts.lock();
        facts.state = State::Retrying;
        if !std::mem::replace(&mut facts.is_failing, true) {
            tracing::warn!("{} keeps its messages, and tries again: {}", self.label, incident.message);
        }
        facts.last_error = Some(incident);
    }

    pub(crate) fn record_dead_letter(&self, topic: &str, why: &str) {
        self.counts.dead_letters.fetch_add(1, Relaxed);
        let topic: String = topic.chars().take(100).collect();
        let incident = self.incident(&format!("on {topic:?}: {why}"));
        self.facts.lock().last_dead_letter = Some(incident);
    }

    pub(crate) fn set_refused_filters(&self, sentence: Option<String>) {
        self.facts.lock().refused_filters = sentence;
    }

    pub(crate) fn set_last_message(&self, message: &Message) {
        if message.size() <= MAX_SAMPLE_BYTES {
            // The payload would keep its whole read buffer allocated.
            let mut sample = message.clone();
            sample.payload = message.payload.to_vec().into();
            self.facts.lock().last_message = Some(sample);
        }
    }

    /// See [`presentable`].
    pub(crate) fn presentable(&self, text: &str) -> String {
        presentable(text, &self.facts.lock().secrets)
    }

    fn incident(&self, text: &str) -> Incident {
        Incident { message: self.presentable(text), at: SystemTime::now() }
    }

    fn progress(&self) -> u64 {
        let Counts { delivered, received, dead_letters, .. } = self.counts();
        delivered + received + dead_letters
    }
}

/// A text that quotes the far side, as one short line without the connector's secrets.
pub(crate) fn presentable(text: &str, secrets: &[String]) -> String {
    let text = secrets.iter().fold(text.trim().to_owned(), |text, secret| text.replace(secret, "(secret)"));
    text.chars().take(MAX_TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl Backoff {
    /// Records the failure, and waits.
    pub async fn wait(&mut self, failure: Failure, status: &Status) {
        let has_progressed = std::mem::replace(&mut self.progress, status.progress()) != self.progress;
        let was_working = has_progressed || self.resumed_at.is_none_or(|at| at.elapsed() > 6 * LONGEST_PAUSE);
        self.pause =
            if was_working { FIRST_PAUSE } else { (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE) };
        status.record_failure(&failure.why);
        // Connectors that have failed together do not return together.
        let pause = self.pause.mul_f64(0.75 + fastrand::f64() / 4.0);
        tokio::time::sleep(pause.max(failure.retry_after.unwrap_or_default())).await;
        self.resumed_at = Some(Instant::now());
    }
}

//! The server's log: text or JSON on standard error, and never a flood.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;
use weirmq_api::ACTION_LOG;
use weirmq_engine::Time;
use weirmq_net::KeyedRates;

use crate::config::{LogFormat, LogLevel};

/// For each kind of line. That many may come at once.
const LINES_PER_MINUTE: u64 = 600;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

static LEFT_OUT: AtomicU64 = AtomicU64::new(0);

pub fn init(level: LogLevel, format: LogFormat) {
    let levels = Targets::new().with_default(Level::from(level)).with_target(ACTION_LOG, Level::INFO);
    // The cluster reports what matters of NATS itself.
    let levels = levels.with_target("async_nats", LevelFilter::OFF);
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(LogLimiter { origin: Instant::now(), rates: Mutex::default() })
        .with(levels)
        .init();
}

/// Logs how many lines have been left out, until it is dropped.
pub async fn report_omissions() {
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        if let count @ 1.. = LEFT_OUT.swap(0, Ordering::Relaxed) {
            tracing::warn!(
                "left out {count} lines of a kind that came more than {LINES_PER_MINUTE} times a minute"
            );
        }
    }
}

/// One kind of line cannot drown out another, and the operator's actions are never left out.
struct LogLimiter {
    origin: Instant,
    rates: Mutex<KeyedRates<Identifier>>,
}

impl<S: Subscriber> Layer<S> for LogLimiter {
    fn event_enabled(&self, event: &Event, _: Context<S>) -> bool {
        let kind = event.metadata();
        let now = Time(0) + self.origin.elapsed();
        let is_within = kind.target() == ACTION_LOG
            || self.rates.lock().book(kind.callsite(), LINES_PER_MINUTE, now, now).is_some();
        if !is_within {
            LEFT_OUT.fetch_add(1, Ordering::Relaxed);
        }
        is_within
    }
}

//! A queue that is filling up.

use weirmq_engine::{QueueFill, QueueFull};

use super::Finding;

/// The share of a limit from which there is a finding.
const WARN_FROM: f64 = 0.5;

/// `subject` begins the sentence, as in `Its queue`.
pub fn examine(subject: &str, fill: &QueueFill) -> Option<Finding> {
    let by_bytes = fill.bytes as f64 / fill.max_bytes.max(1) as f64;
    let by_count = fill.messages as f64 / fill.max_messages as f64;
    let (share, held) = if by_count > by_bytes {
        (
            by_count,
            format!(
                "{} of the {} messages that it may hold (max_queued_messages)",
                fill.messages, fill.max_messages
            ),
        )
    } else {
        (
            by_bytes,
            format!("{} of the {} bytes that it may hold (max_queued_bytes)", fill.bytes, fill.max_bytes),
        )
    };
    let outcome = match fill.when_full {
        QueueFull::DropOldest => "its oldest messages are dropped",
        QueueFull::Reject if fill.is_persistent || by_count > by_bytes => {
            "publishes for it are refused with 0x97, and reach no other subscriber either"
        }
        QueueFull::Reject => "its subscribers are disconnected with 0x97, and its messages are dropped",
    };
    let message = format_args!(
        "{subject} is {:.0}% full: it has {held}. When it is full, {outcome}. Have it take its messages, purge or \
         delete it, or raise that limit.",
        (share * 100.0).min(100.0)
    );
    (share >= WARN_FROM).then(|| Finding::new("queue_filling", message))
}

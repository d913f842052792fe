//! `weirmq pub` and `weirmq sub`, and the connection that `weirmq bench` shares with them.

mod connection;
mod properties;
mod publish;
mod refusal;
mod stream;
mod subscribe;
mod target;

pub use self::publish::{PubArgs, publish};
pub use self::refusal::refusal;
pub use self::stream::Wire;
pub use self::subscribe::{SubArgs, subscribe};
pub use self::target::{Target, TargetArgs, authorities, tls_config};

use weirmq_codec::QoS;

/// Parses a `--qos` flag.
pub fn qos(text: &str) -> Result<QoS, &'static str> {
    text.parse().ok().and_then(QoS::new).ok_or("give 0, 1 or 2")
}

/// Parses a flag whose value travels as an MQTT string.
fn field(text: &str) -> Result<String, &'static str> {
    if text.len() <= u16::MAX.into() { Ok(text.into()) } else { Err("MQTT allows at most 65,535 bytes here") }
}

fn topic_name(text: &str) -> Result<String, weirmq_codec::topic::TopicError> {
    weirmq_codec::topic::check_name(text).map(|()| text.into())
}

/// Parses a flag that is a number of seconds, or a time with its unit.
pub fn seconds(text: &str) -> Result<std::time::Duration, &'static str> {
    let number = text.parse().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let duration = number
        .or_else(|| humantime::parse_duration(text).ok())
        .filter(|duration| duration.as_secs() <= u32::MAX.into());
    duration.ok_or("give a number of seconds, or a time such as 500ms or 2m")
}

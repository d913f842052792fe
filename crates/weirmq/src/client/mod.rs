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
pub use self::stream::PacketStream;
pub use self::subscribe::{SubArgs, subscribe};
pub use self::target::{Target, TargetArgs, tls_config, trusted_cas};

use weirmq_codec::QoS;

/// Parses a `--qos` flag.
pub fn parse_qos(text: &str) -> Result<QoS, &'static str> {
    text.parse().ok().and_then(QoS::new).ok_or("give 0, 1 or 2")
}

/// Parses a flag whose value is sent as an MQTT string.
fn parse_field(text: &str) -> Result<String, &'static str> {
    if text.len() <= u16::MAX.into() { Ok(text.into()) } else { Err("MQTT allows at most 65,535 bytes here") }
}

fn parse_topic_name(text: &str) -> Result<String, weirmq_codec::topic::TopicError> {
    weirmq_codec::topic::check_name(text).map(|()| text.into())
}

/// Parses a flag that is a number of seconds, or a time with its unit.
pub fn parse_seconds(text: &str) -> Result<std::time::Duration, &'static str> {
    let number = text.parse().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let duration = number
        .or_else(|| humantime::parse_duration(text).ok())
        .filter(|duration| duration.as_secs() <= u32::MAX.into());
    duration.ok_or("give a number of seconds, or a time such as 500ms or 2m")
}

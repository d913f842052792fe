//! Refusals in words.

use weirmq_codec::{Properties, Property, ReasonCode};

/// A failure's code and name, with the broker's reason string if it gave one.
pub fn refusal(code: ReasonCode, properties: Properties) -> String {
    match properties.text(Property::ReasonString) {
        Some(reason) => format!("{code}: {reason}"),
        None => code.to_string(),
    }
}

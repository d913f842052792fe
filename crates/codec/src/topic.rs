//! Topic names and topic filters.

use crate::{DecodeError, wire};

/// The most levels in a topic name or filter. It bounds the work of matching one message.
pub const MAX_LEVELS: usize = 128;

/// Why a topic name or filter is not usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TopicError {
    #[error("it is empty")]
    Empty,
    #[error("it is longer than 65,535 bytes")]
    TooLong,
    #[error("it has more than {MAX_LEVELS} levels")]
    TooDeep,
    #[error("it holds U+0000")]
    Nul,
    #[error("it holds {}", DisallowedCharacter(*.0))]
    Character(char),
    #[error("+ and # may only appear in a filter")]
    Wildcard,
    #[error("+ must fill a whole level")]
    MisplacedPlus,
    #[error("# must fill the last level")]
    MisplacedHash,
    #[error("a shared subscription is $share/GROUP/FILTER, with no + or # in GROUP")]
    BadShare,
}

/// A control character or a Unicode non-character.
///
/// MQTT lets a receiver close the connection on finding one in a string, and the Mosquitto clients do. So a
/// message with one, once retained or queued, would disconnect such a subscriber every time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DisallowedCharacter(pub char);

impl DisallowedCharacter {
    /// The first in `text`.
    pub fn find(text: &str) -> Option<Self> {
        let is_noncharacter = |code: u32| (0xFDD0..=0xFDEF).contains(&code) || code & 0xFFFE == 0xFFFE;
        text.chars().find(|&character| character.is_control() || is_noncharacter(character.into())).map(Self)
    }
}

impl std::fmt::Display for DisallowedCharacter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.0.is_control() { "control character" } else { "non-character" };
        write!(f, "the {kind} U+{:04X}", u32::from(self.0))
    }
}

/// Checks a name that a message may be published on.
pub fn check_name(name: &str) -> Result<(), TopicError> {
    check_name_syntax(name)?;
    check_characters(name)
}

/// Refuses a name or filter with a [`DisallowedCharacter`].
pub fn check_characters(text: &str) -> Result<(), TopicError> {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Ok(());
    }
    DisallowedCharacter::find(text).map_or(Ok(()), |found| Err(TopicError::Character(found.0)))
}

/// What the specification requires of a name. Another server may send any that passes.
pub(crate) fn check_name_syntax(name: &str) -> Result<(), TopicError> {
    check_size(name)?;
    if name.contains(['+', '#']) { Err(TopicError::Wildcard) } else { Ok(()) }
}

/// Checks the topic field of a PUBLISH, which is empty when an alias stands for it.
#[inline]
pub(crate) fn check_field(
    field: &[u8],
    check: impl Fn(&str) -> Result<(), TopicError>,
) -> Result<(), DecodeError> {
    // Nearly every topic is short and simple.
    if field.len() < MAX_LEVELS && is_simple(field) {
        return Ok(());
    }
    check(wire::text(field)?).map_err(DecodeError::Topic)
}

/// Whether it is made of printable ASCII above `+`, and so has no wildcard, no control character and no bad UTF-8.
#[inline(always)]
pub fn is_simple(text: &[u8]) -> bool {
    // It looks at 16 or 8 bytes at once. The last of those chunks overlaps the one before it.
    let all =
        |bytes: &[u8]| bytes.iter().fold(true, |is_simple, byte| is_simple & (b','..=b'~').contains(byte));
    if let Some(last) = text.last_chunk::<16>() {
        all(last) && text[..text.len() - 1].as_chunks::<16>().0.iter().all(|chunk| all(chunk))
    } else if let (Some(first), Some(last)) = (text.first_chunk::<8>(), text.last_chunk::<8>()) {
        all(first) & all(last)
    } else {
        all(text)
    }
}

fn check_size(text: &str) -> Result<(), TopicError> {
    match text.len() {
        0 => Err(TopicError::Empty),
        65_536.. => Err(TopicError::TooLong),
        _ if text.contains('\0') => Err(TopicError::Nul),
        _ if text.bytes().filter(|&byte| byte == b'/').count() >= MAX_LEVELS => Err(TopicError::TooDeep),
        _ => Ok(()),
    }
}

/// The levels of a topic name or filter.
#[inline]
pub fn levels(topic: &[u8]) -> impl Iterator<Item = &[u8]> {
    topic.split(|&byte| byte == b'/')
}

/// A filter that starts with a wildcard never matches such a name.
#[inline]
pub fn starts_with_dollar(name: &[u8]) -> bool {
    name.first() == Some(&b'$')
}

/// The filter that matches just the topics that both of these match, if there are any.
pub fn overlap(a: &str, b: &str) -> Option<String> {
    let excludes = |wide: &str, other: &str| wide.starts_with(['+', '#']) && other.starts_with('$');
    if excludes(a, b) || excludes(b, a) {
        return None;
    }
    let (mut a, mut b) = (a.split('/'), b.split('/'));
    let mut both = Vec::new();
    loop {
        match (a.next(), b.next()) {
            (Some("#"), level) => break both.extend(level.into_iter().chain(b)),
            (level, Some("#")) => break both.extend(level.into_iter().chain(a)),
            (None, None) => break,
            (Some("+"), Some(level)) | (Some(level), Some("+")) => both.push(level),
            (Some(left), Some(right)) if left == right => both.push(left),
            _ => return None,
        }
    }
    Some(both.join("/"))
}

/// Whether the server uses the name's first level itself, so that no client may publish there.
#[inline]
pub fn is_reserved(name: &[u8]) -> bool {
    starts_with_dollar(name) && matches!(levels(name).next(), Some(b"$SYS" | b"$share" | b"$events"))
}

/// Whether a name or a filter is under `$events`, where the server reports on clients and connectors.
pub fn is_event(name: &[u8]) -> bool {
    levels(name).next() == Some(b"$events")
}

/// Whether a Mosquitto bridge reports its connection state on this name. It does so by default, also with its will.
pub fn is_bridge_state(name: &[u8]) -> bool {
    name.starts_with(b"$SYS/broker/connection/") && name.ends_with(b"/state")
}

/// A valid topic filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter<'a> {
    pattern: &'a str,
    group: Option<&'a str>,
}

impl<'a> Filter<'a> {
    pub fn parse(text: &'a str) -> Result<Self, TopicError> {
        let (group, pattern) = match text.strip_prefix("$share/") {
            Some(_) if text.len() > u16::MAX.into() => return Err(TopicError::TooLong),
            Some(rest) => match rest.split_once('/') {
                Some((group, pattern)) if check_name_syntax(group).is_ok() => (Some(group), pattern),
                _ => return Err(TopicError::BadShare),
            },
            None => (None, text),
        };
        check_size(pattern)?;
        let mut levels = pattern.split('/').peekable();
        while let Some(level) = levels.next() {
            if level.contains('#') && (level != "#" || levels.peek().is_some()) {
                return Err(TopicError::MisplacedHash);
            }
            if level.contains('+') && level != "+" {
                return Err(TopicError::MisplacedPlus);
            }
        }
        Ok(Self { pattern, group })
    }

    /// A filter that is not shared, from text that came from [`Self::pattern`]. It is not checked again.
    pub fn from_pattern(pattern: &'a str) -> Self {
        Self { pattern, group: None }
    }

    /// The part that is matched against topic names: the filter without any `$share/GROUP/`.
    pub fn pattern(&self) -> &'a str {
        self.pattern
    }

    pub fn is_shared(&self) -> bool {
        self.group.is_some()
    }

    #[inline]
    pub fn matches(&self, name: &[u8]) -> bool {
        if starts_with_dollar(name) && self.pattern.starts_with(['+', '#']) {
            return false;
        }
        let mut names = levels(name);
        for wanted in levels(self.pattern.as_bytes()) {
            match (wanted, names.next()) {
                (b"#", _) => return true,
                (b"+", Some(_)) => {}
                (wanted, Some(level)) if wanted == level => {}
                _ => return false,
            }
        }
        names.next().is_none()
    }
}

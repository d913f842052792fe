//! Where a search through the retained messages stands.

use weirmq_codec::topic;

/// A position among the retained messages: the lowest topic that has yet to be looked at.
#[derive(Clone, Default)]
pub struct Cursor {
    topic: Vec<u8>,
    /// Where its last step found an entry. The table may have changed since.
    pub(super) last_found: Place,
}

/// Where an entry is in the table.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub block: usize,
    pub index: usize,
}

impl Cursor {
    pub(crate) fn at(topic: &[u8]) -> Self {
        Self { topic: topic.into(), last_found: Place::default() }
    }

    pub(crate) fn topic(&self) -> &[u8] {
        &self.topic
    }

    pub(crate) fn memory(&self) -> usize {
        self.topic.capacity()
    }

    /// Whether [`Self::move_past`] this name leads here.
    #[inline]
    pub(super) fn is_just_past(&self, name: &[u8]) -> bool {
        self.topic.strip_suffix(b"\0") == Some(name)
    }

    /// Like the default, it is before every topic. But like any that has moved, it puts its replay before all
    /// queued messages.
    pub(crate) fn ahead_of_queue() -> Self {
        Self::at(b"\0")
    }

    pub(crate) fn is_ahead_of_queue(&self) -> bool {
        !self.topic.is_empty()
    }

    /// Moves just beyond `name`.
    #[inline]
    pub(crate) fn move_past(&mut self, name: &[u8]) {
        self.set(&[name, b"\0"]);
    }

    /// Moves beyond `name`, which does not match, and beyond all others that fail in the same way.
    /// Returns `false` if no later topic can match.
    pub(super) fn skip_mismatches(&mut self, pattern: &[u8], name: &[u8]) -> bool {
        let mut wanted_levels = topic::levels(pattern);
        // The levels in `name[..matched]` fit the pattern. That text is empty or ends with a slash.
        let mut matched = 0;
        for level in topic::levels(name) {
            let (parent, rest) = name.split_at(matched);
            match wanted_levels.next() {
                Some(b"+" | b"#") if matched == 0 && topic::starts_with_dollar(name) => self.set(&[b"%"]),
                Some(wanted) if wanted == b"+" || wanted == level => {
                    matched += level.len() + 1;
                    continue;
                }
                Some(wanted) if rest < wanted => self.set(&[parent, wanted]),
                // Names such as `a!` sort between `a` and `a/`.
                Some(wanted) if rest.iter().lt(wanted.iter().chain(b"/")) => {
                    self.set(&[parent, wanted, b"/"])
                }
                _ => match parent.strip_suffix(b"/") {
                    // `0` follows `/`, so this is the first text that does not start with `parent`.
                    Some(stem) => self.set(&[stem, b"0"]),
                    None => return false,
                },
            }
            return true;
        }
        self.move_past(name);
        true
    }

    #[inline]
    pub(super) fn set(&mut self, parts: &[&[u8]]) {
        self.topic.clear();
        parts.iter().for_each(|part| self.topic.extend_from_slice(part));
    }
}

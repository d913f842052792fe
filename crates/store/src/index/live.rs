//! How many bytes of each segment are still live.

use std::collections::BTreeMap;

use crate::log::ValuePointer;

/// An upper bound on what an entry takes besides its value when the compactor rewrites it. If live bytes were
/// underestimated, the compactor would look for dead bytes that are not there.
pub(super) const ENTRY_OVERHEAD_BYTES: u32 = 40;

/// The bytes that rewriting the live data would take, by the segment that now holds it.
#[derive(Default)]
pub(super) struct LiveBytes {
    by_segment: BTreeMap<u32, u64>,
    total: u64,
    /// The number of live state records and copies.
    items: u64,
}

impl LiveBytes {
    /// Restores the figures of a checkpoint.
    pub fn restore(by_segment: BTreeMap<u32, u64>, items: u64) -> Self {
        Self { total: by_segment.values().sum(), by_segment, items }
    }

    pub fn by_segment(&self) -> &BTreeMap<u32, u64> {
        &self.by_segment
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn items(&self) -> u64 {
        self.items
    }

    #[inline]
    pub fn add(&mut self, pointer: ValuePointer, bytes: u32) {
        *self.by_segment.entry(pointer.at.segment).or_default() += u64::from(bytes);
        self.total += u64::from(bytes);
        self.items += 1;
    }

    #[inline]
    pub fn remove(&mut self, pointer: ValuePointer, bytes: u32) {
        self.items -= 1;
        // The segment may be gone already: the copies of an ended queue do not keep it from being dropped.
        if let Some(in_segment) = self.by_segment.get_mut(&pointer.at.segment) {
            debug_assert!(*in_segment >= u64::from(bytes), "only what was added is removed");
            *in_segment -= u64::from(bytes);
            self.total -= u64::from(bytes);
        }
    }

    pub fn forget_segments_before(&mut self, first: u32) {
        self.total -= self.by_segment.extract_if(..first, |_, _| true).map(|(_, bytes)| bytes).sum::<u64>();
        debug_assert_eq!(self.total, self.by_segment.values().sum::<u64>());
    }
}

//! Roughly when a queue's messages arrived, in little memory however long it is.

use std::collections::VecDeque;

use crate::types::Time;

const GRAIN_MS: u64 = 250;
const MAX_MARKS: usize = 64;

/// Positions, each with the time at which the message there arrived.
#[derive(Default)]
pub(super) struct Ages(VecDeque<(u64, Time)>);

impl Ages {
    /// Records that a message arrives at `position`, while the oldest is at `front`.
    #[inline]
    pub fn mark(&mut self, position: u64, front: u64, now: Time) {
        if front == position {
            self.0.clear();
        }
        let marks = &mut self.0;
        // The marks spread out as the queue gets older, and so stay within a few percent of its age.
        let spacing =
            |first: &(u64, Time)| GRAIN_MS.max(now.0.saturating_sub(first.1.0) / (MAX_MARKS as u64 / 2));
        if marks.front().zip(marks.back()).is_some_and(|(first, last)| now.0 < last.1.0 + spacing(first)) {
            return;
        }
        while marks.get(1).is_some_and(|&(next, _)| next <= front) {
            marks.pop_front();
        }
        if marks.len() == MAX_MARKS {
            let crowded = (1..MAX_MARKS - 1).min_by_key(|&index| marks[index + 1].1.0 - marks[index - 1].1.0);
            crowded.and_then(|index| marks.remove(index));
        }
        marks.push_back((position, now));
    }

    pub fn memory(&self) -> usize {
        self.0.capacity() * size_of::<(u64, Time)>()
    }

    /// The message at this position arrived at this time or a little later.
    pub fn arrival(&self, position: u64) -> Option<Time> {
        let after = self.0.partition_point(|&(marked, _)| marked <= position);
        self.0.get(after.saturating_sub(1)).map(|&(_, time)| time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_arrivals_takes_few_marks_and_stays_close() {
        let mut ages = Ages::default();
        (0..86_400).for_each(|second| ages.mark(second, 0, Time(second * 1000)));
        assert!(ages.0.len() <= MAX_MARKS);
        for second in 0..86_400 {
            let error = second - ages.arrival(second).unwrap().0 / 1000;
            assert!(error < 86_400 / 20, "{second}: {error}");
        }
    }
}

//! Getting space back: copy what is live in the oldest segment forward, then drop that segment.
//!
//! Only the oldest can go. Any other may hold the deletion of something in a segment before it,
//! which would then come back to life. Order comes from ids, so moving a message changes nothing.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::QueueId;
use weirmq_engine::journal::{Entries, Entry, StoredCopy, encode, retained_key};

use crate::state::OwnerId;
use crate::{Error, Position, Store};

/// The least that one step reads. Under load it reads twice what was just written, to keep up.
const STEP_BYTES: usize = 1 << 20;
/// Dead segments to put up with under load, so that a few lasting facts are not copied all the time.
const BUSY_SLACK_SEGMENTS: u64 = 4;
/// With no entries for this long, the store has time to tidy up thoroughly.
const IDLE_AFTER: Duration = Duration::from_secs(1);

impl Store {
    /// Cleans a little, and says whether there is more to do. `committed` is the size of the last commit.
    pub(crate) fn clean(&mut self, committed: usize) -> Result<bool, Error> {
        if Arc::strong_count(&self.progress.pins) > 1 {
            return Ok(false);
        }
        let oldest = self.log.start().segment;
        let is_older = oldest < self.log.end().segment;
        let is_all_dead = is_older && self.state.live_bytes_in(oldest) == 0;
        if self.progress.cleaning.is_none() && !is_all_dead && !self.is_cleaning_due() {
            return Ok(false);
        }
        if !is_older {
            self.with_reserve(|log, now| log.begin_segment(now))?;
        }
        let (mut entries, mut live, mut read) = (Vec::new(), Vec::new(), 0);
        let mut at = self.progress.cleaning.unwrap_or(self.log.start());
        while at.segment == oldest && self.state.live_bytes_in(oldest) > 0 {
            if read >= STEP_BYTES.max(2 * committed) {
                return Ok(true);
            }
            let (entries_at, next) = self.log.read_record(at, &mut entries)?;
            live.clear();
            self.select_live(&entries, entries_at, &mut live)?;
            self.write(&live)?;
            // A small record costs a read all the same.
            read += entries.len().max(1024);
            at = next;
            self.progress.cleaning = Some(at);
        }
        self.with_reserve(|log, now| log.drop_oldest(now))?;
        self.state.forget_segments_before(oldest + 1);
        self.progress.cleaning = None;
        Ok(true)
    }

    /// It waits until over half the log is dead, which keeps the copying below the writing. When
    /// space is short it settles for much less.
    fn is_cleaning_due(&self) -> bool {
        let (size, live, segment) =
            (self.log.size(), self.state.live_bytes(), u64::from(self.budget.segment_bytes));
        let dead = size.saturating_sub(live);
        let is_idle = self.now.time >= self.progress.last_traffic + IDLE_AFTER;
        let slack = if is_idle { segment / 16 } else { segment * BUSY_SLACK_SEGMENTS };
        dead > live.max(slack) || (self.budget.is_tight() && dead > segment.max(size / 32))
    }

    /// Appends to `live` the entries that would restore what is still live in a record.
    pub(crate) fn select_live(
        &mut self,
        entries: &[u8],
        at: Position,
        live: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let mut kept = Vec::new();
        for entry in Entries(entries) {
            match entry? {
                (put @ Entry::Put { broker, queue, key, value }, _) => {
                    let current = self.state.fact(OwnerId::new(broker, queue), key);
                    if current.is_some_and(|place| place.at == at.of(value, entries)) {
                        encode(&put, live);
                    }
                }
                (Entry::Message { broker, id, is_retained, copies }, Some((body, bytes))) => {
                    let here = at.of(bytes, entries);
                    let retained =
                        || self.state.fact(OwnerId::new(broker, QueueId::NONE), &retained_key(body.topic));
                    let is_retained = is_retained && retained().is_some_and(|place| place.at == here);
                    kept.clear();
                    for copy in StoredCopy::all(copies) {
                        if let Some(reference) =
                            self.state.reference(copy?.queue, id, false)?.filter(|r| r.place.at == here)
                        {
                            encode(&reference.copy, &mut kept);
                        }
                    }
                    if is_retained || !kept.is_empty() {
                        encode(&Entry::Message { broker, id, is_retained, copies: &kept }, live);
                        live.extend_from_slice(bytes);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

//! Metering each broker by hour and by month.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::{Broker, BrokerId, Totals};
use weirmq_store::MetadataChange;

use crate::error::Result;
use crate::metadata::Metadata;
use crate::rows::{self, Period, PeriodRow, Terms, UsageRow};
use crate::timestamp::Timestamp;

/// Long enough to look into all of last month. Months are kept for ever.
pub(crate) const HOURS_KEPT_DAYS: i64 = 62;
/// Terms that have lasted less than this, and on which nothing was used, leave no record.
const BRIEF_TERMS: Duration = Duration::from_secs(60 * 60);

/// One for each broker.
#[derive(Default)]
pub(crate) struct Meters {
    live: BTreeMap<BrokerId, Meter>,
    /// The last rows of brokers that ran here, and that another node has deleted.
    of_deleted: Vec<MetadataChange>,
}

pub(crate) struct Meter {
    broker: Arc<Broker>,
    terms: Terms,
    terms_since: Timestamp,
    hour: PeriodRow,
    month: PeriodRow,
    /// Rows of hours and months that have ended, and have yet to be saved.
    closed: Vec<(Period, PeriodRow)>,
    /// Something here differs from what the metadata store has.
    is_unsaved: bool,
    unsaved_bytes: u64,
    last_reading: Totals,
}

impl Meters {
    /// It replaces any meter for the same broker id.
    pub fn insert(&mut self, meter: Meter) {
        self.live.insert(meter.broker.id(), meter);
    }

    pub fn remove(&mut self, broker: BrokerId) {
        self.live.remove(&broker);
    }

    /// Removes one, and keeps what it has not saved for the next save.
    pub fn retire(&mut self, broker: BrokerId) {
        if let Some(mut meter) = self.live.remove(&broker) {
            meter.add_reading(Timestamp::now());
            self.of_deleted.extend(meter.unsaved_changes());
        }
    }

    pub fn get_mut(&mut self, broker: BrokerId) -> &mut Meter {
        self.live.get_mut(&broker).expect("each broker has its meter")
    }

    pub fn read_all(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        self.live.values_mut().try_for_each(|meter| meter.read(metadata, now))
    }

    pub fn unsaved(&self) -> impl Iterator<Item = &Meter> {
        self.live.values().filter(|meter| meter.is_unsaved)
    }

    pub fn has_unsaved(&self) -> bool {
        !self.of_deleted.is_empty() || self.unsaved().next().is_some()
    }

    /// Writes all that is unsaved in one commit, which also deletes those brokers' oldest hours.
    pub fn save(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        let mut changes = self.of_deleted.clone();
        for meter in self.unsaved() {
            let id = meter.broker.id();
            changes.extend(meter.unsaved_changes());
            let too_old = Period::Hour.prefix(id)..Period::Hour.key(id, now.days_earlier(HOURS_KEPT_DAYS));
            changes.push(MetadataChange::DeleteRange(too_old));
        }
        metadata.commit(changes)?;
        self.of_deleted.clear();
        for meter in self.live.values_mut() {
            meter.is_unsaved = false;
            meter.unsaved_bytes = 0;
            meter.closed.clear();
        }
        Ok(())
    }
}

impl Meter {
    /// Carries on from what the metadata store has for this hour and month.
    pub fn open(
        metadata: &Metadata,
        broker: &Arc<Broker>,
        terms: Terms,
        created_at: Timestamp,
    ) -> Result<Self> {
        let now = Timestamp::now();
        let hour = stored(metadata, Period::Hour, broker.id(), now)?.upgraded(&terms);
        let month = stored(metadata, Period::Month, broker.id(), now)?.upgraded(&terms);
        broker.set_month_bytes(month.total.traffic());
        let terms_since = match month.parts().iter().find(|part| part.terms == terms) {
            Some(part) => part.since,
            None if month.parts().is_empty() => created_at,
            None => now,
        };
        Ok(Self {
            broker: Arc::clone(broker),
            terms,
            terms_since,
            hour,
            month,
            closed: Vec::new(),
            is_unsaved: false,
            unsaved_bytes: 0,
            last_reading: Totals::default(),
        })
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    pub fn unsaved_bytes(&self) -> u64 {
        self.unsaved_bytes
    }

    /// This month up to the last reading.
    pub fn month(&self) -> &PeriodRow {
        &self.month
    }

    pub fn add_notice(&mut self, notice: String) {
        self.is_unsaved |= self.month.notices.insert(notice);
    }

    /// What has been used so far stays on the old terms.
    pub fn set_terms(&mut self, terms: Terms, now: Timestamp) {
        if terms == self.terms {
            return;
        }
        self.add_reading(now);
        if let Some(parts) = &mut self.month.parts {
            parts.pop_if(|part| part.usage.is_empty() && now < part.since.later(BRIEF_TERMS));
        }
        self.terms = terms;
        self.terms_since = now;
    }

    /// The present hour or month, up to now.
    pub fn present(&mut self, metadata: &Metadata, period: Period, now: Timestamp) -> Result<PeriodRow> {
        if !self.runs_here() && !self.is_unsaved {
            return Ok(stored(metadata, period, self.broker.id(), now)?.upgraded(&self.terms));
        }
        self.read(metadata, now)?;
        Ok(if period == Period::Hour { &self.hour } else { &self.month }.clone())
    }

    /// The present hour or month and all earlier ones, newest first.
    pub fn history(&mut self, metadata: &Metadata, period: Period, now: Timestamp) -> Result<Vec<PeriodRow>> {
        let mut present = self.present(metadata, period, now)?;
        present.part_mut(&self.terms, self.terms_since);
        let mut all = vec![present];
        all.extend(self.unsaved_rows().filter(|(kind, _)| *kind == period).map(|(_, row)| row.clone()));
        let saved = metadata.read::<PeriodRow>(&period.prefix(self.broker.id()))?;
        all.extend(saved.into_iter().map(|row| row.upgraded(&self.terms)));
        // The sort is stable, so of two rows for the same time the fresher stays.
        all.sort_by_key(|row| std::cmp::Reverse(row.total.start));
        all.dedup_by_key(|row| row.total.start);
        Ok(all)
    }

    /// The changes that write the rows that the metadata store lacks, or has older figures for.
    pub fn unsaved_changes(&self) -> impl Iterator<Item = MetadataChange> {
        let id = self.broker.id();
        self.unsaved_rows().map(move |(period, row)| rows::put(period.key(id, row.total.start), row))
    }

    /// Otherwise another node runs the broker, and meters it.
    pub fn runs_here(&self) -> bool {
        !self.broker.partition().lease.has_ended()
    }

    fn read(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        self.add_reading(now);
        for (period, row) in [(Period::Hour, &mut self.hour), (Period::Month, &mut self.month)] {
            if row.total.start == period.start_of(now) {
                continue;
            }
            // The metadata store may have the new row already, if the clock has been set back.
            let new = stored(metadata, period, self.broker.id(), now)?.upgraded(&self.terms);
            let ended = std::mem::replace(row, new);
            if self.is_unsaved {
                self.closed.push((period, ended));
            }
            if period == Period::Month {
                self.broker.set_month_bytes(row.total.traffic());
            }
        }
        // A plan may have a price even for a month in which nothing is used.
        if self.terms.owner.is_some()
            && self.runs_here()
            && !self.month.parts().iter().any(|part| part.terms == self.terms)
        {
            self.month.part_mut(&self.terms, self.terms_since);
            self.is_unsaved = true;
        }
        Ok(())
    }

    /// Adds what the broker has counted since the last reading.
    fn add_reading(&mut self, now: Timestamp) {
        let new = self.broker.totals();
        let old = std::mem::replace(&mut self.last_reading, new);
        let used = UsageRow {
            start: now,
            connections: new.traffic.connections - old.traffic.connections,
            peak_connections: self.broker.take_peak(),
            messages_published: new.traffic.published - old.traffic.published,
            messages_delivered: new.ledger.delivered - old.ledger.delivered,
            bytes_in: new.traffic.bytes_in - old.traffic.bytes_in,
            bytes_out: new.traffic.bytes_out - old.traffic.bytes_out,
            peak_storage: self.broker.resource_usage().storage,
        };
        if used.is_empty() {
            return;
        }
        self.unsaved_bytes += used.traffic();
        for row in [&mut self.hour, &mut self.month] {
            row.total.add(&used);
            let part = &mut row.part_mut(&self.terms, self.terms_since).usage;
            let before = *part;
            part.add(&used);
            self.is_unsaved |= *part != before;
        }
        debug_assert!(self.is_unsaved || (self.unsaved_bytes == 0 && self.closed.is_empty()));
    }

    fn unsaved_rows(&self) -> impl Iterator<Item = (Period, &PeriodRow)> {
        let open = [(Period::Hour, &self.hour), (Period::Month, &self.month)];
        let closed = self.closed.iter().map(|(period, row)| (*period, row));
        closed.chain(open.into_iter().filter(|_| self.is_unsaved))
    }
}

/// The saved row of the hour or month that `now` is in, or an empty one.
fn stored(metadata: &Metadata, period: Period, broker: BrokerId, now: Timestamp) -> Result<PeriodRow> {
    let start = period.start_of(now);
    let saved = metadata.read(&period.key(broker, start))?.pop();
    Ok(saved.unwrap_or_else(|| PeriodRow::starting_from(UsageRow::empty(start))))
}

//! Metering each broker by hour and by month.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId, Totals};
use weirmq_store::MetadataChange;

use crate::error::Result;
use crate::metadata::Metadata;
use crate::rows::{self, Period, UsageRow};
use crate::timestamp::Timestamp;

/// Long enough to look into all of last month. Months are kept for as long as their broker is.
const HOURS_KEPT_DAYS: i64 = 62;

/// One for each broker.
#[derive(Default)]
pub(crate) struct Meters(BTreeMap<BrokerId, Meter>);

pub(crate) struct Meter {
    broker: Arc<Broker>,
    hour: UsageRow,
    month: UsageRow,
    /// Rows of hours and months that have ended, and have yet to be saved.
    closed: Vec<(Period, UsageRow)>,
    /// Something here differs from what the metadata store has.
    is_unsaved: bool,
    unsaved_bytes: u64,
    last_reading: Totals,
}

impl Meters {
    /// It replaces any meter for the same broker id.
    pub fn insert(&mut self, meter: Meter) {
        self.0.insert(meter.broker.id(), meter);
    }

    pub fn remove(&mut self, broker: BrokerId) {
        self.0.remove(&broker);
    }

    pub fn get_mut(&mut self, broker: BrokerId) -> &mut Meter {
        self.0.get_mut(&broker).expect("each broker has its meter")
    }

    pub fn read_all(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        self.0.values_mut().try_for_each(|meter| meter.read(metadata, now))
    }

    pub fn unsaved(&self) -> impl Iterator<Item = &Meter> {
        self.0.values().filter(|meter| meter.is_unsaved)
    }

    /// Writes all that is unsaved in one commit, which also deletes those brokers' oldest hours.
    pub fn save(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        let mut changes = Vec::new();
        for meter in self.unsaved() {
            let id = meter.broker.id();
            changes
                .extend(meter.unsaved_rows().map(|(period, row)| rows::put(period.key(id, row.start), &row)));
            let too_old = Period::Hour.prefix(id)..Period::Hour.key(id, now.days_earlier(HOURS_KEPT_DAYS));
            changes.push(MetadataChange::DeleteRange(too_old));
        }
        metadata.commit(changes)?;
        for meter in self.0.values_mut() {
            meter.is_unsaved = false;
            meter.unsaved_bytes = 0;
            meter.closed.clear();
        }
        Ok(())
    }
}

impl Meter {
    /// Carries on from what the metadata store has for this hour and month.
    pub fn open(metadata: &Metadata, broker: &Arc<Broker>, now: Timestamp) -> Result<Self> {
        let hour = stored(metadata, Period::Hour, broker.id(), now)?;
        let month = stored(metadata, Period::Month, broker.id(), now)?;
        broker.set_month_bytes(month.bytes_in + month.bytes_out);
        Ok(Self {
            broker: Arc::clone(broker),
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

    /// The present hour or month, up to now.
    pub fn present(&mut self, metadata: &Metadata, period: Period, now: Timestamp) -> Result<UsageRow> {
        if self.broker.partition().lease.has_ended() && !self.is_unsaved {
            // Another node runs the broker, and meters it.
            return stored(metadata, period, self.broker.id(), now);
        }
        self.read(metadata, now)?;
        Ok(if period == Period::Hour { self.hour } else { self.month })
    }

    /// The present hour or month and all earlier ones, newest first.
    pub fn history(&mut self, metadata: &Metadata, period: Period, now: Timestamp) -> Result<Vec<UsageRow>> {
        let mut all = vec![self.present(metadata, period, now)?];
        all.extend(self.unsaved_rows().filter(|(kind, _)| *kind == period).map(|(_, row)| row));
        all.extend(metadata.read::<UsageRow>(&period.prefix(self.broker.id()))?);
        // The sort is stable, so of two rows for the same time the fresher stays.
        all.sort_by_key(|row| std::cmp::Reverse(row.start));
        all.dedup_by_key(|row| row.start);
        Ok(all)
    }

    fn read(&mut self, metadata: &Metadata, now: Timestamp) -> Result<()> {
        self.add_reading();
        for (period, row) in [(Period::Hour, &mut self.hour), (Period::Month, &mut self.month)] {
            if row.start == period.start_of(now) {
                continue;
            }
            // The metadata store may have the new row already, if the clock has been set back.
            let ended = std::mem::replace(row, stored(metadata, period, self.broker.id(), now)?);
            if self.is_unsaved {
                self.closed.push((period, ended));
            }
            if period == Period::Month {
                self.broker.set_month_bytes(row.bytes_in + row.bytes_out);
            }
        }
        Ok(())
    }

    /// Adds what the broker has counted since the last reading.
    fn add_reading(&mut self) {
        let new = self.broker.totals();
        let old = std::mem::replace(&mut self.last_reading, new);
        let peak_connections = self.broker.take_peak();
        let storage = self.broker.resource_usage().storage;
        let bytes_in = new.traffic.bytes_in - old.traffic.bytes_in;
        let bytes_out = new.traffic.bytes_out - old.traffic.bytes_out;
        self.unsaved_bytes += bytes_in + bytes_out;
        for row in [&mut self.hour, &mut self.month] {
            let before = *row;
            row.connections += new.traffic.connections - old.traffic.connections;
            row.messages_published += new.traffic.published - old.traffic.published;
            row.messages_delivered += new.ledger.delivered - old.ledger.delivered;
            row.bytes_in += bytes_in;
            row.bytes_out += bytes_out;
            row.peak_connections = row.peak_connections.max(peak_connections);
            row.peak_storage = row.peak_storage.max(storage);
            self.is_unsaved |= *row != before;
        }
        debug_assert!(self.is_unsaved || (self.unsaved_bytes == 0 && self.closed.is_empty()));
    }

    /// The rows that the metadata store lacks, or has older figures for.
    fn unsaved_rows(&self) -> impl Iterator<Item = (Period, UsageRow)> {
        let open = [(Period::Hour, self.hour), (Period::Month, self.month)];
        self.closed.iter().copied().chain(open.into_iter().filter(|_| self.is_unsaved))
    }
}

/// The saved row of the hour or month that `now` is in, or an empty one.
fn stored(metadata: &Metadata, period: Period, broker: BrokerId, now: Timestamp) -> Result<UsageRow> {
    let start = period.start_of(now);
    Ok(metadata.read(&period.key(broker, start))?.pop().unwrap_or(UsageRow {
        start,
        connections: 0,
        peak_connections: 0,
        messages_published: 0,
        messages_delivered: 0,
        bytes_in: 0,
        bytes_out: 0,
        peak_storage: 0,
    }))
}

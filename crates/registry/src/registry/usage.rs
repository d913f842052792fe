//! Metering each broker by hour and by month.

use weirmq_engine::{Broker, BrokerId, Totals};
use weirmq_store::{MetadataChange, MetadataStore};

use super::rows::{self, Period, UsageRow};
use super::{Books, Hosted, hosted_mut};
use crate::error::Result;
use crate::timestamp::Timestamp;

/// Long enough to look into all of last month. Months are kept for as long as their broker is.
const HOURS_KEPT_DAYS: i64 = 62;

/// With less unsaved traffic than this, a broker that nobody pays for is not worth a write.
const NOTABLE_BYTES: u64 = 1 << 20;

/// Which readings of the meters are written to disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Saving {
    None,
    /// All, if one is of a broker that has an owner or a traffic limit, or has had notable traffic. So a quiet
    /// server in a home does not wear out its flash storage.
    IfNotable,
    All,
}

pub(super) struct Meter {
    hour: UsageRow,
    month: UsageRow,
    /// They differ from what the directory has.
    is_unsaved: bool,
    unsaved_bytes: u64,
    /// The counts of the last reading, in the order of [`counts`].
    read: [u64; 5],
    /// Rows of hours and months that have ended, and have yet to be saved.
    closed: Vec<(Period, UsageRow)>,
}

impl Meter {
    /// Carries on from what the directory has for this hour and month.
    pub fn open(directory: &MetadataStore, broker: &Broker, now: Timestamp) -> Result<Self> {
        let hour = stored(directory, Period::Hour, broker.id(), now.start_of_hour())?;
        let month = stored(directory, Period::Month, broker.id(), now.start_of_month())?;
        broker.set_month_bytes(month.bytes_in + month.bytes_out);
        Ok(Self { hour, month, is_unsaved: false, unsaved_bytes: 0, read: [0; 5], closed: Vec::new() })
    }

    fn read(&mut self, directory: &MetadataStore, broker: &Broker, now: Timestamp) -> Result<()> {
        let (total, peak_connections, storage) =
            (counts(&broker.totals()), broker.take_peak(), broker.resource_usage().storage);
        let earlier = std::mem::replace(&mut self.read, total);
        let bytes = |[.., bytes_in, bytes_out]: [u64; 5]| bytes_in + bytes_out;
        self.unsaved_bytes += bytes(total) - bytes(earlier);
        for row in [&mut self.hour, &mut self.month] {
            let before = *row;
            let UsageRow { connections, messages_published, messages_delivered, bytes_in, bytes_out, .. } =
                row;
            for (index, sum) in [connections, messages_published, messages_delivered, bytes_in, bytes_out]
                .into_iter()
                .enumerate()
            {
                *sum += total[index] - earlier[index];
            }
            row.peak_connections = row.peak_connections.max(peak_connections);
            row.peak_storage = row.peak_storage.max(storage);
            self.is_unsaved |= *row != before;
        }
        let periods = [
            (Period::Hour, &mut self.hour, now.start_of_hour()),
            (Period::Month, &mut self.month, now.start_of_month()),
        ];
        for (period, row, start) in periods.into_iter().filter(|(_, row, start)| row.start != *start) {
            // The directory may have the new one already, if the clock has been set back.
            let ended = std::mem::replace(row, stored(directory, period, broker.id(), start)?);
            self.closed.extend(self.is_unsaved.then_some((period, ended)));
            if period == Period::Month {
                broker.set_month_bytes(row.bytes_in + row.bytes_out);
            }
        }
        Ok(())
    }

    /// The rows that the directory lacks, or has older figures for.
    fn unsaved(&self) -> impl Iterator<Item = (Period, UsageRow)> {
        let open = [(Period::Hour, self.hour), (Period::Month, self.month)];
        self.closed.iter().copied().chain(open.into_iter().filter(|_| self.is_unsaved))
    }
}

impl Books {
    pub(super) fn meter(&mut self, now: Timestamp, saving: Saving) -> Result<()> {
        for hosted in self.brokers.values_mut() {
            hosted.meter.read(&self.directory, &hosted.broker, now)?;
        }
        let unsaved = || self.brokers.values().filter(|hosted| hosted.meter.is_unsaved);
        let is_due = match saving {
            Saving::None => false,
            Saving::IfNotable => unsaved().any(|hosted| self.has_notable_usage(hosted)),
            Saving::All => unsaved().next().is_some(),
        };
        if !is_due {
            return Ok(());
        }
        let mut changes = Vec::new();
        for Hosted { row: broker, meter, .. } in unsaved() {
            let id = broker.id;
            changes.extend(meter.unsaved().map(|(period, row)| rows::put(period.key(id, row.start), &row)));
            let too_old = Period::Hour.prefix(id)..Period::Hour.key(id, now.days_earlier(HOURS_KEPT_DAYS));
            changes.push(MetadataChange::DeleteRange(too_old));
        }
        self.directory.commit(changes)?;
        for Hosted { meter, .. } in self.brokers.values_mut() {
            meter.is_unsaved = false;
            meter.unsaved_bytes = 0;
            meter.closed.clear();
        }
        Ok(())
    }

    fn has_notable_usage(&self, hosted: &Hosted) -> bool {
        let has_traffic_limit =
            self.hosting.plans.get(&hosted.plan).is_some_and(|plan| plan.monthly_traffic != u64::MAX);
        hosted.row.owner.is_some() || has_traffic_limit || hosted.meter.unsaved_bytes >= NOTABLE_BYTES
    }

    /// The present hour or month, up to this moment.
    pub fn present_usage(&mut self, broker: &str, period: Period, now: Timestamp) -> Result<UsageRow> {
        let hosted = hosted_mut(&mut self.brokers, broker)?;
        if hosted.broker.partition().lease.has_ended() && !hosted.meter.is_unsaved {
            // Another node keeps its meter.
            return stored(&self.directory, period, hosted.row.id, period.start_of(now));
        }
        hosted.meter.read(&self.directory, &hosted.broker, now)?;
        Ok(if period == Period::Hour { hosted.meter.hour } else { hosted.meter.month })
    }

    /// The present hour or month, and all before it in which anything was used, newest first.
    pub fn usage(&mut self, broker: &str, period: Period, now: Timestamp) -> Result<Vec<UsageRow>> {
        let mut all = vec![self.present_usage(broker, period, now)?];
        let hosted = self.hosted(broker)?;
        all.extend(hosted.meter.unsaved().filter(|(kind, _)| *kind == period).map(|(_, row)| row));
        all.extend(rows::read::<UsageRow>(&self.directory, &period.prefix(hosted.row.id))?);
        all.sort_by_key(|row| std::cmp::Reverse(row.start));
        all.dedup_by_key(|row| row.start);
        Ok(all)
    }
}

fn counts(Totals { traffic, ledger, .. }: &Totals) -> [u64; 5] {
    [traffic.connections, traffic.published, ledger.delivered, traffic.bytes_in, traffic.bytes_out]
}

fn stored(directory: &MetadataStore, period: Period, broker: BrokerId, start: Timestamp) -> Result<UsageRow> {
    Ok(rows::read(directory, &period.key(broker, start))?.pop().unwrap_or(UsageRow {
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

#[cfg(test)]
mod tests {
    use weirmq_codec::{Properties, QoS};
    use weirmq_engine::{Partition, Plan, Publication, Shard, Time};
    use weirmq_store::{DataDir, Store};

    use super::*;
    use crate::{Hosting, Registry};

    #[test]
    fn a_new_month_starts_from_nothing_and_old_hours_are_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let plans = [("unlimited".into(), Plan { monthly_traffic: 150, ..Plan::UNLIMITED })].into();
        let (anonymous, origins, accounts) = Default::default();
        let hosting = Hosting { plans, default_plan: None, anonymous, origins, accounts };
        let host = Partition::new(1, |_, _| {});
        let disk = DataDir::lock(folder.path()).unwrap();
        let (mut store, recovered) = Store::open(disk, Default::default(), &host, 0).unwrap();
        let directory = MetadataStore::beside(&store).unwrap();
        let (registry, _) =
            Registry::open(directory.into(), &host, hosting, &mut store, &recovered, Time(0)).unwrap();
        let mut books = registry.lock();
        let mut shard = Shard::new(books.hosted("default").unwrap().broker.clone(), 0);
        let mut publish = || {
            let (qos, properties) = (QoS::AtMostOnce, Properties::NONE);
            let message =
                Publication { topic: "t", payload: &[0; 99], qos, retain: false, expiry: None, properties };
            let outcome = shard.admin(Time(0)).publish(&message, &mut Default::default());
            shard.end_round();
            matches!(outcome, std::task::Poll::Ready(Ok(_)))
        };
        let at = |text: &str| serde_json::from_value::<Timestamp>(text.into()).unwrap();
        let used = |books: &mut Books, period, now| -> Vec<_> {
            books
                .usage("default", period, at(now))
                .unwrap()
                .iter()
                .map(|row| (row.start, row.bytes_in))
                .collect()
        };

        books.meter(at("2090-01-31T22:59:00Z"), Saving::All).unwrap();
        assert!(publish());
        books.meter(at("2090-01-31T23:00:00Z"), Saving::None).unwrap();
        assert_eq!([publish(), publish()], [true, false]);
        books.meter(at("2090-02-01T00:00:01Z"), Saving::All).unwrap();
        assert!(publish());
        let now = "2090-02-01T00:30:00Z";
        let (february, january) = (at("2090-02-01T00:00:00Z"), at("2090-01-01T00:00:00Z"));
        assert_eq!(used(&mut books, Period::Month, now), [(february, 100), (january, 200)]);
        let hours = [(february, 100), (at("2090-01-31T23:00:00Z"), 100), (at("2090-01-31T22:00:00Z"), 100)];
        assert_eq!(used(&mut books, Period::Hour, now), hours);

        let later = "2090-06-01T00:00:00Z";
        books.meter(at(later), Saving::All).unwrap();
        assert_eq!(used(&mut books, Period::Hour, later), [(at(later), 0)]);
        assert_eq!(used(&mut books, Period::Month, later).len(), 3);
    }
}

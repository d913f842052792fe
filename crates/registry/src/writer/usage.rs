//! Saving and listing what brokers have used.
//!
//! Even to list usage takes the writer: it reads the meters, which changes them, and the metadata store.

use weirmq_engine::BrokerId;
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use super::edits::{Edit, Row};
use crate::error::Result;
use crate::meter::{HOURS_KEPT_DAYS, Meter};
use crate::rows::{self, BrokerRow, DeletedBrokerRow, Period, PeriodRow};
use crate::timestamp::Timestamp;

/// With less unsaved traffic than this, a broker that nobody pays for is not worth a write.
const NOTABLE_BYTES: u64 = 1 << 20;

/// Whether the readings of the meters are written to disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SaveUsage {
    No,
    /// Only if one of the brokers with unsaved usage has an owner or a traffic limit, or has had notable
    /// traffic. So a quiet server in a home does not wear out its flash storage.
    IfNotable,
    Yes,
}

impl RegistryWriter<'_> {
    pub(crate) fn record_usage(&mut self, now: Timestamp, save: SaveUsage) -> Result<()> {
        self.own.meters.read_all(self.metadata, now)?;
        let is_due = match save {
            SaveUsage::No => false,
            SaveUsage::IfNotable => self.own.meters.unsaved().any(|meter| self.is_notable(meter)),
            SaveUsage::Yes => self.own.meters.has_unsaved(),
        };
        if is_due {
            self.own.meters.save(self.metadata, now)?;
        }
        Ok(())
    }

    /// The present hour or month, and all before it in which anything was used, newest first. The broker may have
    /// been deleted.
    pub fn usage(&mut self, broker: BrokerId, period: Period, now: Timestamp) -> Result<Vec<PeriodRow>> {
        if self.brokers().by_id(broker).is_ok() {
            return self.own.meters.get_mut(broker).history(self.metadata, period, now);
        }
        Ok(self.metadata.read(&period.prefix(broker))?.into_iter().rev().collect())
    }

    pub fn deleted_brokers(&self) -> Result<Vec<DeletedBrokerRow>> {
        let mut deleted: Vec<DeletedBrokerRow> = self.metadata.read(rows::DELETED_BROKERS)?;
        // A backup has a broker that was deleted while it was being written as both.
        deleted.retain(|row| self.brokers().by_id(row.id).is_err());
        Ok(deleted)
    }

    /// Deletes the hours of the brokers that were deleted so long ago that all those are too old.
    pub(crate) fn forget_hours_of_deleted(&mut self, now: Timestamp) -> Result<()> {
        let mut changes = Vec::new();
        for row in self.deleted_brokers()? {
            let hours = Period::Hour.prefix(row.id);
            if row.deleted_at < now.days_earlier(HOURS_KEPT_DAYS)
                && !self.metadata.read::<PeriodRow>(&hours)?.is_empty()
            {
                changes.push(MetadataChange::DeleteRange(rows::range_under(&hours)));
            }
        }
        if changes.is_empty() { Ok(()) } else { self.metadata.commit(changes) }
    }

    /// The edits that write a broker's present terms into its rows of format 1, before those terms change.
    pub(super) fn usage_upgrades(&self, broker: &BrokerRow) -> Result<Vec<Edit>> {
        let terms = self.terms_of(broker);
        let mut edits = Vec::new();
        for period in [Period::Hour, Period::Month] {
            for row in self.metadata.read::<PeriodRow>(&period.prefix(broker.id))? {
                if row.parts.is_none() {
                    let key = period.key(broker.id, row.total.start);
                    edits.push(Edit::put(Row::Usage(key, row.upgraded(&terms))));
                }
            }
        }
        Ok(edits)
    }

    /// Tells a broker's meter of its present plan and owner.
    pub(super) fn update_terms(&mut self, broker: BrokerId) -> Result<()> {
        let terms = self.terms_of(self.brokers().by_id(broker)?.row());
        self.own.meters.get_mut(broker).set_terms(terms, Timestamp::now());
        Ok(())
    }

    fn is_notable(&self, meter: &Meter) -> bool {
        let entry = self.brokers().by_id(meter.broker().id()).expect("each meter has its broker");
        let plan = self.hosting().plans.get(entry.plan());
        let has_traffic_limit = plan.is_some_and(|plan| plan.monthly_traffic != u64::MAX);
        entry.row().owner.is_some() || has_traffic_limit || meter.unsaved_bytes() >= NOTABLE_BYTES
    }
}

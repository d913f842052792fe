//! Saving and listing what brokers have used.
//!
//! Even to list usage takes the writer: it reads the meters, which changes them, and the metadata store.

use super::RegistryWriter;
use crate::error::Result;
use crate::meter::Meter;
use crate::rows::{Period, UsageRow};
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
            SaveUsage::Yes => self.own.meters.unsaved().next().is_some(),
        };
        if is_due {
            self.own.meters.save(self.metadata, now)?;
        }
        Ok(())
    }

    /// The present hour or month, and all before it in which anything was used, newest first.
    pub fn usage(&mut self, broker: &str, period: Period, now: Timestamp) -> Result<Vec<UsageRow>> {
        let id = self.brokers().get(broker)?.id();
        self.own.meters.get_mut(id).history(self.metadata, period, now)
    }

    pub(super) fn present_usage(&mut self, broker: &str, period: Period, now: Timestamp) -> Result<UsageRow> {
        let id = self.brokers().get(broker)?.id();
        self.own.meters.get_mut(id).present(self.metadata, period, now)
    }

    fn is_notable(&self, meter: &Meter) -> bool {
        let entry = self.brokers().by_id(meter.broker().id()).expect("each meter has its broker");
        let plan = self.hosting().plans.get(entry.plan());
        let has_traffic_limit = plan.is_some_and(|plan| plan.monthly_traffic != u64::MAX);
        entry.row().owner.is_some() || has_traffic_limit || meter.unsaved_bytes() >= NOTABLE_BYTES
    }
}

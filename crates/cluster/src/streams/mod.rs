//! The cluster's streams in NATS. **They are a stored format:** see `docs/formats.md`.

mod commits;
mod leases;
mod read;
mod stream;

pub(crate) use self::commits::{Commit, CommitStream, MESSAGE_OVERHEAD_BYTES};
pub(crate) use self::leases::{LeaseRecord, LeaseStream, Notice, PartitionReport, Report};
pub(crate) use self::read::ReplayBudget;
pub(crate) use self::stream::NatsStream;

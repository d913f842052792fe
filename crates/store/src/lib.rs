//! The message log, its index and recovery; the directory.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! The log is the only truth. The [`Store`] appends what the engine has put in its journal, and
//! keeps track of where each live fact and copy is. It checkpoints that knowledge in an index, which
//! can always be rebuilt. `docs/durability.md` gives the promises and the format.

mod clock;
mod config;
mod disk;
mod error;
mod index;
mod log;
mod maintenance;
mod metadata;
mod pipeline;
mod store;

pub use clock::{Stamp, wall_clock};
pub use config::{Durability, FORMAT_VERSION, MIN_DISK_BYTES, Options};
pub use disk::{DataDir, Disk, File, Reserve, ScratchDir, Space};
pub use error::{Damage, Error};
pub use log::{Replica, Snapshot};
pub use metadata::{MetadataChange, MetadataStore};
pub use pipeline::StoreStats;
pub use store::{
    LogBuilder, Loss, Recovered, RepairReport, Store, StoreHandle, StorePart, StoreThread, repair,
};

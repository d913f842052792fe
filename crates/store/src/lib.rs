//! The message log, its index and recovery; the directory.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! The log is the only truth. The [`Store`] appends what the engine has put in its journal, and
//! keeps track of where each live fact and copy is. It checkpoints that knowledge in an index, which
//! can always be rebuilt. `docs/durability.md` gives the promises and the format.

mod backend;
mod clock;
mod committer;
mod directory;
mod disk;
mod error;
mod flusher;
mod inbox;
mod index;
mod indexer;
mod log;
mod recovery;
mod repair;
mod reserve;
mod scratch;
mod snapshot;
mod space;
mod state;
mod store;
mod thread;
mod transfer;

pub use clock::{Stamp, wall_clock};
pub use directory::{MetadataChange, MetadataStore};
pub use disk::{DataDir, Disk, File, Space};
pub use error::{Damage, Error};
pub use log::Replica;
pub use recovery::Recovered;
pub use repair::{Loss, RepairReport, repair};
pub use reserve::Reserve;
pub use scratch::ScratchDir;
pub use snapshot::Snapshot;
pub use store::{Durability, MIN_DISK_BYTES, Options, Store, StorePart, StoreStats};
pub use thread::{StoreHandle, StoreThread};
pub use transfer::LogBuilder;

/// The version of the data directory's format that this program writes. It reads all up to it.
pub const FORMAT_VERSION: u32 = 1;

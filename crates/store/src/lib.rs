//! The message log with its index and crash recovery, and the metadata store.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! The [`Store`] appends the entries that the engine puts in its journal to a log, which is the source of
//! truth for messages and sessions. An index keeps track of where each live state record and each queue's
//! copy of a message is. It can always be rebuilt from the log. `docs/durability.md` gives the guarantees,
//! and `docs/formats.md` the bytes on disk.
//!
//! Each module imports only those above it in this table.
//!
//! | Module | Contents |
//! |---|---|
//! | `config` | Settings, and the version of the data format |
//! | `clock` | The engine's time, and how it carries on across a restart |
//! | `error` | Failures and kinds of damage |
//! | `disk` | The file system behind a trait, the room left on it, and the reserve for a full disk |
//! | `log` | Segment files: appending, syncing, reading, checking, replicating and snapshots |
//! | `index` | What is live in the log and where, its checkpoints, and the reading of backlogs |
//! | `maintenance` | Compaction, and the scheduling of checkpoints, periodic syncs and space checks |
//! | `pipeline` | The committer, the indexer and the flusher |
//! | `store` | The entry points: recovery, the threads, repair, and transfer to and from a cluster |
//! | `metadata` | The key-value store for accounts, brokers and credentials, separate from the log |
//!
//! # A commit
//!
//! `store/thread.rs` runs three threads. The simulation calls [`Store::step`] instead.
//!
//! 1. `store-commit` (`pipeline/committer.rs`) takes a batch from the journal, appends it as one record
//!    (`log/segments.rs`), syncs if an acknowledgement waits (`log/mod.rs`), and confirms the batch. That
//!    releases the acknowledgements. They do not wait for the batch to be indexed.
//! 2. `store-index` (`pipeline/indexer.rs`) gets each record once it is appended, applies it to the index
//!    (`index/apply.rs`), answers read requests (`index/query.rs`) and steps the parts in `maintenance/`.
//! 3. `store-flush` (`pipeline/flusher.rs`) does the slow work that those hand to it: writing checkpoints,
//!    periodic syncs, and creating and deleting segments.
//!
//! # Crash recovery
//!
//! Every start takes the same path, [`Store::open`] in `store/recovery.rs`.
//!
//! 1. `log/scan.rs` reads every segment and verifies every checksum. Unreadable bytes at the end that were
//!    never synced are a torn tail, which is cut off. Any others are damage, which stops the start until
//!    [`repair()`] has been run (`store/repair.rs`).
//! 2. `store/replay.rs` loads the last checkpoint (`index/checkpoint.rs`) and applies the records after it.
//!    Without a usable checkpoint, it applies the whole log.
//! 3. [`Store::restore`] (`store/restore.rs`) gives each broker its sessions, subscriptions, wills and
//!    retained messages. Queued messages stay in the log until their queues ask for them.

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
pub use disk::{DataDir, Disk, File, Reserve, ScratchDir, Space, StreamRoom, StreamStorage, UserFolder};
pub use error::{Damage, Error};
pub use log::{Replica, Snapshot};
pub use metadata::{MetadataChange, MetadataStore};
pub use pipeline::StoreStats;
pub use store::{
    LogBuilder, Loss, Recovered, RepairReport, Store, StoreHandle, StorePart, StoreThread, repair,
};

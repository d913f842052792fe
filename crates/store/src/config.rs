//! The store's settings, and the version of its format.

/// The version of the data directory's format that this program writes. It reads all up to it.
pub const FORMAT_VERSION: u32 = 1;

/// The lowest `max_disk` that leaves room for the index, the reserve and a few segments.
pub const MIN_DISK_BYTES: u64 = 8 << 20;

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The disk. It survives a power cut.
    #[default]
    Fsync,
    /// The operating system, which is asked to sync once a second. It survives a killed process.
    Os,
    /// A cluster's stream. Entries that nobody waits for go there at once too, as the node's own files die with it.
    #[serde(skip)]
    Replicated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub durability: Durability,
    /// A limit on the log, the index and the reserve together.
    pub max_disk: Option<u64>,
}

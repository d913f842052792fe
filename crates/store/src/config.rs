//! The store's settings, and the version of its format.

/// The version of the data format that this program writes. It also reads all earlier ones.
pub const FORMAT_VERSION: u32 = 2;

/// The lowest `max_disk` that leaves room for the index, the reserve and a few segments.
pub const MIN_DISK_BYTES: u64 = 8 << 20;

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// A sync of the disk. What is acknowledged survives a power cut.
    #[default]
    Fsync,
    /// A write to the operating system, which is asked to sync once a second. What is acknowledged survives a
    /// killed process.
    Os,
    /// A commit to a cluster's stream. Entries that nobody waits for are sent at once too, because the node's
    /// own files are lost with it.
    #[serde(skip)]
    Replicated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub durability: Durability,
    /// A limit on the log, the index and the reserve together.
    pub max_disk: Option<u64>,
}

//! The bytes for the far broker. Both directions add packets, and neither waits for the socket to do so.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use weirmq_codec::{Ack, Packet, PacketType, Version};

use crate::status::Failure;

const CHUNK_BYTES: usize = 64 << 10;
/// From this size, no more messages are added.
const CONGESTED_BYTES: usize = 256 << 10;

pub(super) struct Output {
    version: Version,
    unwritten: Mutex<Vec<u8>>,
    has_grown: Notify,
    has_shrunk: Notify,
}

impl Output {
    pub fn new(version: Version) -> Self {
        Self { version, unwritten: Mutex::default(), has_grown: Notify::new(), has_shrunk: Notify::new() }
    }

    pub fn add(&self, packet: &Packet) {
        let mut unwritten = self.unwritten.lock();
        if unwritten.is_empty() {
            self.has_grown.notify_one();
        }
        packet.encode(self.version, &mut unwritten);
    }

    pub fn add_ack(&self, kind: PacketType, packet_id: u16) {
        self.add(&Packet::Ack(Ack::new(kind, packet_id)));
    }

    pub fn is_congested(&self) -> bool {
        self.unwritten.lock().len() >= CONGESTED_BYTES
    }

    /// Whether it holds far more than one congested direction could have added, so that the far broker must be
    /// sending without reading.
    pub fn is_overfull(&self, max_message_bytes: usize) -> bool {
        self.unwritten.lock().len() > 16 * CONGESTED_BYTES + max_message_bytes
    }

    /// Only the outbound direction may wait for this.
    pub async fn has_shrunk(&self) {
        self.has_shrunk.notified().await;
    }

    /// A long write sets `is_alive` as it goes, because a PINGREQ has to wait behind it.
    pub async fn write_to(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        is_alive: &AtomicBool,
    ) -> Result<Infallible, Failure> {
        loop {
            self.has_grown.notified().await;
            let bytes = std::mem::take(&mut *self.unwritten.lock());
            self.has_shrunk.notify_one();
            for chunk in bytes.chunks(CHUNK_BYTES) {
                let written = async { writer.write_all(chunk).await.and(writer.flush().await) };
                if written.await.is_err() {
                    // The reader then finds the end, and perhaps a DISCONNECT with the reason before it.
                    return std::future::pending().await;
                }
                if chunk.len() == CHUNK_BYTES {
                    is_alive.store(true, Ordering::Relaxed);
                }
            }
        }
    }
}

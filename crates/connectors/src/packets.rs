//! Reading whole MQTT packets from a stream.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncRead;
use tokio_util::codec::{Decoder, FramedRead};
use weirmq_codec::{DecodeError, Frame, Packet, Version};
use weirmq_engine::{Charge, Gauge};

const READ_BYTES: usize = 64 << 10;

pub(crate) type PacketReader<R> = FramedRead<R, Splitter>;

pub(crate) struct Splitter {
    max_packet_bytes: usize,
    /// It is set whenever bytes have come, even if they complete no packet.
    pub has_input: Arc<AtomicBool>,
    charge: Charge,
}

pub(crate) fn read_packets<R: AsyncRead>(
    stream: R,
    max_packet_bytes: usize,
    gauge: &Arc<Gauge>,
) -> PacketReader<R> {
    let splitter = Splitter { max_packet_bytes, has_input: Arc::default(), charge: Charge::new(gauge) };
    FramedRead::with_capacity(stream, splitter, READ_BYTES)
}

impl Decoder for Splitter {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if !buffer.is_empty() {
            self.has_input.store(true, Ordering::Relaxed);
        }
        let frame = Frame::split(buffer, self.max_packet_bytes).map_err(io::Error::other)?;
        if let Some(length) = frame.map(|frame| frame.bytes().len()) {
            return Ok(Some(buffer.split_to(length).freeze()));
        }
        self.charge.set(buffer.capacity());
        Ok(None)
    }
}

/// For bytes from a [`PacketReader`].
pub(crate) fn frame(packet: &[u8]) -> Frame<'_> {
    Frame::split(packet, usize::MAX).ok().flatten().expect("it has been split off as one packet")
}

pub(crate) fn decode(packet: &[u8], version: Version) -> Result<Packet<'_>, DecodeError> {
    Packet::decode(frame(packet), version)
}

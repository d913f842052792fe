//! A client's connection, with the bytes on their way in and out.

use anyhow::{Error, Result, anyhow, bail};
use weirmq_codec::{Frame, MAX_PACKET_BYTES, PacketType};
use weirmq_net::{Buffers, InputEnd, Received, Stream};

const CHECK_PORT: &str =
    "Check the port, and whether it is for mqtt://, mqtts://, ws:// or wss:// (--url takes each)";

pub struct PacketStream {
    pub stream: Stream,
    /// Whole packets, for [`Self::flush`] to send.
    pub output: Vec<u8>,
    written: usize,
    /// The start of a packet whose rest has yet to arrive.
    partial: Vec<u8>,
    /// A CONNACK has begun to arrive.
    is_answered: bool,
}

impl PacketStream {
    pub fn new(stream: Stream) -> Self {
        Self { stream, output: Vec::new(), written: 0, partial: Vec::new(), is_answered: false }
    }

    /// Writes as much as the socket takes, and returns whether that was everything.
    pub fn flush(&mut self) -> bool {
        while self.written < self.output.len()
            && let count @ 1.. = self.stream.write(std::iter::once(&self.output[self.written..]))
        {
            self.written += count;
        }
        if self.written == self.output.len() {
            self.output.clear();
            self.written = 0;
        }
        self.stream.flush() && self.output.is_empty()
    }

    /// Reads once, and gives each whole packet to `handle` along with the output.
    pub fn receive(
        &mut self,
        buffers: &mut Buffers,
        mut handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>,
    ) -> Result<Option<InputEnd>> {
        let Received { bytes, ending } = self.stream.read(buffers);
        if !self.is_answered
            && let Some(&first) = bytes.first()
        {
            if first != (PacketType::ConnAck as u8) << 4 {
                bail!("the answer to CONNECT is not a CONNACK. {CHECK_PORT}");
            }
            self.is_answered = true;
        }
        let is_joined = !self.partial.is_empty();
        if is_joined {
            self.partial.extend_from_slice(bytes);
        }
        let mut rest = if is_joined { &self.partial } else { bytes };
        while let Some(frame) = Frame::split(rest, MAX_PACKET_BYTES)? {
            handle(frame, &mut self.output)?;
            rest = &rest[frame.bytes().len()..];
        }
        let left = rest.len();
        if is_joined {
            self.partial.drain(..self.partial.len() - left);
        } else {
            self.partial.extend_from_slice(&bytes[bytes.len() - left..]);
        }
        Ok(ending)
    }

    /// The error for an ending that [`Self::receive`] has returned, with the likely fix.
    pub fn explain(&self, ending: InputEnd) -> Error {
        match ending {
            InputEnd::Tls(rustls::Error::InvalidCertificate(error)) => {
                let why = weirmq_net::describe_certificate_error(&error);
                anyhow!(
                    "cannot trust the broker's certificate: {why}. Check the host name, and name its CA with --cafile"
                )
            }
            InputEnd::Closed if self.is_answered => anyhow!("the broker closed the connection"),
            InputEnd::Closed => anyhow!("the broker closed the connection without a CONNACK. {CHECK_PORT}"),
            InputEnd::Socket(_)
            | InputEnd::WebSocket(_)
            | InputEnd::Tls(rustls::Error::InvalidMessage(_))
                if !self.is_answered =>
            {
                anyhow!("the connection failed: {ending}. {CHECK_PORT}")
            }
            _ => anyhow!("the connection failed: {ending}"),
        }
    }
}

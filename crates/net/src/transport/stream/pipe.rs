//! The worker's end of a connector's connection, which is a buffer in memory and not a socket.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};

/// Like a socket with edge-triggered events: after a short read or write, its waker is woken when it can go on.
pub(crate) struct Pipe {
    stream: DuplexStream,
    waker: Waker,
}

impl Pipe {
    /// The most that may be unread in each direction.
    pub const BUFFER_BYTES: usize = 256 << 10;

    /// Also gives the connector's end.
    pub fn new() -> (Self, DuplexStream) {
        let (stream, other_end) = tokio::io::duplex(Self::BUFFER_BYTES);
        (Self { stream, waker: Waker::noop().clone() }, other_end)
    }

    pub(super) fn set_waker(&mut self, waker: Waker) {
        self.waker = waker;
        self.waker.wake_by_ref();
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let context = &mut Context::from_waker(&self.waker);
        let mut buffer = ReadBuf::new(buffer);
        while buffer.remaining() > 0 {
            let before = buffer.filled().len();
            match Pin::new(&mut self.stream).poll_read(context, &mut buffer)? {
                Poll::Pending if before == 0 => return Err(ErrorKind::WouldBlock.into()),
                Poll::Pending => break,
                Poll::Ready(()) if buffer.filled().len() > before => {}
                Poll::Ready(()) if before == 0 => break,
                // Another read must find the end.
                Poll::Ready(()) => {
                    self.waker.wake_by_ref();
                    break;
                }
            }
        }
        Ok(buffer.filled().len())
    }

    pub(super) fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let context = &mut Context::from_waker(&self.waker);
        let mut written = 0;
        for slice in slices {
            let mut rest = &slice[..];
            while !rest.is_empty() {
                let Poll::Ready(count) = Pin::new(&mut self.stream).poll_write(context, rest)? else {
                    return Ok(written);
                };
                rest = &rest[count..];
                written += count;
            }
        }
        Ok(written)
    }

    pub(super) fn finish(&mut self) {
        // It is ready at once, and never fails.
        let _ = Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(&self.waker));
    }
}

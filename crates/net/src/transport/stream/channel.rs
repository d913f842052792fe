//! One relayed client's bytes between two nodes: a stream of an HTTP/2 connection that many clients share.
//!
//! Another thread runs that connection. HTTP/2 gives each stream a window in each direction, which opens only as
//! its bytes are read here. So a slow client holds up no other.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};

use super::InputEnd;

pub struct Channel {
    sender: SendStream<Bytes>,
    receiver: RecvStream,
    /// It is woken when there may be input, or room for output again.
    waker: Waker,
    /// Received and not yet read. It is a copy, as each frame would keep the connection's whole buffer allocated.
    unread: Vec<u8>,
    input: Input,
    _link_user: Arc<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Open,
    /// The client or the broker has closed.
    Closed,
    /// The other node has gone, or is stopping.
    Interrupted,
}

impl Channel {
    /// The most that may be on its way in each direction, or unread.
    pub const WINDOW_BYTES: u32 = 256 << 10;
    /// About what one takes while idle, with its state in the connection.
    pub(crate) const FIXED_BYTES: usize = 1 << 10;

    /// It holds `link_user` while it exists, so that the channels of a connection can be counted.
    pub fn new(sender: SendStream<Bytes>, receiver: RecvStream, link_user: Arc<()>) -> Self {
        Self {
            sender,
            receiver,
            waker: Waker::noop().clone(),
            unread: Vec::new(),
            input: Input::Open,
            _link_user: link_user,
        }
    }

    /// Wakes it at once, because earlier events have gone to another waker.
    pub(crate) fn set_waker(&mut self, waker: Waker) {
        self.waker = waker;
        self.waker.wake_by_ref();
    }

    /// Takes what has arrived from the connection. Call it whenever the waker has been woken.
    pub(crate) fn receive(&mut self) {
        let context = &mut Context::from_waker(&self.waker);
        let mut frames = Vec::new();
        while self.input == Input::Open {
            match self.receiver.poll_data(context) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(frame))) => frames.push(frame),
                Poll::Ready(Some(Err(error)))
                    if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) =>
                {
                    self.input = Input::Closed;
                }
                Poll::Ready(Some(Err(_))) => self.input = Input::Interrupted,
                Poll::Ready(None) => {
                    let has_trailers =
                        matches!(self.receiver.poll_trailers(context), Poll::Ready(Ok(Some(_))));
                    self.input = if has_trailers { Input::Interrupted } else { Input::Closed };
                }
            }
        }
        self.unread.reserve(frames.iter().map(Bytes::len).sum());
        for frame in frames {
            self.unread.extend_from_slice(&frame);
        }
    }

    pub(crate) fn is_readable(&self) -> bool {
        !self.unread.is_empty() || self.has_input_ended()
    }

    /// There may still be input to read.
    pub(crate) fn has_input_ended(&self) -> bool {
        self.input != Input::Open
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.unread.capacity()
    }

    /// Gives all that has been received, and lets the other node send as much again.
    pub(crate) fn read(&mut self) -> (Vec<u8>, Option<InputEnd>) {
        let bytes = std::mem::take(&mut self.unread);
        // It fails only once nothing more can arrive.
        let _ = self.receiver.flow_control().release_capacity(bytes.len());
        let ending = match self.input {
            Input::Open => None,
            Input::Closed => Some(InputEnd::Closed),
            Input::Interrupted => Some(InputEnd::Truncated),
        };
        (bytes, ending)
    }

    /// Sends what fits into the window. If that is not all, the waker is woken once there is room.
    pub(crate) fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let mut sent = 0;
        while sent < total {
            self.sender.reserve_capacity(total - sent);
            let room = self.sender.capacity().min(total - sent);
            if room > 0 {
                let frame = copy_range(slices, sent, room);
                self.sender.send_data(frame.into(), false).map_err(io::Error::other)?;
                sent += room;
                continue;
            }
            match self.sender.poll_capacity(&mut Context::from_waker(&self.waker)) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(_))) => {}
                Poll::Ready(_) => return Err(ErrorKind::BrokenPipe.into()),
            }
        }
        Ok(sent)
    }

    /// Ends the output, because the client or the broker has closed.
    pub(crate) fn finish(&mut self) {
        // It fails only if the other node has closed already.
        let _ = self.sender.send_data(Bytes::new(), true);
    }

    /// Ends the output because this node is stopping, which empty trailers say. Input still arrives.
    pub(crate) fn interrupt(&mut self) {
        let _ = self.sender.send_trailers(Default::default());
    }
}

/// `count` bytes from the slices, after the first `skip`.
fn copy_range(slices: &[IoSlice], mut skip: usize, count: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(count);
    for slice in slices {
        let start = skip.min(slice.len());
        let end = slice.len().min(start + count - bytes.len());
        skip -= start;
        bytes.extend_from_slice(&slice[start..end]);
    }
    bytes
}

#[test]
fn a_range_is_copied_across_slices() {
    let slices = [&b"abc"[..], b"", b"de", b"fgh"].map(IoSlice::new);
    for skip in 0..8 {
        for count in 0..=8 - skip {
            assert_eq!(copy_range(&slices, skip, count), b"abcdefgh"[skip..skip + count]);
        }
    }
}

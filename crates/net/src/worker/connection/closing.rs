//! A connection that sends its last bytes, and waits for the client to close its side.

use std::time::Duration;

use weirmq_engine::Output;

use crate::transport::{Buffers, Stream};

/// How long a closing connection's input is discarded. Closing with input unread would send a reset,
/// which can erase the reason code before the client has read it.
pub(in crate::worker) const LINGER_TIME: Duration = Duration::from_secs(2);

pub(in crate::worker) struct Closing {
    output: Output,
    has_sent_all: bool,
    has_input_ended: bool,
}

pub(in crate::worker) enum ClosingProgress {
    /// The socket can be closed.
    Done,
    /// There may be more input to discard at once.
    Readable,
    /// Nothing can be done until the socket's next event.
    Blocked,
}

impl Closing {
    pub fn new(output: Output) -> Self {
        Self { output, has_sent_all: false, has_input_ended: false }
    }

    /// What is still to be sent.
    pub fn output(&self) -> &Output {
        &self.output
    }

    /// Writes what the socket will take, and discards the input of one read.
    pub fn advance(&mut self, stream: &mut Stream, buffers: &mut Buffers) -> ClosingProgress {
        while let count @ 1.. = stream.write(self.output.slices()) {
            self.output.advance(count);
        }
        // If the stream has room and still takes nothing, it has taken all that it ever will.
        if !self.has_sent_all && stream.flush() {
            self.has_sent_all = stream.finish();
        }
        if stream.is_readable() && !self.has_input_ended {
            self.has_input_ended = stream.discard_input(buffers).is_some();
        }
        if stream.is_broken() || (self.has_sent_all && self.has_input_ended) {
            ClosingProgress::Done
        } else if stream.is_readable() && !self.has_input_ended {
            ClosingProgress::Readable
        } else {
            ClosingProgress::Blocked
        }
    }
}

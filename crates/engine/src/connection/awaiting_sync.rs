//! What a connection may not be sent until the log is durable.

use std::collections::VecDeque;

use crate::Output;
use crate::journal::{CommitSeq, JournalWriter};

/// Answers to publishes wait in a line of their own, in order, while other output passes them. So a
/// client's lasting publishes never delay what it receives. A gate stops all output behind it.
#[derive(Default)]
pub(crate) struct AwaitingSync {
    /// Each with the output's length when it was set, less what has been written since.
    gates: VecDeque<(CommitSeq, usize)>,
    pub answers: Vec<u8>,
    /// Runs of `answers`, with their bytes and packets.
    runs: VecDeque<(CommitSeq, usize, u32)>,
    answer_count: u32,
    /// The latest mark that the shard has been asked to come back for.
    pub awaited: CommitSeq,
}

impl AwaitingSync {
    pub fn is_empty(&self) -> bool {
        self.gates.is_empty() && self.runs.is_empty()
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>()
            + self.answers.capacity()
            + (self.gates.capacity() + self.runs.capacity()) * size_of::<(CommitSeq, usize, u32)>()
    }

    pub fn answer_count(&self) -> u32 {
        self.answer_count
    }

    /// How much of the output may be written, if not all.
    pub fn open_bytes(&self) -> Option<usize> {
        self.gates.front().map(|&(_, bytes)| bytes)
    }

    pub fn add_gate(&mut self, mark: CommitSeq, output_bytes: usize) {
        if self.gates.back().is_none_or(|&(last, _)| last < mark) {
            self.gates.push_back((mark, output_bytes));
        }
    }

    /// Notes that an answer of this size has been added to `answers`. Without a mark of its own, it
    /// waits only for those before it.
    pub fn note_answer(&mut self, mark: Option<CommitSeq>, bytes: usize) {
        self.answer_count += 1;
        match self.runs.back_mut() {
            Some(run) if mark.is_none_or(|mark| mark == run.0) => (run.1, run.2) = (run.1 + bytes, run.2 + 1),
            _ => self.runs.push_back((mark.unwrap_or_default(), bytes, 1)),
        }
    }

    pub fn handle_written(&mut self, count: usize) {
        self.gates.iter_mut().for_each(|(_, bytes)| *bytes -= count);
    }

    /// Opens the gates that are durable, and moves the answers that are into the output.
    pub fn release(&mut self, journal: &JournalWriter, output: &mut Output) {
        while self.gates.pop_front_if(|(mark, _)| journal.is_durable(*mark)).is_some() {}
        let mut released = 0;
        while let Some((_, bytes, count)) = self.runs.pop_front_if(|(mark, ..)| journal.is_durable(*mark)) {
            released += bytes;
            self.answer_count -= count;
        }
        if released > 0 {
            output.buffer().extend(self.answers.drain(..released));
        }
    }
}

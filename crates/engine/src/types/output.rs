//! Bytes waiting to be written to one connection.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::take;

use bytes::{Buf, Bytes};

/// The capacity of the spare buffers that one thread keeps: enough for a round of wide fan-out.
const POOL_BYTES: usize = 24 << 20;

/// Small packets are copied into one buffer; large payloads are shared with other connections.
///
/// An empty output owns no memory: it borrows its buffer from the thread's pool.
#[derive(Debug, Default)]
pub struct Output {
    /// These come before `buffer`.
    sealed: VecDeque<Chunk>,
    sealed_bytes: usize,
    /// The sum of their `copied_bytes`.
    copied_bytes: usize,
    buffer: Vec<u8>,
}

#[derive(Debug)]
struct Chunk {
    bytes: Bytes,
    /// Its original length if it was copied from the buffer, and otherwise 0.
    copied_bytes: usize,
    /// Its original length if it is a shared payload, and otherwise 0.
    shared_bytes: usize,
}

impl Output {
    #[inline]
    pub fn len(&self) -> usize {
        self.sealed_bytes + self.buffer.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The waiting bytes, in order. They end on a packet boundary.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.sealed
            .iter()
            .map(|chunk| &chunk.bytes[..])
            .chain([&self.buffer[..]])
            .filter(|slice| !slice.is_empty())
    }

    /// Forgets the first `count` bytes, which have been written.
    pub fn advance(&mut self, mut count: usize) {
        while let Some(Chunk { bytes: chunk, copied_bytes, .. }) = self.sealed.front_mut() {
            let taken = count.min(chunk.len());
            chunk.advance(taken);
            self.sealed_bytes -= taken;
            count -= taken;
            if !chunk.is_empty() {
                return;
            }
            self.copied_bytes -= *copied_bytes;
            self.sealed.pop_front();
        }
        if count == self.buffer.len() {
            debug_assert_eq!((self.sealed_bytes, self.copied_bytes), (0, 0), "no chunk is left");
            self.sealed = VecDeque::new();
            return_buffer(take(&mut self.buffer));
        } else if count > 0 {
            self.seal_from(count);
        }
    }

    /// The memory that it holds, without shared payloads, which have their own charge.
    #[inline]
    pub fn memory(&self) -> usize {
        self.buffer.capacity() + self.copied_bytes + self.sealed.capacity() * size_of::<Chunk>()
    }

    /// The large payloads that it keeps in memory. One stays whole until its last byte has been written.
    pub(crate) fn shared_bytes(&self) -> usize {
        self.sealed.iter().map(|chunk| chunk.shared_bytes).sum()
    }

    /// For output that has to wait: gives a buffer that is much too large back to the pool.
    pub fn shrink(&mut self) {
        if self.buffer.capacity() > 4 * self.buffer.len() + 256 {
            let fitting = self.buffer.clone();
            return_buffer(std::mem::replace(&mut self.buffer, fitting));
        }
    }

    /// The buffer to append packets to.
    #[inline]
    pub(crate) fn buffer(&mut self) -> &mut Vec<u8> {
        if self.buffer.capacity() == 0 {
            self.buffer = borrow_buffer();
        }
        &mut self.buffer
    }

    /// Appends bytes without copying them.
    pub(crate) fn share(&mut self, bytes: Bytes) {
        self.seal_from(0);
        self.sealed_bytes += bytes.len();
        self.sealed.push_back(Chunk { shared_bytes: bytes.len(), bytes, copied_bytes: 0 });
    }

    fn seal_from(&mut self, start: usize) {
        let bytes = Bytes::copy_from_slice(&self.buffer[start..]);
        self.sealed_bytes += bytes.len();
        self.copied_bytes += bytes.len();
        self.sealed.push_back(Chunk { copied_bytes: bytes.len(), bytes, shared_bytes: 0 });
        self.buffer.clear();
    }
}

impl From<Vec<u8>> for Output {
    fn from(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }
}

/// The part of an output that may be written now. It ends on a packet boundary, unless `len` is lowered.
pub struct Sendable<'a> {
    output: &'a Output,
    pub len: usize,
}

impl<'a> Sendable<'a> {
    #[inline]
    pub(crate) fn new(output: &'a Output, len: usize) -> Self {
        Self { output, len }
    }

    #[inline]
    pub fn slices(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut left = self.len;
        self.output.slices().map_while(move |slice| {
            let part = &slice[..slice.len().min(left)];
            left -= part.len();
            (!part.is_empty()).then_some(part)
        })
    }
}

pub(crate) fn borrow_buffer() -> Vec<u8> {
    POOL.with_borrow_mut(Pool::lend)
}

pub(crate) fn return_buffer(buffer: Vec<u8>) {
    POOL.with_borrow_mut(|pool| pool.give(buffer));
}

thread_local! {
    static POOL: RefCell<Pool> = const { RefCell::new(Pool { spare: Vec::new(), capacity: 0 }) };
}

struct Pool {
    spare: Vec<Vec<u8>>,
    capacity: usize,
}

impl Pool {
    fn lend(&mut self) -> Vec<u8> {
        let Some(buffer) = self.spare.pop() else { return Vec::with_capacity(256) };
        self.capacity -= buffer.capacity();
        buffer
    }

    fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.capacity + buffer.capacity() <= POOL_BYTES {
            buffer.clear();
            self.capacity += buffer.capacity();
            self.spare.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_order_however_they_are_added_and_taken() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut output, mut expected) = (Output::default(), Vec::new());
        for _ in 0..5000 {
            let bytes: Vec<u8> = (0..random.usize(1..9)).map(|_| random.u8(..)).collect();
            match random.u8(..3) {
                0 => output.buffer().extend(&bytes),
                1 => output.share(bytes.clone().into()),
                _ => {
                    let count = random.usize(..=expected.len());
                    output.advance(count);
                    expected.drain(..count);
                    continue;
                }
            }
            expected.extend(bytes);
            assert_eq!(output.slices().collect::<Vec<_>>().concat(), expected);
            assert_eq!(output.len(), expected.len());
        }
        output.advance(expected.len());
        assert_eq!(output.memory(), 0);
    }
}

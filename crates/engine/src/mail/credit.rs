//! How much work a shared group may hand to one member.

use std::ops::{Index, IndexMut};

use weirmq_codec::QoS;

use crate::types::message::Message;

/// The most jobs of one kind that a member holds at once.
pub(crate) const MAX_JOBS: u16 = 1024;
/// A member gets no more jobs of a kind while it holds this many bytes of them.
const MAX_JOB_BYTES: i64 = 8 << 20;

/// An amount of work, in jobs and in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    jobs: i32,
    bytes: i64,
}

impl Credit {
    /// All that a member with this Receive Maximum may hold. QoS 0 takes no place in its window.
    pub fn limit(window: u16) -> ByQoS<Self> {
        ByQoS([MAX_JOBS, window.min(MAX_JOBS)].map(|jobs| Self { jobs: jobs.into(), bytes: MAX_JOB_BYTES }))
    }

    pub fn for_job(message: &Message) -> Self {
        Self { jobs: 1, bytes: message.size() as i64 }
    }

    pub fn bytes(self) -> usize {
        self.bytes.max(0) as usize
    }

    pub fn is_available(self) -> bool {
        self.jobs > 0 && self.bytes > 0
    }

    pub fn min(self, other: Self) -> Self {
        Self { jobs: self.jobs.min(other.jobs), bytes: self.bytes.min(other.bytes) }
    }
}

impl std::ops::Add for Credit {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { jobs: self.jobs + other.jobs, bytes: self.bytes + other.bytes }
    }
}

impl std::ops::Sub for Credit {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { jobs: self.jobs - other.jobs, bytes: self.bytes - other.bytes }
    }
}

/// One value for QoS 0, and one for QoS 1 and 2 together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ByQoS<T>(pub [T; 2]);

impl<T> Index<QoS> for ByQoS<T> {
    type Output = T;

    fn index(&self, qos: QoS) -> &T {
        &self.0[usize::from(qos.is_acknowledged())]
    }
}

impl<T> IndexMut<QoS> for ByQoS<T> {
    fn index_mut(&mut self, qos: QoS) -> &mut T {
        &mut self.0[usize::from(qos.is_acknowledged())]
    }
}

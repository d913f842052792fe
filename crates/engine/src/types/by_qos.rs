//! A pair of values, for the two kinds of message that flow control treats differently.

use std::ops::{Index, IndexMut};

use weirmq_codec::QoS;

/// One value for QoS 0, and one for QoS 1 and 2 together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ByQoS<T>([T; 2]);

impl<T> ByQoS<T> {
    #[inline]
    pub fn new(qos0: T, acknowledged: T) -> Self {
        Self([qos0, acknowledged])
    }

    /// Calls `make` with QoS 0, and then with QoS 1.
    pub fn from_fn(make: impl FnMut(QoS) -> T) -> Self {
        Self([QoS::AtMostOnce, QoS::AtLeastOnce].map(make))
    }

    /// The value for QoS 0 comes first.
    pub fn both(&self) -> &[T; 2] {
        &self.0
    }

    pub fn both_mut(&mut self) -> &mut [T; 2] {
        &mut self.0
    }
}

impl<T> Index<QoS> for ByQoS<T> {
    type Output = T;

    #[inline]
    fn index(&self, qos: QoS) -> &T {
        &self.0[usize::from(qos.needs_ack())]
    }
}

impl<T> IndexMut<QoS> for ByQoS<T> {
    #[inline]
    fn index_mut(&mut self, qos: QoS) -> &mut T {
        &mut self.0[usize::from(qos.needs_ack())]
    }
}

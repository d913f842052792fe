//! The sizes of queues and brokers, which the engine needs for its storage quotas.

use super::namespace::Namespaces;
use weirmq_engine::{BrokerId, QueueId, StoredSize};

use super::namespace::{Namespace, NamespaceId};

/// The size changes that have not been reported to the engine yet.
#[derive(Default)]
pub(super) struct SizeChanges {
    /// Exactly the namespaces whose `is_resized` is set, and some that have been removed since.
    resized: Vec<NamespaceId>,
    ended: Vec<StoredSize>,
}

impl SizeChanges {
    #[inline]
    pub fn mark_resized(&mut self, id: NamespaceId, namespace: &mut Namespace) {
        if !namespace.is_resized {
            namespace.is_resized = true;
            self.resized.push(id);
        }
    }

    pub fn mark_ended(&mut self, broker: BrokerId, queue: QueueId) {
        self.ended.push(StoredSize { broker, queue, bytes: 0, queued: 0, memory: 0 });
    }

    /// Replaces the changes with a full report: every namespace, and no ended queue.
    pub fn mark_all_resized(&mut self, namespaces: &mut Namespaces) {
        self.ended = Vec::new();
        self.resized = namespaces.keys().copied().collect();
        for namespace in namespaces.values_mut() {
            namespace.is_resized = true;
        }
    }

    pub fn take(&mut self, namespaces: &mut Namespaces) -> impl Iterator<Item = StoredSize> {
        let resized = self.resized.drain(..).filter_map(|id| {
            let namespace = namespaces.get_mut(&id)?;
            namespace.is_resized = false;
            if id.queue().is_some() && !namespace.is_open() {
                return None;
            }
            Some(StoredSize {
                broker: namespace.broker()?,
                queue: id.queue().unwrap_or(QueueId::NONE),
                bytes: namespace.bytes(),
                queued: namespace.copies.bytes(),
                memory: namespace.memory() as u64,
            })
        });
        self.ended.drain(..).chain(resized)
    }
}

//! A broker's subscriptions, as publishers on every worker see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use hashbrown::HashMap;
use weirmq_codec::{QoS, SubscriptionOptions};

use super::{Trie, TrieHandle};
use crate::policy::QueuedQos0;
use crate::types::{Charge, DeliveryOptions, Gauge, QueueHandle, SubscriptionIds, table_bytes};

pub(crate) struct Routes {
    trie: Trie<Route>,
    /// By the whole filter, `$share/GROUP/` included.
    groups: HashMap<Box<str>, GroupEntry>,
    /// Goes up with each change, which tells a matcher that its answer is out of date.
    generation: u64,
    charge: Charge,
}

/// One subscription of a session, or one shared group. Packed, it takes 32 bytes in the trie instead of 48.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(crate) struct Route {
    pub to: QueueHandle,
    pub grant: Grant,
    pub persistence: Persistence,
    /// Only for a connector.
    pub queued_qos0: Option<QueuedQos0>,
}

/// What a publisher must do about a recipient's QoS 1 and 2 copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Persistence {
    /// Nothing: they are only held in memory.
    Memory,
    /// Log them, because its backlog has outgrown its memory.
    Spilled,
    /// Log them, and acknowledge only once they are durable.
    Persistent,
}

/// What a subscription asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub options: SubscriptionOptions,
    /// The subscription identifier, or 0.
    pub id: u32,
}

impl Grant {
    /// A group takes each message as published. Its members' own grants apply when they get it.
    const GROUP: Self = Self {
        options: SubscriptionOptions {
            qos: QoS::ExactlyOnce,
            no_local: false,
            retain_as_published: true,
            retain_handling: weirmq_codec::RetainHandling::Never,
        },
        id: 0,
    };

    /// The most that this subscription gets of any message.
    #[inline]
    pub(crate) fn delivery_options(self) -> DeliveryOptions {
        let ids = if self.id == 0 { SubscriptionIds::None } else { SubscriptionIds::One(self.id) };
        DeliveryOptions {
            qos: self.options.qos,
            retain: self.options.retain_as_published,
            is_logged: false,
            ids,
        }
    }
}

/// What all workers know of a shared group.
pub(crate) struct GroupEntry {
    pub queue: QueueHandle,
    route: TrieHandle,
    pub members: MemberCounts,
    /// Publishers log its copies. Once this is set, only the group itself clears it, when it has no backlog.
    pub is_logged: bool,
    /// It has a header in the log, because it has been logged at some time.
    pub has_header: bool,
}

/// How many sessions subscribe to a group, connected or not. The group reads it without the routes' lock.
#[derive(Clone, Default)]
pub(crate) struct MemberCounts(Arc<Counts>);

#[derive(Default)]
struct Counts {
    all: AtomicU32,
    persistent: AtomicU32,
}

impl MemberCounts {
    pub fn count(&self) -> u32 {
        self.0.all.load(Ordering::Relaxed)
    }

    /// Whether any of those sessions is persistent, which makes the group persistent.
    pub fn has_persistent(&self) -> bool {
        self.0.persistent.load(Ordering::Relaxed) > 0
    }

    pub fn add_persistent(&self) {
        self.0.persistent.fetch_add(1, Ordering::Relaxed);
    }

    pub fn remove_persistent(&self) {
        let before = self.0.persistent.fetch_sub(1, Ordering::Relaxed);
        debug_assert!(before > 0, "only a persistent member is removed as one");
    }
}

impl Routes {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        Self { trie: Trie::default(), groups: HashMap::new(), generation: 0, charge: Charge::new(gauge) }
    }

    #[inline]
    pub fn trie(&self) -> &Trie<Route> {
        &self.trie
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Each group is charged for its own key.
    fn update_charge(&mut self) {
        if self.groups.len() * 8 < self.groups.capacity() {
            self.groups.shrink_to(self.groups.len() * 2);
        }
        self.charge.set(self.trie.memory() + table_bytes::<(Box<str>, GroupEntry)>(self.groups.capacity()));
    }

    pub fn len(&self) -> usize {
        self.trie.len()
    }

    pub fn group(&self, filter: &str) -> Option<&GroupEntry> {
        self.groups.get(filter)
    }

    pub fn add(&mut self, pattern: &str, route: Route) -> TrieHandle {
        self.generation += 1;
        let handle = self.trie.insert(pattern, route);
        self.update_charge();
        handle
    }

    pub fn change(&mut self, handle: TrieHandle) -> &mut Route {
        self.generation += 1;
        self.trie.get_mut(handle)
    }

    pub fn remove(&mut self, handle: TrieHandle) {
        self.generation += 1;
        self.trie.remove(handle);
        self.update_charge();
    }

    /// Adds a member to the group of this filter. For the first member, `create` makes the group.
    pub fn join(
        &mut self,
        filter: &str,
        pattern: &str,
        create: impl FnOnce(MemberCounts) -> QueueHandle,
    ) -> QueueHandle {
        if let Some(group) = self.groups.get_mut(filter) {
            group.members.0.all.fetch_add(1, Ordering::Relaxed);
            return group.queue;
        }
        let members = MemberCounts(Arc::new(Counts { all: 1.into(), persistent: 0.into() }));
        let queue = create(members.clone());
        let route = self.add(
            pattern,
            Route { to: queue, grant: Grant::GROUP, persistence: Persistence::Memory, queued_qos0: None },
        );
        let group = GroupEntry { queue, route, members, is_logged: false, has_header: false };
        self.groups.insert(filter.into(), group);
        self.update_charge();
        queue
    }

    /// Changes a group's entry, and brings its route up to date. Returns `None` if there is no such group.
    pub fn change_group<T>(&mut self, filter: &str, change: impl FnOnce(&mut GroupEntry) -> T) -> Option<T> {
        let group = self.groups.get_mut(filter)?;
        let outcome = change(group);
        let persistence = if group.members.has_persistent() {
            group.is_logged = true;
            Persistence::Persistent
        } else if group.is_logged {
            Persistence::Spilled
        } else {
            Persistence::Memory
        };
        let route = group.route;
        self.change(route).persistence = persistence;
        Some(outcome)
    }

    /// Removes a member from a group. If it was the last, removes the group too and returns its entry.
    pub fn leave(&mut self, filter: &str, is_persistent: bool) -> Option<GroupEntry> {
        let members_left = self.change_group(filter, |group| {
            if is_persistent {
                group.members.remove_persistent();
            }
            group.members.0.all.fetch_sub(1, Ordering::Relaxed) - 1
        })?;
        if members_left > 0 {
            return None;
        }
        let group = self.groups.remove(filter)?;
        self.remove(group.route);
        Some(group)
    }
}

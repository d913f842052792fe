//! A broker's subscriptions, as publishers on every worker see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use hashbrown::HashMap;
use weirmq_codec::{QoS, SubscriptionOptions};

use crate::broker::QueueHandle;
use crate::routing::trie::{Handle, Trie};
use crate::types::memory::{Charge, Gauge, table_bytes};
use crate::types::message::{DeliveryOptions, SubscriptionIds};

pub(crate) struct Routes {
    trie: Trie<Route>,
    /// By the whole filter, `$share/GROUP/` included.
    groups: HashMap<Box<str>, GroupEntry>,
    /// Goes up with each change, which tells a matcher that its answer is out of date.
    generation: u64,
    charge: Charge,
}

/// One subscription of a session, or one shared group.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub to: QueueHandle,
    pub grant: Grant,
    pub persistence: Persistence,
}

/// What a publisher must do about a recipient's QoS 1 and 2 copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Persistence {
    /// Nothing.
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
    pub(crate) fn terms(self) -> DeliveryOptions {
        let ids = if self.id == 0 { SubscriptionIds::None } else { SubscriptionIds::One(self.id) };
        DeliveryOptions {
            qos: self.options.qos,
            retain: self.options.retain_as_published,
            is_logged: false,
            ids,
        }
    }
}

pub(crate) struct GroupEntry {
    pub address: QueueHandle,
    handle: Handle,
    pub members: MemberCounts,
    /// Once set, only the group itself clears it, when it has no backlog.
    pub is_logged: bool,
    /// Whether it has ever been logged.
    pub has_header: bool,
}

/// How many sessions subscribe to a group, connected or not. The group reads it without the routes' lock.
#[derive(Clone, Default)]
pub(crate) struct MemberCounts(Arc<Counts>);

#[derive(Default)]
struct Counts {
    all: AtomicU32,
    lasting: AtomicU32,
}

impl MemberCounts {
    pub fn count(&self) -> u32 {
        self.0.all.load(Ordering::Relaxed)
    }

    /// Whether any of them is persistent, which makes the group so.
    pub fn has_persistent(&self) -> bool {
        self.0.lasting.load(Ordering::Relaxed) > 0
    }

    pub fn add_persistent(&self) {
        self.0.lasting.fetch_add(1, Ordering::Relaxed);
    }

    pub fn remove_persistent(&self) {
        self.0.lasting.fetch_sub(1, Ordering::Relaxed);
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

    pub fn add(&mut self, pattern: &str, route: Route) -> Handle {
        self.generation += 1;
        let handle = self.trie.insert(pattern, route);
        self.update_charge();
        handle
    }

    pub fn change(&mut self, handle: Handle) -> &mut Route {
        self.generation += 1;
        self.trie.get_mut(handle)
    }

    pub fn remove(&mut self, handle: Handle) {
        self.generation += 1;
        self.trie.remove(handle);
        self.update_charge();
    }

    /// Adds a member to the group of this filter. `found` makes the group for its first member.
    pub fn join(
        &mut self,
        filter: &str,
        pattern: &str,
        found: impl FnOnce(MemberCounts) -> QueueHandle,
    ) -> QueueHandle {
        if let Some(group) = self.groups.get_mut(filter) {
            group.members.0.all.fetch_add(1, Ordering::Relaxed);
            return group.address;
        }
        let members = MemberCounts(Arc::new(Counts { all: 1.into(), lasting: 0.into() }));
        let address = found(members.clone());
        let handle =
            self.add(pattern, Route { to: address, grant: Grant::GROUP, persistence: Persistence::Memory });
        self.groups.insert(
            filter.into(),
            GroupEntry { address, handle, members, is_logged: false, has_header: false },
        );
        self.update_charge();
        address
    }

    /// Changes what is known of a group, and brings its route up to date.
    pub fn change_group<T>(&mut self, filter: &str, change: impl FnOnce(&mut GroupEntry) -> T) -> Option<T> {
        let group = self.groups.get_mut(filter)?;
        let outcome = change(group);
        group.is_logged |= group.members.has_persistent();
        let (handle, is_logged, is_persistent) =
            (group.handle, group.is_logged, group.members.has_persistent());
        self.change(handle).persistence = match (is_persistent, is_logged) {
            (true, _) => Persistence::Persistent,
            (false, true) => Persistence::Spilled,
            (false, false) => Persistence::Memory,
        };
        Some(outcome)
    }

    /// Takes a member from a group. If it was the last, returns what was known of the group.
    pub fn leave(&mut self, filter: &str, is_persistent: bool) -> Option<GroupEntry> {
        let members = self.change_group(filter, |group| {
            if is_persistent {
                group.members.remove_persistent();
            }
            group.members.0.all.fetch_sub(1, Ordering::Relaxed) - 1
        });
        let group = (members == Some(0)).then(|| self.groups.remove(filter))??;
        self.remove(group.handle);
        Some(group)
    }
}

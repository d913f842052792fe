//! A broker's subscriptions, as publishers on every worker see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use hashbrown::HashMap;
use weirmq_codec::{QoS, SubscriptionOptions};

use crate::Time;
use crate::broker::{Address, QueueId};
use crate::journal::{StoredCopy, encode};
use crate::message::{SubscriptionIds, Terms};
use crate::trie::{Handle, Trail, Trie};

#[derive(Default)]
pub(crate) struct Routes {
    trie: Trie<Route>,
    /// By the whole filter, `$share/GROUP/` included.
    groups: HashMap<Box<str>, GroupEntry>,
    /// Goes up with each change, which tells a [`Matcher`] that its answer is out of date.
    generation: u64,
}

/// One subscription of a session, or one shared group.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub to: Address,
    pub grant: Grant,
    pub keeping: Keeping,
}

/// What a publisher must do about a recipient's QoS 1 and 2 copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Keeping {
    /// Nothing.
    Memory,
    /// Log them, because its backlog has outgrown its memory.
    Spilled,
    /// Log them, and acknowledge only once they are durable.
    Lasting,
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
    pub(crate) fn terms(self) -> Terms {
        let ids = if self.id == 0 { SubscriptionIds::None } else { SubscriptionIds::One(self.id) };
        Terms { qos: self.options.qos, retain: self.options.retain_as_published, is_logged: false, ids }
    }
}

pub(crate) struct GroupEntry {
    pub address: Address,
    handle: Handle,
    pub members: Members,
    pub lasting_members: u32,
    /// Once set, only the group itself clears it, when it has no backlog.
    pub is_logged: bool,
    /// Whether it has ever been logged.
    pub has_header: bool,
}

/// How many sessions subscribe to a group, connected or not. The group reads it without the routes' lock.
#[derive(Clone, Default)]
pub(crate) struct Members(Arc<AtomicU32>);

impl Members {
    pub fn count(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Routes {
    pub fn len(&self) -> usize {
        self.trie.len()
    }

    pub fn group(&self, filter: &str) -> Option<&GroupEntry> {
        self.groups.get(filter)
    }

    pub fn add(&mut self, pattern: &str, route: Route) -> Handle {
        self.generation += 1;
        self.trie.insert(pattern, route)
    }

    pub fn change(&mut self, handle: Handle) -> &mut Route {
        self.generation += 1;
        self.trie.get_mut(handle)
    }

    pub fn remove(&mut self, handle: Handle) {
        self.generation += 1;
        self.trie.remove(handle);
    }

    /// Adds a member to the group of this filter. `found` makes the group for its first member.
    pub fn join(&mut self, filter: &str, pattern: &str, found: impl FnOnce(Members) -> Address) -> Address {
        if let Some(group) = self.groups.get_mut(filter) {
            group.members.0.fetch_add(1, Ordering::Relaxed);
            return group.address;
        }
        let members = Members(Arc::new(1.into()));
        let address = found(members.clone());
        let handle = self.add(pattern, Route { to: address, grant: Grant::GROUP, keeping: Keeping::Memory });
        self.groups.insert(
            filter.into(),
            GroupEntry { address, handle, members, lasting_members: 0, is_logged: false, has_header: false },
        );
        address
    }

    /// Changes what is known of a group, and brings its route up to date.
    pub fn change_group<T>(&mut self, filter: &str, change: impl FnOnce(&mut GroupEntry) -> T) -> Option<T> {
        let group = self.groups.get_mut(filter)?;
        let outcome = change(group);
        group.is_logged |= group.lasting_members > 0;
        let (handle, is_logged, is_lasting) = (group.handle, group.is_logged, group.lasting_members > 0);
        self.change(handle).keeping = match (is_lasting, is_logged) {
            (true, _) => Keeping::Lasting,
            (false, true) => Keeping::Spilled,
            (false, false) => Keeping::Memory,
        };
        Some(outcome)
    }

    /// Takes a member from a group. If it was the last, returns what was known of the group.
    pub fn leave(&mut self, filter: &str, is_lasting: bool) -> Option<GroupEntry> {
        let members = self.change_group(filter, |group| {
            group.lasting_members -= u32::from(is_lasting);
            group.members.0.fetch_sub(1, Ordering::Relaxed) - 1
        });
        let group = (members == Some(0)).then(|| self.groups.remove(filter))??;
        self.remove(group.handle);
        Some(group)
    }
}

/// A session or group that gets one copy of a message.
#[derive(Clone)]
pub(crate) struct Recipient {
    pub to: Address,
    /// The most that its matching subscriptions grant between them.
    pub terms: Terms,
}

/// Works out who gets a message, and remembers the answer for a run of messages on one topic.
#[derive(Default)]
pub(crate) struct Matcher {
    pub recipients: Vec<Recipient>,
    /// A bit for each worker with a recipient.
    pub workers: u128,
    /// The recipients that need a QoS 1 or 2 message logged, encoded for its entry.
    pub copies: Vec<u8>,
    /// Whether any of those is lasting.
    pub is_lasting: bool,
    /// The publisher's session matches, but only through subscriptions with No Local.
    pub hidden_by_no_local: bool,
    /// The publisher's session is among the recipients.
    pub echoes: bool,
    /// Differs between any two answers.
    pub serial: u64,
    asked: Option<(u64, QueueId, u64)>,
    trail: Trail,
}

impl Matcher {
    /// Brings the answer up to date, and says whether that took a search. It searches at least every
    /// eight seconds, as only a search shows that a topic is still in use.
    #[inline(always)]
    pub fn resolve(&mut self, routes: &Routes, topic: &[u8], publisher: QueueId, now: Time) -> bool {
        let question = Some((routes.generation, publisher, now.0 >> 13));
        if self.asked != question {
            self.trail.forget();
        }
        let is_new = self.asked != question || self.trail.name() != topic;
        if is_new {
            self.asked = question;
            self.search(routes, topic, publisher);
        }
        is_new
    }

    #[inline(never)]
    fn search(&mut self, routes: &Routes, topic: &[u8], publisher: QueueId) {
        self.serial += 1;
        self.recipients.clear();
        (self.workers, self.echoes) = (0, false);
        let (mut filters, mut hidden, mut most) = (0, false, Keeping::Memory);
        routes.trie.search(topic, &mut self.trail, |found| {
            filters += 1;
            for (_, Route { to, grant, keeping }) in found {
                if grant.options.no_local && to.id == publisher {
                    hidden = true;
                } else {
                    self.workers |= 1 << to.worker;
                    self.echoes |= to.id == publisher;
                    let keeping =
                        if grant.options.qos.is_acknowledged() { *keeping } else { Keeping::Memory };
                    most = most.max(keeping);
                    let terms = Terms { is_logged: keeping != Keeping::Memory, ..grant.terms() };
                    self.recipients.push(Recipient { to: *to, terms });
                }
            }
        });
        if filters > 1 {
            self.merge_overlaps();
        }
        self.is_lasting = most == Keeping::Lasting;
        self.copies.clear();
        if most != Keeping::Memory {
            let logged = self.recipients.iter().filter(|recipient| recipient.terms.is_logged);
            logged.for_each(|Recipient { to, terms }| {
                encode(&StoredCopy::new(to.id, terms, None), &mut self.copies)
            });
        }
        self.hidden_by_no_local = hidden && !self.echoes;
    }

    /// One copy for each session: the highest QoS, every identifier, and RETAIN if any asks.
    fn merge_overlaps(&mut self) {
        self.recipients.sort_by_key(|recipient| recipient.to.id);
        self.recipients.dedup_by(|extra, kept| {
            let same = extra.to.id == kept.to.id;
            if same {
                kept.terms.qos = kept.terms.qos.max(extra.terms.qos);
                kept.terms.retain |= extra.terms.retain;
                kept.terms.is_logged |= extra.terms.is_logged;
                extra.terms.ids.as_slice().iter().for_each(|&id| kept.terms.ids.push(id));
            }
            same
        });
    }
}

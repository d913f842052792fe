//! What an operator can see of a broker's sessions and groups.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::{SubscriptionOptions, Version};

use super::Shard;
use crate::session::Session;
use crate::{CredentialId, QueueId, Time};

/// The slots that one call looks at.
const SLOTS_PER_CALL: usize = 512;

pub struct ClientView {
    pub client_id: Arc<str>,
    pub credential: CredentialId,
    /// Where it last connected from, if that was since the server started.
    pub peer: Option<SocketAddr>,
    pub connection: Option<ConnectionView>,
    /// In seconds; `u32::MAX` is for ever.
    pub session_expiry: u32,
    /// For one that is away and does expire.
    pub expires_in: Option<Duration>,
    pub subscriptions: usize,
    pub in_flight: u64,
    pub queued: u64,
    /// The bytes that it takes in the log, or in memory where they are only there.
    pub storage: u64,
}

#[derive(Clone, Copy)]
pub struct ConnectionView {
    pub version: Version,
    pub keep_alive: u16,
    pub receive_maximum: u16,
    /// The same, capped by `max_in_flight`.
    pub window: u16,
}

pub struct GroupView {
    /// With its `$share/GROUP/`.
    pub filter: Arc<str>,
    pub members: u32,
    pub connected_members: usize,
    /// Jobs that no member holds.
    pub queued: u64,
    pub storage: u64,
}

impl Shard {
    pub fn client(&self, client_id: &str, now: Time) -> Option<ClientView> {
        Some(self.view(&self.queues[self.find(client_id)?], now))
    }

    pub fn subscriptions(&self, client_id: &str) -> impl Iterator<Item = (&str, SubscriptionOptions)> {
        let all = self.find(client_id).into_iter().flat_map(|slot| &self.queues[slot].subscriptions);
        all.map(|(filter, subscription)| (&**filter, subscription.grant.options))
    }

    /// Shows some sessions, from the slot `next` on, and says whether those were the last.
    pub fn scan_clients(&self, next: &mut usize, now: Time, each: impl FnMut(ClientView)) -> bool {
        let (sessions, first) = (&self.queues.sessions, std::mem::replace(next, *next + SLOTS_PER_CALL));
        (first..*next)
            .filter_map(|slot| sessions.get(slot))
            .map(|session| self.view(session, now))
            .for_each(each);
        *next >= sessions.capacity()
    }

    /// Like [`Self::scan_clients`].
    pub fn scan_groups(&self, next: &mut usize, mut each: impl FnMut(GroupView)) -> bool {
        let (groups, first) = (&self.queues.groups, std::mem::replace(next, *next + SLOTS_PER_CALL));
        for group in (first..*next).filter_map(|slot| groups.get(slot)) {
            let entry = self
                .cx
                .broker
                .routes
                .read()
                .group(&group.filter)
                .map(|entry| (entry.address, entry.members.count()));
            // Otherwise it is about to be dissolved.
            if let Some((_, members)) = entry.filter(|(address, _)| *address == group.address) {
                each(GroupView {
                    filter: group.filter.as_ref().into(),
                    members,
                    connected_members: group.connected_members(),
                    queued: group.pending(),
                    storage: group.queue().bytes(self.logged_bytes(group.address.id)),
                });
            }
        }
        *next >= groups.capacity()
    }

    fn view(&self, session: &Session, now: Time) -> ClientView {
        let (logged, ends_at) = (self.logged_bytes(session.address.id), session.ends_at());
        ClientView {
            client_id: Arc::clone(&session.client_id),
            credential: session.credential,
            peer: session.peer,
            connection: session.link.as_ref().map(|link| ConnectionView {
                version: link.dialect.version,
                keep_alive: link.keep_alive,
                receive_maximum: link.receive_maximum,
                window: link.window,
            }),
            session_expiry: session.expiry,
            expires_in: (session.link.is_none() && ends_at != Time::NEVER).then(|| ends_at.until(now)),
            subscriptions: session.subscriptions.len(),
            in_flight: session.in_flight() as u64,
            queued: session.pending() - session.in_flight() as u64,
            storage: session.queue().map_or(logged, |queue| queue.bytes(logged)),
        }
    }

    fn logged_bytes(&self, queue: QueueId) -> u64 {
        self.cx.broker.storage.by_queue.lock().get(&queue).copied().unwrap_or(0)
    }
}

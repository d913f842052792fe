//! Putting a broker together again from what the store has found.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::Deserialize;
use weirmq_codec::SubscriptionOptions;
use weirmq_codec::topic::Filter;

use super::Shard;
use crate::broker::Address;
use crate::journal::facts::{Header, Key, StoredSubscription};
use crate::journal::{Body, Fact, MessageId, SavedBroker, SavedQueue, Undecodable};
use crate::queue::Spill;
use crate::retained::Cursor;
use crate::routes::Grant;
use crate::session::Source;

use crate::{Broker, QueueId, Time};

impl Shard {
    /// Makes a broker's shards, one for each worker, with all that it had when the server last
    /// stopped. The number of workers need not be the same. Deadlines that have passed, and a policy that has
    /// changed, are acted on when the shards first run.
    pub fn restore(broker: &Arc<Broker>, saved: &SavedBroker, now: Time) -> Result<Vec<Self>, Undecodable> {
        let mut shards: Vec<_> =
            (0..broker.host.workers()).map(|worker| Self::new(Arc::clone(broker), worker)).collect();
        shards.iter_mut().for_each(|shard| shard.cx.now = now);
        // A group lives on only if a session that does is among its members.
        let mut groups: HashMap<QueueId, Address> = HashMap::new();
        let mut others = Vec::new();
        for queue in &saved.queues {
            let header =
                queue.facts.iter().find(|fact| decode(&fact.key).is_ok_and(|key: Key| key == Key::Header));
            match header.map(|fact| decode(&fact.value)).transpose()? {
                Some(Header::Session { client_id, credential, expiry: expiry @ 1.., left_at }) => {
                    let shard = &mut shards[broker.worker_of(client_id)];
                    // Only a log that has been repaired can hold two sessions of one client.
                    if let Some(older) = shard.find(client_id) {
                        shard.end_session(older);
                    }
                    let slot = shard.begin_session(client_id, queue.id);
                    broker.seats.lock().sessions += 1;
                    let session = &mut shard.queues[slot];
                    (session.credential, session.expiry, session.left_at) =
                        (credential, expiry, left_at.unwrap_or(now));
                    (session.keeping, session.spill, session.is_in_log) =
                        (session.wanted_keeping(), Spill::ALWAYS, true);
                    if left_at.is_none() {
                        session.log_header(&mut shard.cx);
                    }
                    shard.restore_session(slot, queue, &mut groups)?;
                }
                _ => others.push(queue),
            }
        }
        for queue in others {
            let Some(&address) = groups.get(&queue.id) else {
                shards[0].cx.scribe.end(queue.id);
                continue;
            };
            let shard = &mut shards[usize::from(address.worker)];
            shard.queues.groups[address.slot as usize].restore(queue, &mut shard.cx);
        }
        for Fact { key, value } in &saved.facts {
            match decode(key)? {
                Key::Will(client_id) => {
                    shards[broker.worker_of(client_id)].restore_will(client_id, &decode(value)?)
                }
                _ => {
                    let body = Body::decode(value)?;
                    let origin = body.origin.ok_or(postcard::Error::DeserializeBadEncoding)?;
                    let message = body.view(MessageId::NONE).to_message(Some(&broker.memory));
                    broker.retained.write().set(message, origin.client_id.into(), origin.at);
                }
            }
        }
        shards[0].cx.other_bytes += broker.retained.read().bytes();
        for shard in &mut shards {
            shard.begin(now);
            shard.post();
        }
        Ok(shards)
    }

    fn restore_session(
        &mut self,
        slot: u32,
        saved: &SavedQueue,
        groups: &mut HashMap<QueueId, Address>,
    ) -> Result<(), Undecodable> {
        self.queues[slot].restore_copies(saved, &mut self.cx);
        let mut replays = Vec::new();
        for Fact { key, value } in &saved.facts {
            match decode(key)? {
                Key::Subscription(text) => {
                    let stored: StoredSubscription = decode(value)?;
                    let parts = Filter::parse(text).ok().zip(SubscriptionOptions::from_byte(stored.options));
                    let (filter, options) = parts.ok_or(postcard::Error::DeserializeBadEncoding)?;
                    let (grant, broker) = (Grant { options, id: stored.id }, Arc::clone(&self.cx.broker));
                    let source = self.add_subscription(
                        slot,
                        text,
                        filter,
                        grant,
                        Some(stored.group),
                        &mut broker.routes.write(),
                    );
                    if let Source::Group(group) = source {
                        self.queues[slot].join_group(group, grant, &mut self.cx);
                        groups.insert(group.id, group);
                    }
                }
                Key::Replay(text) => replays.push((text, Cursor(decode::<&[u8]>(value)?.into()))),
                Key::Received(packet_id) => _ = self.queues[slot].received.insert(packet_id),
                Key::Header | Key::Will(_) | Key::Retained(_) => {}
            }
        }
        let session = &mut self.queues[slot];
        replays
            .into_iter()
            .for_each(|(filter, cursor)| session.start_replay(filter, cursor, u64::MAX, &mut self.cx));
        session.set_alarm(&mut self.cx);
        Ok(())
    }
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Undecodable> {
    Ok(postcard::from_bytes(bytes)?)
}

//! Putting a broker together again from what the store has found.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::Deserialize;
use weirmq_codec::SubscriptionOptions;
use weirmq_codec::topic::Filter;

use super::Shard;
use crate::broker::QueueHandle;
use crate::journal::state::{HEADER_KEY, Header, Key, StoredSubscription};
use crate::journal::{Body, MessageId, RecoveredQueue, StateRecord, Undecodable};
use crate::queue::Spill;
use crate::routing::retained::Cursor;
use crate::routing::routes::Grant;
use crate::session::Source;

use crate::{Broker, QueueId, Time};

/// Makes a broker's shards, one for each worker, with all that it had when the server last stopped.
///
/// It takes one queue or fact at a time, so that no second copy of the state is ever in memory. The number
/// of workers need not be the same. Deadlines that have passed, and a policy that has changed, are acted
/// on when the shards first run.
pub struct Recovery {
    broker: Arc<Broker>,
    shards: Vec<Shard>,
    /// The groups that a persistent session is a member of. Only those live on.
    groups: HashMap<QueueId, QueueHandle>,
    /// Groups, and sessions that were not persistent.
    other_queues: Vec<RecoveredQueue>,
    now: Time,
}

impl Recovery {
    pub fn new(broker: &Arc<Broker>, now: Time) -> Self {
        let mut shards: Vec<_> =
            (0..broker.host.workers()).map(|worker| Shard::new(Arc::clone(broker), worker)).collect();
        shards.iter_mut().for_each(|shard| shard.cx.now = now);
        Self { broker: Arc::clone(broker), shards, groups: HashMap::new(), other_queues: Vec::new(), now }
    }

    /// Queues must come in the order of their ids, and before the broker's own facts.
    pub fn add_queue(&mut self, queue: RecoveredQueue) -> Result<(), Undecodable> {
        let header = queue.facts.iter().find(|fact| *fact.key == *HEADER_KEY);
        let Some(Header::Session { client_id, credential, expiry: expiry @ 1.., left_at }) =
            header.map(|fact| decode(&fact.value)).transpose()?
        else {
            self.other_queues.push(RecoveredQueue { facts: Vec::new(), ..queue });
            return Ok(());
        };
        let shard = &mut self.shards[self.broker.worker_of(client_id)];
        // Only a log that has been repaired can hold two sessions of one client.
        if let Some(older) = shard.find(client_id) {
            shard.end_session(older);
        }
        let slot = shard.begin_session(client_id, queue.id);
        self.broker.seats.lock().sessions += 1;
        let session = &mut shard.queues[slot];
        session.credential = credential;
        session.expiry = expiry;
        session.left_at = left_at.unwrap_or(self.now);
        session.persistence = session.wanted_keeping();
        session.spill = Spill::ALWAYS;
        session.enter_log(&shard.cx);
        if left_at.is_none() {
            session.log_header(&mut shard.cx);
        }
        shard.restore_session(slot, &queue, &mut self.groups)
    }

    /// Adds a will or a retained message.
    pub fn add_state_record(&mut self, key: &[u8], value: &[u8]) -> Result<(), Undecodable> {
        if let Key::Will(client_id) = decode(key)? {
            self.shards[self.broker.worker_of(client_id)].restore_will(client_id, &decode(value)?);
            return Ok(());
        }
        let body = Body::decode(value)?;
        let origin = body.origin.ok_or(postcard::Error::DeserializeBadEncoding)?;
        let message = body.view(MessageId::NONE).to_message(Some(&self.broker.memory));
        self.broker.retained.write().set(message, origin.client_id.into(), origin.at);
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Shard> {
        for queue in &self.other_queues {
            let Some(&address) = self.groups.get(&queue.id) else {
                self.shards[0].cx.journal.end(queue.id);
                continue;
            };
            let shard = &mut self.shards[usize::from(address.worker)];
            shard.queues.groups[address.slot as usize].restore(queue, &mut shard.cx);
        }
        for shard in &mut self.shards {
            shard.begin(self.now);
            shard.post();
        }
        self.shards
    }
}

impl Shard {
    fn restore_session(
        &mut self,
        slot: u32,
        saved: &RecoveredQueue,
        groups: &mut HashMap<QueueId, QueueHandle>,
    ) -> Result<(), Undecodable> {
        self.queues[slot].restore_copies(saved, &mut self.cx);
        let mut replays = Vec::new();
        for StateRecord { key, value } in &saved.facts {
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
        session.update_charge();
        Ok(())
    }
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Undecodable> {
    Ok(postcard::from_bytes(bytes)?)
}

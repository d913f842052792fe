//! Putting a broker together again from what the store has found in the log.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::Deserialize;
use weirmq_codec::SubscriptionOptions;
use weirmq_codec::topic::Filter;

use super::{Shard, Subscriber};
use crate::broker::Broker;
use crate::connection::Will;
use crate::journal::{
    Body, HEADER_KEY, Header, RecoveredQueue, StateKey, StateRecord, StoredSubscription, StoredWill,
    Undecodable, decode_owned,
};
use crate::policy::Principal;
use crate::routing::{Cursor, Grant};
use crate::session::{DetachedWill, Source};
use crate::types::{MessageCow, MessageId, QueueHandle, QueueId, Time};

/// Makes a broker's shards, one for each worker, with all that it had when the server last stopped.
///
/// It takes one queue or state record at a time, so that no second copy of the state is ever in memory. The number
/// of workers need not be the same as before. Deadlines that have passed, and a policy that has changed, are acted
/// on when the shards first run.
pub struct Recovery {
    broker: Arc<Broker>,
    shards: Vec<Shard>,
    /// The groups that a persistent session is a member of. Only those are recovered.
    groups: HashMap<QueueId, QueueHandle>,
    /// Groups, and sessions that were not persistent.
    other_queues: Vec<RecoveredQueue>,
    /// Consecutive retained messages of one client share its id.
    last_publisher: Arc<str>,
    now: Time,
}

impl Recovery {
    pub fn new(broker: &Arc<Broker>, now: Time) -> Self {
        let new_shard = |worker| {
            let mut shard = Shard::new(Arc::clone(broker), worker);
            shard.cx.now = now;
            shard
        };
        let shards = (0..broker.partition().workers()).map(new_shard).collect();
        Self {
            broker: Arc::clone(broker),
            shards,
            groups: HashMap::new(),
            other_queues: Vec::new(),
            last_publisher: Arc::default(),
            now,
        }
    }

    /// Queues must come in the order of their ids, and before the broker's own state records.
    pub fn add_queue(&mut self, queue: RecoveredQueue) -> Result<(), Undecodable> {
        let header = queue.records.iter().find(|record| *record.key == *HEADER_KEY);
        let header = header.map(|record| decode_owned(&record.value)).transpose()?;
        let Some((Header::Session { client_id, credential, expiry: expiry @ 1.., left_at }, principal)) =
            header
        else {
            self.other_queues.push(RecoveredQueue { records: Vec::new(), ..queue });
            return Ok(());
        };
        let shard = &mut self.shards[self.broker.worker_of(client_id)];
        // Only a log that has been repaired can hold two sessions of one client.
        if let Some(older) = shard.queues.sessions.find(client_id) {
            shard.end_session(older);
        }
        let slot = shard.begin_session(queue.id, client_id);
        self.broker.connection_counts.lock().add_session();
        let Shard { queues, cx, .. } = shard;
        queues.sessions[slot].recover_header(
            principal.unwrap_or(Principal::Credential(credential)),
            expiry,
            left_at,
            cx,
        );
        queues.sessions[slot].recover_copies(&queue, cx);

        let mut replays = Vec::new();
        for StateRecord { key, value } in &queue.records {
            match decode(key)? {
                StateKey::Subscription(text) => {
                    if let Source::Group(group) =
                        recover_subscription(queues.subscriber(slot, cx), text, decode(value)?)?
                    {
                        self.groups.insert(group.id, group);
                    }
                }
                StateKey::Replay(text) => replays.push((text, Cursor::at(decode(value)?))),
                StateKey::Received(packet_id) => queues.sessions[slot].add_received(packet_id),
                StateKey::Header | StateKey::Will(_) | StateKey::Retained(_) => {}
            }
        }
        // A replay needs its subscription, whose record may have come after its own.
        let session = &mut queues.sessions[slot];
        for (filter, cursor) in replays {
            session.start_replay(filter, cursor, u64::MAX, cx);
        }
        session.schedule_timer(cx);
        session.update_charge();
        Ok(())
    }

    /// Adds a will or a retained message.
    pub fn add_state_record(&mut self, key: &[u8], value: &[u8]) -> Result<(), Undecodable> {
        if let StateKey::Will(client_id) = decode(key)? {
            self.add_will(client_id, decode_owned(value)?);
            return Ok(());
        }
        let (body, origin) = Body::decode_retained(value)?;
        if *self.last_publisher != *origin.client_id {
            self.last_publisher = origin.client_id.into();
        }
        let message = MessageCow::borrowed(body.view(MessageId::NONE));
        self.broker.retained.write().recover(&message, Arc::clone(&self.last_publisher), origin.at);
        Ok(())
    }

    fn add_will(&mut self, client_id: &str, (stored, principal): (StoredWill, Option<Principal>)) {
        let StoredWill { credential, keep_alive, delay, is_triggered, message_expiry, body } = stored;
        let will =
            Will { message: body.view(MessageId::NONE).to_message(None), message_expiry, delay, keep_alive };
        let Shard { queues, wills, cx, .. } = &mut self.shards[self.broker.worker_of(client_id)];
        if is_triggered && let Some(slot) = queues.sessions.find(client_id) {
            queues.sessions[slot].recover_will(will, cx);
        } else {
            let principal = principal.unwrap_or(Principal::Credential(credential));
            wills
                .add_orphan(DetachedWill { will, client_id: client_id.into(), principal, address: None }, cx);
        }
    }

    /// Gives the groups their messages, and deletes the queues that did not outlive the restart.
    pub fn finish(mut self) -> Vec<Shard> {
        for queue in &self.other_queues {
            if let Some(&handle) = self.groups.get(&queue.id)
                && let Shard { queues, cx, .. } = &mut self.shards[usize::from(handle.worker)]
                && let Some(group) = queues.groups.get(handle)
            {
                group.recover(queue, cx);
            } else {
                self.shards[0].cx.journal.delete_queue(queue.id);
            }
        }
        for shard in &mut self.shards {
            shard.begin(self.now);
            shard.end_turn();
        }
        self.shards
    }
}

fn recover_subscription(
    mut subscriber: Subscriber,
    text: &str,
    stored: StoredSubscription,
) -> Result<Source, Undecodable> {
    let (Ok(filter), Some(options)) = (Filter::parse(text), SubscriptionOptions::from_byte(stored.options))
    else {
        return Err(postcard::Error::DeserializeBadEncoding.into());
    };
    Ok(subscriber.recover(text, filter, Grant { options, id: stored.id }, stored.group))
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Undecodable> {
    Ok(postcard::from_bytes(bytes)?)
}

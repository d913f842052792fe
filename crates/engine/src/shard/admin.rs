//! What an operator can do to a broker while it runs.
//!
//! A method that returns whether it is done does a bounded part of the work, and is called until it is.

use std::sync::Arc;
use std::task::Poll;

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{Properties, QoS, ReasonCode};

use super::Shard;
use super::capacity::{Patience, PublishBlocked};
use super::router::Sender;
use crate::journal::Waiter;
use crate::queue::Queue;
use crate::routing::retained::{Cursor, Step};
use crate::types::message::{Envelope, MessageRef};
use crate::{BrokerState, DenyReason, DisconnectReason, QueueId, Refusal, Time, TopicSearch};

/// A session or a shared group, by what clients call it.
#[derive(Clone, Copy)]
pub enum QueueName<'a> {
    Client(&'a str),
    /// With its `$share/GROUP/`.
    Group(&'a str),
}

/// A message from an operator.
pub struct Publication<'a> {
    /// A valid topic name.
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub qos: QoS,
    pub retain: bool,
    /// In seconds.
    pub expiry: Option<u32>,
    /// Those that are forwarded unchanged.
    pub properties: Properties<'a>,
}

impl Shard {
    /// Calls `call` once all that has been logged so far is durable.
    pub fn after_sync(&mut self, call: impl FnOnce() + Send + 'static) {
        self.cx.journal.wait(Waiter::Call(Box::new(call)));
    }

    /// Ends a client's connection. Says whether it had one, unless it has no session either.
    pub fn kick(&mut self, client_id: &str, now: Time) -> Option<bool> {
        self.begin(now);
        self.find(client_id)?;
        Some(self.link_of(client_id).map(|link| self.evict(link, DisconnectReason::Kicked)).is_some())
    }

    /// Ends a client's connection and its session. Says whether there was one.
    pub fn delete_session(&mut self, client_id: &str, now: Time) -> bool {
        let was_there = self.kick(client_id, now).is_some();
        if let Some(slot) = self.find(client_id) {
            self.end_session(slot);
        }
        was_there
    }

    /// Drops what waits in a queue, if it is on this shard, and says how many messages that is.
    /// They are gone from the log once [`Self::is_purging`] is false.
    pub fn purge(&mut self, queue: QueueName, now: Time) -> Option<u64> {
        self.begin(now);
        Some(match queue {
            QueueName::Client(client_id) => {
                let slot = self.find(client_id)?;
                self.queues[slot].purge(&mut self.cx)
            }
            QueueName::Group(filter) => {
                let slot = self.find_group(filter)?;
                self.queues.groups[slot].purge(&mut self.cx)
            }
        })
    }

    pub fn is_purging(&self, queue: QueueName) -> bool {
        let queue = match queue {
            QueueName::Client(client_id) => self.find(client_id).and_then(|slot| self.queues[slot].queue()),
            QueueName::Group(filter) => self.find_group(filter).map(|slot| self.queues.groups[slot].queue()),
        };
        queue.is_some_and(Queue::is_purging)
    }

    /// Takes this shard's members out of a group, from the slot `next` on, counting them. Those that
    /// are connected are disconnected, as MQTT has no other way to tell them.
    pub fn disband(&mut self, filter: &str, next: &mut usize, count: &mut u64, now: Time) -> bool {
        self.begin(now);
        while self.cx.has_fuel() && *next < self.queues.sessions.capacity() {
            let slot = std::mem::replace(next, *next + 1);
            self.cx.spend(128);
            if self
                .queues
                .sessions
                .get(slot)
                .is_some_and(|session| session.subscriptions.contains_key(filter))
            {
                *count += 1;
                self.unsubscribe(slot as u32, filter);
                if self.queues[slot as u32].link.is_some() {
                    self.close(slot as u32, DisconnectReason::Kicked);
                }
            }
        }
        *next >= self.queues.sessions.capacity()
    }

    /// Deletes the retained messages that match, from the cursor on, counting them. Subscribers are not told.
    pub fn delete_retained(
        &mut self,
        filter: Filter,
        (cursor, count): &mut (Cursor, u64),
        now: Time,
    ) -> bool {
        self.begin(now);
        let mut is_done = false;
        while self.cx.has_fuel() && !is_done {
            *count += u64::from(self.delete_retained_at(|retained| match retained.step(filter, cursor) {
                Step::Match(found) => Some(found.message.view().topic.into()),
                step => {
                    is_done = matches!(step, Step::End);
                    None
                }
            }));
        }
        is_done
    }

    /// Publishes within the plan's limits, and says how many sessions and groups get a copy. While it is
    /// pending, it must be called again with the same `search`.
    pub fn publish(
        &mut self,
        publication: &Publication,
        search: &mut TopicSearch,
        now: Time,
    ) -> Poll<Result<usize, Refusal>> {
        self.begin(now);
        let Publication { topic, payload, qos, retain, expiry, properties } = *publication;
        let expires = expiry.map_or(Time::NEVER, |seconds| now.plus_seconds(seconds));
        let envelope = Envelope { expires, ..Envelope::new(qos, retain) };
        let message = MessageRef { envelope, topic: topic.as_bytes(), properties, payload };
        self.check_publication(&message)?;
        let broker = Arc::clone(&self.cx.broker);
        let routes = broker.routes.read();
        if !self.find_recipients(message.topic, QueueId::NONE, &routes, search) {
            return Poll::Pending;
        }
        self.jump_line()?;
        self.check_new_message(&message)?;
        let sender = Sender {
            client_id: Arc::default(),
            origin: "from an operator, ",
            exchange: None,
            patience: Patience::None,
        };
        self.distribute(message, sender).map_err(refusal_for)?;
        self.cx.traffic.bytes_in += message.size() as u64;
        Poll::Ready(Ok(self.matcher.recipients.len()))
    }

    /// Why the broker would refuse a small message like this, whoever it came from. Nothing is changed.
    /// It is called like [`Self::publish`].
    pub fn try_publishing(
        &mut self,
        topic: &str,
        qos: QoS,
        retain: bool,
        search: &mut TopicSearch,
        now: Time,
    ) -> Poll<Result<(), Refusal>> {
        self.begin(now);
        let message = MessageRef {
            envelope: Envelope::new(qos, retain),
            topic: topic.as_bytes(),
            properties: Properties::NONE,
            payload: b"x",
        };
        self.check_publication(&message)?;
        let broker = Arc::clone(&self.cx.broker);
        let routes = broker.routes.read();
        let is_known = search.0.is_none() && self.matcher.turn_to(&routes, message.topic, QueueId::NONE, now);
        if !is_known && !self.search(message.topic, QueueId::NONE, &routes, search) {
            return Poll::Pending;
        }
        // The matcher must not take a later publish on this topic for one that it has seen.
        self.matcher.forget();
        self.check_new_message(&message)?;
        self.check_queue_shares(&message, Patience::None).map_err(refusal_for)?;
        self.check_storage(&message, Patience::None).map_err(refusal_for)?;
        Poll::Ready(self.check_places(&message, Patience::None, false).map(drop).map_err(refusal_for))
    }

    fn check_publication(&self, message: &MessageRef) -> Result<(), Refusal> {
        match self.cx.broker.policy.read().state {
            BrokerState::Open => {}
            BrokerState::Suspended => return Err(DenyReason::Suspended.into()),
            BrokerState::Deleted => return Err(DenyReason::Deleted.into()),
        }
        if topic::is_reserved(message.topic) {
            return Err(Refusal::reserved_topic());
        }
        self.check_size(message.size())?;
        self.check_features(&message.envelope)?;
        if self.cx.broker.host.journal.is_overloaded() {
            return Err(Refusal::new(
                ReasonCode::SERVER_BUSY,
                "the disk is too far behind; try again shortly",
            ));
        }
        Ok(())
    }

    fn find_group(&self, filter: &str) -> Option<usize> {
        let address = self.cx.broker.routes.read().group(filter)?.address;
        (address.worker == self.cx.worker).then_some(address.slot as usize)
    }
}

fn refusal_for(hindrance: PublishBlocked) -> Refusal {
    hindrance.refusal().expect("an operator's message never waits").1
}

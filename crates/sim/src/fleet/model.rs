//! The reference model: what the server must deliver, judged only by what clients have seen.

use std::collections::{BTreeMap, BTreeSet};

/// A topic that a session or a shared group subscribes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    pub subscriber: Subscriber,
    pub topic: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subscriber {
    Device(usize),
    Group,
}

#[derive(Default)]
pub struct Model {
    messages: Vec<Message>,
    /// Subscriptions that have been acknowledged and not changed since, with their serial numbers.
    subscriptions: BTreeMap<Subscription, u64>,
    last_serial: u64,
    /// Acknowledged messages that have yet to arrive.
    undelivered: BTreeSet<(Subscriber, usize)>,
    /// The latest message that each device has had from each publisher.
    latest: BTreeMap<(usize, usize), usize>,
    /// For each device's retained topic, the values that it may have: the last that was acknowledged,
    /// and all that were sent since. `None` is no message.
    retained: BTreeMap<usize, Vec<(usize, Option<usize>)>>,
}

struct Message {
    publisher: usize,
    /// The subscriptions that it matched when it was first sent.
    subscriptions: Vec<(Subscription, u64)>,
    arrivals: BTreeSet<Subscriber>,
}

impl Model {
    pub fn confirm(&mut self, subscription: Subscription) {
        self.last_serial += 1;
        self.subscriptions.entry(subscription).or_insert(self.last_serial);
    }

    pub fn unsubscribe(&mut self, subscription: Subscription) {
        self.subscriptions.remove(&subscription);
    }

    pub fn end_session(&mut self, device: usize) {
        self.subscriptions.retain(|subscription, _| subscription.subscriber != Subscriber::Device(device));
        self.undelivered.retain(|(subscriber, _)| *subscriber != Subscriber::Device(device));
    }

    /// Returns the message's number. Unless it `is_guaranteed`, it may be dropped or overtake others.
    pub fn publish(&mut self, publisher: usize, topic: &str, is_guaranteed: bool) -> usize {
        let matching = self
            .subscriptions
            .iter()
            .filter(|(subscription, _)| is_guaranteed && subscription.topic == topic);
        let subscriptions = matching.map(|(&subscription, &serial)| (subscription, serial)).collect();
        self.messages.push(Message { publisher, subscriptions, arrivals: BTreeSet::new() });
        self.messages.len() - 1
    }

    pub fn retain(&mut self, publisher: usize, number: usize, is_deletion: bool) {
        let values = self.retained.entry(publisher).or_insert_with(|| vec![(0, None)]);
        values.push((number, (!is_deletion).then_some(number)));
    }

    /// The server has acknowledged a publish. Unless it is `in_order`, an earlier message may have
    /// taken effect after it.
    pub fn acknowledge(&mut self, number: usize, in_order: bool) {
        let message = &self.messages[number];
        for (subscription, serial) in &message.subscriptions {
            if self.subscriptions.get(subscription) == Some(serial)
                && !message.arrivals.contains(&subscription.subscriber)
            {
                self.undelivered.insert((subscription.subscriber, number));
            }
        }
        if in_order
            && let Some(values) = self.retained.get_mut(&message.publisher)
            && let Some(index) = values.iter().rposition(|(sent, _)| *sent == number)
        {
            values.drain(..index);
        }
    }

    /// A message has been handed to a device's application.
    pub fn arrive(&mut self, subscriber: Subscriber, number: usize, qos: u8, checks_order: bool) {
        let message = &mut self.messages[number];
        self.undelivered.remove(&(subscriber, number));
        if !message.arrivals.insert(subscriber) {
            assert!(qos < 2, "QoS 2 message {number} came to {subscriber:?} twice");
            return;
        }
        let is_unchanged = |(subscription, serial): &(Subscription, u64)| {
            subscription.subscriber == subscriber && self.subscriptions.get(subscription) == Some(serial)
        };
        if let Subscriber::Device(device) = subscriber
            && checks_order
            && message.subscriptions.iter().any(is_unchanged)
        {
            let before = self.latest.insert((device, message.publisher), number);
            assert!(before < Some(number), "message {number} came to {subscriber:?} after {before:?}");
        }
    }

    pub fn check_retained(&self, found: &BTreeMap<usize, usize>) {
        for (publisher, values) in &self.retained {
            let value = found.get(publisher).copied();
            let is_allowed = values.iter().any(|(_, allowed)| *allowed == value);
            assert!(
                is_allowed,
                "acknowledged and lost: device {publisher} retains {value:?}, not {values:?}"
            );
        }
    }

    pub fn check_all_delivered(&self) {
        assert!(self.undelivered.is_empty(), "acknowledged and lost: {:?}", self.undelivered);
    }

    pub fn arrivals(&self) -> usize {
        self.messages.iter().map(|message| message.arrivals.len()).sum()
    }
}

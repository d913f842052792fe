//! The reference model: what the server has promised, going only by what clients have seen.

use std::collections::{BTreeMap, BTreeSet};

/// A topic that a session or a shared group subscribes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub holder: Holder,
    pub topic: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Device(usize),
    Group,
}

#[derive(Default)]
pub struct Model {
    messages: Vec<Message>,
    /// Subscriptions that have been acknowledged and not touched since, with their serial numbers.
    claims: BTreeMap<Claim, u64>,
    last_serial: u64,
    /// Acknowledged messages that have yet to arrive.
    owed: BTreeSet<(Holder, usize)>,
    /// The latest message that each device has had from each publisher.
    latest: BTreeMap<(usize, usize), usize>,
    /// For each device's retained topic, the values that it may have: the last that was acknowledged,
    /// and all that were sent since. `None` is no message.
    retained: BTreeMap<usize, Vec<(usize, Option<usize>)>>,
}

struct Message {
    publisher: usize,
    /// The claims that it matched when it was first sent.
    claims: Vec<(Claim, u64)>,
    arrivals: BTreeSet<Holder>,
}

impl Model {
    pub fn confirm(&mut self, claim: Claim) {
        self.last_serial += 1;
        self.claims.entry(claim).or_insert(self.last_serial);
    }

    pub fn withdraw(&mut self, claim: Claim) {
        self.claims.remove(&claim);
    }

    pub fn end_session(&mut self, device: usize) {
        self.claims.retain(|claim, _| claim.holder != Holder::Device(device));
        self.owed.retain(|(holder, _)| *holder != Holder::Device(device));
    }

    /// Returns the message's number. One that is not `promised` may be dropped, or pass others.
    pub fn publish(&mut self, publisher: usize, topic: &str, is_promised: bool) -> usize {
        let matching = self.claims.iter().filter(|(claim, _)| is_promised && claim.topic == topic);
        let claims = matching.map(|(&claim, &serial)| (claim, serial)).collect();
        self.messages.push(Message { publisher, claims, arrivals: BTreeSet::new() });
        self.messages.len() - 1
    }

    pub fn retain(&mut self, publisher: usize, number: usize, is_deletion: bool) {
        let values = self.retained.entry(publisher).or_insert_with(|| vec![(0, None)]);
        values.push((number, (!is_deletion).then_some(number)));
    }

    /// Unless it is `in_order`, an earlier message may have taken effect after it.
    pub fn acknowledge(&mut self, number: usize, in_order: bool) {
        let message = &self.messages[number];
        for (claim, serial) in &message.claims {
            if self.claims.get(claim) == Some(serial) && !message.arrivals.contains(&claim.holder) {
                self.owed.insert((claim.holder, number));
            }
        }
        if let Some(values) = self.retained.get_mut(&message.publisher).filter(|_| in_order)
            && let Some(index) = values.iter().rposition(|(sent, _)| *sent == number)
        {
            values.drain(..index);
        }
    }

    /// A message has been handed to a device's application.
    pub fn arrive(&mut self, holder: Holder, number: usize, qos: u8, checks_order: bool) {
        let message = &mut self.messages[number];
        self.owed.remove(&(holder, number));
        if !message.arrivals.insert(holder) {
            return assert!(qos < 2, "QoS 2 message {number} came to {holder:?} twice");
        }
        let is_steady =
            |(claim, serial): &(Claim, u64)| claim.holder == holder && self.claims.get(claim) == Some(serial);
        if let Holder::Device(device) = holder
            && checks_order
            && message.claims.iter().any(is_steady)
        {
            let before = self.latest.insert((device, message.publisher), number);
            assert!(before < Some(number), "message {number} came to {holder:?} after {before:?}");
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

    pub fn check_nothing_is_owed(&self) {
        assert!(self.owed.is_empty(), "acknowledged and lost: {:?}", self.owed);
    }

    pub fn arrivals(&self) -> usize {
        self.messages.iter().map(|message| message.arrivals.len()).sum()
    }
}

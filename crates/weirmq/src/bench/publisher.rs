//! One publisher: what it has sent, and how much more it may.

use weirmq_codec::{Publish, Version};

use super::checker::PayloadHeader;
use super::scenario::Workload;

pub struct Publisher {
    pub number: u32,
    /// Its connection.
    pub token: usize,
    pub topics: Vec<String>,
    pub receive_maximum: u32,
    pub sent: u32,
    /// Exchanges that have ended, whether in success or not.
    pub answered: u32,
    pub refused: u32,
    pub delivered: u64,
}

impl Publisher {
    pub fn new(number: usize, token: usize, topics: Vec<String>) -> Self {
        Self {
            number: number as u32,
            token,
            topics,
            receive_maximum: 0,
            sent: 0,
            answered: 0,
            refused: 0,
            delivered: 0,
        }
    }

    pub fn unanswered(&self, workload: &Workload) -> u32 {
        if workload.qos.needs_ack() { self.sent.saturating_sub(self.answered) } else { 0 }
    }

    /// Deliveries that the broker has accepted and not made.
    pub fn undelivered(&self, workload: &Workload) -> u64 {
        (u64::from(self.sent.saturating_sub(self.refused)) * workload.copies()).saturating_sub(self.delivered)
    }

    /// The messages to send now. It waits for half its window to be free, and so sends in batches
    /// even to a broker that answers one packet at a time.
    pub fn room(&self, workload: &Workload) -> u32 {
        let window = if workload.qos.needs_ack() {
            workload.window.min(self.receive_maximum)
        } else {
            workload.window
        };
        let outstanding =
            self.unanswered(workload).max(self.undelivered(workload).div_ceil(workload.copies()) as u32);
        let free = window.saturating_sub(outstanding).min(u32::MAX - self.sent);
        if free * 2 >= window { free } else { 0 }
    }

    /// Appends the next message. `payload` is scratch space of the right size.
    pub fn encode_next(
        &mut self,
        workload: &Workload,
        version: Version,
        due: u64,
        payload: &mut [u8],
        out: &mut Vec<u8>,
    ) {
        payload[..PayloadHeader::BYTES]
            .copy_from_slice(&PayloadHeader { publisher: self.number, sequence: self.sent, due }.to_bytes());
        let topic = self.topics[self.sent as usize % self.topics.len()].as_bytes();
        let packet_id = (self.sent % u32::from(u16::MAX)) as u16 + 1;
        Publish { qos: workload.qos, topic, packet_id, payload, ..Publish::default() }.encode(version, out);
        self.sent += 1;
    }
}

//! What has passed through a broker since the server started.

use std::collections::BTreeMap;

use weirmq_codec::{PacketType, ReasonCode};

use super::Ledger;
use crate::types::{DisconnectReason, Time};

/// The periods of the load averages, in minutes.
pub const LOAD_MINUTES: [u8; 3] = [1, 5, 15];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Connections accepted.
    pub connections: u64,
    /// Messages taken from publishers, and from wills and operators.
    pub published: u64,
    /// PUBLISH packets sent, repeats included.
    pub publishes_out: u64,
    /// All other packets sent.
    pub answers_out: u64,
    pub packets_in: u64,
    /// MQTT bytes, without those of TCP, TLS and WebSocket.
    pub bytes_in: u64,
    pub bytes_out: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes_in + self.bytes_out
    }

    pub fn packets_out(&self) -> u64 {
        self.publishes_out + self.answers_out
    }
}

/// Each shard has its own, and they are summed when they are read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub traffic: Traffic,
    /// Its `pending` is calculated from the other figures.
    pub ledger: Ledger,
    /// Packets a minute, received and sent, as decaying averages over [`LOAD_MINUTES`].
    pub load: [[f64; 3]; 2],
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = parts.fold(Self::default(), |Self { traffic: a, ledger, load }, part| {
            let b = part.traffic;
            let traffic = Traffic {
                connections: a.connections + b.connections,
                published: a.published + b.published,
                publishes_out: a.publishes_out + b.publishes_out,
                answers_out: a.answers_out + b.answers_out,
                packets_in: a.packets_in + b.packets_in,
                bytes_in: a.bytes_in + b.bytes_in,
                bytes_out: a.bytes_out + b.bytes_out,
            };
            let load = [0, 1].map(|way| [0, 1, 2].map(|period| load[way][period] + part.load[way][period]));
            Self { traffic, ledger: [ledger, part.ledger].into_iter().sum(), load }
        });
        let ledger = &mut sum.ledger;
        ledger.pending = ledger.routed.saturating_sub(ledger.delivered + ledger.drops.total());
        sum
    }
}

/// The totals that one shard last published for other threads to read.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShardReport {
    totals: Totals,
    /// The load averages are as of this time, and include this many packets received and sent.
    averaged_at: u64,
    averaged: [u64; 2],
}

impl ShardReport {
    #[inline]
    pub fn update(&mut self, traffic: &Traffic, ledger: &Ledger, now: Time) {
        // So all that is not yet in the averages happened within a second of `averaged_at`.
        if now.0 >= self.averaged_at + 1000 {
            self.average(now);
        }
        self.totals.traffic = *traffic;
        self.totals.ledger = *ledger;
    }

    pub fn read(mut self, now: Time) -> Totals {
        self.average(now);
        self.totals
    }

    pub fn read_counts(&self) -> Totals {
        self.totals
    }

    fn average(&mut self, now: Time) {
        let counts = [self.totals.traffic.packets_in, self.totals.traffic.packets_out()];
        let minutes_since = now.0.saturating_sub(self.averaged_at) as f64 / 60_000.0;
        for (way, loads) in self.totals.load.iter_mut().enumerate() {
            for (load, minutes) in loads.iter_mut().zip(LOAD_MINUTES.map(f64::from)) {
                *load = (*load + counts[way].saturating_sub(self.averaged[way]) as f64 / minutes)
                    * (-minutes_since / minutes).exp();
            }
        }
        self.averaged_at = now.0;
        self.averaged = counts;
    }
}

/// Why connections and publishes were refused, and connections ended. Each map has a small, fixed set of keys.
#[derive(Clone, Debug, Default)]
pub struct ReasonCounts {
    /// By MQTT 5.0 reason code.
    pub refused_connections: BTreeMap<u8, u64>,
    /// By MQTT 5.0 reason code.
    pub refused_publishes: BTreeMap<u8, u64>,
    /// By [`DisconnectReason::name`].
    pub closed_connections: BTreeMap<&'static str, u64>,
}

impl ReasonCounts {
    /// With a count of 0 for every key.
    pub fn zeroed() -> Self {
        let codes = |packet| ReasonCode::failures_in(packet).map(|code| (code.0, 0)).collect();
        Self {
            refused_connections: codes(PacketType::ConnAck),
            refused_publishes: codes(PacketType::PubAck),
            closed_connections: DisconnectReason::NAMES.into_iter().map(|name| (name, 0)).collect(),
        }
    }

    pub fn add(&mut self, more: &Self) {
        add_counts(&mut self.refused_connections, &more.refused_connections);
        add_counts(&mut self.refused_publishes, &more.refused_publishes);
        add_counts(&mut self.closed_connections, &more.closed_connections);
    }
}

fn add_counts<K: Copy + Ord>(sums: &mut BTreeMap<K, u64>, more: &BTreeMap<K, u64>) {
    for (&key, count) in more {
        *sums.entry(key).or_default() += count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_averages_settle_at_the_rate_a_minute_and_fade_without_traffic() {
        let (mut report, mut traffic) = (ShardReport::default(), Traffic::default());
        for tenth in 0..72_000 {
            traffic.packets_in += 1;
            report.update(&traffic, &Ledger::default(), Time(tenth * 100));
        }
        let [received, sent] = report.read(Time(7_200_000)).load;
        assert!(
            received.iter().all(|load| (590.0..610.0).contains(load)) && sent == [0.0; 3],
            "{received:?}"
        );
        let faded = report.read(Time(7_500_000)).load[0].map(|load| (load / 10.0).round() * 10.0);
        assert_eq!(faded, [0.0, 220.0, 430.0]);
    }
}

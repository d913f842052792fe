//! Who connects, and what they send.

use clap::ValueEnum;
use serde::Serialize;
use weirmq_codec::{QoS, Version};

use super::BenchArgs;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// 50 publishers, each with its own subscriber, at QoS 0
    PairsQ0,
    /// The same at QoS 1
    PairsQ1,
    /// The same at QoS 2
    PairsQ2,
    /// pairs-q1 with sessions that outlive their connections
    DurableQ1,
    /// One publisher to 1,000 subscribers, at QoS 0
    Fanout,
    /// 500 publishers to a shared group of 8, at QoS 1
    FaninShared,
    /// 50 pairs going through 100,000 topics, beside 100,000 filters that match none
    Wildcards,
    /// pairs-q1 beside 10 clients that subscribe and unsubscribe as fast as they are answered
    Churn,
    /// 10 pairs with payloads of 64 KiB, at QoS 0
    Large,
    /// 5,000 publishers with one message in flight each, to one subscriber, at QoS 1
    Fleet,
    /// 10 pairs at QoS 1, sending 10,000 messages a second in all
    Latency,
    /// 10,000 subscribers and no traffic
    Idle,
    /// 15,000 devices with persistent sessions lose their connections, and all come back at once
    Reconnect,
    /// Open MQTT Benchmark Suite, on MQTT 3.1.1: 5 publishers at 50 messages a second each, to 1,000 subscribers
    SuiteFanout,
    /// From the same: 1,000 pairs at one message a second each
    SuitePairs,
    /// From the same: 1,000 publishers at one message a second each, to a shared group of 5
    SuiteFanin,
}

impl Scenario {
    /// The suite sends 16 bytes at QoS 1 on MQTT 3.1.1.
    fn is_from_suite(self) -> bool {
        matches!(self, Self::SuiteFanout | Self::SuitePairs | Self::SuiteFanin)
    }

    pub fn default_version(self) -> Version {
        if self.is_from_suite() { Version::V3_1_1 } else { Version::V5 }
    }

    fn default_payload(self) -> usize {
        match self {
            Self::Large => 64 << 10,
            _ if self.is_from_suite() => 16,
            _ => 64,
        }
    }

    fn default_rate(self, publishers: usize) -> Option<usize> {
        match self {
            Self::Latency => Some(10_000),
            Self::SuiteFanout => Some(50 * publishers),
            Self::SuitePairs | Self::SuiteFanin => Some(publishers),
            _ => None,
        }
    }
}

/// Which subscribers should get a publisher's message.
#[derive(Clone, Copy, PartialEq)]
pub enum Topology {
    Pairs,
    Broadcast,
    SharedGroup,
}

pub struct Workload {
    pub scenario: Scenario,
    pub topology: Topology,
    pub publishers: usize,
    pub subscribers: usize,
    pub qos: QoS,
    pub payload: usize,
    pub window: u32,
    pub rate: Option<usize>,
    /// Starts every topic and client id, so that a run disturbs nobody else on the broker.
    pub tag: String,
}

/// A client that a run connects.
pub enum ClientSpec {
    Publisher {
        topics: Vec<String>,
    },
    /// One without a number has only decoy filters, and should get nothing.
    Subscriber {
        number: Option<usize>,
        filters: Vec<String>,
    },
    /// Subscribes and unsubscribes over and over.
    Churner,
}

const TOPICS_PER_PAIR: usize = 2000;
const DECOY_FILTERS: usize = 100_000;
const CHURNERS: usize = 10;

impl Workload {
    pub fn new(args: &BenchArgs) -> Self {
        use QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
        use Topology::{Broadcast, Pairs, SharedGroup};
        let (topology, publishers, subscribers, qos, window) = match args.scenario {
            Scenario::PairsQ0 | Scenario::Wildcards => (Pairs, 50, 50, AtMostOnce, 128),
            Scenario::PairsQ1 | Scenario::DurableQ1 | Scenario::Churn => (Pairs, 50, 50, AtLeastOnce, 128),
            Scenario::PairsQ2 => (Pairs, 50, 50, ExactlyOnce, 128),
            Scenario::Fanout => (Broadcast, 1, 1000, AtMostOnce, 128),
            Scenario::FaninShared => (SharedGroup, 500, 8, AtLeastOnce, 16),
            Scenario::Large => (Pairs, 10, 10, AtMostOnce, 4),
            Scenario::Fleet => (Broadcast, 5000, 1, AtLeastOnce, 1),
            Scenario::Latency => (Pairs, 10, 10, AtLeastOnce, 128),
            Scenario::Idle => (Pairs, 0, 10_000, AtLeastOnce, 1),
            Scenario::Reconnect => (Pairs, 0, 15_000, AtLeastOnce, 1),
            Scenario::SuiteFanout => (Broadcast, 5, 1000, AtLeastOnce, 128),
            Scenario::SuitePairs => (Pairs, 1000, 1000, AtLeastOnce, 128),
            Scenario::SuiteFanin => (SharedGroup, 1000, 5, AtLeastOnce, 128),
        };
        let pairs = args.publishers.or(args.subscribers).filter(|_| topology == Pairs);
        let publishers = if publishers == 0 { 0 } else { pairs.or(args.publishers).unwrap_or(publishers) };
        Self {
            scenario: args.scenario,
            topology,
            publishers,
            subscribers: pairs.or(args.subscribers).unwrap_or(subscribers),
            qos: args.qos.unwrap_or(qos),
            payload: args.payload.unwrap_or(args.scenario.default_payload()),
            window: args.window.unwrap_or(window) as u32,
            rate: args.rate.or(args.scenario.default_rate(publishers)),
            tag: format!("bench{:06x}", fastrand::u32(..1 << 24)),
        }
    }

    /// How many times each message should arrive.
    pub fn copies(&self) -> u64 {
        if self.topology == Topology::Broadcast { self.subscribers as u64 } else { 1 }
    }

    pub fn has_persistent_sessions(&self) -> bool {
        self.scenario == Scenario::DurableQ1
    }

    pub fn clients(&self) -> Vec<ClientSpec> {
        let decoys: Vec<_> = (0..if self.scenario == Scenario::Wildcards { DECOY_FILTERS } else { 0 })
            .map(|n| self.decoy(n))
            .collect();
        let decoys = decoys
            .chunks(100)
            .map(|filters| ClientSpec::Subscriber { number: None, filters: filters.into() });
        let subscribers = (0..self.subscribers)
            .map(|number| ClientSpec::Subscriber { number: Some(number), filters: self.filters(number) });
        let publishers =
            (0..self.publishers).map(|publisher| ClientSpec::Publisher { topics: self.topics(publisher) });
        let churners =
            (0..if self.scenario == Scenario::Churn { CHURNERS } else { 0 }).map(|_| ClientSpec::Churner);
        decoys.chain(subscribers).chain(publishers).chain(churners).collect()
    }

    fn topics(&self, publisher: usize) -> Vec<String> {
        let tag = &self.tag;
        match self.scenario {
            Scenario::Wildcards => (0..TOPICS_PER_PAIR)
                .map(|n| format!("{tag}/{publisher}/{}/{}/data", n % 50, n / 50))
                .collect(),
            _ => vec![format!("{tag}/{publisher}/data")],
        }
    }

    pub fn filters(&self, number: usize) -> Vec<String> {
        match self.scenario {
            Scenario::SuiteFanout => {
                (0..self.publishers).flat_map(|publisher| self.topics(publisher)).collect()
            }
            _ => vec![self.filter(number)],
        }
    }

    fn filter(&self, number: usize) -> String {
        let tag = &self.tag;
        match self.topology {
            Topology::Pairs if self.scenario == Scenario::Wildcards => format!("{tag}/{number}/+/+/data"),
            Topology::Pairs => format!("{tag}/{number}/data"),
            Topology::Broadcast => format!("{tag}/+/data"),
            Topology::SharedGroup => format!("$share/{tag}/{tag}/+/data"),
        }
    }

    /// A filter that follows the traffic's topics for most of their levels, but matches none of them.
    pub fn decoy(&self, number: usize) -> String {
        let tag = &self.tag;
        let rest = number % DECOY_FILTERS / 4;
        let site = rest % 50;
        let line = rest / 50 % 50;
        let device = rest / 2500;
        match number % 4 {
            0 => format!("{tag}/{site}/{line}/{device}/fault/#"),
            1 => format!("{tag}/+/{line}/{device}/order{site}"),
            2 => format!("{tag}/{site}/+/{device}/setting{line}/#"),
            _ => format!("{tag}/{site}/{line}/+/status{device}"),
        }
    }
}

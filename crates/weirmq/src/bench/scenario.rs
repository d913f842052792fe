//! Who connects, and what they send.

use clap::ValueEnum;
use serde::Serialize;
use weirmq_codec::QoS;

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
}

/// Which subscribers should get a publisher's message.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    ItsPartner,
    Everyone,
    AnyOne,
}

pub struct Workload {
    pub scenario: Scenario,
    pub audience: Audience,
    pub publishers: usize,
    pub subscribers: usize,
    pub qos: QoS,
    pub payload: usize,
    pub window: u32,
    pub rate: Option<usize>,
    /// Starts every topic and client id, so that a run disturbs nobody else on the broker.
    pub tag: String,
}

pub enum Member {
    Publisher {
        topics: Vec<String>,
    },
    /// One without a seat should get nothing.
    Subscriber {
        seat: Option<usize>,
        filters: Vec<String>,
    },
    Churner,
}

const TOPICS_PER_PAIR: usize = 2000;
const DECOY_FILTERS: usize = 100_000;
const CHURNERS: usize = 10;

impl Workload {
    pub fn new(args: &BenchArgs) -> Self {
        use Audience::{AnyOne, Everyone, ItsPartner};
        use QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
        let (audience, publishers, subscribers, qos, window) = match args.scenario {
            Scenario::PairsQ0 | Scenario::Wildcards => (ItsPartner, 50, 50, AtMostOnce, 128),
            Scenario::PairsQ1 | Scenario::DurableQ1 | Scenario::Churn => {
                (ItsPartner, 50, 50, AtLeastOnce, 128)
            }
            Scenario::PairsQ2 => (ItsPartner, 50, 50, ExactlyOnce, 128),
            Scenario::Fanout => (Everyone, 1, 1000, AtMostOnce, 128),
            Scenario::FaninShared => (AnyOne, 500, 8, AtLeastOnce, 16),
            Scenario::Large => (ItsPartner, 10, 10, AtMostOnce, 4),
            Scenario::Fleet => (Everyone, 5000, 1, AtLeastOnce, 1),
            Scenario::Latency => (ItsPartner, 10, 10, AtLeastOnce, 128),
            Scenario::Idle => (ItsPartner, 0, 10_000, AtLeastOnce, 1),
        };
        let pairs = args.publishers.or(args.subscribers).filter(|_| audience == ItsPartner);
        Self {
            scenario: args.scenario,
            audience,
            publishers: if publishers == 0 { 0 } else { pairs.or(args.publishers).unwrap_or(publishers) },
            subscribers: pairs.or(args.subscribers).unwrap_or(subscribers),
            qos: args.qos.unwrap_or(qos),
            payload: args.payload.unwrap_or(if args.scenario == Scenario::Large { 64 << 10 } else { 64 }),
            window: args.window.unwrap_or(window) as u32,
            rate: args.rate.or((args.scenario == Scenario::Latency).then_some(10_000)),
            tag: format!("bench{:06x}", fastrand::u32(..1 << 24)),
        }
    }

    /// How many times each message should arrive.
    pub fn copies(&self) -> u64 {
        if self.audience == Audience::Everyone { self.subscribers as u64 } else { 1 }
    }

    pub fn has_lasting_sessions(&self) -> bool {
        self.scenario == Scenario::DurableQ1
    }

    pub fn roster(&self) -> Vec<Member> {
        let decoys: Vec<_> = (0..if self.scenario == Scenario::Wildcards { DECOY_FILTERS } else { 0 })
            .map(|n| self.decoy(n))
            .collect();
        let decoys =
            decoys.chunks(100).map(|filters| Member::Subscriber { seat: None, filters: filters.into() });
        let subscribers = (0..self.subscribers)
            .map(|seat| Member::Subscriber { seat: Some(seat), filters: vec![self.filter(seat)] });
        let publishers =
            (0..self.publishers).map(|publisher| Member::Publisher { topics: self.topics(publisher) });
        let churners =
            (0..if self.scenario == Scenario::Churn { CHURNERS } else { 0 }).map(|_| Member::Churner);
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

    fn filter(&self, seat: usize) -> String {
        let tag = &self.tag;
        match self.audience {
            Audience::ItsPartner if self.scenario == Scenario::Wildcards => format!("{tag}/{seat}/+/+/data"),
            Audience::ItsPartner => format!("{tag}/{seat}/data"),
            Audience::Everyone => format!("{tag}/+/data"),
            Audience::AnyOne => format!("$share/{tag}/{tag}/+/data"),
        }
    }

    /// A filter that follows the traffic's topics for most of their levels, and then parts from them.
    pub fn decoy(&self, number: usize) -> String {
        let (tag, rest) = (&self.tag, number % DECOY_FILTERS / 4);
        let (site, line, device) = (rest % 50, rest / 50 % 50, rest / 2500);
        match number % 4 {
            0 => format!("{tag}/{site}/{line}/{device}/fault/#"),
            1 => format!("{tag}/+/{line}/{device}/order{site}"),
            2 => format!("{tag}/{site}/+/{device}/setting{line}/#"),
            _ => format!("{tag}/{site}/{line}/+/status{device}"),
        }
    }
}

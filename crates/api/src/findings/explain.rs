//! Who would get a message on a topic, and who would not and why. The engine makes the forecast for each recipient.

use std::collections::BTreeMap;

use serde::Serialize;
use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;
use weirmq_engine::{ClientRef, DropReason, Forecast, GroupRef, HistoryEvent, TrialMessage, WaitReason};

use super::near_miss::difference;

/// A message that is not going to be published.
#[derive(Clone)]
pub struct ExplainQuery {
    pub topic: String,
    pub qos: QoS,
    pub retain: bool,
    pub payload_bytes: Option<usize>,
    /// The client id that would publish it, for No Local.
    pub publisher: Option<String>,
}

/// What would become of the message for one client or shared group.
#[derive(Serialize, utoipa::ToSchema)]
#[schema(as = Prospect)]
pub struct ExplainOutcome {
    /// A client id, or a group's whole filter.
    pub name: String,
    pub is_group: bool,
    pub gets: bool,
    /// The QoS at which it would get it. For a group, that of its best member.
    qos: Option<u8>,
    /// `sent`, `queued` or `replaces_oldest`; or else `publish_refused`, `queue_full`, `offline`, `slow_consumer`,
    /// `too_large`, `no_local`, `not_authorized`, `near_miss` or `subscription_refused`.
    outcome: &'static str,
    /// The subscription that decides.
    filter: String,
    message: String,
}

/// What a scan of the clients, and then of the groups, has found besides each outcome.
#[derive(Default)]
pub struct Survey {
    /// The members of the groups that match, or nearly, by filter.
    groups: BTreeMap<String, Members>,
    /// The largest mean size of the messages that wait for a recipient, with their topics.
    pub waiting_message_size: usize,
}

#[derive(Default)]
struct Members {
    difference: Option<&'static str>,
    all: usize,
    /// This and the counts below are of the members that would not drop the message.
    best_qos: Option<QoS>,
    connected: usize,
    with_room: usize,
    /// The members whose Maximum Packet Size it is over. A group gives them their turn all the same.
    too_small: usize,
}

/// An outcome's name and its sentence.
type Verdict = (&'static str, String);

impl ExplainQuery {
    /// `None` for a client that has nothing to do with the topic. Its memberships are added to `survey`.
    pub fn for_client(&self, client: ClientRef, survey: &mut Survey) -> Option<ExplainOutcome> {
        let is_own = self.publisher.as_deref() == Some(client.client_id);
        // Of its own subscriptions: the match with the highest QoS, a match that No Local rules out, a near miss.
        let mut best: Option<(&str, QoS)> = None;
        let mut hidden = None;
        let mut near = None;
        for (text, options) in client.subscriptions() {
            let filter = Filter::parse(text).ok()?;
            let matches = filter.matches(self.topic.as_bytes());
            let difference = difference(filter, &self.topic);
            if filter.is_shared() && (matches || difference.is_some()) {
                let members = survey.groups.entry(text.into()).or_default();
                members.difference = difference;
                members.add(client, self.at(options.qos));
            } else if matches && options.no_local && is_own {
                hidden = Some(text);
            } else if matches && best.is_none_or(|(_, qos)| qos < options.qos) {
                best = Some((text, options.qos));
            } else if let Some(difference) = difference {
                near = Some((text, difference));
            }
        }
        let outcome = |filter: &str, verdict| ExplainOutcome::new(client.client_id, false, filter, verdict);
        if let Some((filter, granted)) = best {
            let mut message = self.at(granted);
            if client.queued_qos0().is_some_and(|kind| kind.includes(self.retain)) {
                message.qos = QoS::AtLeastOnce;
            }
            let forecast = client.forecast(message);
            if message.qos.needs_ack() {
                survey.waiting_message_size = survey.waiting_message_size.max(client.mean_message_size());
            }
            let wait = |reason| describe_client_wait(reason, client.queued());
            let verdict = judge(forecast, "It is connected, and has room.", wait);
            // A connector has the highest QoS that it needs.
            let qos =
                if client.queued_qos0().is_some() && granted.needs_ack() { self.qos } else { message.qos };
            return Some(self.with_qos(outcome(filter, verdict), forecast, qos));
        }
        if let Some(filter) = hidden {
            return Some(outcome(filter, describe_drop(DropReason::NoLocal)));
        }
        if let Some((filter, difference)) = near {
            return Some(outcome(filter, describe_near_miss(difference)));
        }
        client.records().iter().rev().find_map(|record| match &record.event {
            HistoryEvent::SubscriptionRefused(refused)
                if Filter::parse(&refused.topic)
                    .is_ok_and(|filter| filter.matches(self.topic.as_bytes()))
                    && client.subscriptions().all(|(text, _)| *text != *refused.topic) =>
            {
                let message = format!("Its subscription was refused: {}.", refused.refusal);
                Some(outcome(&refused.topic, ("subscription_refused", message)))
            }
            _ => None,
        })
    }

    /// `None` for a group that has nothing to do with the topic. All clients must have been scanned.
    pub fn for_group(&self, group: GroupRef, survey: &mut Survey) -> Option<ExplainOutcome> {
        let members = survey.groups.remove(&**group.filter())?;
        let outcome = |verdict| ExplainOutcome::new(group.filter(), true, group.filter(), verdict);
        if let Some(difference) = members.difference {
            return Some(outcome(describe_near_miss(difference)));
        }
        let Some(best_qos) = members.best_qos else {
            return Some(outcome(match members.too_small {
                0 => ("not_authorized", "The access rules of every member deny this topic.".into()),
                _ => describe_drop(DropReason::TooLarge),
            }));
        };
        survey.waiting_message_size = survey.waiting_message_size.max(group.mean_message_size());
        let forecast = match group.forecast(self.at(self.qos)) {
            Forecast::Sent | Forecast::Queued(_) if members.connected == 0 && !self.qos.needs_ack() => {
                Forecast::Dropped(DropReason::Offline)
            }
            Forecast::Sent | Forecast::Queued(_) if members.connected == 0 => {
                Forecast::Queued(WaitReason::Offline)
            }
            // A member's own subscriptions can fill its window while the group still has credit for it.
            Forecast::Sent if members.with_room == 0 => Forecast::Queued(WaitReason::WindowFull),
            forecast => forecast,
        };
        let sent =
            format!("One member gets it. Members with room: {} of {}.", members.with_room, members.all);
        let mut verdict = judge(forecast, &sent, |reason| describe_group_wait(reason, group.queued()));
        if members.too_small > 0 {
            let count = members.too_small;
            verdict.1 += &format!(
                " It is dropped if it falls to one of the {count} whose Maximum Packet Size it is over."
            );
        }
        Some(self.with_qos(outcome(verdict), forecast, best_qos))
    }

    /// The message as a subscription with this QoS gets it.
    fn at(&self, granted: QoS) -> TrialMessage<'_> {
        TrialMessage { topic: &self.topic, qos: self.qos.min(granted), payload_bytes: self.payload_bytes }
    }

    /// If the forecast is that the message is received, marks the outcome as such, at this QoS.
    fn with_qos(&self, mut outcome: ExplainOutcome, forecast: Forecast, qos: QoS) -> ExplainOutcome {
        if matches!(forecast, Forecast::Dropped(_) | Forecast::Overflows) {
            return outcome;
        }
        if qos < self.qos {
            outcome.message += " Its subscription lowers the QoS.";
        }
        ExplainOutcome { gets: true, qos: Some(qos as u8), ..outcome }
    }
}

impl Members {
    fn add(&mut self, client: ClientRef, message: TrialMessage) {
        self.all += 1;
        if let Some(reason) = client.would_drop(message) {
            self.too_small += usize::from(reason == DropReason::TooLarge);
            return;
        }
        self.best_qos = self.best_qos.max(Some(message.qos));
        self.connected += usize::from(client.is_connected());
        self.with_room += usize::from(client.shared_wait_reason(message).is_none());
    }
}

impl ExplainOutcome {
    /// An outcome in which the message is not received.
    fn new(name: &str, is_group: bool, filter: &str, (outcome, message): Verdict) -> Self {
        Self { name: name.into(), is_group, gets: false, qos: None, outcome, filter: filter.into(), message }
    }

    /// For a publish that would be refused, and so reach nobody.
    pub fn refuse(&mut self) {
        if self.gets {
            let verdict = ("publish_refused", "It is subscribed, but the publish would be refused.".into());
            *self = Self::new(&self.name, self.is_group, &self.filter, verdict);
        }
    }
}

fn judge(forecast: Forecast, if_sent: &str, describe_wait: impl Fn(WaitReason) -> String) -> Verdict {
    match forecast {
        Forecast::Sent => ("sent", if_sent.into()),
        Forecast::Queued(reason) => ("queued", describe_wait(reason)),
        Forecast::ReplacesOldest => (
            "replaces_oldest",
            "Its queue is full, so the message is queued and the oldest one is dropped.".into(),
        ),
        Forecast::Overflows => (
            "queue_full",
            "Its queue is full and is not persistent, so it is disconnected with 0x97 and loses the queue."
                .into(),
        ),
        Forecast::Dropped(reason) => describe_drop(reason),
    }
}

fn describe_client_wait(reason: WaitReason, queued: u64) -> String {
    let cause = match reason {
        WaitReason::Offline => "It is offline",
        WaitReason::Congested => "It is not reading fast enough",
        WaitReason::WindowFull => "Its window is full",
        WaitReason::Backlog => "It is working through its queue",
    };
    describe_position(cause, queued)
}

fn describe_group_wait(reason: WaitReason, queued: u64) -> String {
    let cause = match reason {
        WaitReason::Offline => "No member that may read it is connected",
        WaitReason::Congested | WaitReason::WindowFull => "No member that may read it has room in its window",
        WaitReason::Backlog => "The group is working through its backlog",
    };
    describe_position(cause, queued)
}

fn describe_position(cause: &str, queued: u64) -> String {
    match queued {
        0 => format!("{cause}, so the message waits, as the first in the queue."),
        _ => format!("{cause}, so the message waits behind {queued}."),
    }
}

fn describe_drop(reason: DropReason) -> Verdict {
    let message = match reason {
        DropReason::Offline => "It is offline, and QoS 0 is not kept. Both publish and subscribe with QoS 1.",
        DropReason::SlowConsumer => {
            "It is not reading fast enough, and has all the QoS 0 messages that may wait."
        }
        DropReason::TooLarge => "The message is over its Maximum Packet Size.",
        DropReason::NotAuthorized => "Its access rules deny this topic.",
        DropReason::NoLocal => "It is the publisher, and has asked for No Local.",
        _ => return (reason.name(), format!("The message is dropped: {}.", reason.description())),
    };
    (reason.name(), message.into())
}

fn describe_near_miss(difference: &str) -> Verdict {
    ("near_miss", format!("Its filter differs from the topic in {difference}."))
}

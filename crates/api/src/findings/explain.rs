//! Who would get a message on a topic, and who would not and why.

use std::collections::BTreeMap;

use serde::Serialize;
use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;
use weirmq_engine::{ClientRef, HistoryEvent, Time};

use super::near_miss::difference;

/// A message that is not going to be published.
#[derive(Clone)]
pub struct ExplainQuery {
    pub topic: String,
    pub qos: QoS,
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
    /// `sent` or `queued`; or else `offline`, `no_local`, `not_authorized`, `near_miss` or `subscription_refused`.
    outcome: &'static str,
    /// The subscription that decides.
    filter: String,
    message: String,
}

/// The members of the groups that match, or nearly, by filter.
#[derive(Default)]
pub struct Groups(BTreeMap<String, Members>);

#[derive(Default)]
struct Members {
    difference: Option<&'static str>,
    all: usize,
    /// Of those whose rules allow the topic.
    best_qos: Option<QoS>,
    connected: usize,
}

impl ExplainQuery {
    /// `None` for a client that has nothing to do with the topic. Its memberships are added to `groups`.
    pub fn for_client(&self, client: ClientRef, groups: &mut Groups, now: Time) -> Option<ExplainOutcome> {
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
                let members = groups.0.entry(text.into()).or_default();
                let is_allowed = matches && client.may_receive(&self.topic);
                members.difference = difference;
                members.all += 1;
                members.best_qos = members.best_qos.max(is_allowed.then_some(options.qos));
                members.connected += usize::from(is_allowed && client.is_connected());
            } else if matches && options.no_local && is_own {
                hidden = Some(text);
            } else if matches && best.is_none_or(|(_, qos)| qos < options.qos) {
                best = Some((text, options.qos));
            } else if let Some(difference) = difference {
                near = Some((text, difference));
            }
        }
        let not_received = |filter: &str, outcome, message: String| {
            Some(ExplainOutcome::new(client.client_id, false, filter, outcome, message))
        };
        match (best, hidden, near) {
            (Some((filter, _)), ..) if !client.may_receive(&self.topic) => {
                not_received(filter, "not_authorized", "Its access rules deny this topic.".into())
            }
            (Some((filter, granted)), ..) => Some(self.for_subscriber(client, filter, granted, now)),
            (_, Some(filter), _) => {
                not_received(filter, "no_local", "It is the publisher, and has asked for No Local.".into())
            }
            (.., Some((filter, difference))) => {
                not_received(filter, "near_miss", describe_near_miss(difference))
            }
            _ => client.records().iter().rev().find_map(|record| match &record.event {
                HistoryEvent::SubscriptionRefused(refused)
                    if Filter::parse(&refused.topic)
                        .is_ok_and(|filter| filter.matches(self.topic.as_bytes()))
                        && client.subscriptions().all(|(text, _)| *text != *refused.topic) =>
                {
                    not_received(
                        &refused.topic,
                        "subscription_refused",
                        format!("Its subscription was refused: {}.", refused.refusal),
                    )
                }
                _ => None,
            }),
        }
    }

    fn for_subscriber(&self, client: ClientRef, filter: &str, granted: QoS, now: Time) -> ExplainOutcome {
        let qos = granted.min(self.qos);
        let queued = client.queued();
        let (outcome, message) = match client.connection(now) {
            None if !qos.needs_ack() => {
                return ExplainOutcome::new(
                    client.client_id,
                    false,
                    filter,
                    "offline",
                    OFFLINE_AT_QOS_0.into(),
                );
            }
            None => ("queued", format!("It is offline, so the message waits behind {queued}.")),
            Some(connection) if connection.is_congested => {
                ("queued", format!("It is not reading fast enough, so the message waits behind {queued}."))
            }
            Some(connection) if connection.is_window_full && qos.needs_ack() => (
                "queued",
                format!("Its window of {} is full, so the message waits behind {queued}.", connection.window),
            ),
            Some(_) => ("sent", "It is connected, and has room.".into()),
        };
        self.received(ExplainOutcome::new(client.client_id, false, filter, outcome, message), qos)
    }

    pub fn for_groups(&self, groups: Groups) -> impl Iterator<Item = ExplainOutcome> {
        groups.0.into_iter().map(|(filter, Members { difference, all, best_qos, connected })| {
            let with = |outcome, message| ExplainOutcome::new(&filter, true, &filter, outcome, message);
            match (difference, best_qos.map(|qos| qos.min(self.qos))) {
                (Some(difference), _) => with("near_miss", describe_near_miss(difference)),
                (_, None) => {
                    with("not_authorized", "The access rules of every member deny this topic.".into())
                }
                (_, Some(qos)) if connected > 0 => self.received(
                    with("sent", format!("One member gets it. Connected and allowed: {connected} of {all}.")),
                    qos,
                ),
                (_, Some(qos)) if self.qos.needs_ack() => {
                    self.received(with("queued", "It waits until a member connects.".into()), qos)
                }
                _ => with("offline", OFFLINE_AT_QOS_0.into()),
            }
        })
    }

    /// Marks an outcome as one in which the message is received, at this QoS.
    fn received(&self, mut outcome: ExplainOutcome, qos: QoS) -> ExplainOutcome {
        if qos < self.qos {
            outcome.message += " Its subscription lowers the QoS.";
        }
        ExplainOutcome { gets: true, qos: Some(qos as u8), ..outcome }
    }
}

impl ExplainOutcome {
    /// An outcome in which the message is not received.
    fn new(name: &str, is_group: bool, filter: &str, outcome: &'static str, message: String) -> Self {
        Self { name: name.into(), is_group, gets: false, qos: None, outcome, filter: filter.into(), message }
    }
}

const OFFLINE_AT_QOS_0: &str = "It is offline, and QoS 0 is not kept. Both publish and subscribe with QoS 1.";

fn describe_near_miss(difference: &str) -> String {
    format!("Its filter differs from the topic in {difference}.")
}

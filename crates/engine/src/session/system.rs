//! The `$SYS` topics. They are computed for each subscriber, and never stored, queued or counted as traffic.

use std::time::Duration;

use weirmq_codec::topic::Filter;
use weirmq_codec::{Properties, QoS};

use super::ConnectedSession;
use crate::broker::Broker;
use crate::connection::SendOptions;
use crate::context::Context;
use crate::observe::{LOAD_MINUTES, Totals};
use crate::types::{DeliveryOptions, Envelope, MessageCow, MessageRef, Time};

const INTERVAL: Duration = Duration::from_secs(10);
/// A longer filter matches none of the topics.
const MAX_FILTER_BYTES: usize = 64;

pub(crate) fn is_system_filter(filter: &str) -> bool {
    filter.starts_with("$SYS/") && filter.len() <= MAX_FILTER_BYTES
}

impl ConnectedSession<'_> {
    /// Has the topics sent at intervals, if it subscribes to any.
    pub fn schedule_system_topics(&mut self, cx: &mut Context) {
        if self.connection().system_topics_at() == Time::NEVER && self.system_filters().next().is_some() {
            self.connection().set_system_topics_at(cx.now + INTERVAL);
            self.schedule_timer(cx);
        }
    }

    pub(super) fn refresh_system_topics(&mut self, cx: &mut Context) {
        if self.connection().system_topics_at() > cx.now {
            return;
        }
        let filters: Vec<Box<str>> = self.system_filters().map(Box::from).collect();
        self.connection().set_system_topics_at(if filters.is_empty() {
            Time::NEVER
        } else {
            cx.now + INTERVAL
        });
        self.send_system_topics(&filters, false, cx);
    }

    /// Sends each topic that any of these subscriptions matches, unless the client is not reading.
    /// To new subscriptions they are sent `as_retained`.
    pub fn send_system_topics(&mut self, filters: &[Box<str>], as_retained: bool, cx: &mut Context) {
        if filters.is_empty() || !self.can_send(QoS::AtMostOnce) {
            return;
        }
        cx.report_totals();
        for (name, value) in system_values(&cx.broker, cx.now) {
            let topic = format!("$SYS/broker/{name}");
            let topic = topic.as_bytes();
            cx.budget.consume(256 + filters.len() * 256);
            let matching = filters.iter().filter(|filter| Filter::from_pattern(filter).matches(topic));
            let mut grants: Vec<_> =
                matching.filter_map(|filter| Some(self.subscriptions.get(filter)?.grant)).collect();
            if grants.is_empty() || !self.may_receive(topic, &mut cx.budget) {
                continue;
            }
            let envelope = Envelope::new(QoS::AtMostOnce, true);
            let message = MessageCow::borrowed(MessageRef {
                envelope,
                topic,
                properties: Properties::NONE,
                payload: value.as_bytes(),
            });
            let send = SendOptions { skip_alias: true, ..SendOptions::default() };
            let writer = &mut self.connection().writer;
            let len_before = writer.output().len();
            // As for any message, there is one copy for each Subscription Identifier.
            grants.sort_unstable_by_key(|grant| grant.id);
            for same_id in grants.chunk_by(|a, b| a.id == b.id) {
                let retain = as_retained || same_id.iter().any(|grant| grant.options.retain_as_published);
                let options =
                    DeliveryOptions { qos: QoS::AtMostOnce, retain, ..same_id[0].delivery_options() };
                writer.publish(&message, &options, send, cx);
            }
            cx.accounting.exempt_bytes_out(writer.output().len() - len_before);
        }
    }

    fn system_filters(&self) -> impl Iterator<Item = &str> {
        self.subscriptions.iter().map(|(filter, _)| filter).filter(|filter| is_system_filter(filter))
    }
}

/// Each topic's name under `$SYS/broker/`, with its payload.
fn system_values(broker: &Broker, now: Time) -> Vec<(String, String)> {
    let Totals { traffic, ledger, load } = broker.totals_with_load(now);
    let usage = broker.resource_usage();
    let peak_connections = broker.connection_counts.lock().peak();
    let counts = [
        ("clients/connected", usage.connections),
        ("clients/total", usage.sessions),
        ("clients/maximum", peak_connections),
        ("subscriptions/count", usage.subscriptions),
        ("retained messages/count", usage.retained),
        ("messages/received", traffic.packets_in),
        ("messages/sent", traffic.packets_out()),
        ("bytes/received", traffic.bytes_in),
        ("bytes/sent", traffic.bytes_out),
        ("publish/messages/received", traffic.published),
        ("publish/messages/sent", traffic.publishes_out),
        ("publish/messages/dropped", ledger.drops.total()),
    ];
    let mut values = vec![
        ("version".into(), concat!("WeirMQ ", env!("CARGO_PKG_VERSION")).into()),
        ("uptime".into(), format!("{} seconds", broker.partition().uptime(now).as_secs())),
    ];
    values.extend(counts.map(|(name, count)| (name.into(), count.to_string())));
    for (direction, loads) in ["received", "sent"].into_iter().zip(load) {
        let named = LOAD_MINUTES.into_iter().zip(loads);
        values.extend(named.map(|(minutes, load)| {
            (format!("load/messages/{direction}/{minutes}min"), format!("{load:.2}"))
        }));
    }
    values
}

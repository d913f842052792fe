//! The `$SYS` topics. They are computed for each subscriber, and never stored, queued or charged.

use std::time::Duration;

use weirmq_codec::topic::Filter;
use weirmq_codec::{Properties, QoS};

use super::Session;
use crate::connection::Sending;
use crate::context::Context;
use crate::observe::totals::LOAD_MINUTES;
use crate::types::message::{DeliveryOptions, Envelope, MessageCow, MessageRef};
use crate::{Time, Totals};

const INTERVAL: Duration = Duration::from_secs(10);
/// No longer filter matches any of the topics.
const LONGEST_FILTER_BYTES: usize = 64;

pub(crate) fn is_system(filter: &str) -> bool {
    filter.starts_with("$SYS/") && filter.len() <= LONGEST_FILTER_BYTES
}

impl Session {
    /// Sees to it that it is sent the topics again in a while, if it subscribes to any.
    pub fn schedule_system(&mut self, cx: &mut Context) {
        if self.link().system_at == Time::NEVER && self.subscriptions.keys().any(|filter| is_system(filter)) {
            self.link().system_at = cx.now + INTERVAL;
            self.set_alarm(cx);
        }
    }

    pub(super) fn refresh_system(&mut self, cx: &mut Context) {
        if let Some(link) = self.link.as_mut().filter(|link| link.system_at <= cx.now) {
            let filters: Vec<_> =
                self.subscriptions.keys().filter(|filter| is_system(filter)).cloned().collect();
            link.system_at = if filters.is_empty() { Time::NEVER } else { cx.now + INTERVAL };
            self.send_system(&filters, false, cx);
        }
    }

    /// Sends each topic that any of these subscriptions matches, unless the client is not reading.
    /// At their start they come as retained messages would.
    pub fn send_system(&mut self, filters: &[Box<str>], is_start: bool, cx: &mut Context) {
        if filters.is_empty() || !self.can_send(QoS::AtMostOnce) {
            return;
        }
        cx.report_use();
        for (name, value) in values(cx) {
            let topic = format!("$SYS/broker/{name}");
            cx.spend(256 + filters.len() * 256);
            let matching = filters.iter().filter(|filter| Filter::plain(filter).matches(topic.as_bytes()));
            let grants: Vec<_> =
                matching.filter_map(|filter| Some(self.subscriptions.get(filter)?.grant)).collect();
            if grants.is_empty() || !self.may_receive(topic.as_bytes(), cx) {
                continue;
            }
            let mut terms = DeliveryOptions {
                retain: is_start || grants.iter().any(|grant| grant.options.retain_as_published),
                ..DeliveryOptions::default()
            };
            grants.iter().filter(|grant| grant.id != 0).for_each(|grant| terms.ids.push(grant.id));
            let (envelope, properties) = (Envelope::new(QoS::AtMostOnce, true), Properties::NONE);
            let draft = MessageCow::new(MessageRef {
                envelope,
                topic: topic.as_bytes(),
                properties,
                payload: value.as_bytes(),
            });
            let link = self.link();
            let before = link.output.len();
            link.publish(&draft, &terms, Sending { one_off: true, ..Sending::default() }, cx);
            cx.free_bytes += (link.output.len() - before) as u64;
        }
    }
}

fn values(cx: &Context) -> Vec<(String, String)> {
    let (broker, Totals { traffic, ledger, load }) = (&cx.broker, cx.broker.totals_with_load(cx.now));
    let (resource_usage, most) = (broker.resource_usage(), broker.seats.lock().most);
    let counts = [
        ("clients/connected", resource_usage.connections),
        ("clients/total", resource_usage.sessions),
        ("clients/maximum", most),
        ("subscriptions/count", resource_usage.subscriptions),
        ("retained messages/count", resource_usage.retained),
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
        ("uptime".into(), format!("{} seconds", broker.host.uptime(cx.now).as_secs())),
    ];
    values.extend(counts.map(|(name, count)| (name.into(), count.to_string())));
    for (way, loads) in ["received", "sent"].into_iter().zip(load) {
        let named = LOAD_MINUTES.into_iter().zip(loads);
        values.extend(
            named.map(|(minutes, load)| (format!("load/messages/{way}/{minutes}min"), format!("{load:.2}"))),
        );
    }
    values
}

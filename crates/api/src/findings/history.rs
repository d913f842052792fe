//! What has gone wrong for a client, going by its history.

use std::mem::discriminant;
use std::time::Duration;

use weirmq_codec::topic::Filter;
use weirmq_codec::{QoS, ReasonCode};
use weirmq_engine::{
    ClientView, DenyReason, DisconnectReason, DropReason, HistoryEvent, HistoryRecord, Quota, RateKey,
    Refusal, RefusedConnect, RefusedTopic, RejectionCause, Time,
};
use weirmq_net::fix_for_refusal;

use super::Finding;
use super::format::{ago, exact_span, messages, span, when};

/// How long an event stays a finding while its client is connected. For a client that is not, the events
/// since its last connection stay findings for as long as it has a history.
const FINDING_LIFETIME: Duration = Duration::from_secs(60 * 60);
/// Takeovers are a loop if there are this many, and they come at least this often on average.
const LOOP_TAKEOVERS: u64 = 3;
const LOOP_INTERVAL: Duration = Duration::from_secs(90);
/// A publisher that has filled the window fewer times than this has only sent a burst.
const MIN_FULL_WINDOWS: u64 = 3;

pub(super) fn examine(broker: &str, client: &ClientView, now: Time) -> Vec<Finding> {
    let records = &client.history.records;
    let last_connect = records.iter().rposition(|record| matches!(record.event, HistoryEvent::Connected(..)));
    let is_connected = client.session.as_ref().is_some_and(|session| session.connection.is_some());
    let mut findings = Vec::new();
    let mut reported = Vec::new();
    for (index, record) in records.iter().enumerate().rev() {
        let has_returned = last_connect.is_some_and(|last| last > index);
        let is_current = now <= record.last + FINDING_LIFETIME || !(is_connected || has_returned);
        // Only the latest record of each kind is reported.
        let kind = kind_of(&record.event);
        if is_current && !reported.contains(&kind) {
            reported.push(kind);
            findings.extend(RecordContext { broker, client, record, has_returned, now }.finding());
        }
    }
    findings
}

/// Two events are of one kind if this is equal.
fn kind_of(event: &HistoryEvent) -> impl PartialEq + use<> {
    let drop_reason = if let HistoryEvent::Dropped(reason) = event { Some(*reason) } else { None };
    let failure = match event {
        HistoryEvent::Refused(refused) if let Refusal::Handshake(failure) = &refused.refusal => {
            Some(discriminant(failure))
        }
        _ => None,
    };
    (discriminant(event), event.code(), drop_reason, failure)
}

struct RecordContext<'a> {
    broker: &'a str,
    client: &'a ClientView,
    record: &'a HistoryRecord,
    /// The client has connected since.
    has_returned: bool,
    now: Time,
}

impl RecordContext<'_> {
    fn finding(&self) -> Option<Finding> {
        let record = self.record;
        let when = when(record, self.now);
        let last = ago(record.last, self.now);
        let (code, message) = match &record.event {
            HistoryEvent::Refused(refused) if !self.has_returned => connect_refused(
                refused,
                &fix_for_refusal(refused, self.broker, &self.client.client_id),
                &when,
            ),
            HistoryEvent::Disconnected(reason) => self.disconnected(*reason, &when)?,
            HistoryEvent::TakenOver(peers) if self.is_takeover_loop() => (
                "takeover_loop",
                format!(
                    "This client id has been taken over {} times in {}, last {last} by {} from {}. Two clients are using it, and each \
                     disconnects the other. Give each its own client id.",
                    record.count,
                    span(record.last.until(record.first)),
                    peers[1],
                    peers[0]
                ),
            ),
            HistoryEvent::SessionExpired(seconds) => (
                "session_expired",
                format!(
                    "Its session ended {last}, with its subscriptions, because it was offline for longer than its session expiry of {}. \
                     Ask for a longer one, up to the plan's max_session_expiry.",
                    exact_span(*seconds)
                ),
            ),
            HistoryEvent::SubscriptionRefused(refused) if self.granted(&refused.topic).is_none() => {
                subscription_refused(refused, &when)
            }
            HistoryEvent::NoLocalOnShared(filter) if self.granted(filter).is_none() => (
                "no_local_on_shared",
                format!(
                    "It subscribed to {filter:?} with No Local ({when}). MQTT forbids that on a shared subscription, so it was \
                     disconnected with 0x82. Leave out No Local."
                ),
            ),
            HistoryEvent::RetainHandlingWithoutEffect(filter) if !self.has_returned => (
                "retain_handling_with_clean_session",
                format!(
                    "It subscribes to {filter:?} with Retain Handling 1, but its session is new at each connection, so it gets the \
                     retained messages every time. Connect without Clean Start and with a session expiry, or use Retain Handling 2."
                ),
            ),
            HistoryEvent::SubscriptionLowered(filter, asked, given)
                if self.granted(filter).is_none_or(|qos| qos < *asked) =>
            {
                (
                    "qos_downgraded",
                    format!(
                        "It asked for QoS {} on {filter:?} and was granted {}, the plan's max_qos. Move the broker to a plan that allows more.",
                        *asked as u8, *given as u8
                    ),
                )
            }
            HistoryEvent::MessageLowered(topic, published, sent) if !self.now_gets(topic, *published) => (
                "qos_downgraded",
                format!(
                    "{} sent to it at a lower QoS than was published, because its subscription asks for less: last {topic:?}, at QoS {} in \
                     place of {}. {} Subscribe with QoS {} if that matters.",
                    messages(record.count, "was", "were"),
                    *sent as u8,
                    *published as u8,
                    if sent.needs_ack() {
                        "Such messages may arrive twice."
                    } else {
                        "Such messages are neither repeated nor kept while it is offline."
                    },
                    *published as u8
                ),
            ),
            HistoryEvent::PublishRefused(refused) => publish_refused(refused, &when),
            HistoryEvent::Dropped(reason) => self.dropped(*reason, &last)?,
            HistoryEvent::Qos0Burst(window) => (
                "qos0_unlimited_by_window",
                format!(
                    "Its window is {window}, but it was sent more than that within a second ({when}), at QoS 0. Receive Maximum \
                     limits only QoS 1 and 2. Both publish and subscribe with QoS 1."
                ),
            ),
            HistoryEvent::Echo if self.is_before_mqtt5() => (
                "mqtt5_features_unavailable",
                format!(
                    "{} back to it, last {last}, because it subscribes to what it publishes. Before MQTT 5 there is no No Local. Use \
                     separate topics for the two directions, or move it to MQTT 5.",
                    messages(record.count, "of its own has come", "of its own have come")
                ),
            ),
            HistoryEvent::ReceiveMaximumReached(limit)
                if record.count >= MIN_FULL_WINDOWS
                    && !self.has(|event| matches!(event, HistoryEvent::Overran(_))) =>
            {
                (
                    "held_back_by_window",
                    format!(
                        "It has had all of the server's {limit} publishes unacknowledged ({when}), so it publishes no faster than they are \
                     answered. Nothing is lost. Raise receive_maximum in the plan, or publish over more connections."
                    ),
                )
            }
            HistoryEvent::Overran(limit) => (
                "ignores_receive_maximum",
                format!(
                    "It has sent more than the server's Receive Maximum of {limit} publishes without waiting for answers ({when}). It is \
                     slowed and loses nothing here, but other servers disconnect it with 0x93. Limit its messages in flight to {limit}."
                ),
            ),
            HistoryEvent::Slowed(limit, key) => {
                let (who, key) = match key {
                    RateKey::Client => ("it is", "client_messages_per_second"),
                    RateKey::Broker => ("the broker's clients together are", "messages_per_second"),
                };
                let slowed = messages(record.count, "of its own was", "of its own were");
                let fix = "Nothing is lost. Publish less often, or move the broker to a larger plan.";
                (
                    "rate_limited",
                    format!(
                        "{slowed} slowed, last {last}, because {who} over {limit} publishes a second ({key}). {fix}"
                    ),
                )
            }
            _ => return None,
        };
        Some(Finding::new(code, message))
    }

    fn disconnected(&self, reason: DisconnectReason, when: &str) -> Option<(&'static str, String)> {
        let code = reason.reason_code()?;
        let (kind, fix) = match reason {
            DisconnectReason::KeepAliveTimeout(_) => (
                "keep_alive_timeout",
                "Check its power and network, and that nothing blocks its MQTT loop for that long; or raise its keep alive.",
            ),
            DisconnectReason::FellBehind(_) => (
                "slow_consumer",
                "Make it take its messages faster, or give it a persistent session, whose publishers are refused instead.",
            ),
            DisconnectReason::ReceiveMaximumExceeded(_) => (
                "ignores_receive_maximum",
                "Limit its messages in flight to that, and finish each QoS 2 exchange.",
            ),
            DisconnectReason::ShuttingDown
            | DisconnectReason::HandedOver
            | DisconnectReason::LeaseLapsed
            | DisconnectReason::NodeLost
            | DisconnectReason::PlanChanged => return None,
            DisconnectReason::Kicked | DisconnectReason::Denied(_) if self.has_returned => return None,
            DisconnectReason::Protocol(_)
                if self.has(|event| matches!(event, HistoryEvent::NoLocalOnShared(_))) =>
            {
                return None;
            }
            DisconnectReason::LoginExpired | DisconnectReason::ReauthenticationFailed(_)
                if self.has_returned =>
            {
                return None;
            }
            DisconnectReason::LoginExpired | DisconnectReason::ReauthenticationFailed(_) => (
                "login_expired",
                "Have it connect with a new token or certificate, or renew a token in time with AUTH.",
            ),
            DisconnectReason::Denied(DenyReason::CertificateRevoked) => {
                ("disconnected_by_server", "Give it a new certificate.")
            }
            DisconnectReason::Denied(DenyReason::SecretChanged) => {
                ("disconnected_by_server", "Give it the new one.")
            }
            DisconnectReason::Kicked | DisconnectReason::Denied(DenyReason::AuthenticatorChanged) => {
                ("disconnected_by_server", "It may connect again.")
            }
            DisconnectReason::Denied(_) => ("disconnected_by_server", "Ask the operator."),
            _ => fix_for_code(code).unwrap_or((
                "disconnected_by_server",
                "Correct the client; `weirmq trace` shows what it sends.",
            )),
        };
        Some((kind, format!("It was disconnected with {code} ({when}): {reason}. {fix}")))
    }

    fn dropped(&self, reason: DropReason, last: &str) -> Option<(&'static str, String)> {
        let limit = self
            .client
            .history
            .last_connection_params()
            .map(|params| format!(" of {} bytes", params.max_packet_size))
            .unwrap_or_default();
        let (code, why) = match reason {
            DropReason::TooLarge => (
                "packet_too_large",
                &*format!("over its Maximum Packet Size{limit}. Raise that, or publish smaller messages"),
            ),
            DropReason::SlowConsumer => (
                "slow_consumer",
                "at QoS 0, and it was not reading its connection fast enough. Use QoS 1, or make it faster",
            ),
            DropReason::QueueFull => (
                "messages_dropped",
                "the oldest in a queue that was at the plan's max_queued_messages or max_queued_bytes. Have it connect more often, or raise that limit",
            ),
            DropReason::Expired => (
                "messages_dropped",
                "still waiting when the message expiry passed. Raise the expiry, or have it connect more often",
            ),
            DropReason::Offline => (
                "messages_dropped",
                "at QoS 0, which is not kept while a client is offline. Both publish and subscribe with QoS 1",
            ),
            DropReason::NotAuthorized => (
                "messages_dropped",
                "on topics that its access rules deny. Allow them, or subscribe more narrowly",
            ),
            DropReason::Refused => {
                ("messages_dropped", "answered by the client with an error code. Look in its own log")
            }
            DropReason::SessionEnded => ("messages_dropped", self.describe_session_end()),
            DropReason::Purged => ("messages_dropped", "purged by an operator"),
            DropReason::NoLocal => return None,
        };
        let count = self.record.count;
        let they = if count == 1 { "It was" } else { "They were" };
        Some((
            code,
            format!("{} dropped, last {last}. {they} {why}.", messages(count, "for it was", "for it were")),
        ))
    }

    /// For a record of messages that were dropped with their session. The cause is recorded at the same instant.
    fn describe_session_end(&self) -> &'static str {
        let records = self.client.history.records.iter().filter(|record| record.last == self.record.last);
        let cause = records.rev().find_map(|record| match record.event {
            HistoryEvent::SessionDeleted => Some("still waiting when an operator ended its session"),
            HistoryEvent::SessionExpired(_) => {
                Some("still waiting when its session expired. Ask for a longer session expiry, to keep them")
            }
            _ => None,
        });
        cause.unwrap_or(
            "still waiting when its session ended. Connect without Clean Start and with a session expiry, to keep them",
        )
    }

    fn is_takeover_loop(&self) -> bool {
        let HistoryRecord { count, first, last, .. } = *self.record;
        count >= LOOP_TAKEOVERS && last.until(first).div_f64((count - 1) as f64) <= LOOP_INTERVAL
    }

    fn is_before_mqtt5(&self) -> bool {
        self.client
            .history
            .last_connection_params()
            .is_none_or(|params| params.version != weirmq_codec::Version::V5)
    }

    /// Whether the history has such an event, from about the time of this record or later.
    fn has(&self, is_it: impl Fn(&HistoryEvent) -> bool) -> bool {
        self.client
            .history
            .records
            .iter()
            .any(|record| is_it(&record.event) && record.last + FINDING_LIFETIME >= self.record.last)
    }

    fn subscriptions(&self) -> impl Iterator<Item = (&str, QoS)> {
        self.client
            .session
            .iter()
            .flat_map(|session| &session.subscriptions)
            .map(|(text, options)| (&**text, options.qos))
    }

    fn granted(&self, filter: &str) -> Option<QoS> {
        self.subscriptions().find(|(text, _)| *text == filter).map(|(_, qos)| qos)
    }

    fn now_gets(&self, topic: &str, wanted: QoS) -> bool {
        self.subscriptions().any(|(text, qos)| {
            qos >= wanted && Filter::parse(text).is_ok_and(|filter| filter.matches(topic.as_bytes()))
        })
    }
}

/// A finding's code and fix, for the reason codes that mean the same in any packet.
fn fix_for_code(code: ReasonCode) -> Option<(&'static str, &'static str)> {
    Some(match code {
        ReasonCode::QUOTA_EXCEEDED => ("quota_exceeded", "Use less of that, or raise the limit."),
        ReasonCode::PACKET_TOO_LARGE => (
            "packet_too_large",
            "Send smaller messages, or move the broker to a plan that takes larger ones.",
        ),
        ReasonCode::MESSAGE_RATE_TOO_HIGH | ReasonCode::CONNECTION_RATE_EXCEEDED => {
            ("rate_limited", "Have it slow down, or raise the limit.")
        }
        ReasonCode::QOS_NOT_SUPPORTED | ReasonCode::RETAIN_NOT_SUPPORTED => {
            ("not_in_plan", "Do without, or move the broker to a plan that has it.")
        }
        _ => return None,
    })
}

fn connect_refused(refused: &RefusedConnect, fix: &str, when: &str) -> (&'static str, String) {
    let RefusedConnect { peer, refusal, identity } = refused;
    let kind = match refusal {
        Refusal::Handshake(_) => "handshake_failed",
        Refusal::Rejected(rejection) if rejection.cause == RejectionCause::BackEndDown => {
            "authenticator_unavailable"
        }
        Refusal::BadCredentials
        | Refusal::Rejected(_)
        | Refusal::AnonymousNotAllowed
        | Refusal::CertificateOfOtherUser
        | Refusal::ControlCharacterInUsername
        | Refusal::TooManyFailedLogins(_)
        | Refusal::Denied(DenyReason::Revoked | DenyReason::Expired) => "bad_credentials",
        _ => fix_for_code(refusal.code()).map_or("connection_refused", |(kind, _)| kind),
    };
    let who = identity.username().map(|name| format!(" as {name:?}")).unwrap_or_default();
    let outcome = refused.code().map_or("failed".into(), |code| format!("was refused with {code}"));
    (kind, format!("Its connection from {peer}{who} {outcome} ({when}): {refusal}. {fix}"))
}

fn subscription_refused(
    RefusedTopic { topic, refusal }: &RefusedTopic,
    when: &str,
) -> (&'static str, String) {
    let fix = match refusal.code() {
        ReasonCode::NOT_AUTHORIZED => {
            "Allow it with `weirmq credential update` or `weirmq role set`, giving all the rules that are to stay, and have it subscribe again."
        }
        ReasonCode::TOPIC_FILTER_INVALID => "Correct the filter.",
        _ => "Subscribe to less, or move the broker to a plan that allows it.",
    };
    let code = refusal.code();
    (
        "subscription_refused",
        format!("Its subscription to {topic:?} was refused with {code} ({when}): {refusal}. {fix}"),
    )
}

fn publish_refused(RefusedTopic { topic, refusal }: &RefusedTopic, when: &str) -> (&'static str, String) {
    let code = refusal.code();
    let (kind, fix) = match refusal {
        Refusal::QueueFull { .. } | Refusal::Quota(Quota::Queue(_) | Quota::QueueBytes(_)) => (
            "quota_exceeded",
            "Have that subscriber take its messages, purge or delete its queue, or raise the limit.",
        ),
        Refusal::ReservedTopic => ("publish_denied", "Use another topic."),
        _ => fix_for_code(code)
            .unwrap_or(("publish_denied", "Use another topic, or allow it with `weirmq credential update` or `weirmq role set`, giving all the rules that are to stay.")),
    };
    (
        kind,
        format!(
            "Its publish on {topic:?} was refused with {code} ({when}), and reached no one: {refusal}. {fix}"
        ),
    )
}

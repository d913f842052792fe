//! Writing the sessions and messages of `mosquitto.db` to a new log.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{Properties, Property, PropertyList, QoS};
use weirmq_engine::journal::{Body, Flight, ImportedSession, Importer, Origin, StoredCopy};
use weirmq_engine::{BrokerId, MAX_CLIENT_ID_BYTES, QueueId, Stage, SubscriptionIds, Time};
use weirmq_mosquitto::Place;
use weirmq_mosquitto::config::Section;
use weirmq_mosquitto::database::{
    Client, Database, Delivery, Exchange, MessageKey, Messages, Session, Subscription,
};
use weirmq_store::{Disk, LogBuilder, Stamp};

use super::owners::Owners;
use super::report::Report;

/// The size of one record of the log.
const RECORD_BYTES: usize = 256 << 10;

pub struct Opened {
    pub database: Database<File>,
    place: Place,
}

struct Writer<'a> {
    messages: Messages<File>,
    importer: Importer,
    /// `None` in a dry run.
    log: Option<LogBuilder>,
    now: Time,
    place: Place,
    /// How many things have not moved for each reason, and the name of the first.
    losses: BTreeMap<&'static str, (usize, String)>,
    report: &'a mut Report,
}

/// One that has been imported.
struct Queue {
    id: QueueId,
    subscriptions: Vec<Subscription>,
}

/// `None` if Mosquitto has kept nothing.
pub fn open(global: &mut Section, origin: &Place, report: &mut Report) -> Result<Option<Opened>> {
    let folder = global.take("persistence_location").map(|setting| setting.value).unwrap_or_default();
    let name = global.take("persistence_file").map_or("mosquitto.db".into(), |setting| setting.value);
    let setting = global.take_all(&["persistence", "retained_persistence"]).pop();
    if !setting.as_ref().map_or(Ok(false), |setting| setting.flag())? {
        let message = "persistence is off, so Mosquitto's sessions and retained messages are in no file. Here they outlast \
                       a restart.";
        report.differs(setting.as_ref().map_or(origin, |setting| &setting.place), message);
        return Ok(None);
    }
    let place = Place::file(&Path::new(&folder).join(name));
    let file = match File::open(&place.file) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let message = "there is no such file, so no session or message has moved. Stop Mosquitto, which then writes it. \
                           If it ran in a container, set persistence_location to the folder outside.";
            report.not_moved(&place, message);
            return Ok(None);
        }
        opened => opened.map_err(|error| place.error(format_args!("cannot read it: {error}")))?,
    };
    let unreadable = |error| {
        place.error(format_args!(
            "{error}. To import all but the sessions and messages, set `persistence false`"
        ))
    };
    let database = Database::read(file).map_err(unreadable)?;
    if !database.is_final {
        let message = "Mosquitto is running or was killed, so this file lacks its latest changes. Stop it before the import.";
        report.danger(&place, message);
    }
    if database.unused_messages > 0 {
        let message = format_args!(
            "{} messages belong to no session. They were for clients without a persistent one, unless the file is cut short.",
            database.unused_messages
        );
        report.not_moved(&place, message);
    }
    Ok(Some(Opened { database, place }))
}

/// `max_expiry` is Mosquitto's limit for sessions, in seconds. Without `disk`, it only counts.
pub fn import(
    Opened { database, place }: Opened,
    owners: &Owners,
    max_expiry: u32,
    disk: Option<Arc<dyn Disk>>,
    report: &mut Report,
) -> Result<()> {
    let wall = weirmq_store::wall_clock();
    let stamp = Stamp { time: Time(wall), wall };
    let mut writer = Writer {
        messages: database.messages,
        importer: Importer::new(BrokerId::DEFAULT),
        log: disk.map(|disk| LogBuilder::new(disk, None, None, stamp)).transpose()?,
        now: stamp.time,
        place,
        losses: BTreeMap::new(),
        report,
    };
    let mut queues = Vec::new();
    let mut shared: BTreeMap<MessageKey, Vec<StoredCopy>> = BTreeMap::new();
    let mut unreleased = Vec::new();
    for Session { client, subscriptions, deliveries } in database.sessions {
        let Some((queue, is_bridge)) = writer.add_session(&client, subscriptions, owners, max_expiry) else {
            continue;
        };
        for (key, delivery) in
            deliveries.iter().filter(|(_, one)| one.exchange == Exchange::Received && !is_bridge)
        {
            writer.importer.add_received(queue.id, delivery.packet_id);
            unreleased.push((*key, queue.id));
        }
        let copies = copies(queue.id, &deliveries, is_bridge);
        // A queue's order is that of the log, so sessions share messages only if they have them in the same order.
        if copies.is_sorted_by(|(earlier, _), (later, _)| earlier < later) {
            copies.into_iter().for_each(|(key, copy)| shared.entry(key).or_default().push(copy));
        } else {
            copies.into_iter().try_for_each(|(key, copy)| writer.add_message(key, &[copy], false))?;
        }
        queues.push(queue);
    }
    shared.into_iter().try_for_each(|(key, copies)| writer.add_message(key, &copies, false))?;
    database.retained.into_iter().try_for_each(|key| writer.add_message(key, &[], true))?;
    unreleased.into_iter().try_for_each(|(key, publisher)| writer.publish(key, publisher, &queues))?;
    writer.finish(stamp)
}

/// A connector starts its exchanges anew.
fn copies(
    queue: QueueId,
    deliveries: &[(MessageKey, Delivery)],
    is_bridge: bool,
) -> Vec<(MessageKey, StoredCopy)> {
    let mut packet_ids = HashSet::from([0]);
    let copy = |(key, delivery): &(MessageKey, Delivery)| {
        let stage = match (delivery.exchange, delivery.qos) {
            (Exchange::Received | Exchange::Unanswered, _) => return None,
            (Exchange::Released, _) if is_bridge => return None,
            (Exchange::Queued, _) | (_, QoS::AtMostOnce) => None,
            (_, QoS::AtLeastOnce) => Some(Stage::AtLeastOnce),
            (Exchange::Sent, QoS::ExactlyOnce) => Some(Stage::ExactlyOnce),
            (Exchange::Released, QoS::ExactlyOnce) => Some(Stage::Released),
        };
        let Delivery { packet_id, qos, retain, subscription_id, .. } = *delivery;
        let flight = stage
            .filter(|_| !is_bridge && packet_ids.insert(packet_id))
            .map(|stage| Flight { packet_id, stage });
        let qos = if is_bridge { QoS::AtLeastOnce } else { qos };
        let subscription_ids = subscription_id.map_or(SubscriptionIds::None, SubscriptionIds::One);
        Some((*key, StoredCopy { queue, qos, retain, subscription_ids, flight }))
    };
    deliveries.iter().filter_map(copy).collect()
}

impl Writer<'_> {
    /// Also says whether it is a bridge's. `None` if it has ended, or cannot move.
    fn add_session(
        &mut self,
        client: &Client,
        mut subscriptions: Vec<Subscription>,
        owners: &Owners,
        max_expiry: u32,
    ) -> Option<(Queue, bool)> {
        let (client_id, principal) = owners.of(client);
        let is_bridge = principal.is_connector();
        let expiry = if is_bridge { u32::MAX } else { client.expiry_interval };
        let ends_at = client.expires_at.filter(|_| !is_bridge).map(|seconds| seconds.saturating_mul(1000));
        if expiry == 0 || ends_at.is_some_and(|at| at <= self.now.0) {
            return None;
        }
        if client_id.len() > MAX_CLIENT_ID_BYTES {
            lose(
                &mut self.losses,
                "sessions have a client id of over 1,024 bytes. Give those clients shorter ones",
                &client_id,
            );
            return None;
        }
        let lifetime = u64::from(expiry.min(max_expiry)) * 1000;
        let left_at = ends_at.map(|at| Time(at.saturating_sub(lifetime).min(self.now.0)));
        let id = self.importer.add_session(ImportedSession {
            client_id: &client_id,
            principal: &principal,
            expiry,
            left_at,
        });
        subscriptions.retain(|Subscription { filter, .. }| {
            let is_valid = topic::check_characters(filter).and_then(|()| Filter::parse(filter)).is_ok();
            if !is_valid {
                lose(&mut self.losses, "subscriptions have a control character or over 128 levels", filter);
            }
            is_valid
        });
        // A connector's subscriptions follow from its routes.
        if !is_bridge {
            for Subscription { filter, options, identifier } in &subscriptions {
                self.importer.add_subscription(id, filter, *options, *identifier);
            }
            self.report.moved.sessions += 1;
            self.report.moved.subscriptions += subscriptions.len();
        }
        Some((Queue { id, subscriptions }, is_bridge))
    }

    /// Passes on a message that Mosquitto has acknowledged with PUBREC, and would have passed on at the PUBREL.
    fn publish(&mut self, key: MessageKey, publisher: QueueId, queues: &[Queue]) -> Result<()> {
        let message = self.messages.get(key).map_err(|error| self.place.error(error))?;
        let (topic, retain) = (message.topic.as_bytes(), message.retain);
        let copy = |queue: &Queue| {
            let takes_it = |one: &&Subscription| {
                Filter::parse(&one.filter).is_ok_and(|filter| filter.matches(topic))
                    && !(one.options.no_local && queue.id == publisher)
            };
            let best = queue.subscriptions.iter().filter(takes_it).max_by_key(|one| one.options.qos)?;
            best.options.qos.needs_ack().then_some(StoredCopy {
                queue: queue.id,
                qos: best.options.qos,
                retain: retain && best.options.retain_as_published,
                subscription_ids: if best.identifier == 0 {
                    SubscriptionIds::None
                } else {
                    SubscriptionIds::One(best.identifier)
                },
                flight: None,
            })
        };
        let copies = Vec::from_iter(queues.iter().filter_map(copy));
        self.add_message(key, &copies, retain)
    }

    fn add_message(&mut self, key: MessageKey, copies: &[StoredCopy], is_retained: bool) -> Result<()> {
        let message = self.messages.get(key).map_err(|error| self.place.error(error))?;
        let expires = message.expires_at.map(|seconds| Time(seconds.saturating_mul(1000)));
        let has_expired = expires.is_some_and(|at| at <= self.now);
        let is_retained = is_retained && !has_expired && !message.payload.is_empty();
        if !is_retained && copies.iter().all(|copy| has_expired && copy.flight.is_none()) {
            return Ok(());
        }
        if topic::check_name(message.topic).is_err() || topic::is_reserved(message.topic.as_bytes()) {
            let why = "messages have a topic under $SYS or $events, with a control character or with over 128 levels";
            lose(&mut self.losses, why, message.topic);
            return Ok(());
        }
        let properties =
            message.properties.and_then(|all| all.check_characters().map(|()| all)).unwrap_or_else(|_| {
                lose(
                    &mut self.losses,
                    "messages have moved without their properties, which MQTT forbids",
                    message.topic,
                );
                Properties::NONE
            });
        let hop_by_hop = [Property::MessageExpiry, Property::TopicAlias, Property::SubscriptionId];
        let properties: PropertyList =
            properties.iter().filter(|(property, _)| !hop_by_hop.contains(property)).collect();
        let body = Body {
            qos: copies.iter().map(|copy| copy.qos).fold(message.qos, QoS::max),
            retain: is_retained || copies.iter().any(|copy| copy.retain),
            expires,
            origin: is_retained.then_some(Origin { client_id: message.source, at: self.now }),
            topic: message.topic.as_bytes(),
            properties: properties.properties().as_bytes(),
            payload: message.payload,
        };
        self.importer.add_message(&body, copies);
        self.report.moved.retained_messages += usize::from(is_retained);
        self.report.moved.queued_messages += copies.len();
        self.flush(RECORD_BYTES)
    }

    fn flush(&mut self, min_bytes: usize) -> Result<()> {
        let entries = self.importer.take_entries(min_bytes);
        Ok(entries.zip(self.log.as_mut()).map_or(Ok(()), |(entries, log)| log.add(0, &entries))?)
    }

    fn finish(mut self, stamp: Stamp) -> Result<()> {
        self.flush(1)?;
        for (why, (count, example)) in &self.losses {
            self.report.not_moved(&self.place, format_args!("{count} {why}. The first is {example:?}."));
        }
        Ok(self.log.map_or(Ok(()), |log| log.close(stamp))?)
    }
}

fn lose(losses: &mut BTreeMap<&'static str, (usize, String)>, why: &'static str, name: &str) {
    losses.entry(why).or_insert_with(|| (0, name.chars().take(100).collect())).0 += 1;
}

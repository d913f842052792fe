//! A message on its way through a connector.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Serialize;
use utoipa::ToSchema;
use weirmq_codec::{PropertyList, Publish, QoS};
use weirmq_engine::Provenance;

const NANOS_PER_MILLISECOND: u64 = 1_000_000;

#[derive(Clone)]
pub struct Message {
    pub(crate) topic: String,
    pub(crate) payload: Bytes,
    /// The publisher's own, with the Message Expiry Interval.
    pub(crate) properties: PropertyList,
    /// As it was published.
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) client_id: String,
    pub(crate) unix_nanos: u64,
    /// See [`Provenance::serial`]. The connector's id is mixed in.
    serial: u64,
    /// By which its sender wants it acknowledged, or 0.
    pub(crate) packet_id: u16,
}

/// A message as JSON.
#[derive(Serialize, ToSchema)]
#[schema(as = ConnectorMessage)]
pub struct Record<'a> {
    /// It is the same each time that the message is sent.
    id: String,
    time: String,
    topic: &'a str,
    /// Its publisher's, which is empty for the API.
    client_id: &'a str,
    qos: u8,
    retain: bool,
    /// If it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
}

impl Message {
    /// `publish` has been decoded from `packet`. Without a provenance, it counts as published now by `sender`.
    pub(crate) fn new(publish: &Publish, packet: &Bytes, connector_id: u64, sender: &str) -> Self {
        let (provenance, properties) = Provenance::read(publish.properties);
        let Provenance { unix_nanos, serial, qos, client_id } = provenance.unwrap_or_else(|| Provenance {
            unix_nanos: now_nanos(),
            serial: fastrand::u64(..),
            qos: publish.qos,
            client_id: sender,
        });
        Self {
            topic: String::from_utf8_lossy(publish.topic).into(),
            payload: packet.slice_ref(publish.payload),
            properties,
            qos,
            retain: publish.retain,
            client_id: client_id.into(),
            unix_nanos,
            serial: serial ^ connector_id,
            packet_id: publish.packet_id,
        }
    }

    /// For a preview.
    pub fn example(topic: String, payload: Vec<u8>, client_id: String) -> Self {
        Self {
            topic,
            payload: payload.into(),
            properties: PropertyList::default(),
            qos: QoS::AtLeastOnce,
            retain: false,
            client_id,
            unix_nanos: now_nanos(),
            serial: fastrand::u64(..),
            packet_id: 0,
        }
    }

    pub fn record(&self) -> Record<'_> {
        let payload = str::from_utf8(&self.payload).ok();
        Record {
            id: self.id(),
            time: self.time(),
            topic: &self.topic,
            client_id: &self.client_id,
            qos: self.qos as u8,
            retain: self.retain,
            payload,
            payload_base64: payload.is_none().then(|| self.payload_base64()),
        }
    }

    /// A UUID of version 7, which sorts by time.
    pub(crate) fn uuid(&self) -> uuid::Uuid {
        let fraction = self.unix_nanos % NANOS_PER_MILLISECOND;
        // The version and the variant take the place of the first four bits, and of two in the third byte.
        let mut rest = [(fraction >> 16) as u8, (fraction >> 8) as u8, 0, fraction as u8, 0, 0, 0, 0, 0, 0];
        rest[4..].copy_from_slice(&self.serial.to_be_bytes()[2..]);
        let builder =
            uuid::Builder::from_unix_timestamp_millis(self.unix_nanos / NANOS_PER_MILLISECOND, &rest);
        builder.into_uuid()
    }

    pub(crate) fn id(&self) -> String {
        self.uuid().hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
    }

    /// In RFC 3339.
    pub(crate) fn time(&self) -> String {
        humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.unix_nanos))
            .to_string()
    }

    /// `None` unless it is UTF-8 without U+0000, which databases refuse.
    pub(crate) fn payload_text(&self) -> Option<Cow<'_, str>> {
        str::from_utf8(&self.payload).ok().filter(|text| !text.contains('\0')).map(Cow::from)
    }

    pub(crate) fn payload_base64(&self) -> String {
        BASE64_STANDARD.encode(&self.payload)
    }

    pub(crate) fn size(&self) -> usize {
        self.topic.len() + self.properties.properties().as_bytes().len() + self.payload.len()
    }
}

fn now_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}

#[test]
fn ids_sort_by_time_whatever_their_serials() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut message = Message::example("t".into(), Vec::new(), String::new());
    let mut last = message.id();
    for _ in 0..100_000 {
        message.unix_nanos += random.u64(1..400);
        message.serial = random.u64(..);
        let id = message.id();
        assert!(id > last && id.as_bytes()[14] == b'7', "{last} {id}");
        last = id;
    }
}

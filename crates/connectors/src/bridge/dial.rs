//! Opening a connection to the far broker, as far as its CONNACK.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message as WebSocketMessage};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};
use url::Url;
use weirmq_codec::{Connect, Packet, Property, QoS, ReasonCode, Version};
use weirmq_engine::Gauge;
use weirmq_outbound::{ClientTls, Dialler, Reach, Stream};

use crate::packets::{PacketReader, decode, frame, read_packets};
use crate::settings::{Checked, invalid, parse_url};
use crate::status::Failure;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Address {
    url: Url,
    port: u16,
}

/// What is needed to reach any of a bridge's addresses.
pub(super) struct Dialling<'a> {
    pub dialler: &'a Dialler,
    pub reach: &'a Reach,
    pub tls: &'a ClientTls,
    pub gauge: &'a Arc<Gauge>,
    /// The largest that is read.
    pub max_packet_bytes: usize,
}

pub(super) struct Connection {
    pub packets: PacketReader<ReadHalf<Box<dyn Stream>>>,
    pub writer: WriteHalf<Box<dyn Stream>>,
    pub terms: Terms,
}

/// What the CONNECT and the CONNACK have settled.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub version: Version,
    /// It does not send the bridge's own messages back.
    pub has_no_local: bool,
    pub session_present: bool,
    /// `None` before MQTT 5.0.
    pub receive_maximum: Option<u16>,
    pub max_packet_size: u32,
    pub max_qos: QoS,
    pub retain_available: bool,
    pub keep_alive: Duration,
}

pub(super) enum DialError {
    /// It may take another version of the protocol.
    Version(Failure),
    Other(Failure),
}

impl Address {
    pub fn parse(field: &str, text: &str) -> Checked<Self> {
        let url = parse_url(field, text)?;
        let default_port = match url.scheme() {
            "mqtt" => 1883,
            "mqtts" => 8883,
            "ws" => 80,
            "wss" => 443,
            _ => return Err(invalid(field, "begin it with mqtt://, mqtts://, ws:// or wss://")),
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid(field, "leave out the login: all addresses share username and password"));
        }
        Ok(Self { port: url.port().unwrap_or(default_port), url })
    }

    /// Its host and port.
    pub fn name(&self) -> String {
        format!("{}:{}", self.url.host_str().unwrap_or_default(), self.port)
    }
}

impl Dialling<'_> {
    pub async fn connect(&self, address: &Address, connect: &Connect<'_>) -> Result<Connection, DialError> {
        let connecting = async {
            let stream = self.open(address).await.map_err(DialError::Other)?;
            self.exchange_connect(stream, connect).await
        };
        let timed_out = |_| DialError::Other("it has not answered within 10 s".into());
        tokio::time::timeout(HANDSHAKE_TIMEOUT, connecting).await.map_err(timed_out)?
    }

    async fn open(&self, Address { url, port }: &Address) -> Result<Box<dyn Stream>, Failure> {
        let host = url.host_str().unwrap_or_default();
        let socket = self.dialler.connect(host, *port, self.reach).await?;
        let stream: Box<dyn Stream> = match url.scheme() {
            "mqtts" | "wss" => Box::new(self.tls.handshake(host, socket).await?),
            _ => Box::new(socket),
        };
        if !url.scheme().starts_with("ws") {
            return Ok(stream);
        }
        let request = ClientRequestBuilder::new(url.as_str().parse()?).with_sub_protocol("mqtt");
        let limit = Some(self.max_packet_bytes);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        let upgraded = tokio_tungstenite::client_async_with_config(request, stream, Some(config)).await;
        let (sink, messages) =
            upgraded.map_err(|error| format!("its WebSocket upgrade has failed: {error}"))?.0.split();
        let input = messages
            .try_filter(|message| future::ready(message.is_binary()))
            .map_ok(WebSocketMessage::into_data);
        let output = sink
            .sink_map_err(io::Error::other)
            .with(|bytes: Bytes| future::ok::<_, io::Error>(WebSocketMessage::Binary(bytes)));
        Ok(Box::new(tokio::io::join(
            StreamReader::new(input.map_err(io::Error::other)),
            SinkWriter::new(CopyToBytes::new(output)),
        )))
    }

    async fn exchange_connect(
        &self,
        stream: Box<dyn Stream>,
        connect: &Connect<'_>,
    ) -> Result<Connection, DialError> {
        let (reader, mut writer) = tokio::io::split(stream);
        let mut packets = read_packets(reader, self.max_packet_bytes, self.gauge);
        let mut request = Vec::new();
        connect.encode(&mut request);
        let exchange = async {
            writer.write_all(&request).await?;
            writer.flush().await?;
            packets.next().await.ok_or(io::ErrorKind::UnexpectedEof)?
        };
        let answer = exchange
            .await
            .map_err(|error| DialError::Version(format!("it has sent no CONNACK: {error}").into()))?;
        // A broker without MQTT 5.0 refuses that in its own version, which has no properties.
        let version = if frame(&answer).body().len() == 2 { Version::V3_1_1 } else { connect.version };
        let Ok(Packet::ConnAck(connack)) = decode(&answer, version) else {
            return Err(DialError::Other("its answer is not an MQTT CONNACK".into()));
        };
        let number = |property| connack.properties.number(property);
        if connack.code.is_failure() {
            let reason = connack.properties.text(Property::ReasonString).unwrap_or_default();
            let failure =
                format!("it has refused MQTT {} with {} {reason}", connect.version, connack.code).into();
            let is_about_version = connack.code == ReasonCode::UNSUPPORTED_PROTOCOL_VERSION;
            return Err(if is_about_version {
                DialError::Version(failure)
            } else {
                DialError::Other(failure)
            });
        }
        let is_v5 = connect.version == Version::V5;
        let keep_alive = number(Property::ServerKeepAlive)
            .filter(|seconds| *seconds > 0)
            .unwrap_or(connect.keep_alive.into());
        let terms = Terms {
            version: connect.version,
            has_no_local: is_v5 || connect.bridge,
            session_present: connack.session_present,
            receive_maximum: is_v5
                .then(|| number(Property::ReceiveMaximum).map_or(u16::MAX, |count| count as u16)),
            max_packet_size: number(Property::MaximumPacketSize).unwrap_or(u32::MAX),
            max_qos: number(Property::MaximumQoS)
                .and_then(|qos| QoS::new(qos as u8))
                .unwrap_or(QoS::ExactlyOnce),
            retain_available: number(Property::RetainAvailable) != Some(0),
            keep_alive: Duration::from_secs(keep_alive.into()),
        };
        Ok(Connection { packets, writer, terms })
    }
}

//! A connector's settings, as the API takes them. **They are a stored format:** see `docs/formats.md`.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;
use utoipa::ToSchema;
use weirmq_codec::topic::{self, Filter};
use weirmq_net::public_pem;
use weirmq_outbound::ClientTls;

/// For all of a connector's settings together, as JSON.
const MAX_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ConnectorType {
    Mqtt,
    Http,
    Postgres,
}

/// Each member says which types it is for. `password`, `key`, `headers` and `secret` are never shown again.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ConnectorSettings)]
pub struct Settings {
    #[serde(rename = "type")]
    pub kind: ConnectorType,
    /// A password in it is moved to `password`.
    pub url: String,
    /// It goes on queueing, and sends nothing.
    pub paused: Option<bool>,
    /// Queue QoS 0 messages too. Otherwise they are forwarded only while it is connected.
    pub queue_qos0: Option<bool>,
    pub username: Option<String>,
    pub password: Option<String>,
    /// The CAs of the far side, in PEM, in place of the system's.
    pub ca: Option<String>,
    /// A client certificate in PEM, for `key`.
    pub certificate: Option<String>,
    pub key: Option<String>,

    /// For mqtt: tried in order whenever `url` cannot be reached.
    pub fallback_urls: Option<Vec<String>>,
    /// For mqtt. Unless given, it is 5, or 3.1.1 if the far broker refuses that.
    pub protocol: Option<Protocol>,
    /// For mqtt: its client id at the far broker. Unless given, one is made up.
    pub client_id: Option<String>,
    /// For mqtt: in seconds. 30 unless given.
    pub keep_alive: Option<u16>,
    /// For mqtt: lowers the far broker's Receive Maximum. On 3.1.1 it is 100 unless given.
    pub max_in_flight: Option<u16>,
    /// For mqtt: lowers the far broker's Maximum Packet Size, which 3.1.1 does not announce.
    pub max_packet_size: Option<u32>,
    /// For mqtt: a topic at the far broker that has a retained `1` while the bridge is connected, and otherwise `0`.
    pub status_topic: Option<String>,
    /// For mqtt: what goes to the far broker.
    pub out: Option<Vec<Route>>,
    /// For mqtt: what comes from it.
    pub r#in: Option<Vec<Route>>,

    /// For http and postgres: the topics whose messages it takes.
    pub filter: Option<String>,
    /// For http and postgres: the most messages in one request or statement.
    pub batch_size: Option<u16>,
    /// For http. `json` unless given.
    pub format: Option<Format>,
    /// For http: sent with each request.
    pub headers: Option<BTreeMap<String, String>>,
    /// For http: signs each request, as the Standard Webhooks specification describes.
    pub secret: Option<String>,
    /// For the format influx: a template. `mqtt` unless given.
    pub measurement: Option<String>,
    /// For the format influx: templates by name. The tag `topic` unless given.
    pub tags: Option<BTreeMap<String, String>>,
    /// For the format influx: templates by name. Unless given, each value in the payload.
    pub fields: Option<BTreeMap<String, String>>,
    /// For postgres: `TABLE` or `SCHEMA.TABLE`. `mqtt_messages` unless given.
    pub table: Option<String>,
    /// For postgres: templates by column. Without them, the table is created if it is missing.
    pub columns: Option<BTreeMap<String, String>>,
}

/// The topics that match `local_prefix` and `filter` here have `remote_prefix` in place of `local_prefix` there.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = BridgeRoute)]
pub struct Route {
    pub filter: String,
    /// The highest at which messages cross. 1 unless given.
    pub qos: Option<u8>,
    pub local_prefix: Option<String>,
    pub remote_prefix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = BridgeProtocol)]
pub enum Protocol {
    #[serde(rename = "5", alias = "5.0")]
    V5,
    #[serde(rename = "3.1.1")]
    V3_1_1,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = BodyFormat)]
pub enum Format {
    #[default]
    Json,
    Raw,
    Influx,
}

/// It never quotes a secret.
#[derive(Debug)]
pub struct InvalidSetting {
    pub field: String,
    pub message: String,
}

pub(crate) type Checked<T> = Result<T, InvalidSetting>;

pub(crate) fn invalid(field: impl ToString, message: impl ToString) -> InvalidSetting {
    InvalidSetting { field: field.to_string(), message: message.to_string() }
}

impl Settings {
    /// Moves secrets out of the URL, and makes the same settings compare equal however they were written.
    pub fn normalize(&mut self) -> Checked<()> {
        self.take_login_from_url()?;
        for (field, text) in [("ca", &mut self.ca), ("certificate", &mut self.certificate)] {
            if let Some(text) = text {
                *text = public_pem(text.as_bytes())
                    .map_err(|error| invalid(field, format_args!("the text {error}")))?;
            }
        }
        self.paused.take_if(|is_paused| !*is_paused);
        self.queue_qos0.take_if(|queues| !*queues);
        self.headers.take_if(|headers| headers.is_empty());
        self.fallback_urls.take_if(|urls| urls.is_empty());
        self.out.take_if(|routes| routes.is_empty());
        self.r#in.take_if(|routes| routes.is_empty());
        Ok(())
    }

    pub fn without_secrets(&self) -> Self {
        Self { password: None, key: None, headers: None, secret: None, ..self.clone() }
    }

    /// The names of the secrets that it has.
    pub fn secret_names(&self) -> Vec<&'static str> {
        let all = [
            ("password", self.password.is_some()),
            ("key", self.key.is_some()),
            ("headers", self.headers.is_some()),
            ("secret", self.secret.is_some()),
        ];
        all.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }

    /// Takes over the secrets of `old` that it lacks, unless they would then go to another place.
    pub fn keep_secrets_of(&mut self, old: &Self) {
        if self.reaches_only_places_of(old) {
            self.password = self.password.take().or_else(|| old.password.clone());
            self.headers = self.headers.take().or_else(|| old.headers.clone());
        }
        // These two are never sent.
        self.key =
            self.key.take().or_else(|| old.key.clone().filter(|_| self.certificate == old.certificate));
        self.secret = self.secret.take().or_else(|| old.secret.clone().filter(|_| self.kind == old.kind));
    }

    /// Whether each scheme, host and port that it connects to is one that `other` does.
    pub fn reaches_only_places_of(&self, other: &Self) -> bool {
        let place = |url: &String| {
            let url = Url::parse(url).ok()?;
            Some((url.scheme().to_owned(), url.host_str()?.to_owned(), url.port()))
        };
        self.urls().all(|url| other.urls().any(|known| place(known) == place(url)))
    }

    /// The hosts that it connects to.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        self.urls().filter_map(|url| Some(Url::parse(url).ok()?.host_str()?.to_owned()))
    }

    pub(crate) fn urls(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.url).chain(self.fallback_urls.iter().flatten())
    }

    /// Refuses a member that is for another type, and settings that are too large.
    pub(crate) fn check_members(&self) -> Checked<()> {
        let common = "type url paused queue_qos0 username password ca certificate key";
        let own = match (self.kind, self.format) {
            (ConnectorType::Mqtt, _) => {
                "fallback_urls protocol client_id keep_alive max_in_flight max_packet_size status_topic out in"
            }
            (ConnectorType::Http, Some(Format::Influx)) => {
                "filter batch_size format headers secret measurement tags fields"
            }
            (ConnectorType::Http, Some(Format::Raw)) => "filter format headers secret",
            (ConnectorType::Http, _) => "filter batch_size format headers secret",
            (ConnectorType::Postgres, _) => "filter batch_size table columns",
        };
        let json = serde_json::to_value(self).expect("this type always encodes");
        if json.to_string().len() > MAX_BYTES {
            return Err(invalid("type", "a connector's settings may have 256 KiB in all"));
        }
        let is_known = |member: &str| common.split(' ').chain(own.split(' ')).any(|known| known == member);
        let members = json.as_object().into_iter().flatten();
        match members.filter(|(_, value)| **value != Value::Null).find(|(member, _)| !is_known(member)) {
            Some((member, _)) => Err(invalid(member, "it does not apply to this type or format")),
            None => Ok(()),
        }
    }

    pub(crate) fn client_tls(&self) -> Checked<ClientTls> {
        let tls = ClientTls::trusting(self.ca.as_deref())
            .map_err(|error| invalid("ca", format_args!("the text {error}")))?;
        match (&self.certificate, &self.key) {
            (None, None) => Ok(tls),
            (Some(certificate), Some(key)) => {
                tls.with_identity(certificate, key).map_err(|why| invalid("key", why))
            }
            (Some(_), None) => Err(invalid("key", "give the certificate's private key, in PEM")),
            (None, Some(_)) => Err(invalid("certificate", "give the key's certificate, in PEM")),
        }
    }

    /// The texts that an error must not repeat.
    pub(crate) fn secrets(&self) -> Vec<String> {
        let headers = self.headers.iter().flat_map(|headers| headers.values());
        // In `Bearer TOKEN`, only the last word may come back.
        let tokens = headers.filter_map(|value| value.split_whitespace().next_back());
        let all =
            self.basic_login().into_iter().chain(tokens.chain(self.password.as_deref()).map(String::from));
        all.filter(|secret| secret.len() >= 6).collect()
    }

    /// The username and password, as HTTP's basic authentication encodes them.
    pub(crate) fn basic_login(&self) -> Option<String> {
        self.username.as_ref().or(self.password.as_ref())?;
        let [username, password] = [&self.username, &self.password].map(|text| text.as_deref().unwrap_or(""));
        Some(BASE64_STANDARD.encode(format!("{username}:{password}")))
    }

    fn take_login_from_url(&mut self) -> Checked<()> {
        let mut url = parse_url("url", &self.url)?;
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let original = url.clone();
        if let Some(password) = url.password().map(decode) {
            self.password = Some(password);
            let _ = url.set_password(None);
        }
        // libpq takes `password`, and InfluxDB 1 takes `u` and `p`, for which it also takes basic authentication.
        let is_influx = self.format == Some(Format::Influx);
        let mut kept = Vec::new();
        for (name, value) in original.query_pairs() {
            match &*name {
                "password" if self.kind == ConnectorType::Postgres => self.password = Some(value.into()),
                "p" if is_influx => self.password = Some(value.into()),
                "u" if is_influx => self.username = Some(value.into()),
                _ => kept.push((name, value)),
            }
        }
        if kept.is_empty() {
            url.set_query(None);
        } else if kept.len() < original.query_pairs().count() {
            url.query_pairs_mut().clear().extend_pairs(kept);
        }
        if self.kind != ConnectorType::Postgres && !url.username().is_empty() {
            self.username = Some(decode(url.username()));
            let _ = url.set_username("");
        }
        self.url = if url == original { self.url.trim().into() } else { url.into() };
        Ok(())
    }
}

pub(crate) fn parse_url(field: &str, text: &str) -> Checked<Url> {
    let fix = "give a URL such as mqtts://broker.example.com, https://example.com/hook or postgres://user@host/database";
    match Url::parse(text) {
        Ok(url) if url.host_str().is_some_and(|host| !host.is_empty()) => Ok(url),
        Ok(_) => Err(invalid(field, format_args!("it has no host; {fix}"))),
        Err(error) => Err(invalid(field, format_args!("it is not a URL ({error}); {fix}"))),
    }
}

pub(crate) fn parse_filter<'a>(field: &str, text: &'a str) -> Checked<Filter<'a>> {
    let checked = topic::check_characters(text).and_then(|()| Filter::parse(text));
    checked.map_err(|error| invalid(field, format_args!("this is not a topic filter: {error}")))
}

/// For a subscription of the connector's own session.
pub(crate) fn check_local_filter(field: &str, text: &str) -> Checked<()> {
    if parse_filter(field, text)?.is_shared() {
        return Err(invalid(field, "leave out $share/GROUP/"));
    }
    if text.starts_with("$SYS") {
        return Err(invalid(field, "topics under $SYS are never queued, and so cannot be forwarded"));
    }
    Ok(())
}

//! Posting messages to a web service.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use http::{Request, Response, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use weirmq_codec::Property;
use weirmq_outbound::{Dialler, HttpClient, Reach, parse_headers, parse_web_url};

use super::influx::LineFormat;
use super::{SendError, Sink, batch_size, deliver};
use crate::local::Local;
use crate::message::Message;
use crate::settings::{Checked, Format, Settings, invalid};
use crate::status::Failure;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);
/// This much of an answer is read, to explain a failure.
const ANSWER_BYTES: usize = 4096;
/// Besides all that is not ASCII.
const ESCAPED_IN_HEADERS: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub(crate) struct WebTarget {
    url: Uri,
    headers: HeaderMap,
    signing_key: Option<hmac::Key>,
    body: Body,
    batch_size: u16,
    client: HttpClient,
}

enum Body {
    Json,
    Raw,
    Influx(LineFormat),
}

struct WebSink<'a> {
    target: &'a WebTarget,
    dialler: &'a Arc<Dialler>,
}

impl WebTarget {
    pub fn new(settings: &Settings, reach: Reach) -> Checked<Self> {
        let headers = settings.headers.as_ref().map(parse_headers).transpose();
        let mut headers = headers.map_err(|fix| invalid("headers", fix))?.unwrap_or_default();
        if let Some(login) = settings.basic_login() {
            headers.entry(AUTHORIZATION).or_insert(header_value(&format!("Basic {login}")));
        }
        let (body, batch_size) = match settings.format.unwrap_or_default() {
            Format::Json => (Body::Json, batch_size(settings, 500)?),
            Format::Raw => (Body::Raw, 1),
            Format::Influx => (Body::Influx(LineFormat::new(settings)?), batch_size(settings, 5000)?),
        };
        Ok(Self {
            url: parse_web_url(&settings.url).map_err(|fix| invalid("url", fix))?,
            headers,
            signing_key: settings.secret.as_deref().map(signing_key).transpose()?,
            body,
            batch_size,
            client: HttpClient::new(reach, settings.client_tls()?),
        })
    }

    pub async fn run(&self, dialler: &Arc<Dialler>, local: &Local) -> Result<Infallible, Failure> {
        // Its session is attached, and so takes QoS 0 messages, only if the service can be reached.
        self.client.probe(dialler, &self.url).await?;
        deliver(&WebSink { target: self, dialler }, self.batch_size, local).await
    }

    /// Only JSON has a request that holds no message.
    pub async fn test(&self, dialler: &Arc<Dialler>) -> Result<String, Failure> {
        let Body::Json = self.body else {
            self.client.probe(dialler, &self.url).await?;
            return Ok("It accepts connections. No request was sent.".into());
        };
        match (WebSink { target: self, dialler }).send(&[]).await {
            Ok(()) => Ok("It has accepted an empty batch.".into()),
            Err(SendError::Refused(why)) => Err(format!("for an empty batch, {why}").into()),
            Err(SendError::Failed(failure)) => Err(failure),
        }
    }

    /// The body for this message alone.
    pub fn preview(&self, message: &Message) -> Result<String, String> {
        let item = self.prepare(message)?;
        Ok(String::from_utf8_lossy(&self.join([&item].into_iter())).into())
    }

    fn prepare(&self, message: &Message) -> Result<Bytes, String> {
        Ok(match &self.body {
            Body::Json => serde_json::to_vec(&message.record()).expect("this type always encodes").into(),
            Body::Raw => message.payload.clone(),
            Body::Influx(format) => format.line(message)?.into(),
        })
    }

    fn join<'a>(&self, items: impl Iterator<Item = &'a Bytes>) -> Bytes {
        let items = Vec::from_iter(items.map(|item| &item[..]));
        match self.body {
            Body::Json => [b"[", &items.join(&b',')[..], b"]"].concat().into(),
            Body::Raw | Body::Influx(_) => items.concat().into(),
        }
    }

    fn request(&self, batch: &[(Message, Bytes)]) -> Request<Bytes> {
        let body = self.join(batch.iter().map(|(_, item)| item));
        let mut headers = self.headers.clone();
        let content_type = match (&self.body, batch) {
            (Body::Raw, [(message, _)]) => {
                describe_in_headers(message, &mut headers);
                let own = message.properties.properties().text(Property::ContentType);
                own.filter(|text| text.is_ascii() && text.len() <= 256).unwrap_or("application/octet-stream")
            }
            (Body::Influx(_), _) => "text/plain; charset=utf-8",
            _ => "application/json",
        };
        headers.entry(CONTENT_TYPE).or_insert(header_value(content_type));
        if let Some(key) = &self.signing_key {
            // A batch that is sent again may have grown, and must then not pass for a repeat.
            let id = match batch {
                [] => "empty".into(),
                [(only, _)] => only.id(),
                [(first, _), .., (last, _)] => format!("{}_{}", first.id(), last.id()),
            };
            sign(key, &id, &body, &mut headers);
        }
        let mut request = Request::post(&self.url).body(body).expect("the URL has been parsed");
        *request.headers_mut() = headers;
        request
    }
}

impl Sink for WebSink<'_> {
    type Item = Bytes;

    fn prepare(&self, message: &Message) -> Result<Bytes, String> {
        self.target.prepare(message)
    }

    async fn send(&self, batch: &[(Message, Bytes)]) -> Result<(), SendError> {
        let request = self.target.request(batch);
        let answer = self.target.client.send_and_peek(self.dialler, request, TIMEOUT, ANSWER_BYTES).await;
        let answer = answer.map_err(|error| SendError::Failed(error.into()))?;
        let why =
            || format!("it has answered {} {}", answer.status(), String::from_utf8_lossy(answer.body()));
        match answer.status() {
            status if status.is_success() => Ok(()),
            // Any other, such as 401 or 404, is no fault of the messages.
            StatusCode::BAD_REQUEST
            | StatusCode::CONFLICT
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::UNPROCESSABLE_ENTITY
            | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => Err(SendError::Refused(why())),
            _ => Err(SendError::Failed(Failure { why: why(), retry_after: retry_after(&answer) })),
        }
    }
}

fn retry_after(answer: &Response<Bytes>) -> Option<Duration> {
    let text = answer.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(MAX_RETRY_AFTER))
}

fn describe_in_headers(message: &Message, headers: &mut HeaderMap) {
    let values = [
        ("x-weirmq-id", &message.id()),
        ("x-weirmq-time", &message.time()),
        ("x-weirmq-topic", &message.topic),
        ("x-weirmq-client-id", &message.client_id),
        ("x-weirmq-qos", &(message.qos as u8).to_string()),
        ("x-weirmq-retain", &message.retain.to_string()),
    ];
    for (name, text) in values {
        headers.insert(name, header_value(&utf8_percent_encode(text, ESCAPED_IN_HEADERS).to_string()));
    }
}

/// The libraries for Standard Webhooks take a secret as `whsec_` and base64.
fn signing_key(secret: &str) -> Checked<hmac::Key> {
    let bytes = match secret.strip_prefix("whsec_") {
        Some(encoded) => {
            BASE64_STANDARD.decode(encoded).map_err(|_| invalid("secret", "after whsec_, give base64"))?
        }
        None => secret.into(),
    };
    if bytes.len() < 16 {
        return Err(invalid("secret", "give at least 16 bytes, and best 32 random ones"));
    }
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

fn sign(key: &hmac::Key, id: &str, body: &[u8], headers: &mut HeaderMap) {
    let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut signature = hmac::Context::with_key(key);
    signature.update(format!("{id}.{timestamp}.").as_bytes());
    signature.update(body);
    headers.insert("webhook-id", header_value(id));
    headers.insert("webhook-timestamp", timestamp.into());
    headers.insert(
        "webhook-signature",
        header_value(&format!("v1,{}", BASE64_STANDARD.encode(signature.sign()))),
    );
}

/// It is empty if the text has a control character.
fn header_value(text: &str) -> HeaderValue {
    HeaderValue::from_str(text).unwrap_or(HeaderValue::from_static(""))
}

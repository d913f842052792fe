//! Asking NATS servers about themselves, on their monitoring ports or through the system account.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::error::Result;
use crate::nats::{NatsAccess, NatsUrl};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// All servers answer a request to the system account. After the first, the others get this long.
const STRAGGLER_TIME: Duration = Duration::from_millis(200);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// One item of `cluster.monitor`.
#[derive(Clone, Debug, PartialEq)]
pub enum MonitorUrl {
    Http(http::Uri),
    /// With a login to the system account.
    System(NatsUrl),
}

impl FromStr for MonitorUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fix = "write a NATS server's monitoring address like http://10.0.0.1:8222, or a login to its \
                   system account like nats://USER:PASSWORD@10.0.0.1:4222";
        let text = text.trim();
        if !text.starts_with("http") {
            return text.parse().ok().filter(NatsUrl::has_login).map(Self::System).ok_or(fix);
        }
        let uri: http::Uri = text.parse().map_err(|_| fix)?;
        let is_bare = uri.query().is_none() && !text.contains('@');
        let is_web = matches!(uri.scheme_str(), Some("http" | "https"));
        if is_web && is_bare { Ok(Self::Http(uri)) } else { Err(fix) }
    }
}

impl MonitorUrl {
    pub fn is_secure(&self) -> bool {
        match self {
            Self::Http(uri) => uri.scheme_str() == Some("https"),
            Self::System(url) => url.is_secure(),
        }
    }
}

#[derive(Clone)]
pub struct MonitorSettings {
    pub urls: Vec<MonitorUrl>,
    /// For the URLs that need it.
    pub tls: Option<Arc<ClientConfig>>,
    /// Without it, any sync setting is accepted, and the monitors only tell how much storage is left.
    pub requires_sync: bool,
}

pub(crate) struct Monitors {
    http: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    /// Without a slash at the end.
    http_urls: Vec<String>,
    system: Option<async_nats::Client>,
}

/// What the servers have said, and why others have not answered.
pub(crate) struct Answers<T> {
    pub found: Vec<T>,
    pub failures: Vec<String>,
}

impl Monitors {
    pub async fn connect(settings: Option<MonitorSettings>) -> Result<Option<Arc<Self>>> {
        let Some(MonitorSettings { urls, tls, .. }) = settings else { return Ok(None) };
        let mut http_urls = Vec::new();
        let mut system_urls = Vec::new();
        for url in urls {
            match url {
                MonitorUrl::Http(uri) => http_urls.push(uri.to_string().trim_end_matches('/').to_owned()),
                MonitorUrl::System(url) => system_urls.push(url),
            }
        }
        let system = if system_urls.is_empty() {
            None
        } else {
            let access = NatsAccess { urls: system_urls, credentials: None, tls: tls.clone() };
            Some(access.connect("monitor").await?.client)
        };
        let tls = tls.map_or_else(tls_without_roots, Arc::unwrap_or_clone);
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
        let http = Client::builder(TokioExecutor::new()).build(connector);
        Ok(Some(Arc::new(Self { http, http_urls, system })))
    }

    /// `endpoint` is one of NATS's monitoring endpoints, such as `varz`.
    pub async fn ask<T: DeserializeOwned>(&self, endpoint: &str) -> Answers<T> {
        let mut answers = Answers { found: Vec::new(), failures: Vec::new() };
        let urls = Vec::from_iter(self.http_urls.iter().map(|url| format!("{url}/{endpoint}")));
        let outcomes = join_all(urls.iter().map(|url| timeout(ANSWER_TIMEOUT, self.get(url)))).await;
        for (url, outcome) in urls.iter().zip(outcomes) {
            match outcome {
                Ok(Ok(answer)) => answers.found.push(answer),
                Ok(Err(error)) => answers.failures.push(format!("{url}: {error}")),
                Err(_) => answers.failures.push(format!("{url}: no answer")),
            }
        }
        if let Some(client) = &self.system {
            match ask_system_account(client, endpoint).await {
                Ok(found) if !found.is_empty() => answers.found.extend(found),
                _ => answers.failures.push("the system account: no answer".into()),
            }
        }
        answers
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, async_nats::Error> {
        let response = self.http.get(url.parse()?).await?;
        if !response.status().is_success() {
            return Err(response.status().to_string().into());
        }
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await?;
        Ok(serde_json::from_slice(&body.to_bytes())?)
    }
}

async fn ask_system_account<T: DeserializeOwned>(
    client: &async_nats::Client,
    endpoint: &str,
) -> Result<Vec<T>, async_nats::Error> {
    #[derive(Deserialize)]
    struct Reply<T> {
        data: T,
    }
    let inbox = client.new_inbox();
    let mut replies = client.subscribe(inbox.clone()).await?;
    let subject = format!("$SYS.REQ.SERVER.PING.{}", endpoint.to_uppercase());
    client.publish_with_reply(subject, inbox, Bytes::new()).await?;
    let mut found = Vec::new();
    let mut time_left = ANSWER_TIMEOUT;
    while let Ok(Some(reply)) = timeout(time_left, replies.next()).await {
        found.push(serde_json::from_slice::<Reply<T>>(&reply.payload)?.data);
        time_left = STRAGGLER_TIME;
    }
    Ok(found)
}

/// The connector needs a configuration even if no URL has TLS.
fn tls_without_roots() -> ClientConfig {
    let builder =
        ClientConfig::builder_with_provider(weirmq_net::crypto()).with_safe_default_protocol_versions();
    builder
        .expect("the provider has them")
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth()
}

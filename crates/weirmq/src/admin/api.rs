//! Finding the server, and calling it.

use std::fmt;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};
use weirmq_registry::DEFAULT_BROKER;

use crate::CommandLineError;
use crate::config::{DATA_DIR, Flags, Settings, WebUrl};
use crate::files::{self, URL_FILE};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Deleting a broker with millions of sessions takes a while.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);
const PAGE_ITEMS: usize = 1000;
/// Where the packaged service has its data.
const SERVICE_DATA_DIR: &str = "/var/lib/weirmq";

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The broker to act on [default: default]
    #[arg(long, short, global = true, env = "WEIRMQ_BROKER", value_name = "NAME")]
    broker: Option<String>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    /// The address of the HTTP API [default: that of the server with this data directory]
    #[arg(long, global = true, env = "WEIRMQ_SERVER", value_name = "URL")]
    server: Option<WebUrl>,
    /// The operator's token, or an account's [default: the one in the data directory]
    #[arg(long, global = true, env = "WEIRMQ_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// For https, trust the CAs in this PEM file [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    cafile: Option<PathBuf>,
    /// The data directory of a server on this machine [default: ./weirmq-data, or else /var/lib/weirmq]
    #[arg(long, global = true, env = "WEIRMQ_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A configuration file that names it
    #[arg(long, short, global = true, env = "WEIRMQ_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ServerArgs {
    pub fn is_json(&self) -> bool {
        self.json
    }
}

pub struct Api {
    pub json: bool,
    /// As given by `--broker`.
    pub named_broker: Option<String>,
    url: String,
    /// The token, or why there is none.
    token: Result<String, String>,
    /// The data directory from which the token was read, if none was given.
    token_source: Option<PathBuf>,
    agent: Agent,
}

/// An error with which the API has answered.
#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    detail: String,
    /// The member of the body that is at fault.
    pub field: Option<String>,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Problem {}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| problem.status == StatusCode::NOT_FOUND)
}

/// The error for a data directory that has no server's URL in it.
#[derive(Debug)]
pub struct NotRunning {
    data_dir: PathBuf,
    error: std::io::Error,
}

impl fmt::Display for NotRunning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.error.kind() {
            ErrorKind::NotFound if self.data_dir.is_dir() => {
                "its server has stopped, or is still starting".into()
            }
            ErrorKind::NotFound => "there is no such directory".into(),
            _ => self.error.to_string(),
        };
        write!(
            f,
            "cannot find a running server with the data directory {}: {cause}. Start `weirmq serve` or wait until it \
             has started, or give its --data-dir, or --server and --token",
            self.data_dir.display(),
        )
    }
}

impl std::error::Error for NotRunning {}

pub enum Readiness {
    Ready,
    /// With the server's reason.
    NotReady(String),
}

/// Which items of a list to fetch.
#[derive(Args)]
pub struct ListArgs {
    /// Stop after this many [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
}

impl Api {
    pub fn new(args: ServerArgs) -> Result<Self> {
        let api = Self::locate(args, None)?;
        api.token()?;
        Ok(api)
    }

    /// Without a token, only [`Self::readiness`] works. Each request must end within `timeout`.
    pub fn with_optional_token(args: ServerArgs, timeout: Duration) -> Result<Self> {
        Self::locate(args, Some(timeout))
    }

    fn locate(args: ServerArgs, timeout: Option<Duration>) -> Result<Self> {
        // The file is only needed to find the data directory. With --data-dir, an error in it must not matter.
        let config = args.config.clone().filter(|_| args.data_dir.is_none());
        let is_service =
            config.is_none() && !Path::new(DATA_DIR).exists() && Path::new(SERVICE_DATA_DIR).exists();
        let data_dir = args.data_dir.clone().or(is_service.then(|| SERVICE_DATA_DIR.into()));
        let local_settings = || Settings::load(&Flags::locating(config.clone(), data_dir.clone()));
        let token =
            args.token.as_deref().filter(|token| !token.is_empty()).map(files::parse_token).transpose()?;
        let url = match args.server.clone() {
            Some(WebUrl(url)) => url,
            None => {
                local_url(&local_settings()?, token.is_some() && args.data_dir.is_none() && config.is_none())?
            }
        };
        let uri: Uri = url.parse()?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let token_source = (token.is_none() && is_loopback)
            .then(local_settings)
            .transpose()?
            .map(|settings| settings.data_dir);
        let token = match (token, &token_source) {
            (Some(token), _) => Ok(token),
            (None, Some(data_dir)) => files::read_token(data_dir).map_err(|error| {
                format!(
                    "give the operator's token with --token or WEIRMQ_ADMIN_TOKEN, or the server's --data-dir: \
                     {error:#}"
                )
            }),
            // Never send this machine's token to another server.
            (None, None) => Err("give that server's token with --token or WEIRMQ_ADMIN_TOKEN".into()),
        };
        let mut config = Agent::config_builder().http_status_as_error(false).max_redirects(0);
        config = config.timeout_connect(Some(CONNECT_TIMEOUT)).timeout_recv_response(Some(RESPONSE_TIMEOUT));
        config = config.timeout_global(timeout);
        if is_loopback {
            config = config.proxy(None);
        }
        if uri.scheme_str() == Some("https") {
            let roots = crate::client::trusted_cas(args.cafile.as_deref())?;
            let roots = roots.iter().map(|der| Certificate::from_der(der).to_owned());
            let tls = TlsConfig::builder()
                .root_certs(roots.into())
                .unversioned_rustls_crypto_provider(weirmq_net::crypto());
            config = config.tls_config(tls.build());
        } else if args.cafile.is_some() {
            bail!(CommandLineError(format!(
                "--cafile does not apply to {url}. Give a --server that starts with https://, or leave it out"
            )));
        }
        Ok(Self {
            json: args.json,
            named_broker: args.broker,
            url,
            token,
            token_source,
            agent: config.build().into(),
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn broker(&self) -> &str {
        self.named_broker.as_deref().unwrap_or(DEFAULT_BROKER)
    }

    /// The path of something in the broker that the command acts on.
    pub fn in_broker(&self, parts: &[&str]) -> String {
        path(&[&["brokers", self.broker()], parts].concat())
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None)
    }

    pub fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, path, Some(body))
    }

    pub fn put(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::PUT, path, Some(body))
    }

    pub fn patch(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::PATCH, path, Some(body))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.call(Method::DELETE, path, None)
    }

    /// Joins the pages of a list into one.
    pub fn list(&self, path: &str, query: &[(&str, Option<&str>)], listing: &ListArgs) -> Result<Value> {
        let mut items = Vec::new();
        let mut next = Value::Null;
        let wanted = listing.limit.map_or(usize::MAX, |limit| limit as usize);
        loop {
            let limit = (wanted - items.len()).min(PAGE_ITEMS).to_string();
            let paging = [("limit", Some(&*limit)), ("cursor", next.as_str())];
            let mut page = self.get(&with_query(path, &[query, &paging].concat()))?;
            items.append(page["items"].as_array_mut().context("the server's answer is not a list")?);
            next = page["next"].take();
            if next.is_null() || items.len() >= wanted {
                page["items"] = items.into();
                page["next"] = next;
                return Ok(page);
            }
        }
    }

    /// Asks `/readyz`, which needs no token. It is an error if no WeirMQ answers.
    pub fn readiness(&self) -> Result<Readiness> {
        let answer = self.agent.get(format!("{}/readyz", self.url)).call();
        match self.successful_body(answer) {
            Ok(mut body) => {
                let is_weirmq = body.read_to_string().is_ok_and(|text| text == "ok\n");
                ensure!(is_weirmq, "{} did not answer as WeirMQ's HTTP API does", self.url);
                Ok(Readiness::Ready)
            }
            Err(error) => match error.downcast::<Problem>()? {
                Problem { status: StatusCode::SERVICE_UNAVAILABLE, detail, .. } => {
                    Ok(Readiness::NotReady(detail))
                }
                other => bail!("{}/readyz answered {}: {other}", self.url, other.status),
            },
        }
    }

    /// The whole server's metrics, as text.
    pub fn metrics(&self) -> Result<Body> {
        self.send(Method::GET, "/metrics", None)
    }

    /// `None` if there is no such thing.
    pub fn get_optional(&self, path: &str) -> Result<Option<Value>> {
        match self.get(path) {
            Err(error) if is_not_found(&error) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Sends a request. Returns the body of a successful response, or else the server's [`Problem`].
    pub fn open(&self, method: Method, path: &str, body: Option<Value>) -> Result<Body> {
        self.send(method, &format!("/api/v1{path}"), body)
    }

    fn token(&self) -> Result<&str> {
        self.token.as_deref().map_err(|why| anyhow!("{why}"))
    }

    fn send(&self, method: Method, full_path: &str, body: Option<Value>) -> Result<Body> {
        let request = Request::builder().method(method).uri(format!("{}{full_path}", self.url));
        let request = request.header("authorization", format!("Bearer {}", self.token()?));
        self.successful_body(match body {
            Some(body) => {
                self.agent.run(request.header("content-type", "application/json").body(body.to_string())?)
            }
            None => self.agent.run(request.body(())?),
        })
    }

    fn successful_body(&self, answer: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let response = answer.map_err(|error| {
            anyhow!("cannot reach {}: {error}. Check that the server runs, and --server", self.url)
        })?;
        let status = response.status();
        let mut body = response.into_body();
        if status.is_success() {
            return Ok(body);
        }
        let problem: Value = serde_json::from_reader(body.as_reader()).unwrap_or_default();
        let advice =
            self.token_source.as_ref().filter(|_| status == StatusCode::UNAUTHORIZED).map(|data_dir| {
                format!(
                    ". It was read from {}. Give this server's --data-dir, or --token",
                    data_dir.display()
                )
            });
        match problem["detail"].as_str() {
            Some(detail) => bail!(Problem {
                status,
                detail: format!("{detail}{}", advice.unwrap_or_default()),
                field: problem["field"].as_str().map(String::from)
            }),
            None => {
                bail!("{} answered {status}. Check that it is the address of WeirMQ's HTTP API", self.url)
            }
        }
    }

    fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let bytes = self.open(method, path, body)?.with_config().read_to_vec()?;
        if bytes.is_empty() {
            return Ok(json!({}));
        }
        let object = serde_json::from_slice(&bytes).map(Value::Object);
        object.with_context(|| format!("{} did not answer as WeirMQ's HTTP API does", self.url))
    }
}

/// With `may_guess`, the caller has a token and has named no server, so the usual address is tried.
fn local_url(settings: &Settings, may_guess: bool) -> Result<String> {
    match std::fs::read_to_string(settings.data_dir.join(URL_FILE)) {
        Ok(url) => Ok(url),
        Err(_) if may_guess => Ok(format!("http://{}", settings.http)),
        Err(error) => bail!(NotRunning { data_dir: settings.data_dir.clone(), error }),
    }
}

/// A path under `/api/v1`, from parts that may hold any text.
pub fn path(parts: &[&str]) -> String {
    parts.iter().map(|part| format!("/{}", utf8_percent_encode(part, NON_ALPHANUMERIC))).collect()
}

/// Appends the query parameters that have a value.
pub fn with_query(path: &str, query: &[(&str, Option<&str>)]) -> String {
    let pair = |(name, value): &(&str, Option<&str>)| {
        Some(format!("{name}={}", utf8_percent_encode((*value)?, NON_ALPHANUMERIC)))
    };
    format!("{path}?{}", query.iter().filter_map(pair).collect::<Vec<_>>().join("&"))
}

/// An object without the members that are `null`.
pub fn without_nulls(mut object: Value) -> Value {
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    object
}

//! Sending mail. It waits in memory, so a stop loses what has not been sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::transport::smtp::extension::ClientId;
use lettre::{Address, Message, SmtpTransport, Transport};
use parking_lot::RwLock;
use tokio::sync::Semaphore;

use crate::{describe_error, runtime};

const MAX_WAITING: usize = 1000;
const MAX_CONNECTIONS: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(20);
/// The seconds before each attempt. Together they are under the hour for which a reset link works.
const PAUSES: [u64; 7] = [0, 2, 10, 60, 300, 900, 1800];
/// RFC 5321, 4.5.3.1.3, less the angle brackets.
const MAX_ADDRESS_BYTES: usize = 254;

/// What `[mail]` in the configuration says.
#[derive(Clone, Debug, PartialEq)]
pub struct MailSettings {
    pub host: String,
    pub port: Option<u16>,
    pub security: MailSecurity,
    /// Username and password.
    pub login: Option<(String, String)>,
    pub from: String,
    /// In PEM, in place of the system's CAs.
    pub ca: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MailSecurity {
    /// A server that does not offer it is refused.
    #[default]
    StartTls,
    Tls,
    None,
}

#[derive(Clone)]
pub struct MailServer {
    transport: SmtpTransport,
    from: Mailbox,
}

pub struct Outbox {
    server: RwLock<Option<MailServer>>,
    places: Arc<Semaphore>,
    connections: Semaphore,
    sent: AtomicU64,
    failures: AtomicU64,
}

/// An address as it is kept, from what a person has typed.
pub fn parse_email_address(typed: &str) -> Option<String> {
    let text = typed.trim().to_ascii_lowercase();
    // A quoted local part and an address literal are valid, but only someone who is probing has one.
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"[".contains(&byte));
    (is_plain && text.len() <= MAX_ADDRESS_BYTES && text.parse::<Address>().is_ok()).then_some(text)
}

impl MailServer {
    /// It connects to nothing. The error names the key at fault.
    pub fn new(settings: &MailSettings) -> Result<Self, String> {
        let from: Mailbox = settings.from.parse().map_err(|_| {
            "`from` is not a sender; write it like \"Example MQTT <mqtt@example.com>\"".to_owned()
        })?;
        let (tls, default_port) = match settings.security {
            MailSecurity::StartTls => (Tls::Required(tls_parameters(settings)?), 587),
            MailSecurity::Tls => (Tls::Wrapper(tls_parameters(settings)?), 465),
            MailSecurity::None => (Tls::None, 25),
        };
        let mut builder = SmtpTransport::builder_dangerous(&settings.host)
            .port(settings.port.unwrap_or(default_port))
            .tls(tls)
            .hello_name(ClientId::Domain(from.email.domain().into()))
            .timeout(Some(TIMEOUT));
        if let Some((username, password)) = settings.login.clone() {
            builder = builder.credentials(Credentials::new(username, password));
        }
        Ok(Self { transport: builder.build(), from })
    }

    fn message(&self, to: &str, subject: &str, text: String) -> Option<Message> {
        let id = format!("<{:032x}@{}>", fastrand::u128(..), self.from.email.domain());
        let head = Message::builder().from(self.from.clone()).to(Mailbox::new(None, to.parse().ok()?));
        head.message_id(Some(id)).subject(subject).header(ContentType::TEXT_PLAIN).body(text).ok()
    }
}

fn tls_parameters(settings: &MailSettings) -> Result<TlsParameters, String> {
    let mut builder = TlsParameters::builder(settings.host.clone());
    if let Some(pem) = &settings.ca {
        builder = builder.certificate_store(CertificateStore::None);
        for der in weirmq_net::parse_certificates(pem.as_bytes()).map_err(|error| format!("`ca` {error}"))? {
            let certificate =
                Certificate::from_der(der.to_vec()).map_err(|error| format!("`ca`: {error}"))?;
            builder = builder.add_root_certificate(certificate);
        }
    }
    builder.build_rustls().map_err(|error| format!("`host` or `ca` is not usable for TLS: {error}"))
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            server: RwLock::default(),
            places: Arc::new(Semaphore::new(MAX_WAITING)),
            connections: Semaphore::new(MAX_CONNECTIONS),
            sent: AtomicU64::default(),
            failures: AtomicU64::default(),
        }
    }
}

impl Outbox {
    /// Mail that is waiting goes to the new server too.
    pub fn set_server(&self, server: Option<MailServer>) {
        *self.server.write() = server;
    }

    pub fn has_server(&self) -> bool {
        self.server.read().is_some()
    }

    /// Messages that the SMTP server has taken.
    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// Attempts that have failed.
    pub fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    /// Returns at once. Without a server, it does nothing.
    pub fn send(self: &Arc<Self>, to: &str, subject: &str, text: String) {
        let Some(message) = self.server.read().as_ref().and_then(|server| server.message(to, subject, text))
        else {
            return;
        };
        let Ok(place) = Arc::clone(&self.places).try_acquire_owned() else {
            return self.report_failure(to, "too much mail is waiting", false);
        };
        let (outbox, to) = (Arc::clone(self), to.to_owned());
        runtime().spawn(async move {
            outbox.deliver(&to, &message).await;
            drop(place);
        });
    }

    async fn deliver(&self, to: &str, message: &Message) {
        for (attempt, pause) in PAUSES.into_iter().enumerate() {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            let _connection = self.connections.acquire().await;
            let Some(server) = self.server.read().clone() else { return };
            let message = message.clone();
            let outcome = tokio::task::spawn_blocking(move || server.transport.send(&message)).await;
            let Ok(Err(error)) = outcome else {
                self.sent.fetch_add(1, Ordering::Relaxed);
                return;
            };
            let will_retry = !error.is_permanent() && attempt + 1 < PAUSES.len();
            self.report_failure(to, &describe_error(&error), will_retry);
            if !will_retry {
                return;
            }
        }
    }

    fn report_failure(&self, to: &str, why: &str, will_retry: bool) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        let next = if will_retry { "will be tried again" } else { "is given up" };
        tracing::warn!("mail to {to} has not been sent, and {next}: {why:?}. Check [mail]");
    }
}

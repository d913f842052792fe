//! A new credential, as it is shown to a person: its parts, and commands that are ready to paste.

use std::fmt;
use std::path::PathBuf;

use weirmq_api::ListenerView;

use crate::endpoint::Endpoint;

pub struct CredentialSummary {
    pub broker: String,
    pub username: String,
    /// `None` unless it was generated.
    pub password: Option<String>,
    pub client_id: String,
    pub has_certificate: bool,
    /// One that it may publish on.
    pub topic: Option<String>,
    pub listeners: Vec<ListenerView>,
    pub ca_file: Option<PathBuf>,
}

impl CredentialSummary {
    /// The best listener for the example commands. It should ask for a client certificate if and only if the
    /// credential has one, and not be a WebSocket, which `mosquitto_pub` cannot use. After that the order is
    /// TLS with a public CA, plain TCP, and TLS with the server's own CA.
    fn listener(&self) -> Option<(&ListenerView, Endpoint)> {
        let parsed = self
            .listeners
            .iter()
            .filter(|listener| listener.broker.as_ref().is_none_or(|only| *only == self.broker))
            .filter_map(|listener| Some((listener, listener.url.parse::<Endpoint>().ok()?)));
        parsed.min_by_key(|(listener, url)| {
            let is_mismatch = listener.mutual_tls != self.has_certificate;
            (is_mismatch, url.transport.is_websocket(), listener.own_ca, !url.transport.is_secure())
        })
    }

    fn flags(&self, listener: &ListenerView) -> Vec<String> {
        let ca_file =
            self.ca_file.as_ref().filter(|_| listener.own_ca).map(|path| path.display().to_string());
        let has_password = self.password.is_some() || !self.has_certificate;
        let flags = [
            ("--cafile", ca_file.as_deref()),
            ("--cert", listener.mutual_tls.then_some("CERT.pem")),
            ("--key", listener.mutual_tls.then_some("KEY.pem")),
            ("-u", has_password.then_some(&self.username)),
            ("-P", has_password.then_some(self.password.as_deref().unwrap_or("PASSWORD"))),
            ("-i", Some(&self.client_id)),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag} {}", shlex::try_quote(value?).ok()?)))
            .collect()
    }
}

impl fmt::Display for CredentialSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n  Username   {}", self.username)?;
        if let Some(password) = &self.password {
            write!(f, "\n  Password   {password}")?;
        }
        write!(f, "\n  Client id  {}", self.client_id)?;
        let Some((listener, url)) = self.listener() else { return Ok(()) };
        if self.has_certificate && !listener.mutual_tls {
            return write!(
                f,
                "\n\nIts certificate can be used once a listener has `client_ca`; none has now."
            );
        }
        let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let once = if self.password.is_some() { "The password is shown only now. " } else { "" };
        write!(f, "\n  Address    {url}\n\n{once}")?;
        let Some(topic) = &self.topic else {
            return write!(f, "Its access rules allow no example topic to publish on.");
        };
        let flags = format!("{} -t {} -m world -q 1", self.flags(listener).join(" "), quoted(topic));
        writeln!(f, "To publish a first message:")?;
        write!(f, "\n  weirmq pub -L {} {flags}", quoted(&url.to_string()))?;
        if !url.transport.is_websocket() {
            let tls = match (url.transport.is_secure() && !listener.own_ca, listener.mutual_tls) {
                (false, _) => "",
                (true, false) => " --tls-use-os-certs",
                // mosquitto_pub sends its certificate only with --cafile or --capath.
                (true, true) => " --capath /etc/ssl/certs",
            };
            write!(f, "\n  mosquitto_pub -h {} -p {}{tls} {flags}", quoted(&url.host), url.port)?;
        }
        Ok(())
    }
}

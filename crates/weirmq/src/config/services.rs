//! The tables `[acme]`, `[mail]` and `[oidc]`, each about another party's server.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use weirmq_net::is_loopback;
use weirmq_outbound::{
    ClientTls, MailSecurity, MailServer, MailSettings, parse_email_address, parse_web_url,
};
use weirmq_registry::OidcSettings;

use super::file::FileError;
use super::values::{Domain, HttpAddress, WebUrl};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
/// As many as Let's Encrypt puts in one certificate.
const MAX_DOMAINS: usize = 100;
/// A CA sends its challenges to no other.
const CHALLENGE_PORT: u16 = 80;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Services {
    pub acme: Option<AcmeSettings>,
    pub mail: Option<MailSettings>,
    pub oidc: Option<OidcSettings>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AcmeSettings {
    /// The first is the one that clients are told.
    pub domains: Vec<String>,
    pub email: String,
    pub directory: String,
    /// In PEM: the CAs of the directory's host, in place of the system's.
    pub ca: Option<String>,
    /// Where challenges are answered, besides on the HTTP port.
    pub listen: SocketAddr,
    /// Whether the HTTP port has these certificates too.
    pub portal: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [acme]")]
pub struct AcmeTable {
    domain: Domain,
    #[serde(default)]
    other_domains: Vec<Domain>,
    email: Spanned<String>,
    directory: Option<Spanned<String>>,
    ca: Option<Spanned<PathBuf>>,
    listen: Option<HttpAddress>,
    portal: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [mail]")]
pub struct MailTable {
    host: Spanned<String>,
    port: Option<u16>,
    #[serde(default)]
    security: MailSecurity,
    username: Option<Spanned<String>>,
    password: Option<Spanned<String>>,
    password_file: Option<Spanned<PathBuf>>,
    from: Spanned<String>,
    ca: Option<Spanned<PathBuf>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [oidc]")]
pub struct OidcTable {
    issuer: Spanned<WebUrl>,
    client_id: String,
    client_secret: Option<Spanned<String>>,
    client_secret_file: Option<Spanned<PathBuf>>,
    name: Option<String>,
    sign_up: Option<bool>,
    ca: Option<Spanned<PathBuf>>,
}

impl AcmeTable {
    /// `folder` is the configuration file's, as for the other tables.
    pub fn read(&self, folder: &Path) -> Result<AcmeSettings, FileError> {
        let mut domains = vec![self.domain.0.clone()];
        for Domain(name) in &self.other_domains {
            if !domains.contains(name) {
                domains.push(name.clone());
            }
        }
        if domains.len() > MAX_DOMAINS {
            return Err(FileError::new(self.email.span(), format!("[acme] may have {MAX_DOMAINS} domains")));
        }
        let email = parse_email_address(self.email.get_ref()).ok_or_else(|| {
            FileError::new(self.email.span(), "give an e-mail address, such as ops@example.com")
        })?;
        let directory = self.directory.as_ref().map(|url| {
            let text = url.get_ref().trim();
            let is_valid = text.starts_with("https://") && parse_web_url(text).is_ok();
            let fix = || FileError::new(url.span(), "give the https:// URL of the CA's directory");
            is_valid.then(|| text.to_owned()).ok_or_else(fix)
        });
        Ok(AcmeSettings {
            domains,
            email,
            directory: directory.transpose()?.unwrap_or_else(|| LETS_ENCRYPT.into()),
            ca: read_ca(&self.ca, folder)?,
            listen: self.listen.map_or_else(every_address, |address| address.0),
            portal: self.portal.unwrap_or(true),
        })
    }
}

/// `[::]` takes IPv4 too, but cannot be bound on a machine without IPv6.
fn every_address() -> SocketAddr {
    match TcpListener::bind((Ipv6Addr::LOCALHOST, 0)) {
        Ok(_) => (Ipv6Addr::UNSPECIFIED, CHALLENGE_PORT).into(),
        Err(_) => (Ipv4Addr::UNSPECIFIED, CHALLENGE_PORT).into(),
    }
}

impl MailTable {
    pub fn read(&self, folder: &Path) -> Result<MailSettings, FileError> {
        let host = self.host.get_ref().trim();
        if rustls::pki_types::ServerName::try_from(host).is_err() {
            return Err(FileError::new(self.host.span(), "give only a host, such as smtp.example.com"));
        }
        let login = match (&self.username, read_secret(&self.password, &self.password_file, folder)?) {
            (None, None) => None,
            (Some(username), Some(password)) => Some((username.get_ref().trim().into(), password)),
            _ => {
                return Err(FileError::new(
                    self.host.span(),
                    "[mail] needs `username` and a password, or neither",
                ));
            }
        };
        if login.is_some() && self.security == MailSecurity::None && !is_loopback(host) {
            let fix = "the password would cross the network in the clear; set `security` to starttls or tls";
            return Err(FileError::new(self.host.span(), fix));
        }
        let settings = MailSettings {
            host: host.into(),
            port: self.port,
            security: self.security,
            login,
            from: self.from.get_ref().trim().into(),
            ca: read_ca(&self.ca, folder)?,
        };
        MailServer::new(&settings).map_err(|why| FileError::new(self.from.span(), why))?;
        Ok(settings)
    }
}

impl OidcTable {
    pub fn read(&self, folder: &Path) -> Result<OidcSettings, FileError> {
        let issuer = self.issuer.get_ref();
        if issuer.0.starts_with("http:") && !is_loopback(&issuer.host()) {
            return Err(FileError::new(self.issuer.span(), "an issuer on another machine needs https://"));
        }
        Ok(OidcSettings {
            issuer: issuer.0.clone(),
            client_id: self.client_id.trim().into(),
            client_secret: read_secret(&self.client_secret, &self.client_secret_file, folder)?,
            name: self.name.as_deref().map_or("single sign-on", str::trim).into(),
            sign_up: self.sign_up,
            ca: read_ca(&self.ca, folder)?,
        })
    }
}

fn read_secret(
    written: &Option<Spanned<String>>,
    file: &Option<Spanned<PathBuf>>,
    folder: &Path,
) -> Result<Option<String>, FileError> {
    match (written, file) {
        (Some(_), Some(file)) => Err(FileError::new(file.span(), "give the secret or its file, not both")),
        (None, Some(file)) => {
            let text = read_text(&folder.join(file.get_ref()), file.span())?;
            Ok(Some(text.trim_start_matches('\u{feff}').trim().into()))
        }
        (written, None) => Ok(written.as_ref().map(|text| text.get_ref().clone())),
    }
}

fn read_ca(file: &Option<Spanned<PathBuf>>, folder: &Path) -> Result<Option<String>, FileError> {
    let Some(file) = file else { return Ok(None) };
    let pem = read_text(&folder.join(file.get_ref()), file.span())?;
    ClientTls::trusting(Some(&pem))
        .map_err(|error| FileError::new(file.span(), format!("this file {error}")))?;
    Ok(Some(pem))
}

fn read_text(path: &Path, span: Range<usize>) -> Result<String, FileError> {
    std::fs::read_to_string(path)
        .map_err(|error| FileError::new(span, format!("cannot read {} as text: {error}", path.display())))
}

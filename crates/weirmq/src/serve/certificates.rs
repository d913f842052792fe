//! Each TLS listener's certificate, kept current while the server runs.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use time::OffsetDateTime;
use weirmq_net::{
    CertificateInUse, CertificatePolicy, CertificateRole, ClientCas, ListenerTls, ServerCertificate, Validity,
};
use weirmq_registry::rows::AcmeCertificate;

use super::acme;
use super::ca::{self, LocalCa, ServerKeys};
use crate::config::{IdentityFiles, ListenerSettings, Settings};
use crate::machine::reachable_at;

/// How often the server's own certificates are issued anew, and a warning about an expiry is logged again. It goes
/// by the wall clock, as certificates do.
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Certificates {
    ca: Option<(LocalCa, ServerKeys)>,
    /// By listener, and then for HTTP.
    served: Vec<Option<ServedCertificate>>,
    /// The warnings that were last logged, and when.
    logged: Option<(Vec<String>, SystemTime)>,
}

struct ServedCertificate {
    certificate: Arc<ServerCertificate>,
    source: Source,
    clients: Option<Clients>,
}

struct Clients {
    cas: Arc<ClientCas>,
    in_use: Vec<CertificateInUse>,
}

enum Source {
    /// `tried` is what was last loaded, whether or not that worked. `seen` is what the last look found.
    Files {
        files: IdentityFiles,
        tried: Option<Contents>,
        seen: Option<Contents>,
        in_use: Vec<CertificateInUse>,
    },
    Issued {
        listener: Box<ListenerSettings>,
        /// `broker_domain`
        domain: Option<String>,
        at: SystemTime,
    },
    Acme {
        issued: Vec<AcmeCertificate>,
        in_use: Vec<CertificateInUse>,
    },
}

/// The certificates and keys, as they stand on disk.
type Contents = Vec<Vec<u8>>;

impl Certificates {
    /// `issued` is what has been got by ACME so far.
    pub fn load(settings: &Settings, issued: &[AcmeCertificate]) -> Result<Self> {
        let open_ca =
            || anyhow::Ok((LocalCa::open(&settings.data_dir)?, ServerKeys::open(&settings.data_dir)?));
        let ca = settings.listeners.iter().any(uses_local_ca).then(open_ca).transpose()?;
        let domain = settings.hosting.broker_domain.as_deref();
        let served = settings.listeners.iter().map(|listener| {
            let served = match (&listener.files, &ca) {
                (Some(files), _) => ServedCertificate::from_files(files)?,
                _ if listener.uses_acme => ServedCertificate::from_acme(issued)?,
                (None, Some((ca, keys))) if uses_local_ca(listener) => ServedCertificate {
                    certificate: Arc::new(ca.issue(&names(listener, domain)?, keys)?),
                    source: Source::Issued {
                        listener: Box::new(listener.clone()),
                        domain: domain.map(String::from),
                        at: SystemTime::now(),
                    },
                    clients: None,
                },
                _ => return Ok(None),
            };
            Ok(Some(ServedCertificate {
                clients: listener.client_ca.as_deref().map(Clients::load).transpose()?,
                ..served
            }))
        });
        let http = match &settings.http_files {
            Some(files) => ServedCertificate::from_files(files).map(Some),
            None => settings.http_uses_acme().then(|| ServedCertificate::from_acme(issued)).transpose(),
        };
        Ok(Self { served: served.chain([http]).collect::<Result<_>>()?, ca, logged: None })
    }

    /// Reads the files that [`Self::load`] would, and writes none. Gives the warnings about their dates.
    pub fn check(settings: &Settings) -> Result<Vec<String>> {
        let mut in_use = Vec::new();
        let listeners = &settings.listeners;
        for files in listeners.iter().map(|listener| &listener.files).chain([&settings.http_files]).flatten()
        {
            in_use.extend(load_files(files)?.1);
        }
        for file in listeners.iter().flat_map(|listener| &listener.client_ca) {
            in_use.extend(Clients::load(file)?.in_use);
        }
        let [ca_file, _] = ca::files(&settings.data_dir);
        // It may not have been made yet, or be in a folder that only the server's user can read.
        if listeners.iter().any(uses_local_ca)
            && let Ok(own) = weirmq_net::read_certificates(&ca_file)
        {
            in_use.extend(describe(CertificateRole::OwnCa, &ca_file, &own));
        }
        Ok(warnings(&distinct(in_use.iter())))
    }

    /// Without `client_ca`, it asks for a certificate where `asks` is true of the TLS server name.
    pub fn for_listener(
        &self,
        listener: usize,
        asks: impl Fn(Option<&str>) -> bool + Send + Sync + 'static,
    ) -> Option<ListenerTls> {
        let served = self.served[listener].as_ref()?;
        let policy = match &served.clients {
            Some(clients) => CertificatePolicy::Required(Arc::clone(&clients.cas)),
            None => CertificatePolicy::Optional(Arc::new(asks)),
        };
        Some(ListenerTls::new(Arc::clone(&served.certificate), policy))
    }

    pub fn for_http(&self) -> Option<Arc<ServerConfig>> {
        Some(ListenerTls::https_config(&self.served.last()?.as_ref()?.certificate))
    }

    /// The file that clients must trust, if any listener uses the server's own CA.
    pub fn ca_file(&self) -> Option<&Path> {
        self.ca.as_ref().map(|(ca, _)| ca.file.as_path())
    }

    /// Every certificate that was loaded from a file or got by ACME. Those that the server issues itself never come near their end.
    pub fn in_use(&self) -> Vec<CertificateInUse> {
        let own = self.ca.as_ref().map(|(ca, _)| CertificateInUse {
            role: CertificateRole::OwnCa,
            file: ca.file.clone(),
            validity: ca.validity.clone(),
        });
        let served = self.served.iter().flatten().flat_map(|served| {
            let chains = match &served.source {
                Source::Files { in_use, .. } | Source::Acme { in_use, .. } => &in_use[..],
                Source::Issued { .. } => &[],
            };
            chains.iter().chain(served.clients.iter().flat_map(|clients| &clients.in_use))
        });
        distinct(served.chain(&own))
    }

    /// Logs what has expired or soon will: after each load, when that changes, and daily.
    pub fn log_expiries(&mut self, in_use: &[CertificateInUse]) {
        let warnings = warnings(in_use);
        if !self.logged.as_ref().is_some_and(|(logged, at)| *logged == warnings && is_within_a_day(*at)) {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            self.logged = Some((warnings, SystemTime::now()));
        }
    }

    /// Serves what was loaded for the same listeners from new settings.
    pub fn replace(&mut self, new: Self) {
        self.ca = new.ca;
        self.logged = None;
        for (served, new) in self.served.iter_mut().flatten().zip(new.served.into_iter().flatten()) {
            served.certificate.replace(Arc::into_inner(new.certificate).expect("it has not been handed out"));
            served.source = new.source;
            served.clients = new.clients;
        }
    }

    /// Takes up certificates that have changed or are due, and says whether there were any. A failure leaves the
    /// old one serving.
    pub fn renew(&mut self, issued: &[AcmeCertificate]) -> bool {
        let mut has_changed = false;
        for served in self.served.iter_mut().flatten() {
            match served.source.renewal(self.ca.as_ref(), issued) {
                Ok(Some(certificate)) => {
                    served.certificate.replace(certificate);
                    has_changed = true;
                }
                Ok(None) => {}
                Err(error) => tracing::warn!("still serving the old certificate: {error:#}"),
            }
        }
        has_changed
    }
}

impl ServedCertificate {
    fn from_acme(issued: &[AcmeCertificate]) -> Result<Self> {
        let (certificate, in_use) = acme::load(issued)?;
        let source = Source::Acme { issued: issued.into(), in_use };
        Ok(Self { certificate: Arc::new(certificate), source, clients: None })
    }

    fn from_files(files: &IdentityFiles) -> Result<Self> {
        let tried = read(files);
        let (certificate, in_use) = load_files(files)?;
        Ok(Self {
            certificate: Arc::new(certificate),
            source: Source::Files { files: files.clone(), seen: tried.clone(), tried, in_use },
            clients: None,
        })
    }
}

impl Clients {
    fn load(file: &Path) -> Result<Self> {
        let cas = Arc::new(ClientCas::load(file)?);
        Ok(Self { in_use: describe(CertificateRole::ClientCa, file, cas.certificates()), cas })
    }
}

impl Source {
    fn renewal(
        &mut self,
        ca: Option<&(LocalCa, ServerKeys)>,
        latest: &[AcmeCertificate],
    ) -> Result<Option<ServerCertificate>> {
        match self {
            Self::Acme { issued, .. } if issued == latest => Ok(None),
            Self::Acme { issued, in_use } => {
                *issued = latest.into();
                let (certificate, loaded) = acme::load(latest)?;
                *in_use = loaded;
                Ok(Some(certificate))
            }
            Self::Files { files, tried, seen, in_use } => {
                // A chain cut short between two certificates would load, so wait for it to hold still.
                let contents = read(files);
                let is_still = contents == *seen;
                *seen = contents;
                if !is_still || seen == tried {
                    return Ok(None);
                }
                tried.clone_from(seen);
                let (certificate, loaded) = load_files(files)?;
                *in_use = loaded;
                for (cert, _) in files.pairs() {
                    tracing::info!("serving the renewed certificate in {}", cert.display());
                }
                Ok(Some(certificate))
            }
            Self::Issued { at, .. } if is_within_a_day(*at) => Ok(None),
            Self::Issued { listener, domain, at } => {
                *at = SystemTime::now();
                ca.map(|(ca, keys)| ca.issue(&names(listener, domain.as_deref())?, keys)).transpose()
            }
        }
    }
}

fn load_files(files: &IdentityFiles) -> Result<(ServerCertificate, Vec<CertificateInUse>)> {
    let mut identities = Vec::new();
    let mut in_use = Vec::new();
    for (cert, key) in files.pairs() {
        let identity = weirmq_net::read_identity(cert, key)?;
        in_use.extend(describe(CertificateRole::Server, cert, &identity.cert));
        identities.push(identity);
    }
    Ok((ServerCertificate::new(identities), in_use))
}

fn describe(role: CertificateRole, file: &Path, certificates: &[CertificateDer]) -> Vec<CertificateInUse> {
    let validities = certificates.iter().filter_map(|der| Validity::of(der));
    validities.map(|validity| CertificateInUse { role, file: file.into(), validity }).collect()
}

/// Several listeners may name the same file.
fn distinct<'a>(in_use: impl Iterator<Item = &'a CertificateInUse>) -> Vec<CertificateInUse> {
    let mut seen = HashSet::new();
    in_use.filter(|certificate| seen.insert(*certificate)).cloned().collect()
}

fn warnings(in_use: &[CertificateInUse]) -> Vec<String> {
    let now = OffsetDateTime::now_utc();
    in_use.iter().filter_map(|certificate| certificate.warning(now)).collect()
}

/// It is `false` too if the clock has been set back.
fn is_within_a_day(since: SystemTime) -> bool {
    since.elapsed().is_ok_and(|age| age < DAY)
}

/// Whether its certificate is from the server's own CA.
pub fn uses_local_ca(listener: &ListenerSettings) -> bool {
    listener.url.transport.is_secure() && listener.files.is_none() && !listener.uses_acme
}

fn read(files: &IdentityFiles) -> Option<Contents> {
    files.pairs().flat_map(|(cert, key)| [cert, key]).map(|file| std::fs::read(file).ok()).collect()
}

/// All the names by which clients may reach a listener, the public one first.
fn names(listener: &ListenerSettings, broker_domain: Option<&str>) -> Result<Vec<String>> {
    let bound = listener.url.resolve()?[0].ip();
    let public = listener.public_url.iter().map(|url| url.host.clone());
    let written = (!bound.is_unspecified()).then(|| listener.url.host.clone());
    let addresses = reachable_at(bound).into_iter().map(|ip| ip.to_string());
    let for_brokers = broker_domain.into_iter().flat_map(|domain| [domain.into(), format!("*.{domain}")]);
    let mut names: Vec<String> = Vec::new();
    for name in public.chain(["localhost".into()]).chain(written).chain(addresses).chain(for_brokers) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

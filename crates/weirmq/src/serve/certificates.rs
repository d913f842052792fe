//! Each TLS listener's certificate, kept current while the server runs.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rustls::ServerConfig;
use weirmq_net::{ClientCas, ServerCertificate};

use super::ca::LocalCa;
use crate::config::{IdentityFiles, ListenerSettings, Settings};
use crate::machine::reachable_at;

/// How often the server's own certificates are issued anew. It goes by the wall clock, as they do.
const REISSUE_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Certificates {
    ca: Option<LocalCa>,
    /// By listener, and then for HTTP.
    served: Vec<Option<ServedCertificate>>,
}

struct ServedCertificate {
    certificate: Arc<ServerCertificate>,
    source: Source,
    clients: Option<ClientCas>,
}

enum Source {
    /// `tried` is what was last loaded, whether or not that worked. `seen` is what the last look found.
    Files {
        files: IdentityFiles,
        tried: Option<Contents>,
        seen: Option<Contents>,
    },
    Issued {
        listener: ListenerSettings,
        at: SystemTime,
    },
}

/// The certificate and the key, as they stand on disk.
type Contents = [Vec<u8>; 2];

impl Certificates {
    pub fn load(settings: &Settings) -> Result<Self> {
        let ca = settings
            .listeners
            .iter()
            .any(uses_local_ca)
            .then(|| LocalCa::open(&settings.data_dir))
            .transpose()?;
        let served = settings.listeners.iter().map(|listener| {
            let served = match (&listener.files, &ca) {
                (Some(files), _) => ServedCertificate::from_files(files)?,
                (None, Some(ca)) if uses_local_ca(listener) => ServedCertificate {
                    certificate: Arc::new(ca.issue(&names(listener)?)?),
                    source: Source::Issued { listener: listener.clone(), at: SystemTime::now() },
                    clients: None,
                },
                _ => return Ok(None),
            };
            Ok(Some(ServedCertificate {
                clients: listener.client_ca.as_deref().map(ClientCas::load).transpose()?,
                ..served
            }))
        });
        let http = settings.http_files.as_ref().map(ServedCertificate::from_files).transpose();
        Ok(Self { served: served.chain([http]).collect::<Result<_>>()?, ca })
    }

    pub fn for_listener(&self, listener: usize) -> Option<Arc<ServerConfig>> {
        self.served[listener].as_ref().map(|served| served.certificate.server_config(served.clients.clone()))
    }

    pub fn for_http(&self) -> Option<Arc<ServerConfig>> {
        self.for_listener(self.served.len() - 1)
    }

    /// The file that clients must trust, if any listener uses the server's own CA.
    pub fn ca_file(&self) -> Option<&Path> {
        self.ca.as_ref().map(|ca| ca.file.as_path())
    }

    /// Serves what was loaded for the same listeners from new settings.
    pub fn replace(&mut self, new: Self) {
        self.ca = new.ca;
        for (served, new) in self.served.iter_mut().flatten().zip(new.served.into_iter().flatten()) {
            served.certificate.replace(Arc::into_inner(new.certificate).expect("it has not been handed out"));
            served.source = new.source;
            served.clients = new.clients;
        }
    }

    /// Takes up certificates that have changed or are due. A failure leaves the old one serving.
    pub fn renew(&mut self) {
        for served in self.served.iter_mut().flatten() {
            match served.source.renewal(self.ca.as_ref()) {
                Ok(Some(certificate)) => served.certificate.replace(certificate),
                Ok(None) => {}
                Err(error) => tracing::warn!("still serving the old certificate: {error:#}"),
            }
        }
    }
}

impl ServedCertificate {
    fn from_files(files: &IdentityFiles) -> Result<Self> {
        let tried = read(files);
        let certificate = Arc::new(ServerCertificate::load(&files.cert, &files.key)?);
        Ok(Self {
            certificate,
            source: Source::Files { files: files.clone(), seen: tried.clone(), tried },
            clients: None,
        })
    }
}

impl Source {
    fn renewal(&mut self, ca: Option<&LocalCa>) -> Result<Option<ServerCertificate>> {
        match self {
            Self::Files { files, tried, seen } => {
                // A chain cut short between two certificates would load, so wait for it to hold still.
                let contents = read(files);
                let is_still = contents == *seen;
                *seen = contents;
                if !is_still || seen == tried {
                    return Ok(None);
                }
                tried.clone_from(seen);
                let certificate = ServerCertificate::load(&files.cert, &files.key)?;
                tracing::info!("serving the renewed certificate in {}", files.cert.display());
                Ok(Some(certificate))
            }
            Self::Issued { at, .. } if at.elapsed().is_ok_and(|age| age < REISSUE_INTERVAL) => Ok(None),
            Self::Issued { listener, at } => {
                *at = SystemTime::now();
                ca.map(|ca| ca.issue(&names(listener)?)).transpose()
            }
        }
    }
}

/// Whether its certificate is from the server's own CA.
pub fn uses_local_ca(listener: &ListenerSettings) -> bool {
    listener.url.transport.is_secure() && listener.files.is_none()
}

fn read(files: &IdentityFiles) -> Option<Contents> {
    Some([std::fs::read(&files.cert).ok()?, std::fs::read(&files.key).ok()?])
}

/// All the names by which clients may reach a listener, the public one first.
fn names(listener: &ListenerSettings) -> Result<Vec<String>> {
    let bound = listener.url.resolve()?[0].ip();
    let public = listener.public_url.iter().map(|url| url.host.clone());
    let written = (!bound.is_unspecified()).then(|| listener.url.host.clone());
    let addresses = reachable_at(bound).into_iter().map(|ip| ip.to_string());
    let mut names: Vec<String> = Vec::new();
    for name in public.chain(["localhost".into()]).chain(written).chain(addresses) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

//! Opening the server's ports, and the addresses at which clients find them.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Result, anyhow};

use crate::config::{ListenerSettings, Settings};
use crate::endpoint::Endpoint;
use crate::machine::reachable_at;

const HTTPS_PORT: u16 = 443;

pub struct Sockets {
    /// By listener.
    pub mqtt: Vec<TcpListener>,
    pub http: TcpListener,
    /// Plain HTTP on loopback, for this machine's commands, if `http` has TLS or is not on loopback alone.
    /// It has connections of its own, so they get through however busy the public port is.
    pub local: Option<TcpListener>,
    /// For ACME, unless its challenges come to `http`.
    pub challenges: Option<TcpListener>,
}

impl Sockets {
    pub fn open(settings: &Settings) -> Result<Self> {
        let addresses = settings.listeners.iter().map(|listener| Ok(listener.url.resolve()?[0]));
        let addresses: Vec<_> = addresses.collect::<Result<_>>()?;
        // `[::]` takes IPv4 clients too, unless another listener is there for them.
        let bind = |address: SocketAddr| {
            weirmq_net::bind(
                address,
                !addresses.iter().any(|other| other.is_ipv4() && other.port() == address.port()),
            )
        };
        let mqtt = settings.listeners.iter().zip(&addresses).map(|(listener, &address)| {
            bind(address).map_err(|error| {
                bind_error(&error, &listener.url.to_string(), "--listen or the listener's url")
            })
        });
        let mqtt = mqtt.collect::<Result<_>>()?;
        let http = bind(settings.http).map_err(|error| {
            bind_error(&error, &format!("http://{}", settings.http), "--http or http.listen")
        })?;
        let is_public = settings.http_has_tls() || !settings.http.ip().is_loopback();
        let local = is_public.then(|| bind((Ipv4Addr::LOCALHOST, 0).into())).transpose()?;
        let listen = settings.services.acme.as_ref().map(|acme| acme.listen);
        let challenges =
            listen.filter(|address| address.port() == 0 || *address != settings.http).map(|address| {
                bind(address).map_err(|error| bind_error(&error, &format!("http://{address}"), "acme.listen"))
            });
        Ok(Self { mqtt, http, local, challenges: challenges.transpose()? })
    }

    pub fn local_url(&self) -> io::Result<String> {
        Ok(format!("http://{}", self.local.as_ref().unwrap_or(&self.http).local_addr()?))
    }
}

pub fn bind_error(error: &io::Error, url: &str, setting: &str) -> anyhow::Error {
    let fix = match error.kind() {
        ErrorKind::AddrInUse => "Stop the program that has this port, or choose another port",
        ErrorKind::PermissionDenied => {
            "A port below 1024 needs CAP_NET_BIND_SERVICE; grant that, or choose a higher port"
        }
        _ => "Choose an address that this machine has",
    };
    anyhow!("cannot listen on {url}: {error}. {fix} with {setting}")
}

/// What clients should be told to connect to.
pub fn public_urls(settings: &Settings, listener: &ListenerSettings, bound: SocketAddr) -> Vec<Endpoint> {
    let url = |host: &str| Endpoint::new(listener.url.transport, host, bound.port());
    let domain = acme_domain(settings).filter(|_| listener.uses_acme || !bound.ip().is_loopback());
    match (&listener.public_url, domain) {
        (Some(url), _) => vec![url.clone()],
        (None, Some(domain)) => vec![url(domain)],
        (None, None) => reachable_at(bound.ip()).iter().map(|ip| url(&ip.to_string())).collect(),
    }
}

pub fn web_urls(settings: &Settings, bound: SocketAddr) -> Vec<String> {
    let scheme = if settings.http_has_tls() { "https" } else { "http" };
    let url = |ip| format!("{scheme}://{}", SocketAddr::new(ip, bound.port()));
    match (&settings.http_public_url, acme_domain(settings).filter(|_| settings.http_uses_acme())) {
        (Some(url), _) => vec![url.0.clone()],
        (None, Some(domain)) if bound.port() == HTTPS_PORT => vec![format!("https://{domain}")],
        (None, Some(domain)) => vec![format!("https://{domain}:{}", bound.port())],
        (None, None) => reachable_at(bound.ip()).into_iter().map(url).collect(),
    }
}

fn acme_domain(settings: &Settings) -> Option<&str> {
    settings.services.acme.as_ref().map(|acme| &*acme.domains[0])
}

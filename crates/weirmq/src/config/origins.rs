//! The setting `allowed_origins`, and the server's own names, which are its default.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use weirmq_net::{AllowedOrigins, OriginPolicy, is_loopback};

use super::{ListenerSettings, WebUrl};
use crate::machine::{host_name, reachable_at};

#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct OriginList(pub AllowedOrigins);

impl TryFrom<Vec<String>> for OriginList {
    type Error = String;

    fn try_from(written: Vec<String>) -> Result<Self, String> {
        let (any, named): (Vec<_>, Vec<_>) = written.iter().partition(|text| text.trim() == "*");
        let parse = |text: &String| text.parse().map_err(|fix| format!("{text:?} is not an origin; {fix}"));
        let origins = named.into_iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self(if any.is_empty() { AllowedOrigins::Listed(origins) } else { AllowedOrigins::Any }))
    }
}

/// One policy for each listener, and then one for the HTTP port.
pub fn policies(
    listeners: &[ListenerSettings],
    http: SocketAddr,
    http_public_url: Option<&WebUrl>,
    http_allowed: AllowedOrigins,
    acme_domains: &[String],
) -> Vec<OriginPolicy> {
    let own_names = [&own_names(listeners, http, http_public_url), acme_domains].concat();
    let policy = |allowed, is_loopback| OriginPolicy { allowed, own_names: own_names.clone(), is_loopback };
    let for_listeners = listeners
        .iter()
        .map(|listener| policy(listener.allowed_origins.clone(), is_loopback(&listener.url.host)));
    for_listeners.chain([policy(http_allowed, http.ip().is_loopback())]).collect()
}

fn own_names(
    listeners: &[ListenerSettings],
    http: SocketAddr,
    http_public_url: Option<&WebUrl>,
) -> Vec<String> {
    let host = host_name();
    let mut names = vec![format!("{host}.local"), host];
    let mut bound = vec![http.ip()];
    for listener in listeners {
        match listener.url.host.parse::<IpAddr>() {
            Ok(address) => bound.push(address),
            Err(_) => names.push(listener.url.host.clone()),
        }
        if let Some(url) = &listener.public_url {
            names.push(url.host.clone());
        }
    }
    if let Some(url) = http_public_url {
        names.push(url.host());
    }
    names.extend(bound.into_iter().flat_map(reachable_at).map(|address| address.to_string()));
    names.sort();
    names.dedup();
    names
}

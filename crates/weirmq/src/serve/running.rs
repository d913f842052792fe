//! What changes while the server runs: reloads, renewed certificates, expiries and metering.

use std::net::SocketAddr;
use std::path::absolute;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use parking_lot::RwLock;
use weirmq_api::cluster::{Peers, View};
use weirmq_api::{Api, ListenerView, Site};
use weirmq_engine::Memory;
use weirmq_net::ListenerOptions;
use weirmq_registry::Saving;

use super::certificates::Certificates;
use super::sockets::{public_urls, web_urls};
use crate::config::{Flags, Settings};

/// How often credentials, bans and keys are looked at for their expiry.
const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_READING: u64 = 5;
/// A killed server loses the usage of this many ticks, if that is notable or the server is a cluster's node.
const TICKS_PER_SAVE: u64 = 25;
/// The same for any usage.
const TICKS_PER_FULL_SAVE: u64 = 60 * TICKS_PER_SAVE;

pub struct Running {
    pub settings: Settings,
    pub certificates: Certificates,
    pub api: Arc<Api>,
    pub http: SocketAddr,
    /// By listener.
    pub ports: Vec<(SocketAddr, Arc<RwLock<ListenerOptions>>)>,
}

impl Running {
    /// Everything that can fail comes before the first change.
    pub fn reload(&mut self, flags: &Flags) -> Result<()> {
        let settings = Settings::load(flags)?;
        if let Some(name) = self.settings.needs_restart_for(&settings) {
            bail!("a change to {name} needs a restart");
        }
        let certificates = Certificates::load(&settings)?;
        self.api.registry.configure(settings.hosting.clone())?;
        self.certificates.replace(certificates);
        self.settings = settings;
        self.apply();
        Ok(())
    }

    /// Hands the settings to the parts that go by them.
    pub fn apply(&self) {
        let Self { settings, certificates, api, http, ports } = self;
        api.stores.set_max_disk(settings.store.max_disk);
        api.host.memory.set_budget(settings.max_memory);
        api.guard.set_limits(settings.address_limits);
        let mut listeners = Vec::new();
        for (index, (listener, (bound, options))) in settings.listeners.iter().zip(ports).enumerate() {
            let tls = certificates.for_listener(index);
            let own_ca = tls.is_some() && listener.files.is_none();
            *options.write() = ListenerOptions { tls, trusted_proxies: listener.trusted_proxies.clone() };
            listeners.extend(public_urls(listener, *bound).into_iter().map(|url| ListenerView {
                url: url.to_string(),
                anonymous: listener.anonymous.clone(),
                own_ca,
                mutual_tls: listener.client_ca.is_some(),
            }));
        }
        let ca_file = certificates.authority_file().and_then(|path| absolute(path).ok());
        let site = Site {
            url: web_urls(settings, *http).swap_remove(0),
            listeners,
            own_listener: ports.len(),
            ca_certificate: ca_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok()),
            ca_file,
            trusted_proxies: settings.http_trusted_proxies.clone(),
        };
        *api.site.write() = site;
    }
}

/// Runs until it is dropped.
pub async fn keep_books(api: Arc<Api>) {
    let mut is_short_of_memory = false;
    for tick in 1.. {
        tokio::time::sleep(TICK).await;
        is_short_of_memory = report_memory(&api.host.memory, is_short_of_memory);
        let registry = Arc::clone(&api.registry);
        let view = api.peers.as_ref().map(Peers::view);
        let work = move || {
            registry.expire(view.as_ref().is_none_or(|view| view.is_coordinator()))?;
            if tick % TICKS_PER_READING == 0 { registry.meter(saving(tick, view.as_deref())) } else { Ok(()) }
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(work).await {
            tracing::error!("{error}");
        }
    }
}

/// Logs when the memory budget is used up, and when a tenth of it is free again. Returns which holds now.
fn report_memory(memory: &Memory, was_short: bool) -> bool {
    let is_short = if was_short { memory.used() > memory.budget() / 10 * 9 } else { memory.is_spent() };
    if is_short && !was_short {
        tracing::warn!(
            "the server is at max_memory ({}). New sessions, subscriptions and retained messages are refused. \
             Delete some, or raise max_memory",
            ByteSize(memory.budget())
        );
    } else if was_short && !is_short {
        tracing::info!("the server has memory again");
    }
    is_short
}

fn saving(tick: u64, cluster: Option<&View>) -> Saving {
    match cluster {
        _ if !tick.is_multiple_of(TICKS_PER_SAVE) => Saving::None,
        Some(view) if !view.is_in_touch || view.sync_fault.is_some() => Saving::None,
        // The other nodes show a broker's usage as it was last saved.
        Some(_) => Saving::All,
        None if tick.is_multiple_of(TICKS_PER_FULL_SAVE) => Saving::All,
        None => Saving::IfNotable,
    }
}

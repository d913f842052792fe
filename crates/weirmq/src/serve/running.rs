//! What changes while the server runs: reloads, renewed certificates, expiries and metering.

use std::net::SocketAddr;
use std::path::absolute;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use parking_lot::RwLock;
use tokio::sync::watch;
use weirmq_api::cluster::ClusterStatus;
use weirmq_api::{Api, ListenerView, Site, mail};
use weirmq_engine::{Memory, free_retained_caches};
use weirmq_net::ListenerOptions;
use weirmq_outbound::{Dialler, MailServer};
use weirmq_registry::{ExpiredRows, OidcProvider, SaveUsage, Timestamp};

use super::certificates::{Certificates, uses_local_ca};
use super::sockets::{public_urls, web_urls};
use crate::config::{AcmeSettings, Flags, Settings};

/// How often credentials, bans and keys are looked at for their expiry.
const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_READING: u64 = 5;
/// A killed server loses the usage of this many ticks, if that is notable or the server is a cluster's node.
const TICKS_PER_SAVE: u64 = 25;
/// The same for any usage.
const TICKS_PER_FULL_SAVE: u64 = 60 * TICKS_PER_SAVE;
/// How often records that have grown too old are deleted. They are hidden as soon as they are.
const TICKS_PER_CLEANING: u64 = 12 * TICKS_PER_FULL_SAVE;

pub struct Running {
    pub settings: Settings,
    pub certificates: Certificates,
    pub api: Arc<Api>,
    pub dialler: Arc<Dialler>,
    pub http: SocketAddr,
    /// For the task that renews certificates.
    pub acme: Option<watch::Sender<AcmeSettings>>,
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
        let acme = Arc::clone(self.api.registry.read().acme());
        let certificates = Certificates::load(&settings, &acme.certificates)?;
        self.api.registry.configure(settings.hosting.clone())?;
        self.certificates.replace(certificates);
        self.settings = settings;
        self.apply();
        self.watch_certificates();
        Ok(())
    }

    /// Takes up renewed certificates, and warns of those that have expired or soon will.
    pub fn watch_certificates(&mut self) {
        let acme = Arc::clone(self.api.registry.read().acme());
        if self.certificates.renew(&acme.certificates) {
            self.api.site.write().certificates = self.certificates.in_use();
        }
        self.certificates.log_expiries(&self.api.site.read().certificates);
    }

    /// Hands the settings to the parts that go by them.
    pub fn apply(&self) {
        let Self { settings, certificates, api, dialler, http, ports, acme } = self;
        let services = &settings.services;
        if let Some((sender, new)) = acme.as_ref().zip(services.acme.clone()) {
            sender.send_replace(new);
        }
        const CHECKED: &str = "it was checked when the configuration was read";
        api.outbox.set_server(services.mail.as_ref().map(|mail| MailServer::new(mail).expect(CHECKED)));
        dialler.set_allowed(&settings.hosting.egress_allow);
        api.stores.set_max_disk(settings.store.max_disk);
        api.partition.memory.set_budget(settings.max_memory);
        api.partition.memory.set_retained_cache(settings.retained_cache);
        api.limiter.set_limits(settings.address_limits);
        let mut listeners = Vec::new();
        for (index, (listener, (bound, options))) in settings.listeners.iter().zip(ports).enumerate() {
            let registry = Arc::clone(&api.registry);
            let tls = certificates
                .for_listener(index, move |name| registry.auth_index().wants_certificate(index, name));
            let own_ca = uses_local_ca(listener);
            *options.write() = ListenerOptions { tls, trusted_proxies: listener.trusted_proxies.clone() };
            listeners.extend(public_urls(settings, listener, *bound).into_iter().map(|url| ListenerView {
                url: url.to_string(),
                broker: listener.broker.clone(),
                anonymous: listener.anonymous.clone(),
                own_ca,
                mutual_tls: listener.client_ca.is_some(),
            }));
        }
        let ca_file = certificates.ca_file().and_then(|path| absolute(path).ok());
        let site = Site {
            url: web_urls(settings, *http).swap_remove(0),
            listeners,
            websocket_listener: ports.len(),
            ca_certificate: ca_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok()),
            ca_file,
            certificates: certificates.in_use(),
            trusted_proxies: settings.http_trusted_proxies.clone(),
            oidc: services
                .oidc
                .clone()
                .map(|oidc| Arc::new(OidcProvider::new(oidc, Arc::clone(dialler)).expect(CHECKED))),
            has_acme: services.acme.is_some(),
        };
        *api.site.write() = site;
    }
}

/// Ends what has expired, meters usage, keeps the right connectors running and acts on a shortage of memory,
/// until it is dropped.
pub async fn run_maintenance(api: Arc<Api>) {
    let mut is_short_of_memory = false;
    for tick in 1.. {
        tokio::time::sleep(TICK).await;
        is_short_of_memory = report_memory(&api.partition.memory, is_short_of_memory);
        adjust_wall_clock(&api);
        let cluster = api.cluster_status();
        let api = Arc::clone(&api);
        let work = move || maintain(&api, tick, cluster.as_deref());
        if let Ok(Err(error)) = tokio::task::spawn_blocking(work).await {
            tracing::error!("{error}");
        }
    }
}

fn maintain(api: &Api, tick: u64, cluster: Option<&ClusterStatus>) -> Result<(), weirmq_registry::Error> {
    api.update_connectors();
    let registry = &api.registry;
    free_caches_if_short(api);
    let deletes_rows = cluster.is_none_or(ClusterStatus::is_coordinator);
    registry.expire(if deletes_rows { ExpiredRows::Delete } else { ExpiredRows::Keep })?;
    if !tick.is_multiple_of(TICKS_PER_READING) {
        return Ok(());
    }
    if api.outbox.has_server() {
        let notices = registry.write().take_quota_notices();
        notices.iter().for_each(|notice| mail::send_quota_notice(api, notice));
    }
    if tick.is_multiple_of(TICKS_PER_SAVE) {
        api.save_audit_log();
    }
    registry.record_usage(save_usage_at(tick, cluster))?;
    if deletes_rows && tick % TICKS_PER_CLEANING == TICKS_PER_SAVE {
        registry.delete_old_records(Timestamp::now())?;
    }
    Ok(())
}

pub fn free_caches_if_short(api: &Api) {
    if api.partition.memory.is_tight() {
        // The registry's lock is released before anything is freed.
        let brokers = Vec::from_iter(
            api.registry.read().brokers().all().values().map(|entry| Arc::clone(entry.broker())),
        );
        free_retained_caches(brokers);
    }
}

/// The system's clock may be set while the server runs, as on a board without a battery.
pub fn adjust_wall_clock(api: &Api) {
    api.partition.wall_clock.adjust(api.clock.at(Instant::now()), weirmq_store::wall_clock());
}

/// Logs when the memory budget is used up, and when a tenth of it is free again. Gives whether memory is short now.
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

fn save_usage_at(tick: u64, cluster: Option<&ClusterStatus>) -> SaveUsage {
    match cluster {
        _ if !tick.is_multiple_of(TICKS_PER_SAVE) => SaveUsage::No,
        Some(status) if !status.has_lease() || status.sync_fault.is_some() => SaveUsage::No,
        // The other nodes show a broker's usage as it was last saved.
        Some(_) => SaveUsage::Yes,
        None if tick.is_multiple_of(TICKS_PER_FULL_SAVE) => SaveUsage::Yes,
        None => SaveUsage::IfNotable,
    }
}

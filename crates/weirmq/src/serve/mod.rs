//! `weirmq serve` and `weirmq check`.

mod authority;
mod certificates;
mod sockets;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use weirmq_control::Admission;
use weirmq_engine::{Broker, BrokerId, Plan, Shard};
use weirmq_net::{Identity, Listener, Workers};
use weirmq_store::{Clock, Folder, Store, StoreThread};

use self::certificates::Certificates;
use self::sockets::Sockets;
use crate::config::{Flags, Settings};
use crate::terminal::say;

/// How often certificate files are looked at.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct CheckArgs {
    /// The TOML configuration file
    #[arg(long, short, env = "WEIRMQ_CONFIG", value_name = "FILE")]
    config: PathBuf,
}

/// Does all that a start would, short of opening ports and writing files.
pub fn check(args: &CheckArgs) -> Result<()> {
    let settings = Settings::load(&Flags::locating(Some(args.config.clone()), None))?;
    for listener in &settings.listeners {
        listener.url.resolve()?;
        listener.files.as_ref().map(|files| Identity::load(&files.cert, &files.key)).transpose()?;
    }
    say(format_args!("{} is valid.", args.config.display()));
    Ok(())
}

pub fn run(flags: &Flags) -> Result<()> {
    let settings = Settings::load(flags)?;
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::from(settings.log_level))
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .init();
    weirmq_net::raise_open_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(flags, settings))
}

async fn serve(flags: &Flags, settings: Settings) -> Result<()> {
    // Before anything is announced, so that a signal never finds its default action.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let folder = Folder::lock(&settings.data_dir)?;
    let sockets = Sockets::open(&settings)?;
    let certificates = Certificates::load(&settings)?;
    let banner = banner(&settings, &sockets, &certificates)?;
    let workers = Workers::new(settings.workers).context("cannot set up the workers")?;
    let origin = Instant::now();
    let (store, mut recovered) = Store::open(folder, settings.store, workers.host(), Clock::wall())?;
    let clock = Clock::new(origin, recovered.now);
    let broker = Broker::new(workers.host(), BrokerId::DEFAULT, Plan::UNLIMITED);
    let saved = recovered.brokers.remove(&BrokerId::DEFAULT).unwrap_or_default();
    let shards =
        Shard::restore(&broker, &saved, clock.at(Instant::now())).map_err(weirmq_store::Error::from)?;
    drop(saved);
    report_recovery(&broker, &shards);
    let (store_ended, mut store_has_ended) = tokio::sync::oneshot::channel();
    let store =
        StoreThread::spawn(store, clock, || _ = store_ended.send(())).context("cannot start the store")?;
    let admission = Arc::new(Admission::new(broker, anonymous_by_listener(&settings)));
    let listeners =
        sockets.mqtt.into_iter().zip(&settings.listeners).enumerate().map(|(index, (socket, listener))| {
            Listener {
                socket,
                tls: certificates.identity(index).map(Identity::server_config),
                websocket: listener.url.transport.is_websocket(),
            }
        });
    let server = workers
        .start(listeners.collect(), Arc::clone(&admission) as _, clock, vec![shards])
        .context("cannot start the workers")?;
    let mut http = tokio::spawn(weirmq_control::http::serve(sockets.http));
    say(banner);

    let mut running = Running { settings, certificates, admission, store };
    let mut watch = tokio::time::interval(WATCH_INTERVAL);
    watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            // Stopping it below gives the reason.
            _ = &mut store_has_ended => break Ok(()),
            ended = &mut http => break ended?.context("the HTTP interface has stopped"),
            _ = watch.tick() => running.certificates.renew(),
            _ = hangup.recv() => match running.reload(flags) {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(error) => tracing::error!("nothing was reloaded: {error:#}"),
            },
        }
    };
    tracing::info!("stopping");
    http.abort();
    tokio::task::spawn_blocking(|| server.stop()).await?;
    running.store.stop()?;
    outcome
}

fn report_recovery(broker: &Broker, shards: &[Shard]) {
    let sessions: usize = shards.iter().map(Shard::session_count).sum();
    let (pending, retained) =
        (shards.iter().map(|shard| shard.ledger().pending).sum::<u64>(), broker.retained_count());
    if sessions + retained > 0 {
        tracing::info!(sessions, pending, retained, "recovered");
    }
}

/// What a reload can change.
struct Running {
    settings: Settings,
    certificates: Certificates,
    admission: Arc<Admission>,
    store: StoreThread,
}

impl Running {
    /// Everything that can fail comes before the first change.
    fn reload(&mut self, flags: &Flags) -> Result<()> {
        let settings = Settings::load(flags)?;
        if let Some(name) = self.settings.needs_restart_for(&settings) {
            bail!("a change to {name} needs a restart");
        }
        self.certificates.replace(Certificates::load(&settings)?);
        self.admission.set_anonymous(anonymous_by_listener(&settings));
        self.store.set_max_disk(settings.store.max_disk);
        self.settings = settings;
        Ok(())
    }
}

fn anonymous_by_listener(settings: &Settings) -> Vec<bool> {
    settings.listeners.iter().map(|listener| listener.anonymous).collect()
}

fn banner(settings: &Settings, sockets: &Sockets, certificates: &Certificates) -> Result<String> {
    let (version, workers) = (env!("CARGO_PKG_VERSION"), settings.workers);
    let mut lines = vec![format!(
        "WeirMQ {version} with {workers} worker{}, data in {}",
        if workers == 1 { "" } else { "s" },
        settings.data_dir.display()
    )];
    for (listener, socket) in settings.listeners.iter().zip(&sockets.mqtt) {
        let access = if listener.anonymous {
            "admits anonymous clients"
        } else {
            "refuses anonymous clients (see --allow-anonymous)"
        };
        for url in sockets::public_urls(listener, socket.local_addr()?) {
            lines.push(format!("  {:<28} {access}", url.to_string()));
        }
    }
    for url in sockets::web_urls(settings, sockets.http.local_addr()?) {
        lines.push(format!("  {url}/healthz"));
    }
    if let Some(path) = certificates.authority_file() {
        lines.push(format!("TLS clients should trust {}", path.display()));
    }
    lines.push(if std::io::stdout().is_terminal() { "Ready. Ctrl-C stops it." } else { "Ready." }.into());
    Ok(lines.join("\n"))
}

//! `weirmq serve` and `weirmq check`.

mod authority;
mod banner;
mod certificates;
mod logging;
mod running;
mod sockets;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use weirmq_control::http::{self, Api, Token};
use weirmq_control::{Admission, Registry, backup};
use weirmq_engine::Shard;
use weirmq_net::{ClientAuthorities, Guard, Identity, Listener, Server, Workers};
use weirmq_store::{Clock, Directory, Folder, Store, StoreThread};

use self::certificates::Certificates;
use self::running::Running;
use self::sockets::Sockets;
use crate::config::{Flags, Settings};
use crate::files::{self, TOKEN_FILE, URL_FILE};
use crate::terminal::say;

const TOKEN_VARIABLE: &str = "WEIRMQ_ADMIN_TOKEN";
/// Connections to the port that is for this machine's commands alone.
const LOCAL_CONNECTIONS: usize = 4;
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
        listener.client_ca.as_deref().map(ClientAuthorities::load).transpose()?;
    }
    for files in
        settings.listeners.iter().map(|listener| &listener.files).chain([&settings.http_files]).flatten()
    {
        Identity::load(&files.cert, &files.key)?;
    }
    say(format_args!("{} is valid.", args.config.display()));
    Ok(())
}

pub fn run(flags: &Flags) -> Result<()> {
    let settings = Settings::load(flags)?;
    logging::init(settings.log_level, settings.log_format);
    weirmq_net::raise_open_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(flags, settings))
}

async fn serve(flags: &Flags, settings: Settings) -> Result<()> {
    // Before anything is announced, so that a signal never finds its default action.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let (store_ended, mut store_has_ended) = oneshot::channel();
    let Started { mut running, server, store, mut http } = start(settings, store_ended)?;
    let books = tokio::spawn(running::keep_books(Arc::clone(&running.api.registry)));
    tokio::spawn(logging::report_omissions());
    let mut watch = tokio::time::interval(WATCH_INTERVAL);
    watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            // Stopping it below gives the reason.
            _ = &mut store_has_ended => break Ok(()),
            Some(ended) = http.join_next() => break ended?.context("the HTTP interface has stopped"),
            _ = watch.tick() => running.certificates.renew(),
            _ = hangup.recv() => match running.reload(flags) {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(error) => tracing::error!("nothing was reloaded: {error:#}"),
            },
        }
    };
    tracing::info!("stopping");
    // Commands must not take the token to whatever gets this port next.
    let _ = std::fs::remove_file(running.settings.data_dir.join(URL_FILE));
    http.abort_all();
    books.abort();
    tokio::task::spawn_blocking(|| server.stop()).await?;
    store.stop()?;
    running.api.registry.meter(true)?;
    outcome
}

struct Started {
    running: Running,
    server: Server,
    store: StoreThread,
    http: JoinSet<std::io::Result<()>>,
}

fn start(settings: Settings, store_ended: oneshot::Sender<()>) -> Result<Started> {
    let folder = Folder::lock(&settings.data_dir)?;
    ensure!(
        !settings.data_dir.join(backup::RESTORING_FILE).exists(),
        "a restore into {} was not finished. Empty that directory, and run `weirmq restore` again",
        settings.data_dir.display()
    );
    let sockets = Sockets::open(&settings)?;
    let certificates = Certificates::load(&settings)?;
    let workers = Workers::new(settings.workers).context("cannot set up the workers")?;
    let (host, origin) = (Arc::clone(workers.host()), Instant::now());
    let (store, recovered) = Store::open(Arc::clone(&folder) as _, settings.store, &host, Clock::wall())?;
    let (clock, directory) = (Clock::new(origin, recovered.now), Directory::open(folder)?);
    let (registry, shards) = Registry::open(
        directory,
        &host,
        settings.hosting.clone(),
        recovered.brokers,
        clock.at(Instant::now()),
    )?;
    report_recovery(&shards);
    let token = Token::new(&admin_token(&settings.data_dir)?);
    if let Err(error) = files::write_whole(&settings.data_dir.join(URL_FILE), &sockets.local_url()?, 0o644) {
        tracing::warn!("commands will need --server: {error:#}");
    }
    let store =
        StoreThread::spawn(store, clock, || _ = store_ended.send(())).context("cannot start the store")?;

    let (guard, data_dir) = (Arc::<Guard>::default(), settings.data_dir.clone());
    let admission = Arc::new(Admission::new(&registry, Arc::clone(&guard)).context("cannot start a thread")?);
    let (registry, remote, site) = (Arc::new(registry), workers.remote(), Default::default());
    let api = Arc::new(Api {
        registry,
        host,
        remote,
        store: store.handle().clone(),
        guard,
        clock,
        token,
        data_dir,
        site,
        throttles: Default::default(),
        portal: weirmq_portal::file,
    });
    let (mut listeners, mut ports) = (Vec::new(), Vec::new());
    for (socket, listener) in sockets.mqtt.into_iter().zip(&settings.listeners) {
        let options = Arc::default();
        ports.push((socket.local_addr()?, Arc::clone(&options)));
        listeners.push(Listener { socket, websocket: listener.url.transport.is_websocket(), options });
    }
    let running =
        Running { settings, certificates, api: Arc::clone(&api), http: sockets.http.local_addr()?, ports };
    running.apply();
    let server = workers
        .start(listeners, admission, Arc::clone(&api.guard), clock, shards)
        .context("cannot start the workers")?;

    let first = if running.settings.lan { api.registry.first_credential()? } else { None };
    say(banner::banner(&running, first, api.registry.first_link()?));
    let (mut http, tls) = (JoinSet::new(), running.certificates.for_http());
    http.spawn(http::serve(Arc::clone(&api), sockets.http, tls, weirmq_net::http_connection_limit()));
    sockets.local.map(|socket| http.spawn(http::serve(api, socket, None, LOCAL_CONNECTIONS)));
    Ok(Started { running, server, store, http })
}

fn token_from_environment() -> Option<String> {
    std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into())
}

fn admin_token(data_dir: &Path) -> Result<String> {
    if let Some(text) = token_from_environment() {
        return files::tidy_token(&text).context(TOKEN_VARIABLE);
    }
    if !data_dir.join(TOKEN_FILE).exists() {
        files::write_whole(&data_dir.join(TOKEN_FILE), &(weirmq_control::random_secret() + "\n"), 0o600)?;
    }
    files::read_token(data_dir)
}

/// `shards` are by broker.
fn report_recovery(shards: &[Vec<Shard>]) {
    let all = || shards.iter().flatten();
    let (sessions, pending): (usize, u64) =
        (all().map(Shard::session_count).sum(), all().map(|shard| shard.ledger().pending).sum());
    let retained: usize = shards.iter().map(|own| own[0].broker().retained_count()).sum();
    if sessions + retained > 0 {
        tracing::info!(sessions, pending, retained, "recovered");
    }
}

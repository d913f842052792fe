//! `weirmq serve` and `weirmq check`.

mod acme;
mod banner;
mod ca;
mod certificates;
mod cluster;
mod logging;
mod running;
mod sockets;
mod storage;
mod unready;

use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use weirmq_api::{Api, OperatorToken, backup};
use weirmq_cluster::Peers;
use weirmq_connectors::Supervisor;
use weirmq_net::{AddressLimiter, Listener, Server, ServerBuilder};
use weirmq_outbound::Dialler;
use weirmq_registry::LoginService;
use weirmq_store::{DataDir, Reserve};

use self::certificates::Certificates;
pub use self::cluster::cluster_secrets;
use self::running::Running;
use self::sockets::Sockets;
use self::storage::{OpenedStorage, Storage};
use crate::config::{Flags, Settings};
use crate::files::{self, TOKEN_FILE, URL_FILE};
use crate::terminal::print_out;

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

/// Reads the certificates that the settings name, and gives the warnings about them.
pub fn check_certificates(settings: &Settings) -> Result<Vec<String>> {
    Certificates::check(settings)
}

/// Does all that a start would, short of opening ports and writing files.
pub fn check(args: &CheckArgs) -> Result<()> {
    let settings = Settings::load(&Flags::locating(Some(args.config.clone()), None))?;
    for listener in &settings.listeners {
        listener.url.resolve()?;
    }
    for warning in Certificates::check(&settings)? {
        print_out(format_args!("Warning: {warning}."));
    }
    if let Some(cluster) = &settings.cluster {
        cluster.access()?;
        cluster.monitors(settings.store.durability)?;
    }
    print_out(format_args!("{} is valid.", args.config.display()));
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

    let folder = DataDir::lock(&settings.data_dir)?;
    let Started { mut running, server, mut storage, peers, mut http } = tokio::select! {
        biased;
        started = start(settings, &folder) => started?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    let maintenance = tokio::spawn(running::run_maintenance(Arc::clone(&running.api)));
    // A node says that it is ready once the cluster has settled, and a single server at once.
    let mut settling = pin!(async {
        if let Some(peers) = &peers {
            peers.until(|status| status.has_settled).await;
        }
    });
    let renewal = running.acme.as_ref().map(|settings| {
        tokio::spawn(acme::keep_renewing(
            Arc::clone(&running.api),
            Arc::clone(&running.dialler),
            settings.subscribe(),
        ))
    });
    let mut is_announced = false;
    tokio::spawn(logging::report_omissions());
    let mut watch = tokio::time::interval(WATCH_INTERVAL);
    watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let outcome = loop {
        tokio::select! {
            biased;
            () = &mut settling, if !is_announced => match banner::announce(&running) {
                Ok(()) => is_announced = true,
                failure => break failure,
            },
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            outcome = storage.failure() => break outcome,
            Some(ended) = http.join_next() => break ended?.context("the HTTP interface has stopped"),
            _ = watch.tick() => running.watch_certificates(),
            _ = hangup.recv() => match running.reload(flags) {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(error) => tracing::error!("nothing was reloaded: {error:#}"),
            },
        }
    };
    tracing::info!("stopping");
    // Commands must not take the token to whatever gets this port next.
    let _ = std::fs::remove_file(running.settings.data_dir.join(URL_FILE));
    // A node goes on answering, as others send it requests until it has left.
    if peers.is_none() {
        http.abort_all();
    }
    for task in renewal.into_iter().chain([maintenance]) {
        task.abort();
    }
    running.api.save_audit_log();
    running.api.connectors.stop();
    storage.stop(server, &running.api.registry).await?;
    outcome
}

struct Started {
    running: Running,
    server: Server,
    storage: Storage,
    /// `None` on a single server.
    peers: Option<Peers>,
    http: JoinSet<io::Result<()>>,
}

async fn start(settings: Settings, folder: &Arc<DataDir>) -> Result<Started> {
    cluster::check_data_dir(&settings)?;
    ensure!(
        !settings.data_dir.join(backup::RESTORING_FILE).exists(),
        "a restore or an import into {} was not finished. Empty that directory, and run `weirmq restore` or \
         `weirmq import` again",
        settings.data_dir.display()
    );
    let sockets = Sockets::open(&settings)?;
    let workers = ServerBuilder::new(settings.workers).context("cannot set up the workers")?;
    let partition = Arc::clone(workers.partition());
    // Recovery goes by these.
    partition.memory.set_budget(settings.max_memory);
    partition.memory.set_retained_cache(settings.retained_cache);
    let joined = match &settings.cluster {
        Some(own) => Some(cluster::join(&settings, own, &sockets, &workers).await?),
        None => None,
    };
    let certificates = Certificates::load(&settings, &[])?;
    let OpenedStorage { mut storage, registry, stores, clock, shards, link, reserve } = match joined {
        Some(joined) => OpenedStorage::cluster(joined)?,
        None => OpenedStorage::store(folder, &settings, &partition)?,
    };
    let token = OperatorToken::new(&admin_token(&settings.data_dir)?);
    if let Err(error) = write_local_url(&settings.data_dir, &sockets.local_url()?, reserve.as_deref()) {
        tracing::warn!("commands will need --server: {error:#}");
    }

    let limiter = Arc::<AddressLimiter>::default();
    let dialler = Arc::new(Dialler::new(workers.pool().fd_budget()));
    let logins = LoginService::new(Arc::clone(&registry), Arc::clone(&limiter), Arc::clone(&dialler))
        .context("cannot start a thread")?;
    let peers = link.as_ref().map(|(peers, _)| peers.clone());
    let api = Arc::new(Api {
        registry,
        partition,
        workers: workers.pool(),
        connectors: Arc::new(Supervisor::new(workers.pool(), Arc::clone(&dialler))),
        stores,
        cluster: peers.clone().map(|peers| Arc::new(peers) as _),
        limiter,
        clock,
        token,
        data_dir: settings.data_dir.clone(),
        site: Default::default(),
        outbox: Default::default(),
        throttles: Default::default(),
        portal: weirmq_portal::file,
    });
    let mut listeners = Vec::new();
    let mut ports = Vec::new();
    for (socket, listener) in sockets.mqtt.into_iter().zip(&settings.listeners) {
        let options = Arc::default();
        ports.push((socket.local_addr()?, Arc::clone(&options)));
        listeners.push(Listener { socket, websocket: listener.url.transport.is_websocket(), options });
    }
    let acme = settings.services.acme.clone().map(tokio::sync::watch::Sender::new);
    let mut running = Running {
        acme,
        settings,
        certificates,
        api: Arc::clone(&api),
        dialler,
        http: sockets.http.local_addr()?,
        ports,
    };
    running::adjust_wall_clock(&api);
    running.apply();
    running.watch_certificates();
    running::free_caches_if_short(&api);
    let router = peers.clone().map(|peers| Arc::new(peers) as _);
    let server = workers
        .start(listeners, Arc::new(logins), router, Arc::clone(&api.limiter), clock, shards)
        .context("cannot start the workers")?;

    if let Storage::Cluster(node) = &mut storage {
        node.start();
    }
    let mut http = JoinSet::new();
    let tls = running.certificates.for_http();
    http.spawn(weirmq_api::serve(Arc::clone(&api), sockets.http, tls, weirmq_net::http_connection_limit()));
    if let Some((peers, socket)) = link {
        http.spawn(weirmq_cluster::serve_link(Arc::clone(&api), peers, socket));
    }
    if let Some(socket) = sockets.challenges {
        http.spawn(weirmq_api::serve_challenges(Arc::clone(&api), socket));
    }
    if let Some(socket) = sockets.local {
        http.spawn(weirmq_api::serve(api, socket, None, LOCAL_CONNECTIONS));
    }
    Ok(Started { running, server, storage, peers, http })
}

/// It may use the reserve, because the commands that empty a full disk find the server through this file.
fn write_local_url(data_dir: &Path, url: &str, reserve: Option<&Reserve>) -> io::Result<()> {
    let write = || {
        files::write_atomically(&data_dir.join(URL_FILE), url, 0o644)
            .map_err(|error| error.downcast().unwrap_or_else(io::Error::other))
    };
    match reserve {
        Some(reserve) => reserve.retry_with_space(url.len() as u64, 0, write),
        None => write(),
    }
}

fn token_from_environment() -> Option<String> {
    std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into())
}

fn admin_token(data_dir: &Path) -> Result<String> {
    if let Some(text) = token_from_environment() {
        return files::parse_token(&text).context(TOKEN_VARIABLE);
    }
    if !data_dir.join(TOKEN_FILE).exists() {
        files::write_atomically(
            &data_dir.join(TOKEN_FILE),
            &(weirmq_registry::random_secret() + "\n"),
            0o600,
        )?;
    }
    files::read_token(data_dir)
}

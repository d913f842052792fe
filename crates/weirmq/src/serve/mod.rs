//! `weirmq serve` and `weirmq check`.

mod authority;
mod certificates;
mod sockets;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use weirmq_control::Admission;
use weirmq_engine::{Broker, BrokerId, Plan};
use weirmq_net::{Identity, Listener, Workers};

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
    let settings = Settings::load(&Flags::for_file(args.config.clone()))?;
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

    let sockets = Sockets::open(&settings)?;
    let certificates = Certificates::load(&settings)?;
    let banner = banner(&settings, &sockets, &certificates)?;
    let workers = Workers::new(settings.workers).context("cannot set up the workers")?;
    let broker = Broker::new(workers.host(), BrokerId::DEFAULT, Plan::UNLIMITED);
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
        .start(listeners.collect(), Arc::clone(&admission) as _)
        .context("cannot start the workers")?;
    let mut http = tokio::spawn(weirmq_control::http::serve(sockets.http));
    say(banner);

    let mut running = Running { settings, certificates, admission };
    let mut watch = tokio::time::interval(WATCH_INTERVAL);
    watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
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
    outcome
}

/// What a reload can change.
struct Running {
    settings: Settings,
    certificates: Certificates,
    admission: Arc<Admission>,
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
        self.settings = settings;
        Ok(())
    }
}

fn anonymous_by_listener(settings: &Settings) -> Vec<bool> {
    settings.listeners.iter().map(|listener| listener.anonymous).collect()
}

fn banner(settings: &Settings, sockets: &Sockets, certificates: &Certificates) -> Result<String> {
    let (version, workers) = (env!("CARGO_PKG_VERSION"), settings.workers);
    let mut lines =
        vec![format!("WeirMQ {version} with {workers} worker{}", if workers == 1 { "" } else { "s" })];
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

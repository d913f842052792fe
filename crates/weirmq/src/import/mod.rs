//! `weirmq import mosquitto`.
//!
//! | Module | Turns | Into |
//! |---|---|---|
//! | `listeners`, `limits` | `mosquitto.conf` | `weirmq.toml` |
//! | `acl`, `dynamic_security`, `rules` | One file's rules | Rules of which the first match decides |
//! | `security`, `logins` | The users of each listener | Credentials, roles and authenticators |
//! | `bridges` | `connection` blocks | Connectors |
//! | `state` | `mosquitto.db` | The log |

mod acl;
mod bridges;
mod destination;
mod dynamic_security;
mod limits;
mod listeners;
mod logins;
mod owners;
mod report;
mod rules;
mod security;
mod state;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use toml::{Table, toml};
use weirmq_engine::Partition;
use weirmq_mosquitto::Place;
use weirmq_mosquitto::config::Config;
use weirmq_registry::{ApplyOptions, BrokerSpec, DEFAULT_BROKER, Metadata, Registry};
use weirmq_store::MetadataStore;

use self::destination::Destination;
use self::limits::Limits;
use self::listeners::Listener;
use self::logins::Logins;
use self::owners::Owners;
use self::report::Report;
use crate::config::{Flags, Settings};
use crate::serve::check_certificates;
use crate::terminal::print_out;

#[derive(Subcommand)]
pub enum Command {
    /// Import listeners, users, access rules, bridges, sessions and messages. Stop Mosquitto first
    Mosquitto(MosquittoArgs),
}

#[derive(Args)]
pub struct MosquittoArgs {
    /// Its configuration, such as /etc/mosquitto/mosquitto.conf. As for Mosquitto, relative paths in that start from
    /// the working directory
    config: PathBuf,
    /// The new data directory, which must be empty or absent
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    data_dir: Option<PathBuf>,
    /// The new configuration file, which must be absent
    #[arg(long, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Only give the report
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Command::Mosquitto(args): &Command) -> Result<()> {
    let report = import(args).context("nothing was imported")?;
    print_out(if args.json { serde_json::to_string_pretty(&report)? } else { report.to_text() });
    Ok(())
}

fn import(args: &MosquittoArgs) -> Result<Report> {
    let mut report = Report::default();
    let origin = Place::file(&args.config);
    let mut config = Config::read(&args.config)?;
    let mut listeners = listeners::take(&mut config, &origin, &mut report)?;
    let (logins, mut spec) = Logins::build(&mut listeners, &mut report)?;
    let limits = Limits::take(&mut config.global, &listeners, &mut report)?;
    let database = state::open(&mut config.global, &origin, &mut report)?;
    let sessions = database.as_ref().map_or(&[][..], |opened| &opened.database.sessions);
    let bridge_names = bridges::add(config.bridges, sessions, &mut spec, &mut report)?;
    report.add_unused(config.global);
    report.count_settings(listeners.len(), &spec);

    if let Some(Listener { place, .. }) =
        listeners.iter().find(|listener| !args.dry_run && listener.is_in_use())
    {
        let message = "this port is in use. If Mosquitto still runs, its latest sessions and messages have not moved. Stop it, \
                       and import again.";
        report.danger(place, message);
    }

    let destination = match args.data_dir.as_deref().zip(args.output.as_deref()).filter(|_| !args.dry_run) {
        Some((data_dir, output)) => Destination::open(data_dir, output)?,
        None => Destination::temporary()?,
    };
    let file = configuration(&listeners, &logins, limits.plan, &destination, &mut report)?;
    let text = format!(
        "# Made by `weirmq import mosquitto`. Its report says what differs from Mosquitto.\n\n{file}"
    );
    let settings = check(&text, &origin, &mut report)?;
    let registry = fill_registry(spec, &settings, &destination)?;
    if let Some(database) = database {
        let state = registry.read();
        let owners = Owners { registry: &state, listeners: &listeners, logins: &logins, bridge_names };
        let log = (!args.dry_run).then(|| destination.disk());
        state::import(database, &owners, limits.session_expiry, log, &mut report)?;
    }
    drop(registry);
    report.finish(args.output.as_deref().filter(|_| !args.dry_run));
    destination.finish(&text)?;
    Ok(report)
}

fn configuration(
    listeners: &[Listener],
    logins: &Logins,
    plan: Table,
    destination: &Destination,
    report: &mut Report,
) -> Result<Table> {
    let data_dir = absolute_text(destination.data_dir())?;
    let http = listeners::http_address(listeners, report);
    let tables = listeners.iter().map(|listener| listener.to_table(logins, destination));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    Ok(toml! {
        data_dir = data_dir
        listeners = tables
        [http]
        listen = http
        [default_broker]
        plan = "mosquitto"
        [plans]
        mosquitto = plan
    })
}

/// Does what `weirmq check` would.
fn check(text: &str, origin: &Place, report: &mut Report) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let settings = Settings::load(&Flags::locating(Some(file.path().into()), None));
    let settings = settings.context("the new configuration would not be valid")?;
    for warning in check_certificates(&settings)? {
        report.danger(origin, format_args!("{warning}."));
    }
    Ok(settings)
}

fn fill_registry(spec: BrokerSpec, settings: &Settings, destination: &Destination) -> Result<Registry> {
    let metadata = Metadata::single(MetadataStore::open(destination.disk())?);
    let partition: Arc<Partition> = Partition::new(1, |_, _| {});
    let registry = Registry::join(&metadata, &partition, 1, &settings.hosting)?;
    let options = ApplyOptions { account: None, prune: false, dry_run: false };
    registry.write().apply_specs(BTreeMap::from([(DEFAULT_BROKER.into(), spec)]), &options)?;
    Ok(registry)
}

/// Symbolic links stay, as certbot renews a certificate by changing one.
fn absolute_text(path: &Path) -> Result<String> {
    let text = std::path::absolute(path)?.into_os_string().into_string();
    text.ok().with_context(|| format!("the path {} is not UTF-8", path.display()))
}

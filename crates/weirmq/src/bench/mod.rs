//! `weirmq bench`: a load generator that checks every message it receives.

mod checker;
mod pacer;
mod pool;
mod publisher;
mod reconnect;
mod report;
mod sample;
mod scenario;
mod stats;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressStyle};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::kx_group;
use weirmq_codec::QoS;

use self::checker::PayloadHeader;
use self::pool::ClientPool;
use self::report::{Report, Samples};
use self::sample::Sample;
use self::scenario::{Scenario, Workload};
use crate::CommandLineError;
use crate::client::{Target, TargetArgs, parse_qos, parse_seconds};
use crate::terminal::print_out;

/// A broker that is silent for this long is taken to have nothing more to deliver.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct BenchArgs {
    /// The traffic to send. The flags below replace its sizes
    #[arg(default_value = "pairs-q1")]
    scenario: Scenario,
    /// How long to measure
    #[arg(long, visible_alias = "duration", value_name = "SECONDS", default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// How long to send before that
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = parse_seconds)]
    warmup: Duration,
    /// How many clients publish
    #[arg(long, value_name = "N", value_parser = between(1, 1_000_000))]
    publishers: Option<usize>,
    /// Where each publisher has its own subscriber, this is the number of pairs too. In `reconnect`, that of the devices
    #[arg(long, value_name = "N", value_parser = between(1, 1_000_000))]
    subscribers: Option<usize>,
    /// 0, 1 or 2
    #[arg(short, long, value_parser = parse_qos)]
    qos: Option<QoS>,
    /// At least 16
    #[arg(long, value_name = "BYTES", value_parser = between(PayloadHeader::BYTES as u64, 128 << 20))]
    payload: Option<usize>,
    /// Messages that a publisher may have undelivered or unacknowledged. In `reconnect`, devices that may be connecting
    #[arg(long, value_name = "N", value_parser = between(1, 32_768))]
    window: Option<usize>,
    /// Send this many messages a second in all, and measure their latency
    #[arg(long, value_name = "N", value_parser = between(1, 100_000_000))]
    rate: Option<usize>,
    /// In `reconnect`, make full TLS handshakes in place of resumed ones
    #[arg(long)]
    no_resume: bool,
    /// The broker's process on this Linux machine, to measure its CPU time and memory
    #[arg(long)]
    pid: Option<u32>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
}

fn between(low: u64, high: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(low..=high)
}

pub fn run(args: &BenchArgs) -> Result<()> {
    let target = Target::with_defaults(&args.target, args.scenario.default_version(), device_crypto())?;
    let workload = Workload::new(args);
    weirmq_net::raise_open_file_limit();
    if args.no_resume && !(args.scenario == Scenario::Reconnect && target.endpoint.transport.is_secure()) {
        return Err(CommandLineError("--no-resume is only for the scenario reconnect over TLS".into()).into());
    }
    if args.scenario == Scenario::Reconnect {
        if args.rate.is_some() || args.payload.is_some() {
            return Err(CommandLineError(
                "reconnect publishes nothing, so it takes no --rate or --payload".into(),
            )
            .into());
        }
        return reconnect::run(args, &target, &workload);
    }
    let style = ProgressStyle::with_template("{prefix:>10} [{wide_bar}] {msg:<24}")?.progress_chars("=> ");
    let bar = ProgressBar::new(0).with_style(style);
    let outcome = measure(args, &target, &workload, &bar);
    bar.finish_and_clear();
    let report = outcome?;
    print_out(if args.json { serde_json::to_string(&report)? } else { report.table() });
    if report.is_correct() { Ok(()) } else { bail!("not every message arrived once and in order") }
}

/// Devices offer no post-quantum key exchange, and a broker that has one would otherwise do more work than another.
fn device_crypto() -> Arc<CryptoProvider> {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..CryptoProvider::clone(&weirmq_net::crypto()) })
}

fn measure(args: &BenchArgs, target: &Target, workload: &Workload, bar: &ProgressBar) -> Result<Report> {
    let unloaded = Sample::take(args.pid)?;
    let mut pool = ClientPool::new(target, workload)?;
    let clients = workload.clients();
    bar.set_prefix("connecting");
    bar.set_length(clients.len() as u64);
    for spec in clients {
        pool.add(spec)?;
        bar.inc(1);
    }
    pool.await_handshakes(0)?;
    let connected = Sample::take(args.pid)?;

    pool.start();
    send_for(&mut pool, args.warmup, bar, "warming up")?;
    pool.stats().end_warmup();
    let start = Sample::take(args.pid)?;
    let delivered_before = pool.counts().delivered;
    send_for(&mut pool, args.seconds, bar, "measuring")?;
    let end = Sample::take(args.pid)?;
    let measured = pool.counts().delivered - delivered_before;

    pool.stop();
    bar.set_prefix("draining");
    let stopped = Instant::now();
    while pool.has_outstanding() && pool.last_progress().max(stopped).elapsed() < DRAIN_TIMEOUT {
        pool.turn()?;
    }
    let report =
        Report::new(workload, target, &mut pool, measured, Samples { unloaded, connected, start, end });
    pool.close()?;
    Ok(report)
}

fn send_for(pool: &mut ClientPool, duration: Duration, bar: &ProgressBar, stage: &'static str) -> Result<()> {
    bar.set_prefix(stage);
    bar.set_length(duration.as_millis() as u64);
    let start = Instant::now();
    let before = pool.counts().delivered;
    let mut shown = Duration::ZERO;
    while let elapsed = start.elapsed()
        && elapsed < duration
    {
        pool.turn()?;
        if elapsed > shown + Duration::from_millis(100) {
            shown = elapsed;
            bar.set_position(elapsed.as_millis() as u64);
            bar.set_message(format!(
                "{:.0} messages/s",
                (pool.counts().delivered - before) as f64 / elapsed.as_secs_f64()
            ));
        }
    }
    Ok(())
}

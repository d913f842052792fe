//! The scenario `reconnect`: devices with persistent sessions lose their connections, and all come back at once.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mio::{Events, Poll};
use rustls::ClientConfig;
use serde::Serialize;
use weirmq_codec::{Connect, Packet, Property, PropertyList, ReasonCode};
use weirmq_net::Buffers;

use super::BenchArgs;
use super::pool::{PARALLEL_HANDSHAKES, SESSION_EXPIRY, subscribe};
use super::report::figure_table;
use super::sample::Sample;
use super::scenario::{Scenario, Workload};
use super::stats::Stats;
use crate::client::{PacketStream, Target, refusal};
use crate::terminal::print_out;

/// A connection that a full listen backlog has dropped is tried again by the kernel, at growing intervals.
const TIMEOUT: Duration = Duration::from_secs(70);
const STARTS_PER_TURN: usize = 64;

#[derive(Serialize)]
struct Report {
    scenario: Scenario,
    url: String,
    protocol: String,
    devices: usize,
    /// Until the last device has its SUBACK.
    seconds: f64,
    reconnects_per_s: u64,
    reconnects_per_cpu_s: Option<u64>,
    /// From the start of the storm until a device has its SUBACK.
    latency_p50_us: Option<u64>,
    latency_p99_us: Option<u64>,
    /// TLS sessions that were resumed.
    resumed: u64,
    /// Connections that ended before their SUBACK, and were made again.
    retries: u64,
    lost_sessions: u64,
}

struct Device {
    tls: Option<Arc<ClientConfig>>,
    packets: Option<PacketStream>,
}

/// What all devices do on connecting.
#[derive(Clone, Copy, PartialEq)]
enum Visit {
    /// Each subscribes, as devices do whether or not their session is present.
    Persistent,
    /// It ends the sessions, so that none outlives the run.
    Clean,
}

/// How one visit of all devices went.
#[derive(Default)]
struct Tally {
    finished: usize,
    resumed: u64,
    new_sessions: u64,
    /// With the time that each device took, and the connections that ended early.
    stats: Stats,
}

struct Fleet<'a> {
    target: &'a Target,
    workload: &'a Workload,
    address: SocketAddr,
    poll: Poll,
    buffers: Buffers,
    devices: Vec<Device>,
}

pub fn run(args: &BenchArgs, target: &Target, workload: &Workload) -> Result<()> {
    let count = workload.subscribers;
    let devices =
        (0..count).map(|_| Device { tls: target.device_tls(!args.no_resume), packets: None }).collect();
    let address = target.working_address()?;
    let mut fleet =
        Fleet { target, workload, address, poll: Poll::new()?, buffers: Buffers::default(), devices };
    fleet.connect_all(Visit::Persistent, PARALLEL_HANDSHAKES)?;
    fleet.drop_all(args.warmup);

    let start = Sample::take(args.pid)?;
    let mut tally = fleet.connect_all(Visit::Persistent, args.window.unwrap_or(count))?;
    let end = Sample::take(args.pid)?;
    fleet.drop_all(args.warmup);
    fleet.connect_all(Visit::Clean, PARALLEL_HANDSHAKES)?;

    let seconds = (end.at - start.at).as_secs_f64();
    let [latency_p50_us, latency_p99_us] = tally.stats.latency_percentiles([50, 99]);
    let report = Report {
        scenario: workload.scenario,
        url: target.endpoint.to_string(),
        protocol: target.version.to_string(),
        devices: count,
        seconds,
        reconnects_per_s: (count as f64 / seconds) as u64,
        reconnects_per_cpu_s: end
            .cpu_seconds_since(&start)
            .filter(|cpu| *cpu > 0.0)
            .map(|cpu| (count as f64 / cpu) as u64),
        latency_p50_us,
        latency_p99_us,
        resumed: tally.resumed,
        retries: tally.stats.disconnects(),
        lost_sessions: tally.new_sessions,
    };
    print_out(if args.json { serde_json::to_string(&report)? } else { report.table() });
    ensure!(report.lost_sessions == 0, "not every device found its session");
    Ok(())
}

impl Fleet<'_> {
    /// Without DISCONNECT, and then leaves the broker time to notice.
    fn drop_all(&mut self, pause: Duration) {
        self.devices.iter_mut().for_each(|device| device.packets = None);
        std::thread::sleep(pause);
    }

    /// At most `parallel` devices are in the middle of connecting.
    fn connect_all(&mut self, visit: Visit, parallel: usize) -> Result<Tally> {
        let mut events = Events::with_capacity(1024);
        let mut tally = Tally::default();
        let mut started = 0;
        let start = Instant::now();
        let mut last_progress = start;
        while tally.finished < self.devices.len() {
            // Those that have begun go on meanwhile, as they would on machines of their own.
            let allowed = self.devices.len().min(tally.finished + parallel);
            for _ in 0..(allowed - started).min(STARTS_PER_TURN) {
                self.connect(started, visit)?;
                started += 1;
            }
            match self.poll.poll(&mut events, Some(Duration::from_secs((started == allowed).into()))) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
            for event in &events {
                let number = event.token().0;
                let Some(packets) = &mut self.devices[number].packets else { continue };
                packets.stream.handle_event(event);
                if self.read(number, visit, &mut tally)? {
                    tally.finished += 1;
                    last_progress = Instant::now();
                    tally.stats.record_latency((last_progress - start).as_nanos() as u64);
                }
            }
            ensure!(
                last_progress.elapsed() < TIMEOUT,
                "the broker stopped answering after {} devices",
                tally.finished
            );
        }
        Ok(tally)
    }

    fn connect(&mut self, number: usize, visit: Visit) -> Result<()> {
        let Self { target, workload, .. } = *self;
        let device = &mut self.devices[number];
        device.packets = None;
        let socket = mio::net::TcpStream::connect(self.address)
            .with_context(|| format!("cannot connect to {}", target.endpoint))?;
        let packets =
            device.packets.insert(target.begin(socket, device.tls.clone(), self.poll.registry(), number)?);
        let mut properties = PropertyList::default();
        if visit == Visit::Persistent {
            properties.push(Property::SessionExpiry, SESSION_EXPIRY);
        }
        let client_id = format!("{}c{number}", workload.tag);
        Connect {
            clean_start: visit == Visit::Clean,
            properties: properties.properties(),
            ..target.connect_packet(&client_id)
        }
        .encode(&mut packets.output);
        packets.flush();
        Ok(())
    }

    /// Returns `true` if the device has just finished connecting.
    fn read(&mut self, number: usize, visit: Visit, tally: &mut Tally) -> Result<bool> {
        let Self { target, workload, .. } = *self;
        let Some(packets) = &mut self.devices[number].packets else { return Ok(false) };
        let (mut has_finished, mut ending) = (false, None);
        while packets.stream.is_readable() && ending.is_none() {
            ending = packets.receive(&mut self.buffers, |frame, out| {
                match Packet::decode(frame, target.version)? {
                    Packet::ConnAck(connack) if connack.code != ReasonCode::SUCCESS => {
                        bail!(
                            "the broker refused a connection: {}",
                            refusal(connack.code, connack.properties)
                        );
                    }
                    Packet::ConnAck(connack) if visit == Visit::Persistent => {
                        tally.new_sessions += u64::from(!connack.session_present);
                        subscribe(&workload.filters(number), workload.qos, target.version, out);
                    }
                    Packet::SubAck(ack)
                        if let Some(&code) = ack.codes.iter().find(|code| code.is_failure()) =>
                    {
                        bail!("the broker refused a subscription: {}", refusal(code, ack.properties));
                    }
                    Packet::ConnAck(_) | Packet::SubAck(_) => has_finished = true,
                    _ => {}
                }
                Ok(())
            })?;
        }
        if has_finished {
            tally.resumed += u64::from(packets.stream.has_resumed_tls());
            packets.stream.deregister(self.poll.registry())?;
        } else if let Some(ending) = ending {
            // One that has never worked is a mistake in the flags.
            ensure!(
                tally.finished > 0 || tally.stats.disconnects() < self.devices.len() as u64,
                "no device can connect: {ending}"
            );
            tally.stats.record_disconnect();
            self.connect(number, visit)?;
        } else {
            packets.flush();
        }
        Ok(has_finished)
    }
}

impl Report {
    fn table(&self) -> String {
        let rows = [
            ("Reconnections a second", Some(self.reconnects_per_s)),
            ("Reconnections a CPU-second", self.reconnects_per_cpu_s),
            ("Median wait, µs", self.latency_p50_us),
            ("99th percentile, µs", self.latency_p99_us),
            ("TLS sessions resumed", Some(self.resumed)),
            ("Retries", Some(self.retries)),
            ("Lost sessions", Some(self.lost_sessions)),
        ];
        let Self { url, protocol, devices, seconds, .. } = self;
        format!(
            "{url}, MQTT {protocol}: {devices} devices were back in {seconds:.2} s\n{}",
            figure_table(&rows)
        )
    }
}

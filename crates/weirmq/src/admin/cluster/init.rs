//! `weirmq cluster init`: deciding what runs where, and writing a folder for each host.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf, absolute};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustls::pki_types::DnsName;
use serde_json::json;
use weirmq_cluster::{DEFAULT_PARTITIONS, MAX_PARTITIONS};

use super::secrets::Secrets;
use super::templates::{self, CA_FILE, KEY_FILE, NATS_CERT_FILE, NATS_FILE, NATS_KEY_FILE, NODE_FILE};
use crate::CommandLineError;
use crate::config::{PartitionCount, Size};
use crate::terminal::{is_control, print_out};

/// The first hosts run NATS. Any others run only a node.
const NATS_SERVERS: usize = 3;
/// Each node has at least this many partitions by default, so that they spread evenly.
const PARTITIONS_PER_NODE: usize = 4;
/// The highest port that is used, before any offset.
const HIGHEST_PORT: usize = 8883;

#[derive(Args)]
pub struct InitArgs {
    /// The machines, by the names or addresses at which they reach each other. Each gets a node, and the first three
    /// also a NATS server. A host that is named again gets the next ports
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<Host>,
    /// Where to write a folder for each host. It must be empty or absent
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Where each host will have the files of its folder [default: where they are written]
    #[arg(long, value_name = "DIR")]
    config_dir: Option<PathBuf>,
    /// Where each host will keep its data, in the folders nats and weirmq [default: beside its files]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The most that each NATS server may store. Its disk needs half as much again, for Raft's log
    #[arg(long, value_name = "SIZE", default_value = "10 GiB")]
    storage: Size<{ 32 << 20 }>,
    /// How many partitions, and so the most nodes that can ever run brokers [default: 16, or 4 for each host]
    #[arg(long, value_name = "N")]
    partitions: Option<PartitionCount>,
    /// Add this to every port
    #[arg(long, value_name = "N", default_value_t = 0)]
    port_offset: u16,
}

/// An IP address, or a host name in lower case.
#[derive(Clone, PartialEq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

/// One host's part of the cluster.
pub struct Machine {
    /// From 1.
    pub number: usize,
    pub host: Host,
    pub has_nats: bool,
    pub config_dir: PathBuf,
    pub state_dir: PathBuf,
    port_offset: u16,
}

/// The whole cluster.
pub struct Layout {
    pub machines: Vec<Machine>,
    pub storage_bytes: u64,
    pub partitions: usize,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        match text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            Ok(address) if address.is_unspecified() => Err("the other hosts cannot connect to a wildcard"),
            Ok(address) => Ok(Self::Address(address)),
            Err(_) if DnsName::try_from(text).is_ok() => {
                Ok(Self::Name(text.trim_end_matches('.').to_lowercase()))
            }
            Err(_) => Err(
                "write a host like 10.0.0.1 or mq1.example.com, without a port, and with spaces between hosts",
            ),
        }
    }
}

impl Host {
    pub fn name(&self) -> String {
        match self {
            Self::Address(address) => address.to_string(),
            Self::Name(name) => name.clone(),
        }
    }

    /// The address to listen on. What a name stands for is known only on that machine.
    fn listen_address(&self) -> IpAddr {
        match self {
            Self::Address(address) => *address,
            Self::Name(name) if name == "localhost" => Ipv4Addr::LOCALHOST.into(),
            Self::Name(_) => Ipv4Addr::UNSPECIFIED.into(),
        }
    }
}

impl Machine {
    pub fn name(&self) -> String {
        format!("node-{}", self.number)
    }

    /// `HOST:PORT`, for the other hosts. Here and below, `port` is without the offset.
    pub fn remote(&self, port: u16) -> String {
        match &self.host {
            Host::Address(address) => SocketAddr::new(*address, port + self.port_offset).to_string(),
            Host::Name(name) => format!("{name}:{}", port + self.port_offset),
        }
    }

    pub fn listen(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.host.listen_address(), port + self.port_offset)
    }

    /// For a port that only this machine should reach.
    pub fn loopback(&self, port: u16) -> SocketAddr {
        let address = Some(self.host.listen_address()).filter(IpAddr::is_loopback);
        SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port + self.port_offset)
    }
}

impl InitArgs {
    pub fn run(&self, is_json: bool) -> Result<()> {
        let output = absolute(&self.output)?;
        let layout = self.layout(&output)?;
        ensure!(
            output.read_dir().map_or(!output.exists(), |mut entries| entries.next().is_none()),
            "{} is not an empty folder. New credentials would lock out a cluster that runs with those in it, so \
             give another --output",
            output.display()
        );
        let secrets = Secrets::generate()?;
        for machine in &layout.machines {
            let folder = output.join(machine.name());
            write_folder(&folder, machine, &layout, &secrets)
                .with_context(|| format!("cannot write {}", folder.display()))?;
        }
        report(&layout, &output, is_json);
        Ok(())
    }

    fn layout(&self, output: &Path) -> Result<Layout> {
        let wrong = |fix: &str| CommandLineError(fix.into());
        let count = self.hosts.len();
        ensure!(
            count != 2,
            wrong("NATS needs three hosts to outlive one. Give three or more, or one to try it out")
        );
        let default_partitions = (count * PARTITIONS_PER_NODE).clamp(DEFAULT_PARTITIONS, MAX_PARTITIONS);
        let partitions = self.partitions.map_or(default_partitions, |given| given.0);
        ensure!(
            count <= partitions,
            wrong("there are more hosts than partitions, so some would run no broker")
        );
        let mut machines = Vec::new();
        for (index, host) in self.hosts.iter().enumerate() {
            let repeats = self.hosts[..index].iter().filter(|earlier| *earlier == host).count();
            ensure!(
                repeats == 0 || (self.config_dir.is_none() && self.state_dir.is_none()),
                wrong("two nodes on one host cannot share --config-dir or --state-dir")
            );
            let port_offset = usize::from(self.port_offset) + repeats;
            ensure!(HIGHEST_PORT + port_offset <= u16::MAX.into(), wrong("--port-offset is too large"));
            let own_folder = output.join(format!("node-{}", index + 1));
            let config_dir = self.config_dir.as_ref().map_or(Ok(own_folder), absolute)?;
            let state_dir = self.state_dir.as_ref().map_or(Ok(config_dir.clone()), absolute)?;
            let is_plain = |path: &Path| path.to_str().is_some_and(|text| !text.contains(is_control));
            ensure!(
                is_plain(&config_dir) && is_plain(&state_dir),
                wrong("a folder's name must be UTF-8, without control characters")
            );
            machines.push(Machine {
                number: index + 1,
                host: host.clone(),
                has_nats: index < NATS_SERVERS,
                config_dir,
                state_dir,
                port_offset: port_offset as u16,
            });
        }
        Ok(Layout { machines, storage_bytes: self.storage.0, partitions })
    }
}

fn write_folder(folder: &Path, machine: &Machine, layout: &Layout, secrets: &Secrets) -> Result<()> {
    let mut files = vec![
        (NODE_FILE, templates::node(machine, layout, secrets)),
        (CA_FILE, secrets.ca_certificate()),
        (KEY_FILE, format!("{}\n", secrets.node_seed)),
    ];
    if machine.has_nats {
        let [certificate, key] = secrets.issue(&machine.host.name())?;
        files.push((NATS_FILE, templates::nats(machine, layout, secrets)));
        files.extend([(NATS_CERT_FILE, certificate), (NATS_KEY_FILE, key)]);
    }
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    for (name, text) in files {
        let mode = if [CA_FILE, NATS_CERT_FILE].contains(&name) { 0o644 } else { 0o600 };
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(folder.join(name))?
            .write_all(text.as_bytes())?;
    }
    Ok(())
}

fn report(layout: &Layout, output: &Path, is_json: bool) {
    let command = |program: &str, machine: &Machine, file| {
        let path = machine.config_dir.join(file).display().to_string();
        format!("{program} --config {}", shlex::try_quote(&path).expect("it has no control character"))
    };
    let nats = |machine: &Machine| machine.has_nats.then(|| command("nats-server", machine, NATS_FILE));
    let node = |machine: &Machine| command("weirmq serve", machine, NODE_FILE);
    if is_json {
        let hosts = layout.machines.iter().map(|machine| {
            let folder = output.join(machine.name()).display().to_string();
            json!({ "host": machine.host.name(), "folder": folder, "nats": nats(machine), "node": node(machine) })
        });
        return print_out(json!({ "partitions": layout.partitions, "hosts": Vec::from_iter(hosts) }));
    }
    for machine in &layout.machines {
        let folder = output.join(machine.name());
        let (host, target) = (machine.host.name(), machine.config_dir.display());
        if folder == machine.config_dir {
            print_out(format_args!("On {host}, with {target} at that same path, run:"));
        } else {
            print_out(format_args!("On {host}, with the files of {} in {target}, run:", folder.display()));
        }
        for line in nats(machine).into_iter().chain([node(machine)]) {
            print_out(format_args!("  {line}"));
        }
    }
    let status = command("weirmq cluster status", &layout.machines[0], NODE_FILE);
    print_out(format_args!("Start them in any order, and then on the first host run:\n  {status}"));
    print_out("The files hold secrets, so only their owner can read them.");
}

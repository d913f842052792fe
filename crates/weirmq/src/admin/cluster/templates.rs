//! The text of the configuration files that `weirmq cluster init` writes.

use std::path::Path;

use super::init::{Layout, Machine};
use super::secrets::Secrets;

pub const NATS_FILE: &str = "nats.conf";
pub const NATS_CERT_FILE: &str = "nats.pem";
pub const NATS_KEY_FILE: &str = "nats-key.pem";
pub const NODE_FILE: &str = "weirmq.toml";
pub const CA_FILE: &str = "nats-ca.pem";
pub const KEY_FILE: &str = "node.nk";

const NATS_PORT: u16 = 4222;
const ROUTE_PORT: u16 = 6222;
const LINK_PORT: u16 = 7222;
const MONITOR_PORT: u16 = 8222;

/// NATS reads paths from its working directory, so they are absolute.
pub fn nats(machine: &Machine, layout: &Layout, secrets: &Secrets) -> String {
    let Secrets { node_public_key, monitor_password, route_password, .. } = secrets;
    let [certificate, key, ca] =
        [NATS_CERT_FILE, NATS_KEY_FILE, CA_FILE].map(|file| quoted(&machine.config_dir.join(file)));
    let server = format!(
        r#"server_name: nats-{number}
listen: "{listen}"
# For this machine alone, as it asks for no login. The nodes use the system account.
http: "{http}"

jetstream {{
  store_dir: {store_dir}
  # The default is two minutes, which a power cut would lose.
  sync_interval: always
  # In bytes. Without it, the limit depends on what is free at each start.
  max_file_store: {storage_bytes}
}}

tls {{
  cert_file: {certificate}
  key_file: {key}
  timeout: 5
}}

authorization {{ timeout: 5 }}
system_account: SYS
accounts {{
  WEIRMQ {{
    jetstream: enabled
    users: [{{ nkey: {node_public_key} }}]
  }}
  SYS {{
    # It can only ask the servers about their settings, routes and storage.
    users: [{{
      user: monitor
      password: "{monitor_password}"
      permissions {{
        publish: ["$SYS.REQ.SERVER.PING.VARZ", "$SYS.REQ.SERVER.PING.ROUTEZ", "$SYS.REQ.SERVER.PING.JSZ"]
        subscribe: "_INBOX.>"
      }}
    }}]
  }}
}}
"#,
        number = machine.number,
        listen = machine.listen(NATS_PORT),
        http = machine.loopback(MONITOR_PORT),
        store_dir = quoted(&machine.state_dir.join("nats")),
        storage_bytes = layout.storage_bytes,
    );
    if layout.machines.len() == 1 {
        return server;
    }
    format!(
        r#"{server}
cluster {{
  name: weirmq
  listen: "{listen}"
  no_advertise: true
  authorization {{ user: route, password: "{route_password}", timeout: 5 }}
  tls {{
    cert_file: {certificate}
    key_file: {key}
    ca_file: {ca}
    timeout: 5
  }}
  routes: [
{routes}  ]
}}
"#,
        listen = machine.listen(ROUTE_PORT),
        routes = server_list(layout, &format!("nats://route:{route_password}@"), ROUTE_PORT),
    )
}

pub fn node(machine: &Machine, layout: &Layout, secrets: &Secrets) -> String {
    format!(
        r#"data_dir = {data_dir}

[[listeners]]
url = "mqtt://{mqtt}"

[[listeners]]
url = "mqtts://{mqtts}"
public_url = "mqtts://{public_mqtts}"

[http]
# For this machine alone. Give it `cert` and `key` before you open it to others.
listen = "{http}"

[cluster]
node_name = "{name}"
listen = "{link}"
# It applies only when the cluster is founded.
partitions = {partitions}
ca = "{CA_FILE}"
credentials = "{KEY_FILE}"
nats = [
{nats}]
monitor = [
{monitor}]
"#,
        data_dir = quoted(&machine.state_dir.join("weirmq")),
        mqtt = machine.listen(1883),
        mqtts = machine.listen(8883),
        public_mqtts = machine.remote(8883),
        http = machine.loopback(8080),
        name = machine.name(),
        link = machine.listen(LINK_PORT),
        partitions = layout.partitions,
        nats = server_list(layout, "tls://", NATS_PORT),
        monitor = server_list(layout, &format!("tls://monitor:{}@", secrets.monitor_password), NATS_PORT),
    )
}

/// A line with the URL of each NATS server.
fn server_list(layout: &Layout, prefix: &str, port: u16) -> String {
    let servers = layout.machines.iter().filter(|machine| machine.has_nats);
    servers.map(|server| format!("    \"{prefix}{}\",\n", server.remote(port))).collect()
}

/// Without control characters, a string in JSON is also one in TOML and in NATS's format.
fn quoted(path: &Path) -> String {
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

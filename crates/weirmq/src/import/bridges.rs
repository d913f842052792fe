//! Mosquitto's bridges, as connectors.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use weirmq_connectors::{Connector, FormerRoutes, Settings};
use weirmq_engine::CredentialId;
use weirmq_mosquitto::config::{Section, Setting};
use weirmq_mosquitto::database::Session;
use weirmq_outbound::Reach;
use weirmq_registry::BrokerSpec;

use super::listeners::{read_folder, read_pem};
use super::report::Report;

/// It leaves room for a number.
const MAX_NAME_BYTES: usize = 56;

/// Gives the name of each connector, by the client id of its bridge's session in Mosquitto.
pub fn add(
    bridges: Vec<Section>,
    sessions: &[Session],
    spec: &mut BrokerSpec,
    report: &mut Report,
) -> Result<HashMap<String, String>> {
    let mut names = HashMap::new();
    for mut section in bridges {
        let line = section.take("connection").expect("each section begins with one");
        let remote_id = section.take_all(&["clientid", "remote_clientid"]).pop();
        let remote_id =
            remote_id.map_or_else(|| default_client_id(&line.value, sessions), |setting| setting.value);
        let local_id =
            section.take("local_clientid").map_or(format!("local.{remote_id}"), |setting| setting.value);
        let settings = settings(&line, &remote_id, &mut section, report)?;
        let needs_psk = section.take("bridge_psk").is_some();
        report.add_unused(section);
        match check(settings) {
            Ok(_) if needs_psk => {
                let message = "this bridge uses TLS with a pre-shared key, which connectors lack. Use `weirmq connector set`.";
                report.not_moved(&line.place, message);
            }
            Ok(settings) => {
                let name = connector_name(&line.value, spec);
                names.insert(local_id, name.clone());
                spec.connectors.insert(name, settings);
            }
            Err(why) => {
                let message = format_args!(
                    "this bridge is left out, for its {why}. Make it with `weirmq connector set`."
                );
                report.not_moved(&line.place, message);
            }
        }
    }
    Ok(names)
}

/// Mosquitto makes it from its machine's name, which the database shows even if that was a container's.
fn default_client_id(name: &str, sessions: &[Session]) -> String {
    let end = format!(".{name}");
    let stored = sessions
        .iter()
        .filter_map(|session| session.client.id.strip_prefix("local."))
        .find(|id| id.ends_with(&end));
    stored.map_or_else(|| sysinfo::System::host_name().unwrap_or_default() + &end, String::from)
}

fn connector_name(written: &str, spec: &BrokerSpec) -> String {
    let plain = written.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-");
    let plain = plain.trim_start_matches(['-', '_', '.']);
    let name = if plain.is_empty() { "bridge" } else { &plain[..plain.len().min(MAX_NAME_BYTES)] };
    if spec.connectors.contains_key(name) {
        format!("{name}-{}", spec.connectors.len() + 1)
    } else {
        name.into()
    }
}

fn check(settings: Value) -> Result<Settings, String> {
    let mut settings: Settings = serde_json::from_value(settings).map_err(|error| error.to_string())?;
    let checked = settings.normalize().and_then(|()| {
        Connector::new(
            CredentialId::ANONYMOUS,
            "check",
            &settings,
            &FormerRoutes::default(),
            Reach::new(true),
        )
    });
    checked.map(|_| settings).map_err(|error| format!("{}: {}", error.field, error.message))
}

fn settings(line: &Setting, client_id: &str, section: &mut Section, report: &mut Report) -> Result<Value> {
    let mut last_of = |keys: &[&str]| section.take_all(keys).pop();
    let addresses =
        last_of(&["address", "addresses"]).ok_or_else(|| line.place.error("this bridge has no address"))?;
    let (ca_file, ca_folder) = (last_of(&["bridge_cafile"]), last_of(&["bridge_capath"]));
    let uses_system_cas =
        last_of(&["bridge_tls_use_os_certs"]).map_or(Ok(false), |setting| setting.flag())?;
    let scheme = if uses_system_cas || ca_file.is_some() || ca_folder.is_some() { "mqtts" } else { "mqtt" };
    let mut urls = addresses.value.split_whitespace().map(|address| url(scheme, address));
    let is_systems = |setting: &Setting| setting.value.starts_with("/etc/ssl/certs");
    let own_cas = ca_file.iter().filter(|file| !is_systems(file)).map(read_pem);
    let own_cas = own_cas.chain(ca_folder.iter().filter(|folder| !is_systems(folder)).map(read_folder));
    let read_key = |file: Setting| {
        std::fs::read_to_string(file.path())
            .with_context(|| format!("{}: cannot read {}", file.place, file.value))
    };
    let protocol = last_of(&["bridge_protocol_version"]);
    if let Some(setting) = protocol.as_ref().filter(|setting| setting.value == "mqttv31") {
        report.differs(&setting.place, "the bridge speaks MQTT 3.1.1. Check that the far broker does.");
    }
    let start_type = last_of(&["start_type"]).filter(|setting| setting.value != "automatic");
    if let Some(setting) = &start_type {
        report.differs(
            &setting.place,
            "a connector stays connected unless it is paused, as it is after `start_type manual`.",
        );
    }
    let mut limit = |key| last_of(&[key]).map(|setting| setting.number::<u32>()).transpose();
    let (keep_alive, max_packet_size) = (limit("keepalive_interval")?, limit("bridge_max_packet_size")?);
    let mut settings = json!({
        "type": "mqtt",
        "url": urls.next(),
        "fallback_urls": Vec::from_iter(urls),
        "client_id": client_id,
        "username": last_of(&["username", "remote_username"]).map(|setting| setting.value),
        "password": last_of(&["password", "remote_password"]).map(|setting| setting.value),
        "ca": Some(own_cas.collect::<Result<String>>()?).filter(|pem| !pem.is_empty()),
        "certificate": last_of(&["bridge_certfile"]).as_ref().map(read_pem).transpose()?,
        "key": last_of(&["bridge_keyfile"]).map(read_key).transpose()?,
        "protocol": if protocol.is_some_and(|setting| setting.value == "mqttv50") { "5" } else { "3.1.1" },
        "keep_alive": keep_alive.unwrap_or(60).clamp(5, u16::MAX.into()),
        "max_packet_size": max_packet_size.filter(|bytes| *bytes > 0),
        "paused": start_type.is_some_and(|setting| setting.value == "manual"),
        "out": [],
        "in": [],
    });
    settings["status_topic"] = status_topic(line, client_id, section, report)?.into();
    for topic in section.take_all(&["topic"]) {
        add_routes(&topic, &mut settings, report)?;
    }
    Ok(settings)
}

/// The port follows the last colon, also after an IPv6 address without brackets.
fn url(scheme: &str, address: &str) -> String {
    match address.rsplit_once(':') {
        Some((host, port)) if host.contains(':') => {
            format!("{scheme}://[{}]:{port}", host.trim_matches(['[', ']']))
        }
        Some(_) => format!("{scheme}://{address}"),
        None => format!("{scheme}://{address}:1883"),
    }
}

fn status_topic(
    line: &Setting,
    client_id: &str,
    section: &mut Section,
    report: &mut Report,
) -> Result<Option<String>> {
    let topic = section.take("notification_topic").map(|setting| setting.value);
    let is_local_only = section.take_flag("notifications_local_only")? == Some(true);
    if section.take_flag("notifications")? == Some(false) {
        return Ok(None);
    }
    report.differs(
        &line.place,
        "the bridge's state is not published at this broker, only at the far one. `weirmq connector show` and /metrics have it.",
    );
    Ok((!is_local_only).then(|| topic.unwrap_or(format!("$SYS/broker/connection/{client_id}/state"))))
}

/// From `topic PATTERN [DIRECTION [QOS [LOCAL_PREFIX [REMOTE_PREFIX]]]]`.
fn add_routes(topic: &Setting, settings: &mut Value, report: &mut Report) -> Result<()> {
    let mut words = topic.value.split_whitespace().map(|word| if word == r#""""# { "" } else { word });
    let filter = words.next().unwrap_or_default();
    let directions: &[&str] = match &*words.next().unwrap_or("out").to_ascii_lowercase() {
        "out" => &["out"],
        "in" => &["in"],
        "both" => &["out", "in"],
        _ => return Err(topic.place.error("the direction must be out, in or both").into()),
    };
    // A comment may follow the direction or the QoS.
    let mut words = words.take_while(|word| !word.starts_with('#'));
    let qos: u8 =
        words.next().map_or(Ok(0), str::parse).map_err(|_| topic.place.error("the QoS must be 0, 1 or 2"))?;
    if qos == 0 {
        report.differs(
            &topic.place,
            "at QoS 0, messages from an outage are lost, as they were. Give the route QoS 1.",
        );
    }
    let route =
        json!({ "filter": filter, "qos": qos, "local_prefix": words.next(), "remote_prefix": words.next() });
    for &direction in directions {
        match check(json!({ "type": "mqtt", "url": "mqtt://example.com", direction: [route] })) {
            Ok(_) => settings[direction].as_array_mut().expect("it starts as a list").push(route.clone()),
            Err(why) => report.not_moved(&topic.place, format_args!("this route is left out: {why}.")),
        }
    }
    Ok(())
}

//! What has been imported, and what has not.

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;
use weirmq_mosquitto::Place;
use weirmq_mosquitto::config::{Section, Setting};
use weirmq_registry::BrokerSpec;

use crate::terminal::escaped;

#[derive(Default, Serialize)]
pub struct Report {
    dry_run: bool,
    /// The new configuration file.
    output: Option<String>,
    pub moved: Counts,
    notes: Vec<Note>,
}

#[derive(Default, Serialize)]
pub struct Counts {
    listeners: usize,
    users: usize,
    roles: usize,
    rules: usize,
    authenticators: usize,
    bridges: usize,
    pub retained_messages: usize,
    pub sessions: usize,
    pub subscriptions: usize,
    /// Those in flight too. One for several sessions counts for each.
    pub queued_messages: usize,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Note {
    kind: Kind,
    file: String,
    line: Option<usize>,
    message: String,
}

#[derive(Clone, Copy, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Danger,
    NotMoved,
    Differs,
    NotNeeded,
}

impl Report {
    /// It has been imported as it is, and may not be what its author meant.
    pub fn danger(&mut self, place: &Place, message: impl Display) {
        self.add(Kind::Danger, place, message);
    }

    pub fn not_moved(&mut self, place: &Place, message: impl Display) {
        self.add(Kind::NotMoved, place, message);
    }

    pub fn differs(&mut self, place: &Place, message: impl Display) {
        self.add(Kind::Differs, place, message);
    }

    /// For the settings that nothing has taken from a section. Their values may be secret, and are not shown.
    pub fn add_unused(&mut self, section: Section) {
        for Setting { place, key, .. } in section.0 {
            let (kind, advice) = advice(&key);
            self.add(kind, &place, format_args!("{key}: {advice}"));
        }
    }

    pub fn count_settings(&mut self, listeners: usize, spec: &BrokerSpec) {
        let own_rules = spec.credentials.iter().filter_map(|(_, update)| update.acl.as_ref()?.as_ref());
        self.moved = Counts {
            listeners,
            users: spec.credentials.len(),
            roles: spec.roles.len(),
            rules: own_rules.chain(spec.roles.values()).map(Vec::len).sum(),
            authenticators: spec.authenticators.len(),
            bridges: spec.connectors.len(),
            ..self.moved
        };
    }

    /// `output` is `None` after a dry run.
    pub fn finish(&mut self, output: Option<&Path>) {
        self.dry_run = output.is_none();
        self.output = output.map(|path| path.display().to_string());
        self.notes.sort();
        self.notes.dedup();
    }

    pub fn to_text(&self) -> String {
        let counts = serde_json::to_value(&self.moved).expect("this type always encodes");
        let mut lines = vec![if self.dry_run { "Would move:" } else { "Moved:" }.to_owned()];
        for (name, count) in counts.as_object().into_iter().flatten() {
            lines.push(format!("  {:>9} {}", count.to_string(), name.replace('_', " ")));
        }
        for notes in self.notes.chunk_by(|one, other| one.kind == other.kind) {
            lines.push(format!("\n{}:", notes[0].kind.heading()));
            for Note { file, line, message, .. } in notes {
                let line = line.map(|line| format!(":{line}")).unwrap_or_default();
                lines.push(escaped(&format!("  {file}{line}: {message}")));
            }
        }
        lines.push(match &self.output {
            Some(output) => format!("\nStart it with `weirmq serve --config {}`.", escaped(output)),
            None => "\nThis was a dry run, and nothing was written.".into(),
        });
        lines.join("\n")
    }

    fn add(&mut self, kind: Kind, place: &Place, message: impl Display) {
        let file = place.file.display().to_string();
        self.notes.push(Note { kind, file, line: place.line, message: message.to_string() });
    }
}

impl Kind {
    fn heading(self) -> &'static str {
        match self {
            Self::Danger => "Looks dangerous",
            Self::NotMoved => "Not moved",
            Self::Differs => "Behaves differently",
            Self::NotNeeded => "Not needed",
        }
    }
}

/// For a setting that is not imported.
fn advice(key: &str) -> (Kind, &'static str) {
    match key {
        "user" | "pid_file" => {
            (Kind::NotNeeded, "the service manager chooses the user, and watches the process.")
        }
        "autosave_interval" | "autosave_on_changes" => {
            (Kind::NotNeeded, "every acknowledged message is on disk.")
        }
        "set_tcp_nodelay"
        | "retry_interval"
        | "store_clean_interval"
        | "retain_expiry_interval"
        | "packet_buffer_size"
        | "websockets_headers_size"
        | "dhparamfile"
        | "max_inflight_bytes"
        | "max_topic_alias_broker" => (Kind::NotNeeded, "the server tunes this itself."),
        "try_private"
        | "bridge_attempt_unsubscribe"
        | "restart_timeout"
        | "local_username"
        | "local_password"
        | "bridge_reload_type"
        | "bridge_tcp_keepalive"
        | "bridge_tcp_user_timeout" => (Kind::NotNeeded, "a connector takes care of this itself."),
        _ if key.starts_with("log_") || matches!(key, "connection_messages" | "websockets_log_level") => {
            (Kind::Differs, "the log goes to standard error. Choose its detail with log_level.")
        }
        "tls_version" | "ciphers" | "ciphers_tls1.3" | "bridge_tls_version" | "bridge_ciphers" => {
            (Kind::Differs, "TLS is 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20. Try your oldest device.")
        }
        "memory_limit" => {
            (Kind::Differs, "the server uses up to half of the memory. Set max_memory for less.")
        }
        "max_keepalive" => {
            (Kind::Differs, "any keep alive is accepted, and TCP keepalive finds vanished clients.")
        }
        "sys_interval" => {
            (Kind::Differs, "$SYS has fewer topics, at a fixed interval. /metrics has the rest.")
        }
        "queue_qos0_messages" => {
            (Kind::Differs, "QoS 0 is not queued for clients that are offline. Use QoS 1.")
        }
        "upgrade_outgoing_qos" => {
            (Kind::Differs, "a message is never sent at a higher QoS than it was published.")
        }
        "allow_duplicate_messages" => {
            (Kind::Differs, "overlapping subscriptions get one copy for each identifier.")
        }
        "check_retain_source" => {
            (Kind::Differs, "a retained message stays when its publisher loses its rights.")
        }
        "allow_zero_length_clientid" | "auto_id_prefix" | "listener_auto_id_prefix" => {
            (Kind::Differs, "a client without an id gets one that begins with auto.")
        }
        "cleansession" | "local_cleansession" | "bridge_session_expiry_interval" => {
            (Kind::Differs, "a connector's sessions are persistent on both sides, and never expire.")
        }
        "round_robin" => {
            (Kind::Differs, "each attempt tries the addresses in order, and stays with the one that works.")
        }
        "bridge_insecure" => {
            (Kind::Differs, "the far broker's certificate must name its host. Check `weirmq connector test`.")
        }
        "bridge_outgoing_retain" => {
            (Kind::Differs, "RETAIN crosses unless the far broker says that it has no such feature.")
        }
        "enable_proxy_protocol" => {
            (Kind::NotMoved, "list the proxy's address in this listener's trusted_proxies.")
        }
        "http_dir" => (Kind::NotMoved, "the server serves no files. Use a web server for them."),
        "include_dir" => (Kind::NotNeeded, "Mosquitto too passes over it in an included file."),
        _ => (Kind::NotMoved, "this setting has no equal. Check that you can do without it."),
    }
}

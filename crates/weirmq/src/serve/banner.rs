//! What the server prints once it is ready.

use std::io::IsTerminal;

use anyhow::Result;
use weirmq_registry::{DEFAULT_BROKER, Issued, OPERATOR};

use super::running::Running;
use super::sockets::web_urls;
use super::{TOKEN_VARIABLE, token_from_environment};
use crate::files::TOKEN_FILE;
use crate::terminal::say;
use crate::welcome::Welcome;

/// Each link replaces the last, so of a cluster's nodes only the coordinator makes one.
pub fn announce(running: &Running) -> Result<()> {
    let Running { settings, api, .. } = running;
    let is_first = api.peers.as_ref().is_none_or(|peers| peers.view().is_coordinator());
    let first = if settings.lan && is_first { api.registry.first_credential()? } else { None };
    say(banner(running, first, if is_first { api.registry.first_link()? } else { None }));
    Ok(())
}

/// `link` is the secret with which an operator who has no password signs in.
fn banner(running: &Running, first: Option<Issued>, link: Option<String>) -> String {
    let Running { settings, certificates, api, http, .. } = running;
    let (version, workers, site) = (env!("CARGO_PKG_VERSION"), settings.workers, api.site.read());
    let plural = if workers == 1 { "" } else { "s" };
    let mut lines = vec![format!(
        "WeirMQ {version} with {workers} worker{plural}, data in {}",
        settings.data_dir.display()
    )];
    for listener in &site.listeners {
        let access = match listener.anonymous.as_deref() {
            Some(DEFAULT_BROKER) => "admits anonymous clients".into(),
            Some(name) if api.registry.has_broker(name) => format!("admits anonymous clients to {name}"),
            Some(name) => format!("refuses anonymous clients until there is a broker {name}"),
            None if settings.lan => "needs a credential (see weirmq credential create)".into(),
            None => "needs a credential (see weirmq credential create, or --allow-anonymous)".into(),
        };
        lines.push(format!("  {:<28} {access}", listener.url));
    }
    let token = token_from_environment()
        .map_or_else(|| settings.data_dir.join(TOKEN_FILE).display().to_string(), |_| TOKEN_VARIABLE.into());
    lines.extend(
        web_urls(settings, *http)
            .iter()
            .map(|url| format!("  {url:<28} is the portal, and the HTTP API, whose token is in {token}")),
    );
    lines.extend(
        certificates.authority_file().map(|path| format!("TLS clients should trust {}", path.display())),
    );
    lines.extend(api.peers.as_ref().map(|peers| {
        format!("This is the node {} of a cluster; see `weirmq cluster status`", peers.view().name)
    }));
    lines.push(match link {
        Some(secret) => format!(
            "\nSign in to the portal with this link, which works once:\n  {}\n",
            site.login_link(&secret)
        ),
        None => {
            format!("Sign in to the portal as {OPERATOR}, or get a link with `weirmq account login-link`")
        }
    });
    if let Some(Issued { username, password, client_id }) = first {
        let (listeners, ca_file) = (site.listeners.clone(), site.ca_file.clone());
        let welcome = Welcome {
            username,
            password,
            client_id,
            has_certificate: false,
            topic: "hello".into(),
            listeners,
            ca_file,
        };
        lines.push(format!("\nHere is a credential for your first device.\n{welcome}\n"));
    }
    lines.push(if std::io::stdout().is_terminal() { "Ready. Ctrl-C stops it." } else { "Ready." }.into());
    lines.join("\n")
}

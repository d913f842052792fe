//! What the server prints once it is ready.

use std::io::IsTerminal;

use anyhow::Result;
use weirmq_registry::{DEFAULT_BROKER, IssuedCredential, OPERATOR};

use super::running::Running;
use super::sockets::web_urls;
use super::{TOKEN_VARIABLE, token_from_environment};
use crate::credential_summary::CredentialSummary;
use crate::files::TOKEN_FILE;
use crate::terminal::print_out;

/// Each link replaces the last, so of a cluster's nodes only the coordinator makes one.
pub fn announce(running: &Running) -> Result<()> {
    let Running { settings, api, .. } = running;
    let may_issue = api.cluster_status().is_none_or(|status| status.is_coordinator());
    let credential = if settings.lan && may_issue { api.registry.issue_first_credential()? } else { None };
    let link = if may_issue { api.registry.issue_first_link()? } else { None };
    print_out(banner(running, credential, link));
    Ok(())
}

/// `link` is the secret with which an operator who has no password signs in.
fn banner(running: &Running, first: Option<IssuedCredential>, link: Option<String>) -> String {
    let Running { settings, certificates, api, http, .. } = running;
    let version = env!("CARGO_PKG_VERSION");
    let workers = settings.workers;
    let site = api.site.read();
    let plural = if workers == 1 { "" } else { "s" };
    let mut lines = vec![format!(
        "WeirMQ {version} with {workers} worker{plural}, data in {}",
        settings.data_dir.display()
    )];
    for listener in &site.listeners {
        let access = match listener.anonymous.as_deref() {
            Some(DEFAULT_BROKER) => "admits anonymous clients".into(),
            Some(name) if api.registry.auth_index().broker(name).is_some() => {
                format!("admits anonymous clients to {name}")
            }
            Some(name) => format!("refuses anonymous clients until there is a broker {name}"),
            None if settings.lan => "needs a credential (see weirmq credential create)".into(),
            None => "needs a credential (see weirmq credential create, or --allow-anonymous)".into(),
        };
        let only = listener
            .broker
            .as_ref()
            .map(|name| format!("is for the broker {name}, and "))
            .unwrap_or_default();
        lines.push(format!("  {:<28} {only}{access}", listener.url));
    }
    let token = token_from_environment()
        .map_or_else(|| settings.data_dir.join(TOKEN_FILE).display().to_string(), |_| TOKEN_VARIABLE.into());
    lines.extend(
        web_urls(settings, *http)
            .iter()
            .map(|url| format!("  {url:<28} is the portal, and the HTTP API, whose token is in {token}")),
    );
    if let Some(path) = certificates.ca_file() {
        lines.push(format!("TLS clients should trust {}", path.display()));
    }
    if let Some(status) = api.cluster_status() {
        lines.push(format!("This is the node {} of a cluster; see `weirmq cluster status`", status.name));
    }
    lines.push(match link {
        Some(secret) => format!(
            "\nSign in to the portal with this link, which works once:\n  {}\n",
            site.login_link(&secret)
        ),
        None => {
            format!("Sign in to the portal as {OPERATOR}, or get a link with `weirmq account login-link`")
        }
    });
    if let Some(IssuedCredential { username, password, client_id }) = first {
        let credential_summary = CredentialSummary {
            broker: DEFAULT_BROKER.into(),
            username,
            password,
            client_id,
            has_certificate: false,
            topic: Some("hello".into()),
            listeners: site.listeners.clone(),
            ca_file: site.ca_file.clone(),
        };
        lines.push(format!("\nHere is a credential for your first device.\n{credential_summary}\n"));
    }
    lines.push(if std::io::stdout().is_terminal() { "Ready. Ctrl-C stops it." } else { "Ready." }.into());
    lines.join("\n")
}

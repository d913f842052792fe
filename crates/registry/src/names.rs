//! What brokers, plans, accounts, users, clients and address ranges may be called.

use std::borrow::Cow;
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use weirmq_engine::MAX_CLIENT_ID_BYTES;

use crate::error::{Error, Result};

/// The broker that always exists.
pub const DEFAULT_BROKER: &str = "default";
/// The broker that is made when a listener first sends anonymous clients to it.
pub const SANDBOX_BROKER: &str = "sandbox";
pub(crate) const MAX_USERNAME_BYTES: usize = 256;
/// The account that sees everything. It always exists.
pub const OPERATOR: &str = "operator";
/// An e-mail address fits.
const MAX_ACCOUNT_BYTES: usize = 128;

/// An account's name as it is kept, from what a person has typed.
pub fn account_name(typed: &str) -> Result<String> {
    let name = typed.trim().to_ascii_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_@+".contains(&byte));
    if is_plain && name.len() <= MAX_ACCOUNT_BYTES && name.starts_with(char::is_alphanumeric) {
        return Ok(name);
    }
    let fix = format_args!(
        "use up to {MAX_ACCOUNT_BYTES} of a-z, 0-9 and . - _ @ +, beginning with a letter or digit"
    );
    Err(Error::invalid("name", fix))
}

/// Checks the name of a broker or a plan.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if is_plain && (1..=63).contains(&name.len()) {
        Ok(())
    } else {
        Err("use 1 to 63 of the characters a-z, 0-9 and -")
    }
}

/// Checks the name of a role or an authenticator.
pub(crate) fn check_item_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && name.len() <= 63 && name.starts_with(char::is_alphanumeric) {
        return Ok(());
    }
    Err(Error::invalid("name", "use up to 63 of A-Z, a-z, 0-9 and - _ . beginning with a letter or digit"))
}

/// Adds `@broker` to a username, unless it has that already or the broker is `default`.
pub fn qualify<'a>(name: &'a str, broker: &str) -> Cow<'a, str> {
    let is_whole = broker == DEFAULT_BROKER || unqualify(name, broker).len() < name.len();
    if is_whole { name.into() } else { format!("{name}@{broker}").into() }
}

/// A username without its `@broker`, if it has that.
pub fn unqualify<'a>(username: &'a str, broker: &str) -> &'a str {
    match username.rsplit_once('@') {
        Some((name, end)) if end == broker && broker != DEFAULT_BROKER => name,
        _ => username,
    }
}

/// Checks a whole username. One in `default` may not look as if it were another broker's.
pub fn check_username(username: &str, broker: &str) -> Result<()> {
    let (name, end) = username.rsplit_once('@').unwrap_or((username, ""));
    if broker == DEFAULT_BROKER && check_name(end).is_ok() {
        return Err(Error::invalid(
            "username",
            "in the broker default, it may not end in @ and a broker name",
        ));
    }
    check_text("username", name, MAX_USERNAME_BYTES)?;
    check_text("username", username, MAX_USERNAME_BYTES)?;
    if name.trim() == name {
        Ok(())
    } else {
        Err(Error::invalid("username", "it may not begin or end with a space"))
    }
}

pub fn check_client_id(client_id: &str) -> Result<()> {
    check_text("client_id", client_id, MAX_CLIENT_ID_BYTES)
}

pub fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<()> {
    if (1..=max_bytes).contains(&text.len()) && !text.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::invalid(field, format_args!("give 1 to {max_bytes} bytes without control characters")))
}

/// Reads an address or a range of them. IPv4 within IPv6 becomes IPv4, as clients' addresses do.
pub fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let range = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    let range = range
        .map_err(|_| "write an address or a range, such as 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32")?
        .trunc();
    Ok(match range {
        IpNet::V6(range) if let Some(address) = range.addr().to_ipv4_mapped() => {
            Ipv4Net::new_assert(address, range.prefix_len() - 96).into()
        }
        range => range,
    })
}

//! The rows of the metadata store. **This is a stored format:** see `docs/formats.md`.

mod accounts;
mod acme;
mod members;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weirmq_engine::{Action, BrokerId, CredentialId, Effect};
use weirmq_net::SubjectField;
use weirmq_store::{MetadataChange, MetadataStore};

pub use self::accounts::{AccountRow, KeyPurpose, KeyRow, SsoIdentity};
pub use self::acme::{AcmeAccount, AcmeCertificate, AcmeFailure, AcmeRow};
pub use self::members::{Invitation, Member, MemberRole};
pub use self::usage::{DeletedBrokerRow, Owner, Period, PeriodRow, Terms, UsagePart, UsageRow};
use crate::error::{Error, Result};
use crate::secrets::{Digest, HashedPassword};
use crate::timestamp::Timestamp;

pub const SERVER_KEY: &str = "server";
pub const ACME_KEY: &str = "acme";
pub const ACCOUNTS: &str = "account/";
pub const KEYS: &str = "key/";
pub const BROKERS: &str = "broker/";
pub const ROLES: &str = "role/";
pub const AUTHENTICATORS: &str = "authenticator/";
pub const CONNECTORS: &str = "connector/";
pub const CREDENTIALS: &str = "credential/";
pub const BANS: &str = "ban/";
/// Rows whose keys sort from here on are not held in memory.
pub const USAGE: &str = "usage/";
pub const DELETED_BROKERS: &str = "usage_of_deleted/";
pub const AUDIT: &str = "~audit/";
/// Server-wide bans are filed under this id, which no broker has.
pub const WHOLE_SERVER: BrokerId = BrokerId(0);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ServerRow {
    /// A broker id up to this one that has no row has been deleted.
    pub last_broker_id: u64,
    pub has_made_lan_credential: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BrokerRow {
    pub id: BrokerId,
    pub name: String,
    pub plan: String,
    pub suspended: bool,
    pub created_at: Timestamp,
    /// An account's name. Without one, it is the operator's alone.
    #[serde(default)]
    pub owner: Option<String>,
    /// By account. The owner is not among them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub members: BTreeMap<String, Member>,
    /// Those that have expired stay until the next change of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub invitations: Vec<Invitation>,
    /// The admin to whom its owner has offered it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offered_to: Option<String>,
    /// They can still see what it used while it was theirs.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_owners: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CredentialRow {
    pub broker: BrokerId,
    pub id: CredentialId,
    pub username: String,
    pub password: Option<HashedPassword>,
    pub certificate: Option<Digest>,
    /// Rows that an earlier release wrote lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate_expires_at: Option<Timestamp>,
    pub client_id: String,
    pub pinned: bool,
    pub acl: Option<Vec<RuleRow>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// How often its password or certificate has been changed.
    #[serde(default)]
    pub generation: u32,
    pub max_in_flight: Option<u16>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// It is removed when it expires.
    #[serde(default)]
    pub temporary: bool,
    /// Any other credential may take over its sessions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub yields_sessions: bool,
    /// For a temporary one: the account that has made it, with whose right to publish it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RoleRow {
    pub broker: BrokerId,
    pub name: String,
    pub acl: Vec<RuleRow>,
    pub created_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AuthenticatorRow {
    pub broker: BrokerId,
    pub id: CredentialId,
    pub name: String,
    pub settings: AuthenticatorSettings,
    /// How often what it accepts has been changed, other than by a CRL.
    pub generation: u32,
    /// The operator has chosen its URL, which so may lead to any address.
    pub is_operators: bool,
    pub created_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ConnectorRow {
    pub broker: BrokerId,
    pub id: CredentialId,
    pub name: String,
    pub settings: weirmq_connectors::Settings,
    pub former_routes: weirmq_connectors::FormerRoutes,
    /// It goes up with each change.
    pub generation: u32,
    /// The operator has chosen its hosts, which so may have any address.
    pub is_operators: bool,
    pub created_at: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuthenticatorType {
    X509,
    Jwt,
    Http,
}

/// Each member says which types it is for.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AuthenticatorSettings {
    #[serde(rename = "type")]
    pub kind: AuthenticatorType,
    /// The role of clients that bring no rules of their own. Without one, they may do everything in the broker.
    pub role: Option<String>,
    /// Whether a client's id must be its subject. Unless stated, it is `true` for x509 and jwt if the role uses `%c`.
    pub pinned: Option<bool>,
    /// In PEM. For x509, the CAs of the devices. For jwt and http, those of the URL's host, in place of the system's.
    pub ca: Option<String>,
    /// For x509: CRLs in PEM, which certificates in `ca` have signed.
    pub crl: Option<String>,
    /// For x509: the part of a certificate that names its device. `cn` unless given.
    #[schema(value_type = Option<String>, pattern = "^(cn|san)$")]
    pub subject: Option<SubjectField>,
    /// For x509: the roles that some subjects have in place of `role`, by subject.
    pub subject_roles: Option<BTreeMap<String, String>>,
    /// For jwt: what `iss` must be. It is needed with `jwks_url`.
    pub issuer: Option<String>,
    /// For jwt: what `aud` must hold. It is needed with `jwks_url`. Without it, a token may have no `aud`.
    pub audience: Option<String>,
    /// For jwt, which needs one of this, `public_key` and `secret`.
    pub jwks_url: Option<String>,
    /// One or more public keys or certificates in PEM.
    pub public_key: Option<String>,
    /// For HS256, HS384 and HS512. It is never shown again.
    pub secret: Option<String>,
    /// For jwt: the claim that names the client. `sub` unless given.
    pub subject_claim: Option<String>,
    /// For jwt: also admit tokens without `exp`.
    pub allow_no_expiry: Option<bool>,
    /// For http: where each login is posted.
    pub url: Option<String>,
    /// For http: sent with each request. Their values are never shown again.
    pub headers: Option<BTreeMap<String, String>>,
}

/// An access rule. The first that matches decides, and no match denies.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Rule)]
pub struct RuleRow {
    #[schema(value_type = String, pattern = "^(allow|deny)$")]
    pub effect: Effect,
    #[schema(value_type = String, pattern = "^(publish|subscribe|all)$")]
    pub action: Action,
    /// A topic filter. A level `%c` stands for the client id, and `%u` for the username.
    pub filter: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BanRow {
    pub broker: BrokerId,
    pub target: BanTarget,
    pub reason: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BanTarget {
    Address(IpNet),
    ClientId(String),
}

impl ServerRow {
    pub(crate) fn put(&self) -> MetadataChange {
        put(SERVER_KEY.into(), self)
    }
}

impl BrokerRow {
    pub(crate) fn new(id: BrokerId, name: &str, plan: &str) -> Self {
        Self {
            id,
            name: name.into(),
            plan: plan.into(),
            suspended: false,
            created_at: Timestamp::now(),
            owner: None,
            members: BTreeMap::new(),
            invitations: Vec::new(),
            offered_to: None,
            former_owners: BTreeSet::new(),
        }
    }

    pub fn is_owned_by(&self, account: &str) -> bool {
        self.owner.as_deref() == Some(account)
    }

    pub fn open_invitations(&self) -> impl Iterator<Item = &Invitation> {
        let now = Timestamp::now();
        self.invitations.iter().filter(move |invitation| invitation.expires_at > now)
    }

    pub(crate) fn key(&self) -> String {
        prefix(BROKERS, self.id)
    }

    pub(crate) fn put(&self) -> MetadataChange {
        put(self.key(), self)
    }
}

impl CredentialRow {
    pub fn key(&self) -> String {
        format!("{}{:016x}", prefix(CREDENTIALS, self.broker), self.id.0)
    }
}

impl RoleRow {
    pub fn key(&self) -> String {
        prefix(ROLES, self.broker) + &self.name
    }
}

impl ConnectorRow {
    pub fn key(&self) -> String {
        prefix(CONNECTORS, self.broker) + &self.name
    }
}

impl AuthenticatorRow {
    pub fn key(&self) -> String {
        prefix(AUTHENTICATORS, self.broker) + &self.name
    }
}

impl AuthenticatorSettings {
    pub(crate) fn roles(&self) -> impl Iterator<Item = &String> {
        self.role.iter().chain(self.subject_roles.iter().flat_map(BTreeMap::values))
    }

    /// Where it sends requests, if anywhere.
    pub fn address(&self) -> Option<&str> {
        self.url.as_deref().or(self.jwks_url.as_deref())
    }

    pub fn without_secrets(&self) -> Self {
        Self { secret: None, headers: None, ..self.clone() }
    }
}

impl BanRow {
    /// Unique within its broker.
    pub fn id(&self) -> String {
        match &self.target {
            BanTarget::Address(range) => format!("address:{range}"),
            BanTarget::ClientId(client_id) => format!("client:{client_id}"),
        }
    }

    pub fn key(&self) -> String {
        prefix(BANS, self.broker) + &self.id()
    }
}

/// What the keys of one kind begin with, for one broker.
pub fn prefix(kind: &str, broker: BrokerId) -> String {
    format!("{kind}{:016x}/", broker.0)
}

/// The range of the keys that begin with `prefix`. The byte after it is always ASCII.
pub fn range_under(prefix: &str) -> Range<String> {
    prefix.into()..format!("{prefix}\u{7f}")
}

pub(crate) fn put(key: String, row: &impl Serialize) -> MetadataChange {
    MetadataChange::Put(key, serde_json::to_string(row).expect("these types always encode"))
}

/// All the rows whose keys begin with this.
pub(crate) fn read<T: DeserializeOwned>(store: &MetadataStore, prefix: &str) -> Result<Vec<T>> {
    let keys = range_under(prefix);
    let mut rows = Vec::new();
    store.scan(&keys.start..&keys.end, |key, value| {
        rows.push(
            serde_json::from_str(value)
                .map_err(|error| Error::Unreadable { key: key.into(), why: error.to_string() }),
        );
        ControlFlow::Continue(())
    })?;
    rows.into_iter().collect()
}

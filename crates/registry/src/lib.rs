//! Which accounts and brokers there are, and who may connect to them.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! Start at [`Registry`]. Each module imports only those above it in this table:
//!
//! | Module | Holds |
//! |---|---|
//! | `error`, `timestamp`, `names`, `mosquitto_hash`, `secrets` | Errors, times, the rules for names, and generated and hashed secrets |
//! | [`rows`], `metadata` | The format of what is stored, and the metadata store |
//! | `rules` | Checking access rules |
//! | `authenticators` | [`Authenticator`]: verifying certificates and tokens, and calling hooks |
//! | `oidc` | [`OidcProvider`]: single sign-on for the portal |
//! | `audit` | [`AuditLog`] |
//! | `hosting` | What the configuration says of plans and accounts |
//! | `meter` | Each broker's usage by hour and by month |
//! | `state` | [`RegistryState`]: what is in force, in memory, with a part for each kind of thing |
//! | `writer` | [`RegistryWriter`]: each change is checked, made durable, and then applied |
//! | `registry` | [`Registry`], and its locks |
//! | `auth` | [`LoginService`], which checks each CONNECT |

mod audit;
mod auth;
mod authenticators;
mod error;
mod hosting;
mod metadata;
mod meter;
mod mosquitto_hash;
mod names;
mod oidc;
mod registry;
pub mod rows;
mod rules;
mod secrets;
mod state;
#[cfg(test)]
mod tests;
mod timestamp;
mod writer;

pub use audit::{AuditEntry, AuditLog, AuditPart, AuditedBroker};
pub use auth::{LoginService, MAX_PASSWORD_BYTES};
pub use authenticators::Authenticator;
pub use error::Error;
pub use hosting::{AccountRules, Hosting, ListenerAccess, LoginRules, UnknownUsers};
pub use metadata::{Metadata, ReplicatedMetadata, RowChange, partition_of};
pub use mosquitto_hash::MosquittoHash;
pub use names::{
    DEFAULT_BROKER, OPERATOR, SANDBOX_BROKER, account_name, check_client_id, check_name, check_text,
    parse_range, unqualify,
};
pub use oidc::{OidcFlow, OidcProvider, OidcSettings, OidcUser};
pub use registry::Registry;
pub use rules::{MAX_RULES, check_rule, uses_client_id};
pub use secrets::{Digest, FLEET_PASSWORDS, HashedPassword, random_secret, random_text};
pub use state::{Access, AuthIndex, BrokerEntry, ConnectorEntry, Credential, RegistryState, RetiredCounts};
pub use timestamp::Timestamp;
pub use writer::{
    AccountUpdate, ApplyOptions, Author, BrokerSpec, BrokerUpdate, CredentialUpdate, DeviceCertificate,
    Difference, ExpiredRows, IssuedCredential, IssuedInvitation, IssuedKey, NewPassword, Pin, QuotaNotice,
    RegistryWriter, SaveUsage,
};

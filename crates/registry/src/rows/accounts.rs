//! The rows of accounts, and of their keys.

use serde::{Deserialize, Serialize};

use super::{ACCOUNTS, KEYS, UsageRow};
use crate::secrets::{Digest, HashedPassword};
use crate::timestamp::Timestamp;

#[derive(Clone, Serialize, Deserialize)]
pub struct AccountRow {
    pub name: String,
    pub password: Option<HashedPassword>,
    pub suspended: bool,
    /// This and `plans` overrule `[accounts]` in the configuration.
    pub max_brokers: Option<u32>,
    pub plans: Option<Vec<String>>,
    pub created_at: Timestamp,
    /// What its deleted brokers had used in their last month. A new broker starts from the largest of this month.
    pub carried: Vec<UsageRow>,
    /// Only an address that has been verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub email: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sso: Option<SsoIdentity>,
}

/// A user of an OpenID provider. No name or address stands in for this, as those can be chosen freely.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SsoIdentity {
    pub issuer: String,
    pub subject: String,
}

/// A secret that stands for an account.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeyRow {
    pub account: String,
    pub id: String,
    pub digest: Digest,
    pub purpose: KeyPurpose,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyPurpose {
    /// It is exchanged, once, for a sign-in.
    Link,
    /// A browser's cookie.
    SignIn { by_link: bool },
    /// For programs. With a broker, it reaches no other.
    Token {
        name: String,
        broker: Option<String>,
        #[serde(default)]
        read_only: bool,
    },
    /// Mailed to the account's address, and exchanged once for a new password.
    PasswordReset,
    /// Mailed to an address, which becomes the account's when the secret comes back.
    EmailVerification { address: String },
    /// It lets one browser connect an identity of the OpenID provider to the account.
    SsoConnection,
}

impl AccountRow {
    pub fn new(name: &str, password: Option<HashedPassword>) -> Self {
        Self {
            name: name.into(),
            password,
            suspended: false,
            max_brokers: None,
            plans: None,
            created_at: Timestamp::now(),
            carried: Vec::new(),
            email: None,
            sso: None,
        }
    }

    pub fn key(&self) -> String {
        format!("{ACCOUNTS}{}", self.name)
    }
}

impl KeyRow {
    /// Whether it is a token for this broker alone.
    pub fn is_token_for(&self, name: &str) -> bool {
        matches!(&self.purpose, KeyPurpose::Token { broker: Some(scope), .. } if scope == name)
    }

    pub fn key(&self) -> String {
        format!("{KEYS}{}/{}", self.account, self.id)
    }
}

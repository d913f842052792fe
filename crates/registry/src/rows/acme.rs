//! The row of automatic certificates. It is in the metadata store so that every node of a cluster has them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AcmeRow {
    pub account: Option<AcmeAccount>,
    /// One for each type of key.
    pub certificates: Vec<AcmeCertificate>,
    /// The last attempt, if it failed.
    pub failure: Option<AcmeFailure>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AcmeAccount {
    /// PKCS #8, in PEM.
    pub key: String,
    /// With this, any node can answer a challenge.
    pub thumbprint: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AcmeCertificate {
    /// `ecdsa` or `rsa`.
    pub key_type: String,
    /// The URL of the directory of the CA that has issued it.
    pub directory: String,
    pub domains: Vec<String>,
    /// Both are in PEM.
    pub chain: String,
    pub key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AcmeFailure {
    pub why: String,
    /// How many attempts in a row have failed.
    pub attempts: u32,
}

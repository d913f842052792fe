//! Issuing and revoking the secrets that stand for an account: login links, sign-ins and API tokens.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use weirmq_store::MetadataChange;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::names::check_text;
use crate::rows::{self, KeyPurpose, KeyRow};
use crate::secrets::{Digest, random_secret, random_text};
use crate::timestamp::Timestamp;

const LINK_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const RESET_LIFETIME: Duration = Duration::from_secs(60 * 60);
const SIGN_IN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// For each account. One more ends the oldest.
const MAX_SIGN_INS: usize = 50;
const MAX_TOKENS: usize = 100;
const MAX_TOKEN_NAME_BYTES: usize = 100;
/// It lets a scanner for leaked secrets recognize a token.
const TOKEN_PREFIX: &str = "wmq_";

/// A new key. Only a digest of its secret is kept, so this is the one chance to show it.
pub struct IssuedKey {
    pub secret: String,
    pub key: Arc<KeyRow>,
}

impl RegistryWriter<'_> {
    /// It replaces any earlier link. With `reset_password`, every other way into the account ends at once.
    pub fn issue_link(&mut self, account: &str, reset_password: bool) -> Result<IssuedKey> {
        self.check_is_not_suspended(account)?;
        if reset_password {
            self.lock_out(account)?;
        }
        self.issue_portal_key(account, KeyPurpose::Link, LINK_LIFETIME, is_link)
    }

    /// With `by_link`, the account's link is used up.
    pub fn sign_in(&mut self, account: &str, by_link: bool) -> Result<IssuedKey> {
        self.check_is_not_suspended(account)?;
        let sign_ins = self.keys().of(account).filter(|key| matches!(key.purpose, KeyPurpose::SignIn { .. }));
        let is_full = sign_ins.clone().count() >= MAX_SIGN_INS;
        let oldest = sign_ins.min_by_key(|key| key.created_at).map(|key| key.digest);
        let replaces = |key: &KeyRow| (is_full && Some(key.digest) == oldest) || (by_link && is_link(key));
        self.issue_portal_key(account, KeyPurpose::SignIn { by_link }, SIGN_IN_LIFETIME, replaces)
    }

    /// For a key that is used once, other than a login link. It replaces any earlier one of its kind.
    pub fn issue_one_time_key(&mut self, account: &str, purpose: KeyPurpose) -> Result<IssuedKey> {
        self.check_is_not_suspended(account)?;
        let is_verification = matches!(purpose, KeyPurpose::EmailVerification { .. });
        let lifetime = if is_verification { LINK_LIFETIME } else { RESET_LIFETIME };
        let kind = discriminant(&purpose);
        self.issue_portal_key(account, purpose, lifetime, |key| discriminant(&key.purpose) == kind)
    }

    pub fn issue_token(
        &mut self,
        account: &str,
        name: String,
        broker: Option<String>,
        read_only: bool,
        expires_at: Option<Timestamp>,
    ) -> Result<IssuedKey> {
        let name = name.trim().to_owned();
        check_text("name", &name, MAX_TOKEN_NAME_BYTES)?;
        self.accounts().get(account)?;
        let tokens =
            self.keys().of(account).filter(|key| matches!(key.purpose, KeyPurpose::Token { .. })).count();
        if tokens >= MAX_TOKENS {
            return Err(Error::Forbidden(format!("an account may have {MAX_TOKENS} tokens; revoke some")));
        }
        let secret = format!("{TOKEN_PREFIX}{}", random_secret());
        let key = new_key(account, &secret, KeyPurpose::Token { name, broker, read_only }, expires_at);
        self.metadata.commit([rows::put(key.key(), &key)])?;
        self.apply(|state| state.add_key(Arc::clone(&key)));
        Ok(IssuedKey { secret, key })
    }

    pub fn revoke_key(&mut self, account: &str, id: &str) -> Result<()> {
        self.metadata.commit(self.key_deletions(account, |key| key.id == id))?;
        self.apply(|state| state.remove_keys(account, |key| key.id == id));
        Ok(())
    }

    /// The changes that delete the rows of the keys that `picks` picks.
    pub(super) fn key_deletions(
        &self,
        account: &str,
        picks: impl Fn(&KeyRow) -> bool,
    ) -> Vec<MetadataChange> {
        self.keys()
            .of(account)
            .filter(|key| picks(key))
            .map(|key| MetadataChange::Delete(key.key()))
            .collect()
    }

    /// Issues a link or a sign-in.
    ///
    /// A full disk must not lock out those who could free it, so a single server's key may live in memory alone.
    fn issue_portal_key(
        &mut self,
        account: &str,
        purpose: KeyPurpose,
        lifetime: Duration,
        replaces: impl Fn(&KeyRow) -> bool,
    ) -> Result<IssuedKey> {
        let secret = random_secret();
        let key = new_key(account, &secret, purpose, Some(Timestamp::now().later(lifetime)));
        let mut changes = self.key_deletions(account, &replaces);
        changes.push(rows::put(key.key(), &key));
        let committed = self.metadata.commit(changes);
        if let Err(error) = committed {
            if self.metadata.is_replicated() {
                return Err(error);
            }
            tracing::warn!("a sign-in or link of {account} will not outlast a restart: {error}");
        }
        self.apply(|state| {
            state.remove_keys(account, replaces);
            state.add_key(Arc::clone(&key));
        });
        Ok(IssuedKey { secret, key })
    }

    fn check_is_not_suspended(&self, account: &str) -> Result<()> {
        if self.accounts().get(account)?.suspended {
            return Err(Error::Forbidden("this account is suspended; the operator can resume it".into()));
        }
        Ok(())
    }
}

fn is_link(key: &KeyRow) -> bool {
    matches!(key.purpose, KeyPurpose::Link)
}

fn new_key(account: &str, secret: &str, purpose: KeyPurpose, expires_at: Option<Timestamp>) -> Arc<KeyRow> {
    Arc::new(KeyRow {
        account: account.into(),
        id: random_text(12),
        digest: Digest::of(secret.as_bytes()),
        purpose,
        created_at: Timestamp::now(),
        expires_at,
    })
}

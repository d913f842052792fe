//! The secrets that stand for an account: one-time links, sign-ins and API tokens.

use std::sync::Arc;
use std::time::Duration;

use weirmq_store::MetadataChange;

use super::rows::{self, KeyRow, Purpose};
use super::{Books, Expiring};
use crate::error::{Error, Result};
use crate::names::check_text;
use crate::secrets::{Digest, random_secret, random_text};
use crate::timestamp::Timestamp;

const LINK_TIME: Duration = Duration::from_secs(24 * 60 * 60);
const SIGN_IN_TIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// For each account. One more ends the oldest.
const MAX_SIGN_INS: usize = 50;
const MAX_TOKENS: usize = 100;
const MAX_TOKEN_NAME_BYTES: usize = 100;
/// It lets a scanner for leaked secrets know one.
const TOKEN_PREFIX: &str = "wmq_";

/// A new key, with the one sight of its secret.
type Issued = (String, Arc<KeyRow>);

impl Books {
    /// It replaces any earlier one. With `reset`, the password, sign-ins and tokens end at once.
    pub fn issue_link(&mut self, account: &str, reset: bool) -> Result<Issued> {
        self.check_is_open(account)?;
        if reset {
            self.set_password(account, None)?;
        }
        let ended = self.forget_keys(account, |key| matches!(key.purpose, Purpose::Link));
        self.let_in(account, Purpose::Link, LINK_TIME, ended)
    }

    /// With `by_link`, the account's link is used up.
    pub fn sign_in(&mut self, account: &str, by_link: bool) -> Result<Issued> {
        self.check_is_open(account)?;
        let keys = self.account(account)?.keys.values();
        let sign_ins = keys.filter(|key| matches!(key.purpose, Purpose::SignIn { .. }));
        let is_full = sign_ins.clone().count() >= MAX_SIGN_INS;
        let oldest = sign_ins.min_by_key(|key| key.created_at).filter(|_| is_full).map(|key| key.digest);
        let ends =
            |key: &KeyRow| Some(key.digest) == oldest || (by_link && matches!(key.purpose, Purpose::Link));
        let ended = self.forget_keys(account, ends);
        self.let_in(account, Purpose::SignIn { by_link }, SIGN_IN_TIME, ended)
    }

    pub fn issue_token(
        &mut self,
        account: &str,
        name: String,
        broker: Option<String>,
        expires_at: Option<Timestamp>,
    ) -> Result<Issued> {
        check_text("name", &name, MAX_TOKEN_NAME_BYTES)?;
        let keys = self.account(account)?.keys.values();
        if keys.filter(|key| matches!(key.purpose, Purpose::Token { .. })).count() >= MAX_TOKENS {
            return Err(Error::Forbidden(format!("an account may have {MAX_TOKENS} tokens; revoke some")));
        }
        let secret = format!("{TOKEN_PREFIX}{}", random_secret());
        let row = new_key(account, &secret, Purpose::Token { name, broker }, expires_at);
        self.directory.commit([rows::put(row.key(), &row)])?;
        Ok((secret, self.install_key(row)))
    }

    pub fn revoke_key(&mut self, account: &str, id: &str) -> Result<()> {
        self.directory.commit(self.key_deletions(account, |key| key.id == id))?;
        self.forget_keys(account, |key| key.id == id);
        Ok(())
    }

    /// A full disk must not lock out those who could free it, so a single server's key may live in memory alone.
    fn let_in(
        &mut self,
        account: &str,
        purpose: Purpose,
        time: Duration,
        ended: Vec<MetadataChange>,
    ) -> Result<Issued> {
        let secret = random_secret();
        let row = new_key(account, &secret, purpose, Some(Timestamp::now().later(time)));
        match self.directory.commit(ended.into_iter().chain([rows::put(row.key(), &row)])) {
            Err(error) if self.directory.upstream.is_none() => {
                tracing::warn!("a sign-in or link of {account} will not outlast a restart: {error}")
            }
            outcome => outcome?,
        }
        Ok((secret, self.install_key(row)))
    }

    fn check_is_open(&self, account: &str) -> Result<()> {
        match self.account(account)?.row.suspended {
            true => Err(Error::Forbidden("this account is suspended; the operator can resume it".into())),
            false => Ok(()),
        }
    }

    pub(super) fn install_key(&mut self, row: KeyRow) -> Arc<KeyRow> {
        let key = Arc::new(row);
        if let Some(account) = self.accounts.get_mut(&key.account) {
            account.keys.insert(key.id.clone(), Arc::clone(&key));
            self.logins.write().keys.insert(key.digest, Arc::clone(&key));
            self.expiries.extend(expiry(&key));
        }
        key
    }

    pub(super) fn key_deletions(
        &self,
        account: &str,
        picks: impl Fn(&KeyRow) -> bool,
    ) -> impl Iterator<Item = MetadataChange> {
        let keys = self.accounts.get(account).into_iter().flat_map(|account| account.keys.values());
        keys.filter(move |key| picks(key)).map(|key| MetadataChange::Delete(key.key()))
    }

    /// Makes keys stop working, and gives the changes that delete their rows.
    pub(super) fn forget_keys(
        &mut self,
        account: &str,
        picks: impl Fn(&KeyRow) -> bool,
    ) -> Vec<MetadataChange> {
        let Some(account) = self.accounts.get_mut(account) else { return Vec::new() };
        let forget = |(_, key): (_, Arc<KeyRow>)| {
            self.logins.write().keys.remove(&key.digest);
            expiry(&key).inspect(|expiry| _ = self.expiries.remove(expiry));
            MetadataChange::Delete(key.key())
        };
        account.keys.extract_if(.., |_, key| picks(key)).map(forget).collect()
    }
}

fn new_key(account: &str, secret: &str, purpose: Purpose, expires_at: Option<Timestamp>) -> KeyRow {
    let (account, id, digest) = (account.into(), random_text(12), Digest::of(secret.as_bytes()));
    KeyRow { account, id, digest, purpose, created_at: Timestamp::now(), expires_at }
}

fn expiry(key: &KeyRow) -> Option<(Timestamp, Expiring)> {
    Some((key.expires_at?, Expiring::Key { account: key.account.clone(), id: key.id.clone() }))
}

//! When certificates are ordered, and what follows a failure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, SignatureAlgorithm};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use weirmq_api::{Api, mail};
use weirmq_net::Validity;
use weirmq_outbound::Dialler;
use weirmq_registry::Timestamp;
use weirmq_registry::rows::{AcmeAccount, AcmeCertificate, AcmeFailure, AcmeRow};

use super::{order, parse};
use crate::config::AcmeSettings;

/// A client gets the first that it supports.
static KEY_TYPES: [(&str, &SignatureAlgorithm); 2] =
    [("ecdsa", &PKCS_ECDSA_P256_SHA256), ("rsa", &PKCS_RSA_SHA256)];
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The minutes after each failure in a row. Let's Encrypt allows five failed checks of a name in an hour.
const PAUSE_MINUTES: [u64; 4] = [1, 5, 20, 60];
/// The operator is mailed about the first failure, and then about one in this many, which is about one a day.
const FAILURES_PER_MAIL: u32 = 24;

/// Runs until it is dropped. A reload ends the pause after a failure, as does a restart.
pub async fn keep_renewing(
    api: Arc<Api>,
    dialler: Arc<Dialler>,
    mut settings: watch::Receiver<AcmeSettings>,
) {
    let mut retry_at = None;
    loop {
        let renewal =
            Renewal { api: &api, dialler: &dialler, settings: settings.borrow_and_update().clone() };
        let has_turn =
            api.cluster_status().is_none_or(|status| status.has_lease() && status.is_coordinator());
        if has_turn && retry_at.is_none_or(|at| at <= Timestamp::now()) {
            retry_at = match renewal.renew_due().await {
                Ok(()) => None,
                Err(error) => Some(renewal.report(format!("{error:#}")).await),
            };
        }
        if let Ok(Ok(())) = tokio::time::timeout(CHECK_INTERVAL, settings.changed()).await {
            retry_at = None;
        }
    }
}

struct Renewal<'a> {
    api: &'a Arc<Api>,
    dialler: &'a Arc<Dialler>,
    settings: AcmeSettings,
}

impl Renewal<'_> {
    async fn renew_due(&self) -> Result<()> {
        let row = self.row();
        let find = |name: &str| row.certificates.iter().find(|held| held.key_type == name);
        let due = Vec::from_iter(
            KEY_TYPES.iter().filter(|(name, _)| find(name).is_none_or(|held| self.is_due(held))),
        );
        if !due.is_empty() {
            let key = self.account_key().await?;
            let account = order::open_account(&self.settings, self.dialler, &key).await;
            let account = account.with_context(|| self.settings.directory.clone())?;
            for &(name, algorithm) in due {
                // The key stays, because some devices pin the server's public key.
                let key = match find(name) {
                    Some(held) => KeyPair::from_pem(&held.key)?,
                    None => spawn_blocking(|| KeyPair::generate_for(algorithm)).await??,
                };
                let chain = order::order(&account, &self.settings.domains, &key).await?;
                self.store(name, chain, &key).await?;
            }
        }
        if row.failure.is_some() {
            self.update(|row| row.failure = None).await?;
        }
        Ok(())
    }

    /// A certificate is renewed when two thirds of its life are over.
    fn is_due(&self, held: &AcmeCertificate) -> bool {
        let is_old = |dates: Validity| {
            Timestamp::now().0 >= dates.not_after - (dates.not_after - dates.not_before) / 3
        };
        held.domains != self.settings.domains
            || held.directory != self.settings.directory
            || validity(held).is_none_or(is_old)
    }

    /// It always writes, so that nothing is ordered which a full disk could not keep.
    async fn account_key(&self) -> Result<String> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let new = AcmeAccount { key: key.serialize_pem(), thumbprint: order::thumbprint(&key) };
        self.update(move |row| row.account = row.account.take().or_else(|| Some(new.clone()))).await?;
        Ok(self.row().account.as_ref().context("the account's key has not been stored")?.key.clone())
    }

    async fn store(&self, key_type: &str, chain: String, key: &KeyPair) -> Result<()> {
        let AcmeSettings { domains, directory, .. } = self.settings.clone();
        let new = AcmeCertificate {
            key_type: key_type.into(),
            directory,
            domains,
            chain,
            key: key.serialize_pem(),
        };
        let (_, validity) = parse(&new)?;
        // It would be ordered again at once, and so on until the CA's limits were used up.
        anyhow::ensure!(!self.is_due(&new), "the new certificate is old already; check this machine's clock");
        let line = format!(
            "got an {key_type} certificate for {}, until {}",
            new.domains.join(", "),
            validity.not_after.date()
        );
        let stored = self.update(move |row| {
            row.certificates.retain(|held| held.key_type != new.key_type);
            row.certificates.push(new.clone());
            row.certificates
                .sort_by_key(|held| KEY_TYPES.iter().position(|(name, _)| *name == held.key_type));
        });
        stored.await.map(|()| tracing::info!("{line}"))
    }

    /// Gives the time of the next attempt.
    async fn report(&self, why: String) -> Timestamp {
        let row = self.row();
        let earlier = row.failure.as_ref().map_or(0, |failure| failure.attempts);
        let minutes = PAUSE_MINUTES[(earlier as usize).min(PAUSE_MINUTES.len() - 1)];
        // However short a certificate's life, its last third has room for several attempts.
        let lives =
            row.certificates.iter().filter_map(validity).map(|dates| dates.not_after - dates.not_before);
        let pause =
            lives.map(|life| life.unsigned_abs() / 20).fold(Duration::from_secs(60 * minutes), Duration::min);
        let why = crate::terminal::escaped(&why);
        tracing::error!(
            "cannot get a certificate by ACME, and will try again in {} s: {why}",
            pause.as_secs()
        );
        if earlier.is_multiple_of(FAILURES_PER_MAIL) {
            mail::send_acme_failure(self.api, &self.settings.email, &why);
        }
        let failure = AcmeFailure { why, attempts: earlier + 1 };
        if let Err(error) = self.update(move |row| row.failure = Some(failure.clone())).await {
            tracing::error!("{error:#}");
        }
        Timestamp::now().later(pause)
    }

    fn row(&self) -> Arc<AcmeRow> {
        Arc::clone(self.api.registry.read().acme())
    }

    async fn update(&self, change: impl Fn(&mut AcmeRow) + Send + 'static) -> Result<()> {
        let api = Arc::clone(self.api);
        Ok(spawn_blocking(move || api.registry.update_acme(change)).await??)
    }
}

fn validity(certificate: &AcmeCertificate) -> Option<Validity> {
    Validity::of(&weirmq_net::parse_certificates(certificate.chain.as_bytes()).ok()?[0])
}

//! The server's own CA (certificate authority), for TLS listeners that are given no certificate.
//!
//! Boards without a battery start in 1970, and so do their clients. So what is issued here is valid from 1970, and
//! its end does not depend on a clock that is plainly wrong.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, SanType, SignatureAlgorithm,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use time::{Duration, OffsetDateTime};
use weirmq_net::{ServerCertificate, Validity};

use crate::files::write_atomically;

/// Devices keep the CA for as long as they are in the field.
const CA_LIFETIME: Duration = Duration::days(30 * 365);
const CERTIFICATE_LIFETIME: Duration = Duration::days(365);
/// The start of 2026. A clock that shows an earlier time has not been set.
const EARLIEST_REAL_TIME: OffsetDateTime = OffsetDateTime::UNIX_EPOCH.saturating_add(Duration::days(20_454));
const NAME_PREFIX: &str = "WeirMQ local CA";

pub struct LocalCa {
    pub file: PathBuf,
    pub validity: Validity,
    issuer: Issuer<'static, KeyPair>,
}

impl LocalCa {
    /// Loads the CA in a data directory, making it first if there is none.
    pub fn open(data_dir: &Path) -> Result<Self> {
        if !files(data_dir)[0].exists() {
            let [certificate, key] = generate()?;
            install(data_dir, &certificate, &key)?;
        }
        let ca = Self::load(data_dir)?;
        let Some((name, problem)) = ca.wrong_dates() else { return Ok(ca) };
        let certificate = ca_params(name)?.self_signed(ca.issuer.key())?;
        if let Err(error) = write_atomically(&ca.file, &certificate.pem(), 0o644) {
            tracing::warn!("the server's own CA cannot be given new dates: {error:#}");
            return Ok(ca);
        }
        tracing::warn!(
            "the server's own CA {problem}, so it has been signed again with the same name and key. Give the new {} \
             to clients that refuse the old one",
            ca.file.display()
        );
        Self::load(data_dir)
    }

    fn load(data_dir: &Path) -> Result<Self> {
        let [file, key_file] = files(data_dir);
        let load = || -> Result<_> {
            let certificate = weirmq_net::read_identity(&file, &key_file)?.cert.swap_remove(0);
            let key = KeyPair::try_from(&weirmq_net::read_key(&key_file)?)?;
            let validity = Validity::of(&certificate).context("its dates cannot be read")?;
            Ok((validity, Issuer::from_ca_cert_der(&certificate, key)?))
        };
        let (validity, issuer) = load().with_context(|| {
            let folder = data_dir.join("tls");
            format!("the CA is damaged; restore {}, or delete it to get a new one", folder.display())
        })?;
        Ok(Self { file, validity, issuer })
    }

    /// Its name and what is wrong, if it needs new dates. A CA that the operator has put here is left alone.
    fn wrong_dates(&self) -> Option<(&str, String)> {
        let now = OffsetDateTime::now_utc();
        let name = self.validity.subject.strip_prefix("CN=").filter(|name| name.starts_with(NAME_PREFIX));
        name.zip(self.validity.problem(now).filter(|_| now >= EARLIEST_REAL_TIME))
    }

    /// Fresh server certificates for these host names and addresses, one for each key.
    pub fn issue(&self, names: &[String], keys: &ServerKeys) -> Result<ServerCertificate> {
        let identities = keys.0.iter().map(|key| {
            let certificate = server_params(names)?.signed_by(key, &self.issuer)?;
            let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
            Ok(CertifiedKey::from_der(vec![certificate.into()], key, &weirmq_net::crypto())?)
        });
        Ok(ServerCertificate::new(identities.collect::<Result<Vec<_>>>()?))
    }
}

/// The keys of the certificates that the CA issues: ECDSA, and RSA for clients that have nothing else. They are kept,
/// because some devices pin the server's public key.
pub struct ServerKeys([KeyPair; 2]);

impl ServerKeys {
    pub fn open(data_dir: &Path) -> Result<Self> {
        Ok(Self([
            open_key(&data_dir.join("tls/server-ecdsa-key.pem"), &PKCS_ECDSA_P256_SHA256)?,
            open_key(&data_dir.join("tls/server-rsa-key.pem"), &PKCS_RSA_SHA256)?,
        ]))
    }
}

fn open_key(file: &Path, algorithm: &'static SignatureAlgorithm) -> Result<KeyPair> {
    if file.exists() {
        let load = || -> Result<_> { Ok(KeyPair::try_from(&weirmq_net::read_key(file)?)?) };
        return load().with_context(|| format!("restore {}, or delete it to get a new key", file.display()));
    }
    let key = KeyPair::generate_for(algorithm)?;
    // A server must start on a full disk, so that it can be emptied.
    if let Err(error) = write_atomically(file, &key.serialize_pem(), 0o600) {
        tracing::warn!("the server's TLS key will change at the next start or reload: {error:#}");
    }
    Ok(key)
}

/// Where a data directory has the CA's certificate and its key.
pub fn files(data_dir: &Path) -> [PathBuf; 2] {
    ["tls/ca.pem", "tls/ca-key.pem"].map(|name| data_dir.join(name))
}

pub fn install(data_dir: &Path, certificate: &str, key: &str) -> Result<()> {
    let folder = data_dir.join("tls");
    let [file, key_file] = files(data_dir);
    let write = || {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
        // The certificate is written last, so a start that was cut short has left nothing to trust.
        write_atomically(&key_file, key, 0o600).and_then(|()| write_atomically(&file, certificate, 0o644))
    };
    write().with_context(|| {
        format!("cannot make a CA in {}; give --data-dir a folder that this user may write", folder.display())
    })
}

/// A new CA's certificate and key, in PEM. The key is RSA with 2048 bits, whose signatures every device can verify.
pub fn generate() -> Result<[String; 2]> {
    // A client may trust several servers' CAs, and tells them apart by name.
    let params = ca_params(&format!("{NAME_PREFIX} {:08x}", fastrand::u32(..)))?;
    let key = KeyPair::generate_for(&PKCS_RSA_SHA256)?;
    Ok([params.self_signed(&key)?.pem(), key.serialize_pem()])
}

fn ca_params(name: &str) -> Result<CertificateParams> {
    let mut params = params(&[], name, CA_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn server_params(names: &[String]) -> Result<CertificateParams> {
    let mut params = params(names, &names[0], CERTIFICATE_LIFETIME)?;
    // BearSSL, and Mbed TLS before 3.5, look for an address among the DNS names. These come last, because a strict
    // client may stop at the first DNS name that is not a valid one.
    for address in names.iter().filter(|name| name.parse::<std::net::IpAddr>().is_ok()) {
        params.subject_alt_names.push(SanType::DnsName(address.as_str().try_into()?));
    }
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}

fn params(names: &[String], common_name: &str, lifetime: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // The default is derived from the key, and Firefox refuses two certificates with one serial number.
    params.serial_number = Some(fastrand::u64(1..).into());
    let now = OffsetDateTime::now_utc();
    // Apple's limit of 825 days is only for certificates that are valid from July 2019 or later.
    params.not_before = OffsetDateTime::UNIX_EPOCH;
    params.not_after =
        if now < EARLIEST_REAL_TIME { EARLIEST_REAL_TIME + CA_LIFETIME } else { now + lifetime };
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

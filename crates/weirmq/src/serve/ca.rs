//! The server's own CA (certificate authority), for TLS listeners that are given no certificate.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivateKeyDer;
use time::{Duration, OffsetDateTime};
use weirmq_net::ServerCertificate;

use crate::files::write_atomically;

/// Devices keep the CA for as long as they are in the field.
const CA_LIFETIME: Duration = Duration::days(30 * 365);
/// Within what Apple's and Google's TLS stacks accept.
const CERTIFICATE_LIFETIME: Duration = Duration::days(365);
/// Certificates are dated back by this much, for clients whose clocks are slow.
const BACKDATING: Duration = Duration::days(7);

pub struct LocalCa {
    pub file: PathBuf,
    issuer: Issuer<'static, KeyPair>,
}

impl LocalCa {
    /// Loads the CA in a data directory, making it first if there is none.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let folder = data_dir.join("tls");
        let [file, key_file] = files(data_dir);
        if !file.exists() {
            let [certificate, key] = generate()?;
            install(data_dir, &certificate, &key)?;
        }
        let load = || -> Result<_> {
            ServerCertificate::load(&file, &key_file)?;
            let key = KeyPair::try_from(&weirmq_net::read_key(&key_file)?)?;
            Ok(Issuer::from_ca_cert_der(&weirmq_net::read_certificates(&file)?[0], key)?)
        };
        let issuer = load().with_context(|| {
            format!("the CA is damaged; restore {}, or delete it to get a new one", folder.display())
        })?;
        Ok(Self { file, issuer })
    }

    /// A fresh server certificate for these host names and addresses.
    pub fn issue(&self, names: &[String]) -> Result<ServerCertificate> {
        let mut params = params(names, &names[0], CERTIFICATE_LIFETIME)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok(ServerCertificate::new(
            vec![certificate.into()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        )?)
    }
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

/// A new CA's certificate and key, in PEM.
pub fn generate() -> Result<[String; 2]> {
    // A client may trust several servers' CAs, and tells them apart by name.
    let mut params = params(&[], &format!("WeirMQ local CA {:08x}", fastrand::u32(..)), CA_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;
    Ok([params.self_signed(&key)?.pem(), key.serialize_pem()])
}

fn params(names: &[String], common_name: &str, lifetime: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    params.not_before = now - BACKDATING;
    params.not_after = now + lifetime;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

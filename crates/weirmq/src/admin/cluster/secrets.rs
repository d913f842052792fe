//! The credentials and certificates with which a new cluster's NATS servers and nodes know each other.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

/// Nothing renews these certificates, and a cluster would stop when they expire.
const LIFETIME: Duration = Duration::days(30 * 365);

pub struct Secrets {
    /// Its key is never written, so nobody can issue another certificate.
    ca: CertifiedIssuer<'static, KeyPair>,
    /// The NKey with which nodes log in. NATS gets only its public half.
    pub node_seed: String,
    pub node_public_key: String,
    pub monitor_password: String,
    pub route_password: String,
}

impl Secrets {
    pub fn generate() -> Result<Self> {
        let mut params = params(Vec::new(), &format!("WeirMQ NATS CA {:08x}", fastrand::u32(..)))?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let node_key = nkeys::KeyPair::new_user();
        Ok(Self {
            ca: CertifiedIssuer::self_signed(params, KeyPair::generate()?)?,
            node_seed: node_key.seed()?,
            node_public_key: node_key.public_key(),
            monitor_password: weirmq_registry::random_secret(),
            route_password: weirmq_registry::random_secret(),
        })
    }

    pub fn ca_certificate(&self) -> String {
        self.ca.pem()
    }

    /// A NATS server's certificate and key, in PEM. On its routes it is a client too.
    pub fn issue(&self, host: &str) -> Result<[String; 2]> {
        let mut params = params(vec![host.into()], "NATS")?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok([params.signed_by(&key, &self.ca)?.pem(), key.serialize_pem()])
    }
}

fn params(names: Vec<String>, common_name: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_after = OffsetDateTime::now_utc() + LIFETIME;
    Ok(params)
}

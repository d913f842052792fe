//! The link between a cluster's nodes, and what the workers need to know of the cluster.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use weirmq_engine::{Broker, BrokerId, CredentialId, Refusal, RefusedConnect};

use crate::crypto;

/// The name in the certificate that all nodes share.
pub const LINK_NAME: &str = "node.weirmq.invalid";
/// Well over the longest client id.
const MAX_INTRODUCTION_BYTES: usize = 16 << 10;

/// Names one run of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// Mutual TLS 1.3, in which both ends prove that they hold the cluster's one link key.
#[derive(Clone)]
pub struct LinkKeys {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl LinkKeys {
    pub fn new(
        certificate: CertificateDer<'static>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, rustls::Error> {
        let (mut roots, versions) = (RootCertStore::empty(), &[&rustls::version::TLS13]);
        roots.add(certificate.clone())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), crypto()).build();
        let server = ServerConfig::builder_with_provider(crypto())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(verifier.expect("there is a root, and no revocation list"))
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let client = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        Ok(Self { server: server.into(), client: client.into() })
    }
}

/// Knows which node runs which broker. Workers call it, so it must be quick.
pub trait ClusterRouter: Send + Sync {
    fn keys(&self) -> &LinkKeys;
    /// Refuses all new clients while this node is out of touch or leaving.
    fn check_is_open(&self) -> Result<(), Refusal>;
    /// Where to relay a client whose broker does not run here.
    fn route(&self, broker: BrokerId) -> Result<(NodeId, SocketAddr), Refusal>;
    /// The broker of a client that another node has admitted.
    fn receive(&self, broker: BrokerId, credential: CredentialId) -> Result<Arc<Broker>, Refusal>;
    /// Tells the node that runs a broker of a client that was refused here.
    fn report(&self, broker: BrokerId, client_id: &str, rebuff: RefusedConnect);
}

/// What a relay sends ahead of its client's bytes: a line of JSON, so that versions can differ.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelayHeader {
    pub broker: BrokerId,
    pub credential: CredentialId,
    /// See [`crate::Authenticated::client_id`].
    pub client_id: Option<String>,
    pub peer: SocketAddr,
}

impl RelayHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("this type always encodes");
        bytes.push(b'\n');
        bytes
    }

    /// Gives it and its length, once all of it is there.
    pub fn parse(input: &[u8]) -> serde_json::Result<Option<(Self, usize)>> {
        let end = input.iter().position(|&byte| byte == b'\n');
        let end = end.or((input.len() > MAX_INTRODUCTION_BYTES).then(|| input.len() - 1));
        end.map(|end| Ok((serde_json::from_slice(&input[..end])?, end + 1))).transpose()
    }
}

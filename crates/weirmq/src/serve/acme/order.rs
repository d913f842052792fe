//! Ordering one certificate from the CA.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, Identifier, Key, NewOrder,
    Order, OrderStatus, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use weirmq_outbound::{ClientTls, Dialler, HttpClient, Reach};

use crate::config::AcmeSettings;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const POLLING: RetryPolicy = RetryPolicy::new().timeout(Duration::from_secs(180));

/// Makes the account of this key at the CA, or finds it there. This agrees to the CA's terms.
pub async fn open_account(settings: &AcmeSettings, dialler: &Arc<Dialler>, key_pem: &str) -> Result<Account> {
    let der = KeyPair::from_pem(key_pem)?.serialize_der();
    let key = (Key::from_pkcs8_der(der.as_slice().into())?, PrivateKeyDer::Pkcs8(der.into()));
    let client = HttpClient::new(Reach::new(true), ClientTls::trusting(settings.ca.as_deref())?);
    let builder = Account::builder_with_http(Box::new(Client(Arc::new(client), Arc::clone(dialler))));
    let (account, _) = builder.create_from_key(key, settings.directory.clone()).await?;
    account.update_contacts(&[&format!("mailto:{}", settings.email)]).await?;
    Ok(account)
}

/// The thumbprint of an account's key.
pub fn thumbprint(key: &KeyPair) -> String {
    // RFC 7638: the members of the JWK in the order of their names. The raw key is 0x04, x and y.
    let (x, y) = key.public_key_raw()[1..].split_at(32);
    let jwk =
        format!(r#"{{"crv":"P-256","kty":"EC","x":"{}","y":"{}"}}"#, BASE64.encode(x), BASE64.encode(y));
    BASE64.encode(weirmq_registry::Digest::of(jwk.as_bytes()).as_bytes())
}

/// Gives the chain, in PEM.
pub async fn order(account: &Account, domains: &[String], key: &KeyPair) -> Result<String> {
    let identifiers = Vec::from_iter(domains.iter().cloned().map(Identifier::Dns));
    let mut order = account.new_order(&NewOrder::new(&identifiers)).await?;
    let status = answer_challenges(&mut order).await;
    if !matches!(status, Ok(OrderStatus::Ready)) {
        check_challenges(&mut order).await?;
        bail!("the order is {:?}", status?);
    }
    let mut params = CertificateParams::new(domains)?;
    params.distinguished_name = DistinguishedName::new();
    order.finalize_csr(params.serialize_request(key)?.der()).await?;
    Ok(order.poll_certificate(&POLLING).await?)
}

/// A challenge can fail so soon that the CA's first answer about it has the error.
async fn answer_challenges(order: &mut Order) -> Result<OrderStatus> {
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status == AuthorizationStatus::Pending {
            let challenge = authorization.challenge(ChallengeType::Http01);
            challenge.context("the CA offers no HTTP-01 challenge")?.set_ready().await?;
        }
    }
    Ok(order.poll_ready(&POLLING).await?)
}

/// Fails with what the CA says about the first challenge that has failed.
async fn check_challenges(order: &mut Order) -> Result<()> {
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        let state = authorization.refresh().await?;
        if let Some(problem) = state.challenges.iter().find_map(|challenge| challenge.error.as_ref()) {
            bail!("{problem}. The name {} must lead to this server, on port 80", state.identifier());
        }
    }
    Ok(())
}

/// Sends the library's requests through the dialler.
struct Client(Arc<HttpClient>, Arc<Dialler>);

impl instant_acme::HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let (client, dialler) = (Arc::clone(&self.0), Arc::clone(&self.1));
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            let request = Request::from_parts(head, body.to_bytes());
            let answer = client.send(&dialler, request, REQUEST_TIMEOUT, MAX_ANSWER_BYTES).await;
            let (parts, body) =
                answer.map_err(|error| instant_acme::Error::Other(error.into()))?.into_parts();
            Ok(BytesResponse { parts, body: Box::new(body) })
        })
    }
}

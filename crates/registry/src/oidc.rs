//! Single sign-on for the portal: OpenID Connect's authorization code flow, with PKCE.
//!
//! The server keeps nothing about a flow. Its browser has a secret, from which the state, the nonce and the code
//! verifier all follow. So any node of a cluster can finish what another has begun.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::{Request, Uri, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weirmq_outbound::{ClientTls, Dialler, HttpClient, Reach, parse_web_url};

use crate::authenticators::{Jwks, Jwt};
use crate::rows::SsoIdentity;
use crate::secrets::Digest;

const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// What `[oidc]` in the configuration says.
#[derive(Clone, Debug, PartialEq)]
pub struct OidcSettings {
    pub issuer: String,
    pub client_id: String,
    /// A public client has none.
    pub client_secret: Option<String>,
    /// What the portal calls the provider.
    pub name: String,
    /// Whether each user of the provider gets an account. Without it, `[accounts]` decides.
    pub sign_up: Option<bool>,
    /// In PEM, in place of the system's CAs.
    pub ca: Option<String>,
}

pub struct OidcProvider {
    pub settings: OidcSettings,
    tls: ClientTls,
    dialler: Arc<Dialler>,
}

/// One attempt to sign in.
pub struct OidcFlow {
    /// Only the browser has it.
    pub secret: String,
    pub redirect_uri: String,
}

/// Who has signed in at the provider.
pub struct OidcUser {
    pub identity: SsoIdentity,
    pub username: Option<String>,
    /// Only if the provider has verified it.
    pub email: Option<String>,
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
    access_token: Option<String>,
}

impl OidcFlow {
    /// Whether a `state` that has come back is this flow's.
    pub fn has_state(&self, state: &str) -> bool {
        Digest::of(self.derive("state").as_bytes()).is_of(state.as_bytes())
    }

    fn derive(&self, purpose: &str) -> String {
        hash(&format!("{purpose}:{}", self.secret))
    }
}

/// Each error follows the provider's name in a sentence.
impl OidcProvider {
    pub fn new(settings: OidcSettings, dialler: Arc<Dialler>) -> Result<Self, String> {
        let tls = ClientTls::trusting(settings.ca.as_deref()).map_err(|error| format!("its CA {error}"))?;
        Ok(Self { settings, tls, dialler })
    }

    /// Where the browser is to go.
    pub async fn authorization_url(&self, flow: &OidcFlow) -> Result<String, String> {
        let endpoint = self.discover().await?.authorization_endpoint;
        self.endpoint(&endpoint)?;
        let query = form(&[
            ("response_type", "code"),
            ("scope", "openid profile email"),
            ("client_id", &self.settings.client_id),
            ("redirect_uri", &flow.redirect_uri),
            ("state", &flow.derive("state")),
            ("nonce", &flow.derive("nonce")),
            ("code_challenge", &hash(&flow.derive("verifier"))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(format!("{endpoint}{}{query}", if endpoint.contains('?') { '&' } else { '?' }))
    }

    /// Exchanges the code with which the browser has come back.
    pub async fn identify(&self, flow: &OidcFlow, code: &str) -> Result<OidcUser, String> {
        let discovery = self.discover().await?;
        let tokens: Tokens = self.call(self.token_request(&discovery, flow, code)?).await?;
        let keys = Jwks::new(self.endpoint(&discovery.jwks_uri)?, self.client());
        let client_id = &self.settings.client_id;
        let claims =
            Jwt::id_token_claims(&tokens.id_token, keys, &discovery.issuer, client_id, &self.dialler);
        let mut claims = Value::from(claims.await?);
        if claims["nonce"] != flow.derive("nonce")
            || claims.get("azp").is_some_and(|party| party != client_id)
        {
            return Err("its ID token is for another sign-in".into());
        }
        let subject = claims["sub"].as_str().ok_or("its ID token has no sub")?.to_owned();
        // By the specification, the ID token of this flow need not have the profile.
        if let (None, Some(url), Some(token)) =
            (claims.get("email"), &discovery.userinfo_endpoint, tokens.access_token)
        {
            let request =
                Request::get(self.endpoint(url)?).header(header::AUTHORIZATION, format!("Bearer {token}"));
            let request = request.body(Bytes::new()).map_err(|_| "its access token is malformed")?;
            claims = self
                .call::<Value>(request)
                .await
                .ok()
                .filter(|info| info["sub"] == subject)
                .unwrap_or(claims);
        }
        let text = |name: &str| claims[name].as_str().map(String::from);
        Ok(OidcUser {
            identity: SsoIdentity { issuer: discovery.issuer, subject },
            username: text("preferred_username"),
            email: text("email").filter(|_| claims["email_verified"] == true),
        })
    }

    fn token_request(
        &self,
        discovery: &Discovery,
        flow: &OidcFlow,
        code: &str,
    ) -> Result<Request<Bytes>, String> {
        let OidcSettings { client_id, client_secret, .. } = &self.settings;
        let verifier = flow.derive("verifier");
        let mut fields = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &flow.redirect_uri),
            ("code_verifier", &verifier),
        ];
        let mut request = Request::post(self.endpoint(&discovery.token_endpoint)?)
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let methods = discovery.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic =
            methods.is_none_or(|methods| methods.iter().any(|name| name == "client_secret_basic"));
        match client_secret {
            Some(secret) if takes_basic => {
                // RFC 6749, 2.3.1: both parts are form-encoded first.
                let encode =
                    |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
                let login = BASE64_STANDARD.encode(format!("{}:{}", encode(client_id), encode(secret)));
                request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
            }
            Some(secret) => fields.extend([("client_id", &**client_id), ("client_secret", secret)]),
            None => fields.push(("client_id", client_id)),
        }
        Ok(request.body(form(&fields).into()).expect("the URL has been parsed"))
    }

    async fn discover(&self) -> Result<Discovery, String> {
        let issuer = self.settings.issuer.trim_end_matches('/');
        let url = self.endpoint(&format!("{issuer}/.well-known/openid-configuration"))?;
        let found: Discovery =
            self.call(Request::get(url).body(Bytes::new()).expect("it has been parsed")).await?;
        if found.issuer.trim_end_matches('/') != issuer {
            return Err(format!("it calls itself {:?}, which oidc.issuer must be too", found.issuer));
        }
        Ok(found)
    }

    fn endpoint(&self, text: &str) -> Result<Uri, String> {
        let is_as_secure = text.starts_with("https:") || self.settings.issuer.starts_with("http:");
        parse_web_url(text)
            .ok()
            .filter(|_| is_as_secure)
            .ok_or_else(|| format!("its URL {text:?} is not usable"))
    }

    async fn call<T: DeserializeOwned>(&self, request: Request<Bytes>) -> Result<T, String> {
        let path = request.uri().path().to_owned();
        let answer = self.client().send(&self.dialler, request, TIMEOUT, MAX_ANSWER_BYTES).await;
        let answer = answer.map_err(|error| error.to_string())?;
        if !answer.status().is_success() {
            let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
            let code = body.get("error").map(|code| format!(" ({code})")).unwrap_or_default();
            return Err(format!("it has answered {}{code} at {path}", answer.status()));
        }
        serde_json::from_slice(answer.body())
            .map_err(|_| format!("its answer at {path} is not OpenID Connect's"))
    }

    fn client(&self) -> HttpClient {
        HttpClient::new(Reach::new(true), self.tls.clone())
    }
}

fn hash(text: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(Digest::of(text.as_bytes()).as_bytes())
}

fn form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

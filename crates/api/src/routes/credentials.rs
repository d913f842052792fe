//! Credentials.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::ExampleTopics;
use weirmq_registry::rows::{CredentialRow, RuleRow};
use weirmq_registry::{Digest, HashedPassword, IssuedCredential, RegistryState, Timestamp, unqualify};

use super::Routes;
use super::credential_spec::{CredentialChange, CredentialSpec};
use crate::auth::caller::Caller;
use crate::auth::passwords::{self, GivenPassword, Requester};
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged, put_status};
use crate::http::problem::{ApiResult, Problem};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_credentials, create_credential)).routes(routes!(
        show_credential,
        put_credential,
        update_credential,
        revoke_credential
    ))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Credential)]
struct CredentialView {
    username: String,
    /// A generated one, in the answer that makes it and never again.
    #[serde(skip_serializing_if = "Option::is_none")]
    password: Option<String>,
    /// A suggestion, unless `pinned`.
    client_id: String,
    pinned: bool,
    has_password: bool,
    /// Its rules come after those in `acl`.
    role: Option<String>,
    /// With neither this nor a role, everything in its broker is allowed.
    acl: Option<Vec<RuleRow>>,
    max_in_flight: Option<u16>,
    /// The SHA-256 of its client certificate.
    certificate_sha256: Option<Digest>,
    /// When that certificate expires. It is `null` for one that an earlier release registered.
    certificate_expires_at: Option<Timestamp>,
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
    expired: bool,
    /// It is removed when it expires.
    temporary: bool,
    /// Any other credential may take over its sessions.
    yields_sessions: bool,
    etag: ETag,
    /// Not in a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    example_topics: Option<ExampleTopicsView>,
}

/// Topics that its rules allow a client with its `client_id`. They are the same topic if one was found that allows
/// both, and `null` if none was found.
#[derive(Serialize, ToSchema)]
#[schema(as = ExampleTopics)]
struct ExampleTopicsView {
    publish: Option<String>,
    subscribe: Option<String>,
}

impl CredentialView {
    fn new(row: &CredentialRow) -> Self {
        let CredentialRow {
            username,
            client_id,
            pinned,
            acl,
            max_in_flight,
            certificate,
            created_at,
            expires_at,
            ..
        } = row.clone();
        let expired = expires_at.is_some_and(|at| at <= Timestamp::now());
        Self {
            username,
            password: None,
            client_id,
            pinned,
            has_password: row.password.is_some(),
            role: row.role.clone(),
            acl,
            max_in_flight,
            certificate_sha256: certificate,
            certificate_expires_at: row.certificate_expires_at,
            created_at,
            expires_at,
            expired,
            temporary: row.temporary,
            yields_sessions: row.yields_sessions,
            etag: credential_etag(row),
            example_topics: None,
        }
    }

    fn with_examples(registry: &RegistryState, broker: &str, username: &str) -> ApiResult<Self> {
        let row = registry.credential(broker, username)?.row();
        let ExampleTopics { publish, subscribe } = registry.example_topics(row)?;
        Ok(Self { example_topics: Some(ExampleTopicsView { publish, subscribe }), ..Self::new(row) })
    }

    fn issued(registry: &RegistryState, broker: &str, issued: IssuedCredential) -> ApiResult<Self> {
        Ok(Self { password: issued.password, ..Self::with_examples(registry, broker, &issued.username)? })
    }

    fn tagged(self) -> Tagged<Self> {
        Tagged(self.etag.clone(), self)
    }
}

fn credential_etag(row: &CredentialRow) -> ETag {
    ETag::of(&CredentialRow { password: None, ..row.clone() })
}

/// List a broker's credentials
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/credentials", params(Paging), responses((status = OK, body = Page<CredentialView>)))]
async fn list_credentials(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<CredentialView>>> {
    caller
        .read(move |registry, _| {
            let credentials = registry.credentials().of(registry.brokers().get(&broker)?.id());
            paging.of_map(credentials, |_, credential| CredentialView::new(credential.row()))
        })
        .await
        .map(Json)
}

/// Make a credential
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/credentials", request_body = CredentialSpec, responses((status = CREATED, body = CredentialView)))]
async fn create_credential(
    caller: Caller,
    Path(broker): Path<String>,
    Body(mut spec): Body<CredentialSpec>,
) -> ApiResult<(StatusCode, Json<CredentialView>)> {
    spec.expires_at = Timestamp::expiry(spec.expires_at, spec.expires_in)?;
    let username = spec.username.take();
    let hashed = match spec.password.take() {
        Some(password) => Some(passwords::hash(Requester::Account(caller.account().into()), password).await?),
        None => None,
    };
    caller
        .write(move |registry, caller| {
            let issued = registry.create_credential(
                &broker,
                username.as_deref(),
                spec.into_update(hashed, None, caller)?,
            )?;
            caller.audit(format_args!("created the credential {:?} in the broker {broker}", issued.username));
            Ok((StatusCode::CREATED, Json(CredentialView::issued(registry, &broker, issued)?)))
        })
        .await
}

/// Make or replace a credential
#[utoipa::path(put, path = "/api/v1/brokers/{broker}/credentials/{username}", params(IfMatch), request_body = CredentialSpec, responses((status = OK, body = CredentialView), (status = CREATED, body = CredentialView)))]
async fn put_credential(
    caller: Caller,
    Path((broker, username)): Path<(String, String)>,
    if_match: IfMatch,
    Body(mut spec): Body<CredentialSpec>,
) -> ApiResult<(StatusCode, Tagged<CredentialView>)> {
    if spec.username.as_ref().is_some_and(|given| unqualify(given, &broker) != unqualify(&username, &broker))
    {
        return Err(Problem::invalid("username", "it is not the one in the path; leave it out"));
    }
    spec.expires_at = Timestamp::expiry(spec.expires_at, spec.expires_in)?;
    let hashed = hash_for(&caller, &broker, &username, spec.password.take()).await?;
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let old = registry.credential(&broker, &username).ok().map(|old| old.row());
            if_match.check_optional(old.map(credential_etag), "this credential")?;
            let status = put_status(old.is_some());
            let update = spec.into_update(hashed, old, caller)?;
            let issued = registry.set_credential(&broker, &username, update)?;
            caller.audit(format_args!("set the credential {:?} in the broker {broker}", issued.username));
            Ok((status, CredentialView::issued(registry, &broker, issued)?.tagged()))
        })
        .await
}

/// A password that the credential has already keeps its hash, so that its clients stay connected.
async fn hash_for(
    caller: &Caller,
    broker: &str,
    username: &str,
    password: Option<String>,
) -> ApiResult<Option<HashedPassword>> {
    let Some(password) = password else { return Ok(None) };
    let (broker, username) = (broker.to_owned(), username.to_owned());
    let old =
        caller.read(move |registry, _| Ok(registry.credential(&broker, &username).ok().cloned())).await?;
    let new = GivenPassword::new(password, old)?;
    Ok(passwords::hash_all(caller.account(), vec![new], HashedPassword::chosen).await?.pop())
}

/// Show a credential
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/credentials/{username}", responses((status = OK, body = CredentialView)))]
async fn show_credential(
    caller: Caller,
    Path((broker, username)): Path<(String, String)>,
) -> ApiResult<Tagged<CredentialView>> {
    caller
        .read(move |registry, _| Ok(CredentialView::with_examples(registry, &broker, &username)?.tagged()))
        .await
}

/// Change a credential, also for the clients that are using it
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}/credentials/{username}", params(IfMatch), request_body = CredentialChange, responses((status = OK, body = CredentialView)))]
async fn update_credential(
    caller: Caller,
    Path((broker, username)): Path<(String, String)>,
    if_match: IfMatch,
    Body(change): Body<CredentialChange>,
) -> ApiResult<Tagged<CredentialView>> {
    let hashed = hash_for(&caller, &broker, &username, change.password.clone().flatten()).await?;
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let old = registry.credential(&broker, &username)?.row();
            if_match.check(&credential_etag(old), "this credential")?;
            let update = change.into_update(hashed, old, caller)?;
            let issued = registry.set_credential(&broker, &username, update)?;
            caller.audit(format_args!("changed the credential {:?} in the broker {broker}", issued.username));
            Ok(CredentialView::issued(registry, &broker, issued)?.tagged())
        })
        .await
}

/// Revoke a credential
///
/// Its clients are disconnected before the answer. Their sessions stay, for another credential to take.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/credentials/{username}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn revoke_credential(
    caller: Caller,
    Path((broker, username)): Path<(String, String)>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            if_match
                .check(&credential_etag(registry.credential(&broker, &username)?.row()), "this credential")?;
            registry.revoke_credential(&broker, &username)?;
            caller.audit(format_args!("revoked the credential {username:?} in the broker {broker}"));
            Ok(StatusCode::NO_CONTENT)
        })
        .await
}

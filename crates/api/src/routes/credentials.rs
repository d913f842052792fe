//! Credentials.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::ExampleTopics;
use weirmq_net::Validity;
use weirmq_registry::rows::{CredentialRow, RuleRow};
use weirmq_registry::{CredentialSecret, CredentialUpdate, Digest, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::auth::passwords::{self, Requester};
use crate::http::extract::{Body, Path, Query, nullable};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged};
use crate::http::problem::{ApiResult, Problem};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_credentials, create_credential)).routes(routes!(
        show_credential,
        update_credential,
        revoke_credential
    ))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Credential)]
struct CredentialView {
    username: String,
    /// A generated one, in the answer that makes the credential and never again.
    #[serde(skip_serializing_if = "Option::is_none")]
    password: Option<String>,
    /// A suggestion, unless `pinned`.
    client_id: String,
    pinned: bool,
    /// With `null`, everything in its broker is allowed.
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

    fn with_examples(row: &CredentialRow) -> ApiResult<Self> {
        let ExampleTopics { publish, subscribe } = row.example_topics()?;
        Ok(Self { example_topics: Some(ExampleTopicsView { publish, subscribe }), ..Self::new(row) })
    }

    fn tagged(self) -> Tagged<Self> {
        Tagged(self.etag.clone(), self)
    }
}

fn credential_etag(row: &CredentialRow) -> ETag {
    ETag::of(&CredentialRow { password: None, ..row.clone() })
}

/// Whatever is left out of `username`, `password` and `client_id` is generated.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewCredential {
    /// Outside the broker `default`, `@` and the broker's name are added.
    username: Option<String>,
    password: Option<String>,
    /// A client certificate in PEM that has not expired. With it, no password is generated.
    certificate: Option<String>,
    client_id: Option<String>,
    /// Whether no other client id may be used. Unless stated, it is `true` if `client_id` is given or a rule uses `%c`.
    pinned: Option<bool>,
    /// Without it, everything in the broker is allowed. With an empty list, nothing is.
    acl: Option<Vec<RuleRow>>,
    /// Lowers the plan's `max_in_flight`.
    max_in_flight: Option<u16>,
    expires_at: Option<Timestamp>,
    /// In seconds from now.
    expires_in: Option<u64>,
    /// Remove it when it expires. Otherwise it stays listed, and can be extended.
    temporary: Option<bool>,
    /// Let any other credential take over its sessions. That is for a tool that stands in for devices.
    yields_sessions: Option<bool>,
}

/// What is left out stays, and `null` takes a restriction away.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CredentialChange {
    client_id: Option<String>,
    /// It becomes `true` if `client_id` is given, unless stated.
    pinned: Option<bool>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Vec<RuleRow>>)]
    acl: Option<Option<Vec<RuleRow>>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<u16>)]
    max_in_flight: Option<Option<u16>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Timestamp>)]
    expires_at: Option<Option<Timestamp>>,
    /// In seconds from now.
    expires_in: Option<u64>,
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
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/credentials", request_body = NewCredential, responses((status = CREATED, body = CredentialView)))]
async fn create_credential(
    caller: Caller,
    Path(broker): Path<String>,
    Body(new): Body<NewCredential>,
) -> ApiResult<(StatusCode, Json<CredentialView>)> {
    let NewCredential {
        username,
        password,
        certificate,
        client_id,
        pinned,
        acl,
        max_in_flight,
        expires_at,
        expires_in,
        temporary,
        yields_sessions,
    } = new;
    // Without a pin, any device with this credential could take another's client id, and so its topics.
    let uses_client_id = acl.iter().flatten().any(|rule| rule.filter.split('/').any(|level| level == "%c"));
    let update = CredentialUpdate {
        pinned: pinned.or(Some(client_id.is_some() || uses_client_id)),
        client_id,
        acl: Some(acl),
        max_in_flight: Some(max_in_flight),
        expires_at: Some(Timestamp::expiry(expires_at, expires_in)?),
        temporary,
        yields_sessions,
    };
    if certificate.is_some() {
        // A certificate is public, so an account could name another's device and draw it into its own broker.
        caller.require_operator("tie a certificate to a credential")?;
    }
    let (certificate, certificate_expires_at) =
        certificate.as_deref().map(read_certificate).transpose()?.unzip();
    let chosen_password = match password {
        Some(password) => Some(passwords::hash(Requester::Account(caller.account().into()), password).await?),
        None => None,
    };
    caller
        .write(move |registry, caller| {
            let issued = registry.create_credential(
                &broker,
                username.as_deref(),
                CredentialSecret { chosen_password, certificate, certificate_expires_at },
                update,
            )?;
            caller.log(format_args!("created the credential {:?} in the broker {broker}", issued.username));
            let view = CredentialView::with_examples(registry.credential(&broker, &issued.username)?.row())?;
            Ok((StatusCode::CREATED, Json(CredentialView { password: issued.password, ..view })))
        })
        .await
}

/// Show a credential
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/credentials/{username}", responses((status = OK, body = CredentialView)))]
async fn show_credential(
    caller: Caller,
    Path((broker, username)): Path<(String, String)>,
) -> ApiResult<Tagged<CredentialView>> {
    caller
        .read(move |registry, _| {
            Ok(CredentialView::with_examples(registry.credential(&broker, &username)?.row())?.tagged())
        })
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
    let CredentialChange { client_id, pinned, acl, max_in_flight, expires_at, expires_in } = change;
    let pinned = pinned.or(client_id.is_some().then_some(true));
    let expires_at = Timestamp::expiry(expires_at.flatten(), expires_in)?.map(Some).or(expires_at);
    let shards = caller.shards(&broker).await?;
    let update = CredentialUpdate { client_id, pinned, acl, max_in_flight, expires_at, ..Default::default() };
    let changed = caller.write(move |registry, caller| {
        if_match
            .check(&credential_etag(registry.credential(&broker, &username)?.row()), "this credential")?;
        let view = CredentialView::with_examples(registry.update_credential(&broker, &username, update)?)?;
        caller.log(format_args!("changed the credential {:?} in the broker {broker}", view.username));
        Ok(view)
    });
    let view = changed.await?;
    shards.wait_for_policy().await;
    Ok(view.tagged())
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
    let shards = caller.shards(&broker).await?;
    let revoked = caller.write(move |registry, caller| {
        if_match
            .check(&credential_etag(registry.credential(&broker, &username)?.row()), "this credential")?;
        registry.revoke_credential(&broker, &username)?;
        caller.log(format_args!("revoked the credential {username:?} in the broker {broker}"));
        Ok(())
    });
    revoked.await?;
    shards.wait_for_policy().await;
    Ok(StatusCode::NO_CONTENT)
}

/// The SHA-256 and the expiry of the first certificate in PEM text.
fn read_certificate(pem: &str) -> ApiResult<(Digest, Timestamp)> {
    let chain = weirmq_net::parse_certificates(pem.as_bytes())
        .map_err(|error| Problem::invalid("certificate", format_args!("the text {error}")))?;
    let validity =
        Validity::of(&chain[0]).ok_or_else(|| Problem::invalid("certificate", "its dates are invalid"))?;
    let now = Timestamp::now().0;
    if let Some(problem) = validity.problem(now).filter(|_| validity.is_expired(now)) {
        return Err(Problem::invalid("certificate", format_args!("it {problem}; give the device a new one")));
    }
    if let Some(problem) = &validity.unsupported {
        return Err(Problem::invalid("certificate", format_args!("it {problem}")));
    }
    let mut others = chain[1..].iter().filter_map(|der| Validity::of(der));
    if others.any(|other| other.issuer == validity.subject && other.subject != validity.subject) {
        return Err(Problem::invalid(
            "certificate",
            "the chain is in the wrong order; put the device's own certificate first",
        ));
    }
    Ok((Digest::of(&chain[0]), Timestamp(validity.not_after)))
}

//! Authenticators.

use std::collections::HashMap;

use axum::Json;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_net::Validity;
use weirmq_registry::rows::{AuthenticatorRow, AuthenticatorSettings};
use weirmq_registry::{Authenticator, Error, RegistryState, Timestamp};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path, Query, merge};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged, put_status};
use crate::http::problem::{ApiResult, Problem};

/// It fits a CRL of over 100,000 certificates.
const MAX_BODY_BYTES: usize = 8 << 20;

pub fn routes() -> Routes {
    let one = routes!(show_authenticator, put_authenticator, update_authenticator, delete_authenticator);
    Routes::new()
        .routes(routes!(list_authenticators))
        .routes(one)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// `secret` and `headers` are always `null`, and so is `crl` in a list.
#[derive(Serialize, ToSchema)]
#[schema(as = Authenticator)]
struct AuthenticatorView {
    name: String,
    #[serde(flatten)]
    settings: AuthenticatorSettings,
    header_names: Vec<String>,
    /// For x509: the subjects of its CAs.
    ca_subjects: Vec<String>,
    /// For x509 with a `crl`: how many certificates are on it.
    revoked: Option<usize>,
    /// A CA that has expired or soon will, a CRL that is overdue, or why this node's last request to its URL failed.
    warnings: Vec<String>,
    created_at: Timestamp,
    etag: ETag,
}

impl AuthenticatorView {
    fn new(authenticator: &Authenticator) -> Self {
        let row = authenticator.row();
        let settings = row.settings.without_secrets();
        let now = Timestamp::now().0;
        let certificates = authenticator.cas().map(|cas| cas.certificates()).unwrap_or_default();
        let cas = Vec::from_iter(certificates.iter().filter_map(|der| Validity::of(der)));
        let revocations = authenticator.cas().map(|cas| cas.revocations()).filter(|_| settings.crl.is_some());

        let mut warnings = Vec::from_iter(
            cas.iter().filter_map(|ca| Some(format!("The CA {:?} {}.", ca.subject, ca.problem(now)?))),
        );
        if let Some(due) = revocations.and_then(|list| list.next_update).filter(|due| *due < now) {
            warnings.push(format!("Its CRL was due to be replaced on {}. It stays in force.", due.date()));
        }
        warnings.extend(
            authenticator.last_failure().map(|why| format!("The last request to its URL failed: {why}.")),
        );
        Self {
            name: row.name.clone(),
            header_names: row.settings.headers.iter().flat_map(|headers| headers.keys().cloned()).collect(),
            ca_subjects: cas.into_iter().map(|ca| ca.subject).collect(),
            revoked: revocations.map(|list| list.ids.len()),
            warnings,
            created_at: row.created_at,
            etag: etag(row),
            settings,
        }
    }

    fn tagged(authenticator: &Authenticator) -> Tagged<Self> {
        let view = Self::new(authenticator);
        Tagged(view.etag.clone(), view)
    }
}

fn etag(row: &AuthenticatorRow) -> ETag {
    ETag::of(&(row.id, row.generation, row.settings.without_secrets()))
}

fn find<'a>(registry: &'a RegistryState, broker: &str, name: &str) -> Result<&'a Authenticator, Error> {
    Ok(registry.authenticators().get(registry.brokers().get(broker)?.id(), name)?)
}

/// List a broker's authenticators
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/authenticators", params(Paging), responses((status = OK, body = Page<AuthenticatorView>)))]
async fn list_authenticators(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<AuthenticatorView>>> {
    let listed = caller.read(move |registry, _| {
        paging.of_map(
            registry.authenticators().of(registry.brokers().get(&broker)?.id()),
            |_, authenticator| {
                let mut view = AuthenticatorView::new(authenticator);
                view.settings.crl = None;
                view
            },
        )
    });
    listed.await.map(Json)
}

/// Show an authenticator
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/authenticators/{name}", responses((status = OK, body = AuthenticatorView)))]
async fn show_authenticator(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
) -> ApiResult<Tagged<AuthenticatorView>> {
    caller.read(move |registry, _| Ok(AuthenticatorView::tagged(find(registry, &broker, &name)?))).await
}

/// Make or replace an authenticator
///
/// A change to anything but `role`, `pinned` and `crl` disconnects its clients, which keep their sessions and are checked again.
#[utoipa::path(put, path = "/api/v1/brokers/{broker}/authenticators/{name}", params(IfMatch), request_body = AuthenticatorSettings, responses((status = OK, body = AuthenticatorView), (status = CREATED, body = AuthenticatorView)))]
async fn put_authenticator(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
    Body(settings): Body<AuthenticatorSettings>,
) -> ApiResult<(StatusCode, Tagged<AuthenticatorView>)> {
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let old = find(registry, &broker, &name).ok().map(|old| etag(old.row()));
            let status = put_status(old.is_some());
            if_match.check_optional(old, "this authenticator")?;
            registry.set_authenticator(&broker, &name, settings, caller.author())?;
            caller.audit(format_args!("set the authenticator {name} in the broker {broker}"));
            Ok((status, AuthenticatorView::tagged(find(registry, &broker, &name)?)))
        })
        .await
}

/// Change some members of an authenticator, such as its CRL
///
/// The members are those of `PUT`. What is left out stays, and `null` takes a member away.
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}/authenticators/{name}", params(IfMatch), request_body = HashMap<String, Value>, responses((status = OK, body = AuthenticatorView)))]
async fn update_authenticator(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
    Body(change): Body<HashMap<String, Value>>,
) -> ApiResult<Tagged<AuthenticatorView>> {
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            let old = find(registry, &broker, &name)?.row();
            if_match.check(&etag(old), "this authenticator")?;
            let keeps_headers = old.settings.headers.is_some() && !change.contains_key("headers");
            let settings = merge(&old.settings, change)?;
            if keeps_headers && settings.url != old.settings.url {
                return Err(Problem::invalid(
                    "headers",
                    "give them again, or null: they are not sent to another URL",
                ));
            }
            registry.set_authenticator(&broker, &name, settings, caller.author())?;
            caller.audit(format_args!("changed the authenticator {name} in the broker {broker}"));
            Ok(AuthenticatorView::tagged(find(registry, &broker, &name)?))
        })
        .await
}

/// Delete an authenticator
///
/// Its clients are disconnected before the answer. Their sessions stay, for another login to take.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/authenticators/{name}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn delete_authenticator(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    caller
        .change_policy(&broker.clone(), move |registry, caller| {
            if_match.check(&etag(find(registry, &broker, &name)?.row()), "this authenticator")?;
            registry.delete_authenticator(&broker, &name)?;
            caller.audit(format_args!("deleted the authenticator {name} in the broker {broker}"));
            Ok(StatusCode::NO_CONTENT)
        })
        .await
}

//! Links that make an account a member of a broker.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::rows::{Invitation, MemberRole};
use weirmq_registry::{IssuedInvitation, Timestamp};

use super::Routes;
use super::members::MemberSpec;
use crate::Api;
use crate::auth::caller::Caller;
use crate::http::blocking;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::ApiResult;

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(preview_invitation))
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_invitations, create_invitation))
        .routes(routes!(withdraw_invitation))
        .routes(routes!(accept_invitation))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Invitation)]
struct InvitationView {
    id: String,
    broker: String,
    role: MemberRole,
    invited_by: String,
    /// In the answer that makes it, and never again.
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<String>,
    created_at: Timestamp,
    expires_at: Timestamp,
}

impl InvitationView {
    fn new(broker: &str, invitation: &Invitation) -> Self {
        let Invitation { id, role, invited_by, created_at, expires_at, .. } = invitation.clone();
        Self { id, broker: broker.into(), role, invited_by, url: None, created_at, expires_at }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct GivenInvitation {
    /// What follows the `#` in its link.
    invitation: String,
}

/// List a broker's open invitations, oldest first
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/invitations", params(Paging), responses((status = OK, body = Page<InvitationView>)))]
async fn list_invitations(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<InvitationView>>> {
    let listed = caller.read(move |registry, _| {
        let mut pager = paging.pager()?;
        for open in registry.brokers().get(&broker)?.row().open_invitations() {
            pager.offer(open.created_at.seconds(), &open.id, || InvitationView::new(&broker, open));
        }
        Ok(Json(pager.finish()))
    });
    listed.await
}

/// Make a link with which one account becomes a member, within 7 days
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/invitations", request_body = MemberSpec, responses((status = CREATED, body = InvitationView)))]
async fn create_invitation(
    caller: Caller,
    Path(broker): Path<String>,
    Body(MemberSpec { role }): Body<MemberSpec>,
) -> ApiResult<(StatusCode, Json<InvitationView>)> {
    caller.require_whole_account("change its members")?;
    let made = caller.write(move |registry, caller| {
        let IssuedInvitation { secret, invitation } = registry.invite(&broker, role, caller.account())?;
        let (id, role) = (&invitation.id, role.name());
        caller.audit(format_args!("made the invitation {id} for the role {role} in the broker {broker}"));
        let url = Some(caller.api().site.read().link("join", &secret));
        Ok((StatusCode::CREATED, Json(InvitationView { url, ..InvitationView::new(&broker, &invitation) })))
    });
    made.await
}

/// Withdraw an invitation
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/invitations/{id}", responses((status = NO_CONTENT)))]
async fn withdraw_invitation(
    caller: Caller,
    Path((broker, id)): Path<(String, String)>,
) -> ApiResult<StatusCode> {
    let withdrawn = caller.write(move |registry, caller| {
        registry.withdraw_invitation(&broker, &id)?;
        caller.audit(format_args!("withdrew the invitation {id} to the broker {broker}"));
        Ok(StatusCode::NO_CONTENT)
    });
    withdrawn.await
}

/// Show what an invitation is for, without using it up
#[utoipa::path(post, path = "/api/v1/invitation-preview", request_body = GivenInvitation, responses((status = OK, body = InvitationView)))]
async fn preview_invitation(
    State(api): State<Arc<Api>>,
    Body(given): Body<GivenInvitation>,
) -> ApiResult<Json<InvitationView>> {
    blocking(move || {
        let registry = api.registry.read();
        let (broker, invitation) = registry.invitation(given.invitation.trim())?;
        Ok(Json(InvitationView::new(&broker.name, invitation)))
    })
    .await
}

/// Accept an invitation
#[utoipa::path(post, path = "/api/v1/account/memberships", request_body = GivenInvitation, responses((status = CREATED, body = InvitationView)))]
async fn accept_invitation(
    caller: Caller,
    Body(given): Body<GivenInvitation>,
) -> ApiResult<(StatusCode, Json<InvitationView>)> {
    caller.require_whole_account("join other brokers")?;
    let accepted = caller.write(move |registry, caller| {
        let secret = given.invitation.trim();
        let (row, invitation) = registry.invitation(secret)?;
        let (row, view) = (row.clone(), InvitationView::new(&row.name, invitation));
        registry.accept_invitation(secret, caller.account())?;
        caller.audit_in(&row, describe_joining(&view.broker, &view.id, view.role));
        Ok((StatusCode::CREATED, Json(view)))
    });
    accepted.await
}

pub(super) fn describe_joining(broker: &str, invitation: &str, role: MemberRole) -> String {
    format!("joined the broker {broker} with the role {}, by the invitation {invitation}", role.name())
}

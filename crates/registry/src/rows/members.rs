//! A broker's members and invitations, which are part of its row.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::secrets::Digest;
use crate::timestamp::Timestamp;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum MemberRole {
    /// It may change nothing, and publish nothing.
    Viewer,
    /// It may do all that the owner may, except delete the broker or change its owner.
    Admin,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub role: MemberRole,
    pub added_at: Timestamp,
}

/// A secret that makes one account a member.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub id: String,
    pub digest: Digest,
    pub role: MemberRole,
    pub invited_by: String,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
}

impl MemberRole {
    pub fn name(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Admin => "admin",
        }
    }
}

//! Adding and removing a broker's members, inviting them, and changing its owner.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::Broker;

use super::RegistryWriter;
use super::edits::{Edit, Row};
use crate::error::{Error, Result};
use crate::names::OPERATOR;
use crate::rows::{BrokerRow, Invitation, Member, MemberRole, Period};
use crate::secrets::{Digest, random_secret, random_text};
use crate::state::{Access, RegistryState};
use crate::timestamp::Timestamp;

const MAX_MEMBERS: usize = 200;
const MAX_INVITATIONS: usize = 50;
const INVITATION_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A new invitation. Only a digest of its secret is kept, so this is the one chance to show that.
pub struct IssuedInvitation {
    pub secret: String,
    pub invitation: Invitation,
}

impl RegistryState {
    /// The invitation that has this secret, with its broker.
    pub fn invitation(&self, secret: &str) -> Result<(&BrokerRow, &Invitation)> {
        let find = || {
            let row = self.brokers().get(secret.split_once('.')?.0).ok()?.row();
            Some((row, row.open_invitations().find(|open| open.digest.is_of(secret.as_bytes()))?))
        };
        let gone = "this invitation has been used, has been withdrawn or has expired; ask for a new one";
        find().ok_or_else(|| Error::Forbidden(gone.into()))
    }
}

impl RegistryWriter<'_> {
    /// Adds one, or changes its role.
    pub fn set_member(&mut self, broker: &str, account: &str, role: MemberRole) -> Result<()> {
        let mut row = self.brokers().get(broker)?.row().clone();
        self.accounts().get(account)?;
        add_member(&mut row, account, role)?;
        self.commit_team(row)
    }

    pub fn remove_member(&mut self, broker: &str, account: &str) -> Result<()> {
        let mut row = self.brokers().get(broker)?.row().clone();
        if row.is_owned_by(account) {
            return Err(Error::conflict(None, "the owner cannot be removed; give the broker another first"));
        }
        row.members.remove(account).ok_or(Error::NotFound("member"))?;
        self.commit_team(row)
    }

    pub fn invite(&mut self, broker: &str, role: MemberRole, invited_by: &str) -> Result<IssuedInvitation> {
        let mut row = self.brokers().get(broker)?.row().clone();
        if row.open_invitations().count() >= MAX_INVITATIONS {
            let message = format!("a broker may have {MAX_INVITATIONS} open invitations; withdraw some");
            return Err(Error::Forbidden(message));
        }
        let secret = format!("{broker}.{}", random_secret());
        let now = Timestamp::now();
        let invitation = Invitation {
            id: random_text(12),
            digest: Digest::of(secret.as_bytes()),
            role,
            invited_by: invited_by.into(),
            created_at: now,
            expires_at: now.later(INVITATION_LIFETIME),
        };
        row.invitations.push(invitation.clone());
        self.commit_team(row).map(|()| IssuedInvitation { secret, invitation })
    }

    pub fn withdraw_invitation(&mut self, broker: &str, id: &str) -> Result<()> {
        let mut row = self.brokers().get(broker)?.row().clone();
        let index = row.invitations.iter().position(|invitation| invitation.id == id);
        row.invitations.remove(index.ok_or(Error::NotFound("invitation"))?);
        self.commit_team(row)
    }

    pub fn accept_invitation(&mut self, secret: &str, account: &str) -> Result<()> {
        self.commit_team(self.row_after_accepting(secret, account)?)
    }

    pub(super) fn row_after_accepting(&self, secret: &str, account: &str) -> Result<BrokerRow> {
        let (row, invitation) = self.invitation(secret)?;
        // The invitation stays, as it was meant for someone else.
        if row.access_of(account) >= Some(invitation.role.into()) {
            return Err(Error::conflict(None, format_args!("you have this access to {} already", row.name)));
        }
        let mut row = row.clone();
        add_member(&mut row, account, invitation.role)?;
        row.invitations.retain(|other| other.id != invitation.id);
        Ok(row)
    }

    /// The row of a broker that the operator gives to an account, whatever that account's limits.
    pub(super) fn with_owner(&self, mut row: BrokerRow, account: &str) -> Result<BrokerRow> {
        self.accounts().get(account).map_err(|error| error.within("owner"))?;
        let owner = (account != OPERATOR).then(|| account.to_owned());
        if owner != row.owner {
            row.former_owners.extend(std::mem::replace(&mut row.owner, owner));
            row.members.remove(account);
        }
        row.offered_to = None;
        Ok(row)
    }

    /// Offers a broker to one of its admins, who is to be billed for it and so must agree. Naming the present owner
    /// withdraws the offer.
    pub fn offer_broker(&mut self, broker: &str, account: &str) -> Result<()> {
        let mut row = self.brokers().get(broker)?.row().clone();
        row.offered_to = (!row.is_owned_by(account)).then(|| account.into());
        if row.access_of(account) < Some(Access::Admin) {
            return Err(Error::Forbidden(
                "the new owner must be an admin of this broker; invite them first".into(),
            ));
        }
        self.commit_team(row)
    }

    /// Makes the account to which a broker is offered its owner, within that account's limits. The former owner
    /// becomes an admin.
    pub fn accept_broker(&mut self, broker: &str) -> Result<()> {
        let entry = self.brokers().get(broker)?;
        let old = entry.row().clone();
        let account = old.offered_to.as_deref().ok_or(Error::NotFound("offer"))?;
        let refuse = |why: &str| Err(Error::Forbidden(why.into()));
        if entry.is_suspended() {
            return refuse("only the operator may change the owner of a suspended broker");
        }
        let new_owner = self.accounts().get(account)?;
        if new_owner.suspended
            || self.brokers().owned_by(account).count() >= self.hosting().max_brokers_of(new_owner) as usize
            || !self.hosting().plans_of(new_owner).iter().any(|plan| plan == entry.plan())
        {
            return refuse("this account may not have another broker on this plan; ask the operator");
        }
        let mut row = self.with_owner(old.clone(), account)?;
        if let Some(former) = &old.owner {
            add_member(&mut row, former, MemberRole::Admin)?;
            // As with a deletion, its next broker must not start the month from zero.
            let mut former = self.accounts().get(former)?.clone();
            let meter = self.own.meters.get_mut(row.id);
            former.carried.push(meter.present(self.metadata, Period::Month, Timestamp::now())?.total);
            return self.commit_team_with(row, vec![Edit::put(Row::Account(former))]);
        }
        self.commit_team(row)
    }

    /// Withdraws an account's invitations and temporary credentials in the brokers of which it is a member, and with
    /// `leaves` its memberships too. Gives those brokers.
    pub(super) fn end_access_as_member(&mut self, account: &str, leaves: bool) -> Result<Vec<Arc<Broker>>> {
        let mut edits = Vec::new();
        let mut brokers = Vec::new();
        for entry in self.brokers().all().values().filter(|entry| entry.row().members.contains_key(account)) {
            let mut row = entry.row().clone();
            row.invitations.retain(|invitation| invitation.invited_by != account);
            row.offered_to.take_if(|admin| admin == account);
            if leaves {
                row.members.remove(account);
            }
            edits.extend(self.temporary_credential_deletions(&row, |maker| maker == account));
            edits.push(Edit::put(Row::Broker(row)));
            brokers.push(Arc::clone(entry.broker()));
        }
        self.commit_revocation(edits).map(|()| brokers)
    }

    /// Commits a broker's new row, together with the end of all that rested on access which that row no longer gives.
    pub(super) fn commit_team(&mut self, row: BrokerRow) -> Result<()> {
        self.commit_team_with(row, Vec::new())
    }

    fn commit_team_with(&mut self, mut row: BrokerRow, mut edits: Vec<Edit>) -> Result<()> {
        let old = self.brokers().by_id(row.id)?.row();
        let may_change = |account: &str| row.access_of(account) >= Some(Access::Admin);
        edits.extend(self.temporary_credential_deletions(&row, |maker| !may_change(maker)));
        let offered_to = row.offered_to.clone().filter(|admin| may_change(admin));
        for account in old.owner.iter().chain(old.members.keys()).filter(|name| row.access_of(name).is_none())
        {
            let tokens = self.keys().of(account).filter(|key| key.is_token_for(&row.name));
            edits.extend(tokens.map(|key| Edit::delete(Row::Key(key.clone()))));
        }
        row.invitations =
            row.open_invitations().filter(|open| may_change(&open.invited_by)).cloned().collect();
        row.offered_to = offered_to;
        if self.terms_of(old) != self.terms_of(&row) {
            edits.extend(self.usage_upgrades(old)?);
        }
        let is_addition =
            row.members.len() > old.members.len() || row.invitations.len() > old.invitations.len();
        edits.push(Edit::put(Row::Broker(row)));
        if is_addition { self.commit(edits) } else { self.commit_revocation(edits) }
    }

    fn temporary_credential_deletions(&self, broker: &BrokerRow, picks: impl Fn(&str) -> bool) -> Vec<Edit> {
        let rows = self.credentials().of(broker.id).values().map(|credential| credential.row());
        let ended = rows.filter(|row| row.made_by.as_deref().is_some_and(&picks));
        ended.map(|row| Edit::delete(Row::Credential(row.clone()))).collect()
    }
}

fn add_member(row: &mut BrokerRow, account: &str, role: MemberRole) -> Result<()> {
    if row.access_of(account) == Some(Access::Owner) {
        return Err(Error::conflict(None, format_args!("{account} has all access to this broker already")));
    }
    if row.members.len() >= MAX_MEMBERS && !row.members.contains_key(account) {
        return Err(Error::Forbidden(format!("a broker may have {MAX_MEMBERS} members; remove some")));
    }
    row.members.entry(account.into()).or_insert(Member { role, added_at: Timestamp::now() }).role = role;
    Ok(())
}

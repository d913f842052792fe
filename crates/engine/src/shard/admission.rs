//! Whether a client that has logged in may have the session that it asks for, and on what terms.

use std::net::IpAddr;

use weirmq_codec::{Property, PropertyList, QoS, ReasonCode};

use super::Shard;
use crate::broker::counts::Held;
use crate::journal::Growth;
use crate::policy::acl::Access;
use crate::policy::permissions::ClientIdentity;
use crate::session::Session;
use crate::{ConnectRequest, Permissions, Quota, Refusal};

/// A will up to this size is taken whatever the broker has stored, so that devices can come to drain it.
const SMALL_WILL_BYTES: u64 = 4 << 10;
/// Wills are taken while fewer than this many wait for a search of costly filters.
const MOST_WAITING_WILLS: usize = 1024;

impl Shard {
    /// Checks a client against the policy and takes its seats. A refusal changes nothing.
    pub(super) fn admit(&mut self, hello: &ConnectRequest, address: IpAddr) -> Result<Permissions, Refusal> {
        let client_id = hello.client_id.as_str();
        // A deadline may have passed without its alarm having had its turn.
        if let Some(slot) = self.find(client_id).filter(|&slot| self.queues[slot].link.is_none()) {
            self.act_on_absence(slot);
        }
        let existing = self.find(client_id);
        let owners =
            [existing.map(|slot| self.queues[slot].credential), self.orphans.credential_of(client_id)];
        let policy = self.cx.broker.policy.read();
        let pass = policy.authorize(ClientIdentity {
            credential: hello.credential,
            client_id,
            address: Some(address),
        })?;
        if owners
            .into_iter()
            .flatten()
            .any(|owner| owner != hello.credential && policy.has_claim(owner, client_id))
        {
            return Err(Refusal::new(
                ReasonCode::NOT_AUTHORIZED,
                "this client id belongs to another credential",
            ));
        }
        drop(policy);
        self.check_will(hello, &pass)?;
        self.cx.check_traffic()?;

        let session = existing.map(|slot| &self.queues[slot]);
        let connection = session.and_then(|session| session.link.as_ref().and(session.who().address));
        let host = &self.cx.broker.host;
        let busy =
            |reason| Err(Refusal::new(ReasonCode::SERVER_BUSY, format_args!("{reason}; try again shortly")));
        if (hello.session_expiry > 0 || hello.will.is_some()) && host.journal.is_overloaded() {
            return busy("the disk is too far behind");
        }
        if hello.will.is_some() && self.leftovers.wills.len() >= MOST_WAITING_WILLS {
            return busy("the broker is behind with publishing wills");
        }
        self.check_disk(hello, session.is_some_and(Session::is_persistent))?;
        // A persistent session holds most of its memory already, and draining it may be what frees some.
        let is_returning = session.is_some_and(Session::is_persistent) && !host.memory.is_overdrawn();
        if connection.is_none() && !is_returning && host.memory.is_spent() {
            return busy("the server is short of memory (max_memory)");
        }
        self.cx.broker.seats.lock().take(
            address,
            Held { session: existing.is_some(), connection },
            &self.cx.plan,
        )?;
        if let Some(slot) = existing {
            let session = &mut self.queues[slot];
            session.has_seat = false;
            session.link.iter_mut().for_each(|link| link.has_seat = false);
        }
        Ok(pass)
    }

    /// A client that has a persistent session can always come to drain it, though its will needs some room.
    fn check_disk(&self, hello: &ConnectRequest, has_persistent_session: bool) -> Result<(), Quota> {
        let will_bytes = hello.will.as_ref().map(|will| will.message.size());
        let is_persistent = hello.session_expiry.min(self.cx.plan.max_session_expiry) > 0;
        let has_room = match will_bytes {
            None if has_persistent_session || !is_persistent => true,
            Some(bytes) if has_persistent_session => self.cx.journal.has_room_for(bytes, Growth::Draining),
            bytes => self.cx.journal.has_room_for(bytes.unwrap_or(0), Growth::New),
        };
        if has_room { Ok(()) } else { Err(Quota::Disk) }
    }

    fn check_will(&self, hello: &ConnectRequest, pass: &Permissions) -> Result<(), Refusal> {
        let Some(will) = &hello.will else { return Ok(()) };
        self.check_features(&will.message.envelope)?;
        self.check_size(will.message.size())?;
        let (size, limit) = (will.message.size() as u64, self.cx.plan.max_storage);
        if size > SMALL_WILL_BYTES && self.cx.broker.storage.bytes() + size > limit {
            return Err(Quota::Storage(limit).into());
        }
        let access = pass.rules.clone().map(|rules| Access::new(rules, hello.client_id.as_str().into()));
        match access.is_none_or(|access| access.may_publish(will.message.view().topic)) {
            true => Ok(()),
            false => Err(Refusal::denied("publishing to the will's topic")),
        }
    }

    /// The properties of a CONNACK.
    pub(super) fn announce_limits(&self, hello: &ConnectRequest) -> PropertyList {
        let (mut limits, plan) = (PropertyList::default(), &self.cx.plan);
        limits.push(Property::ReceiveMaximum, u32::from(plan.receive_maximum));
        limits.push(Property::TopicAliasMaximum, u32::from(plan.topic_alias_maximum));
        limits.push(Property::MaximumPacketSize, plan.max_packet_size);
        let lowered = [
            (Property::SessionExpiry, plan.max_session_expiry, hello.session_expiry),
            (Property::MaximumQoS, plan.max_qos as u32, QoS::ExactlyOnce as u32),
            (Property::RetainAvailable, plan.retain.into(), 1),
            (Property::WildcardsAvailable, plan.wildcards.into(), 1),
            (Property::SharedSubscriptionsAvailable, plan.shared_subscriptions.into(), 1),
        ];
        for (property, value, _) in lowered.into_iter().filter(|(_, value, assumed)| value < assumed) {
            limits.push(property, value);
        }
        if hello.id_was_assigned {
            limits.push(Property::AssignedClientId, &*hello.client_id);
        }
        limits
    }
}

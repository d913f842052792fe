//! Whether an authenticated client may have the session that it asks for, and the limits that it is told.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use weirmq_codec::{Property, PropertyList, QoS, Version};

use super::{DueMessages, Wills};
use crate::broker::AlreadyCounted;
use crate::connection::{ConnectRequest, Will};
use crate::context::Context;
use crate::journal::Growth;
use crate::policy::{Authorization, ClientIdentity, OutsideRules, Plan};
use crate::session::Session;
use crate::types::{Busy, Quota, Refusal};

/// A will up to this size is taken whatever the broker has stored, so that devices can come to drain their queues.
const SMALL_WILL_BYTES: u64 = 4 << 10;
/// Connections that may cause a will or an event are taken while fewer than this many wait for a search of costly filters.
const MAX_SEARCHING_WILLS: usize = 1024;
/// The largest Remaining Length. A packet can be five bytes larger, but paho refuses a CONNACK that says so.
const MAX_ANNOUNCED_PACKET_BYTES: u32 = 268_435_455;

/// One CONNECT, with what the shard has for its client id.
pub(super) struct Admission<'a> {
    pub request: &'a ConnectRequest,
    pub address: IpAddr,
    pub session: Option<&'a Session>,
    pub wills: &'a Wills,
    pub due: &'a DueMessages,
    pub cx: &'a Context,
}

impl Admission<'_> {
    /// Checks the client and adds it to the broker's counts. A refusal changes nothing.
    pub fn admit(&self) -> Result<Authorization, Refusal> {
        let authorization = self.authorize()?;
        if let Some(will) = &self.request.will {
            self.check_will(will, &authorization)?;
        }
        self.cx.check_traffic()?;
        self.check_backlogs()?;
        self.check_disk()?;
        self.check_memory()?;
        let counted =
            AlreadyCounted { has_session: self.session.is_some(), connection: self.connected_address() };
        // Devices must not keep a connector out.
        let plan =
            if self.request.login.principal.is_connector() { &Plan::UNLIMITED } else { &*self.cx.plan };
        self.cx.broker.connection_counts.lock().add_connection(self.address, counted, plan)?;
        Ok(authorization)
    }

    fn authorize(&self) -> Result<Authorization, Refusal> {
        let ConnectRequest { login, client_id, .. } = self.request;
        let policy = self.cx.broker.policy.read();
        let authorization = policy.authorize(ClientIdentity {
            principal: &login.principal,
            generation: Some(login.generation),
            client_id,
            address: Some(self.address),
        })?;
        let owners = [self.session.map(Session::principal), self.wills.orphan_principal(client_id)];
        let mut others = owners.into_iter().flatten().filter(|owner| !owner.is_same_owner(&login.principal));
        if let Some(owner) = others.find_map(|owner| policy.owner_that_can_return(owner, client_id)) {
            return Err(Refusal::ClientIdOfOtherCredential { owner: owner.into() });
        }
        Ok(authorization)
    }

    fn check_will(&self, will: &Will, authorization: &Authorization) -> Result<(), Refusal> {
        let plan = &self.cx.plan;
        plan.check_features(&will.message.envelope)?;
        plan.check_size(will.message.size())?;
        let size = will.message.size() as u64;
        if size > SMALL_WILL_BYTES && self.cx.broker.storage.bytes() + size > plan.max_storage {
            return Err(Quota::Storage(plan.max_storage).into());
        }
        if plan.outside_rules == OutsideRules::Refuse
            && !authorization.may_publish(
                &self.request.client_id,
                will.message.view().topic,
                (&will.message.envelope).into(),
            )
        {
            return Err(Refusal::WillNotAuthorized);
        }
        Ok(())
    }

    fn check_backlogs(&self) -> Result<(), Busy> {
        let has_will = self.request.will.is_some();
        if (self.request.session_expiry > 0 || has_will) && self.cx.journal.is_overloaded() {
            Err(Busy::DiskBehind)
        } else if (has_will || self.cx.broker.subscription_counts.has_any_to_events())
            && self.due.searching_count() >= MAX_SEARCHING_WILLS
        {
            Err(Busy::WillsBehind)
        } else {
            Ok(())
        }
    }

    /// A client that has a persistent session can always come to drain it, though its will needs some room.
    fn check_disk(&self) -> Result<(), Quota> {
        let will_bytes = self.request.will.as_ref().map(|will| will.message.size());
        let asks_for_persistent = self.request.session_expiry.min(self.cx.plan.max_session_expiry) > 0;
        let has_room = match will_bytes {
            None if self.has_persistent_session() || !asks_for_persistent => true,
            Some(bytes) if self.has_persistent_session() => {
                self.cx.journal.has_room_for(bytes, Growth::Draining)
            }
            bytes => self.cx.journal.has_room_for(bytes.unwrap_or(0), Growth::New),
        };
        if has_room { Ok(()) } else { Err(Quota::Disk) }
    }

    fn check_memory(&self) -> Result<(), Busy> {
        let memory = self.cx.server_memory();
        // A persistent session holds most of its memory already, and draining it may be what frees some.
        let may_return = self.has_persistent_session() && !memory.is_overdrawn();
        if self.connected_address().is_none() && !may_return && memory.is_spent() {
            return Err(Busy::MemoryShort);
        }
        Ok(())
    }

    fn has_persistent_session(&self) -> bool {
        self.session.is_some_and(Session::is_persistent)
    }

    /// The address of the connection that this one would take over from.
    fn connected_address(&self) -> Option<IpAddr> {
        let session = self.session.filter(|session| session.current_connection().is_some())?;
        session.identity().address
    }
}

pub(super) fn connack_properties(request: &ConnectRequest, plan: &Plan) -> PropertyList {
    let mut properties = PropertyList::default();
    properties.push(Property::ReceiveMaximum, u32::from(plan.receive_maximum));
    properties.push(Property::TopicAliasMaximum, u32::from(plan.topic_alias_maximum));
    properties.push(Property::MaximumPacketSize, plan.max_packet_size.min(MAX_ANNOUNCED_PACKET_BYTES));
    // Each is sent only if it is below what the client would otherwise assume.
    let optional = [
        (Property::SessionExpiry, plan.max_session_expiry, request.session_expiry),
        (Property::MaximumQoS, plan.max_qos as u32, QoS::ExactlyOnce as u32),
        (Property::RetainAvailable, plan.retain.into(), 1),
        (Property::WildcardsAvailable, plan.wildcards.into(), 1),
        (Property::SharedSubscriptionsAvailable, plan.shared_subscriptions.into(), 1),
    ];
    for (property, value, assumed) in optional {
        if value < assumed {
            properties.push(property, value);
        }
    }
    if let Some(method) = &request.authentication_method {
        properties.push(Property::AuthenticationMethod, &**method);
    }
    if request.id_was_assigned {
        properties.push(Property::AssignedClientId, &*request.client_id);
    }
    properties
}

/// What a trace shows of a CONNECT.
pub(super) fn describe_connect(request: &ConnectRequest, peer: SocketAddr) -> String {
    let version = request.capabilities.version;
    let start = if request.clean_start { "clean start" } else { "resuming" };
    let mut text =
        format!("CONNECT MQTT {version} from {peer}, {start}, keep alive {} s", request.keep_alive);
    if let Some(username) = &request.username {
        let _ = write!(text, ", as {username:?}");
    }
    if let Some(will) = &request.will {
        let _ = write!(text, ", will on {:?}", String::from_utf8_lossy(will.message.view().topic));
    }
    if version == Version::V5 {
        let _ = write!(text, "; {}: {}", Property::SessionExpiry, request.session_expiry);
        let _ = write!(text, "; {}: {}", Property::ReceiveMaximum, request.receive_maximum);
    }
    if let Some(method) = &request.authentication_method {
        let _ = write!(text, "; {}: {method:?}", Property::AuthenticationMethod);
    }
    text
}

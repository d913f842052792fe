//! A session that is known to have a connection.

use std::ops::{Deref, DerefMut};

use weirmq_codec::{Property, QoS, Status};

use super::Session;
use crate::connection::Connection;
use crate::context::Context;
use crate::policy::{Plan, Throttle};
use crate::types::DisconnectReason;

/// It can be made only from a session with a connection, and only [`Self::disconnect`], which consumes it,
/// takes a connection away.
pub(crate) struct ConnectedSession<'a>(&'a mut Session);

impl Session {
    #[inline]
    pub fn connected(&mut self) -> Option<ConnectedSession<'_>> {
        self.connection.is_some().then_some(ConnectedSession(self))
    }

    /// `None` unless a message at this QoS can be sent now.
    #[inline]
    pub(super) fn ready_for(&mut self, qos: QoS) -> Option<ConnectedSession<'_>> {
        self.can_send(qos).then_some(ConnectedSession(self))
    }
}

impl<'a> ConnectedSession<'a> {
    pub(super) fn new(session: &'a mut Session, connection: Connection) -> Self {
        debug_assert!(session.connection.is_none(), "an earlier connection is closed first");
        session.connection = Some(Box::new(connection));
        Self(session)
    }

    #[inline]
    pub fn connection(&mut self) -> &mut Connection {
        self.0.connection.as_mut().expect("this type exists only while there is one")
    }

    #[inline]
    pub fn into_connection(self) -> &'a mut Connection {
        self.0.connection.as_mut().expect("this type exists only while there is one")
    }

    /// Applies a client's DISCONNECT, and returns the reason with which to close.
    pub fn handle_disconnect(&mut self, status: Status, plan: &Plan) -> DisconnectReason {
        if let Some(expiry) = status.properties.number(Property::SessionExpiry) {
            if !self.is_persistent() && expiry > 0 {
                return DisconnectReason::Protocol("DISCONNECT may not raise a Session Expiry Interval of 0");
            }
            self.expiry = expiry.min(plan.max_session_expiry);
        }
        DisconnectReason::Disconnected(status.code)
    }

    /// Closes the connection. Returns its rate state, for a connection that takes over.
    pub fn disconnect(mut self, reason: DisconnectReason, cx: &mut Context) -> Option<Box<Throttle>> {
        // A takeover has been recorded with its addresses.
        if reason != DisconnectReason::TakenOver {
            self.record_disconnection(reason, cx.now);
        }
        let session = self.0;
        let mut connection = session.connection.take().expect("this type exists only while there is one");
        session.go_offline(cx);
        if connection.is_counted()
            && let Some(peer) = session.peer
        {
            cx.broker.connection_counts.lock().remove_connection(peer.ip());
        }
        let throttle = connection.take_throttle();
        connection.writer.close(reason, cx);
        throttle
    }
}

impl Deref for ConnectedSession<'_> {
    type Target = Session;

    #[inline]
    fn deref(&self) -> &Session {
        self.0
    }
}

impl DerefMut for ConnectedSession<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Session {
        self.0
    }
}

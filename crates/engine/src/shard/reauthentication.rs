//! Acting on the check of a token that a connected client has sent in AUTH.

use weirmq_codec::{Packet, ReasonCode, Status};

use super::Shard;
use crate::policy::{ClientIdentity, Login};
use crate::session::RulesChange;
use crate::types::{ConnectionId, DisconnectReason, Reauthentication, RejectionCause, Time};

impl Shard {
    /// Answers a [`crate::Event::Reauthenticate`]. It does nothing if that connection has ended.
    pub fn handle_reauthentication(
        &mut self,
        request: &Reauthentication,
        result: Result<Login, RejectionCause>,
        now: Time,
    ) {
        self.begin(now);
        let id = request.connection;
        let connection = self.queues.sessions.connection(id);
        if !connection.is_some_and(|connection| connection.authentication.awaits(&request.token)) {
            return;
        }
        let renewed = result.map_err(DisconnectReason::ReauthenticationFailed);
        if let Err(reason) = renewed.and_then(|login| self.renew_login(id, login)) {
            self.close(id, reason);
        }
    }

    fn renew_login(&mut self, id: ConnectionId, login: Login) -> Result<(), DisconnectReason> {
        let Some(mut session) = self.queues.sessions.connected(id) else { return Ok(()) };
        let cx = &mut self.cx;
        if !session.principal().is_same_owner(&login.principal) {
            return Err(DisconnectReason::ReauthenticationFailed(RejectionCause::OtherSubject));
        }
        let client = ClientIdentity {
            principal: &login.principal,
            generation: Some(login.generation),
            ..session.identity()
        };
        let authorization = cx.broker.policy.read().authorize(client)?;
        let properties = session.connection().authentication.finish_renewal(&login, cx.now);
        let success = Packet::Auth(Status { code: ReasonCode::SUCCESS, properties: properties.properties() });
        session.connection().writer.answer(cx, |capabilities, out| capabilities.append(out, &success))?;
        session.renew_principal(login.principal, cx);
        let rules = session.apply_policy(Some(&authorization), cx);
        session.update_charge();
        if rules == RulesChange::New {
            self.deferred.review_all(id.slot, &mut self.queues, &mut self.cx);
        }
        Ok(())
    }
}

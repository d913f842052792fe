//! Which clients get in, and to which broker.

use std::sync::Arc;

use parking_lot::RwLock;
use weirmq_codec::ReasonCode;
use weirmq_engine::{Broker, Hello, Refusal};
use weirmq_net::{Arrival, Gatekeeper};

/// Admits anonymous clients to the broker `default`, on the listeners that allow it.
pub struct Admission {
    broker: Arc<Broker>,
    /// By listener.
    allows_anonymous: RwLock<Vec<bool>>,
}

impl Admission {
    pub fn new(broker: Arc<Broker>, allows_anonymous: Vec<bool>) -> Self {
        Self { broker, allows_anonymous: RwLock::new(allows_anonymous) }
    }

    /// Applies to clients that connect from now on.
    pub fn set_anonymous(&self, allows_anonymous: Vec<bool>) {
        *self.allows_anonymous.write() = allows_anonymous;
    }
}

impl Gatekeeper for Admission {
    fn admit(&self, hello: &Hello, arrival: &Arrival) -> Result<Arc<Broker>, Refusal> {
        // A client that gives a name expects it to be checked, so it is never let in as anonymous.
        if hello.username.is_some() {
            return Err(Refusal::new(
                ReasonCode::BAD_USER_NAME_OR_PASSWORD,
                "unknown username or wrong password",
            ));
        }
        if !self.allows_anonymous.read()[arrival.listener] {
            return Err(Refusal::new(
                ReasonCode::NOT_AUTHORIZED,
                "this listener does not admit anonymous clients",
            ));
        }
        Ok(Arc::clone(&self.broker))
    }
}

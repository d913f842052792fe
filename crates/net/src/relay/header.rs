//! The first bytes on a channel.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weirmq_engine::{BrokerId, Login};

use crate::admission::ChosenClientId;

/// Well over the longest client id, together with the most rules that a subject may have.
const MAX_HEADER_BYTES: usize = 1 << 20;

/// Says who a relayed client is. It is a line of JSON, so that nodes of different versions can read it.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelayHeader {
    pub broker: BrokerId,
    pub login: Login,
    /// See [`crate::Authenticated::client_id`].
    pub client_id: Option<ChosenClientId>,
    pub peer: SocketAddr,
}

impl RelayHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("this type always encodes");
        bytes.push(b'\n');
        bytes
    }

    /// Returns the header and its length in bytes, or `None` if more input is needed.
    pub fn parse(input: &[u8]) -> serde_json::Result<Option<(Self, usize)>> {
        let end = match input.iter().position(|&byte| byte == b'\n') {
            Some(end) => end,
            // Wait no longer for the end of the line, and let the parser say what is wrong.
            None if input.len() > MAX_HEADER_BYTES => input.len() - 1,
            None => return Ok(None),
        };
        Ok(Some((serde_json::from_slice(&input[..end])?, end + 1)))
    }
}

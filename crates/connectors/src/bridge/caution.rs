//! What a bridge has learnt from the far broker's refusals. It lasts from one connection to the next.
//!
//! A broker may refuse a message by closing the connection. The bridge then starts again with one message at a time,
//! so that it can tell which one that was.

use weirmq_codec::ReasonCode;

use crate::message::Message;

/// Without a reason code, a message is given up only after this many connections have ended on it.
const STRIKES: u32 = 3;
/// No broker's limit on size is lower.
const MIN_SUSPECT_BYTES: usize = 1024;

pub(super) struct Caution {
    window: u16,
    largest_accepted: Option<usize>,
    suspect: Option<Suspect>,
}

struct Suspect {
    /// In the connector's own session, where it stays the same until the message is finished.
    packet_id: u16,
    strikes: u32,
    verdict: Option<String>,
}

impl Caution {
    pub fn new() -> Self {
        Self { window: u16::MAX, largest_accepted: None, suspect: None }
    }

    /// The most messages to have in flight.
    pub fn window(&self) -> u16 {
        self.window
    }

    pub fn narrow(&mut self) {
        self.window = 1;
    }

    /// Returns whether it is the first since the window was narrowed.
    pub fn handle_accepted(&mut self, message: &Message) -> bool {
        self.largest_accepted = self.largest_accepted.max(Some(message.size()));
        self.suspect = None;
        self.window = self.window.saturating_add(1);
        self.window == 2
    }

    /// Why this message must be given up, if it must.
    pub fn take_verdict(&mut self, message: &Message) -> Option<String> {
        self.suspect
            .take_if(|suspect| suspect.packet_id == message.packet_id && suspect.verdict.is_some())?
            .verdict
    }

    /// `next` is the message behind those in flight, and `code` is that of a DISCONNECT.
    pub fn handle_close(&mut self, in_flight: &[&Message], next: Option<&Message>, code: Option<ReasonCode>) {
        let was_alone = self.window == 1;
        if !in_flight.is_empty() {
            self.narrow();
        }
        let ([message], true) = (in_flight, was_alone) else { return };
        let earlier = self.suspect.take().filter(|suspect| suspect.packet_id == message.packet_id);
        let strikes = 1 + earlier.map_or(0, |suspect| suspect.strikes);
        // Before MQTT 5.0 a full broker closes too. So only a message that stands out by its size is blamed.
        let usual_size = self.largest_accepted.or(next.map(Message::size));
        let is_outsize = usual_size.is_some_and(|usual| message.size() > MIN_SUSPECT_BYTES.max(2 * usual));
        let verdict = match code {
            Some(code) if is_about_a_message(code) && strikes > 1 => {
                Some(format!("the far broker has disconnected with {code}"))
            }
            None if is_outsize && strikes >= STRIKES => Some(format!(
                "the far broker closes the connection at this message of {} bytes",
                message.size()
            )),
            _ => None,
        };
        self.suspect = Some(Suspect { packet_id: message.packet_id, strikes, verdict });
    }
}

fn is_about_a_message(code: ReasonCode) -> bool {
    [
        ReasonCode::MALFORMED_PACKET,
        ReasonCode::TOPIC_NAME_INVALID,
        ReasonCode::PACKET_TOO_LARGE,
        ReasonCode::PAYLOAD_FORMAT_INVALID,
        ReasonCode::RETAIN_NOT_SUPPORTED,
        ReasonCode::QOS_NOT_SUPPORTED,
    ]
    .contains(&code)
}

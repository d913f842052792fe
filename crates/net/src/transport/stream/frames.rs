//! WebSocket frames (RFC 6455, section 5). MQTT needs no whole message, so payload is passed on as it arrives.

use std::io::Cursor;

use tungstenite::protocol::Role;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::InputEnd;

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;
/// The limit on unsent frames. Only a peer that pings and never reads can come near it.
const MAX_UNSENT_BYTES: usize = 256 << 10;
const NORMAL_CLOSURE: [u8; 2] = 1000u16.to_be_bytes();

pub(super) struct Frames {
    role: Role,
    /// The start of a header, or of a control frame's payload.
    partial: Vec<u8>,
    /// The frame whose payload is arriving.
    current: Option<IncomingFrame>,
    /// A message has begun, and its last frame has not.
    is_in_message: bool,
    has_sent_close: bool,
    outgoing: Vec<u8>,
}

struct IncomingFrame {
    opcode: OpCode,
    left: u64,
    /// Rotated so that its first byte is for the next byte of payload.
    mask: [u8; 4],
}

impl Frames {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            partial: Vec::new(),
            current: None,
            is_in_message: false,
            has_sent_close: false,
            outgoing: Vec::new(),
        }
    }

    /// Bytes for the layer below to send.
    pub fn outgoing(&mut self) -> &mut Vec<u8> {
        &mut self.outgoing
    }

    pub fn memory(&self) -> usize {
        self.partial.capacity() + self.outgoing.capacity()
    }

    /// Appends the payload of the binary messages in `input` to `out`, also when the stream ends among them.
    pub fn decode(&mut self, mut input: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        loop {
            if self.current.is_none() {
                self.current = self.read_header(&mut input)?;
            }
            let Some(frame) = &mut self.current else { return Ok(()) };
            let (payload, rest) =
                input.split_at(input.len().min(frame.left.try_into().unwrap_or(usize::MAX)));
            input = rest;
            let is_data = matches!(frame.opcode, OpCode::Data(_));
            append_masked(if is_data { out } else { &mut self.partial }, payload, frame.mask);
            frame.mask.rotate_left(payload.len() % 4);
            frame.left -= payload.len() as u64;
            let Some(frame) = self.current.take_if(|frame| frame.left == 0) else { return Ok(()) };
            if let OpCode::Control(kind) = frame.opcode {
                self.handle_control(kind)?;
            }
        }
    }

    /// Takes a header from the front of `input`, once all of it has come.
    fn read_header(&mut self, input: &mut &[u8]) -> Result<Option<IncomingFrame>, InputEnd> {
        let held = self.partial.len();
        let added = input.len().min(MAX_HEADER_BYTES);
        let mut bytes = [0; 2 * MAX_HEADER_BYTES];
        bytes[..held].copy_from_slice(&self.partial);
        bytes[held..held + added].copy_from_slice(&input[..added]);
        let mut cursor = Cursor::new(&bytes[..held + added]);
        let Some((header, length)) =
            FrameHeader::parse(&mut cursor).map_err(|error| protocol_error(&error.to_string()))?
        else {
            self.partial.extend_from_slice(std::mem::take(input));
            return Ok(None);
        };
        *input = &input[cursor.position() as usize - held..];
        self.partial.clear();
        self.check(&header, length)?;
        Ok(Some(IncomingFrame { opcode: header.opcode, left: length, mask: header.mask.unwrap_or_default() }))
    }

    fn check(&mut self, header: &FrameHeader, length: u64) -> Result<(), InputEnd> {
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return Err(protocol_error("a frame has a reserved bit set"));
        }
        if header.mask.is_some() != (self.role == Role::Server) {
            return Err(protocol_error("a client must mask its frames, and a server must not"));
        }
        match header.opcode {
            OpCode::Control(_) if !header.is_final || length > MAX_CONTROL_BYTES => {
                Err(protocol_error("a control frame is fragmented or too long"))
            }
            OpCode::Control(_) => Ok(()),
            OpCode::Data(kind @ (Data::Binary | Data::Continue)) => {
                let was_in_message = self.is_in_message;
                self.is_in_message = !header.is_final;
                if was_in_message == (kind == Data::Continue) {
                    Ok(())
                } else {
                    Err(protocol_error("a message's frames are out of order"))
                }
            }
            OpCode::Data(_) => Err(protocol_error("MQTT needs binary messages, not text")),
        }
    }

    fn handle_control(&mut self, kind: Control) -> Result<(), InputEnd> {
        let payload = std::mem::take(&mut self.partial);
        match kind {
            Control::Close => return Err(InputEnd::Closed),
            Control::Ping if self.outgoing.len() > MAX_UNSENT_BYTES => {
                return Err(protocol_error("the peer pings without reading the answers"));
            }
            Control::Ping => self.encode(OpCode::Control(Control::Pong), &payload),
            Control::Pong | Control::Reserved(_) => {}
        }
        Ok(())
    }

    pub fn send_binary(&mut self, payload: &[u8]) {
        self.encode(OpCode::Data(Data::Binary), payload);
    }

    /// Nothing is sent after this.
    pub fn send_close(&mut self) {
        self.encode(OpCode::Control(Control::Close), &NORMAL_CLOSURE);
        self.has_sent_close = true;
    }

    fn encode(&mut self, opcode: OpCode, payload: &[u8]) {
        if self.has_sent_close {
            return;
        }
        let random = || getrandom::u32().expect("the system has a source of randomness").to_ne_bytes();
        let mask = (self.role == Role::Client).then(random);
        self.outgoing.reserve(MAX_HEADER_BYTES + payload.len());
        let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
        header.format(payload.len() as u64, &mut self.outgoing).expect("writing to memory does not fail");
        append_masked(&mut self.outgoing, payload, mask.unwrap_or_default());
    }
}

fn append_masked(out: &mut Vec<u8>, bytes: &[u8], mask: [u8; 4]) {
    let start = out.len();
    out.extend_from_slice(bytes);
    if mask == [0; 4] {
        return;
    }
    let (words, rest) = out[start..].as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    for (byte, key) in rest.iter_mut().zip(mask) {
        *byte ^= key;
    }
}

fn protocol_error(reason: &str) -> InputEnd {
    InputEnd::WebSocket(reason.into())
}

#[cfg(test)]
mod tests {
    use tungstenite::protocol::frame::Frame;
    use tungstenite::{Message, WebSocket};

    use super::*;

    /// What another implementation sends as a client.
    fn sent(messages: impl IntoIterator<Item = Message>) -> Vec<u8> {
        let mut socket = WebSocket::from_raw_socket(Cursor::new(Vec::new()), Role::Client, None);
        for message in messages {
            socket.send(message).unwrap();
        }
        socket.get_ref().get_ref().clone()
    }

    fn fragment(bytes: &[u8], kind: Data, is_final: bool) -> Message {
        Message::Frame(Frame::message(bytes.to_vec(), OpCode::Data(kind), is_final))
    }

    #[test]
    fn payload_arrives_whole_however_the_stream_is_cut() {
        let long: Vec<_> = (0..70_000).map(|number| (number % 251) as u8).collect();
        let stream = sent([
            fragment(b"abc", Data::Binary, false),
            Message::Ping("hello".into()),
            fragment(b"", Data::Continue, false),
            fragment(&long[..300], Data::Continue, true),
            Message::Binary(long.clone().into()),
        ]);
        for step in [1, 2, 3, 7, 13, 14, 15, 4096, stream.len()] {
            let mut frames = Frames::new(Role::Server);
            let mut out = Vec::new();
            for chunk in stream.chunks(step) {
                frames.decode(chunk, &mut out).unwrap();
            }
            assert_eq!(out, [b"abc", &long[..300], &long].concat());
            assert_eq!(frames.outgoing, b"\x8a\x05hello");
            assert!(frames.memory() < 256);
        }
    }

    #[test]
    fn frames_that_break_the_rules_end_the_stream() {
        let streams = [
            sent([Message::text("x")]),
            sent([fragment(b"x", Data::Continue, true)]),
            sent([fragment(b"x", Data::Binary, false), fragment(b"x", Data::Binary, true)]),
            b"\x82\x01x".into(),
            b"\xc2\x80\0\0\0\0".into(),
            b"\x83\x80\0\0\0\0".into(),
            b"\x09\x80\0\0\0\0".into(),
            b"\x89\xfe\0\x7e\0\0\0\0".into(),
        ];
        for stream in streams {
            let outcome = Frames::new(Role::Server).decode(&stream, &mut Vec::new());
            assert!(matches!(outcome, Err(InputEnd::WebSocket(_))), "{stream:?}");
        }
    }
}

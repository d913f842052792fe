//! `mosquitto.db`, in the formats 5 and 6. Everything but the messages is held in memory.
//!
//! After its header come chunks, each with a type and a length: the broker's state, all messages, each session
//! followed by its references to messages, subscriptions, and the references to retained messages.

mod chunks;

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Seek};

pub use self::chunks::{Client, Delivery, Exchange, Message, Subscription};

const MAGIC: &[u8] = b"\x00\xB5\x00mosquitto db";
/// The magic bytes, a checksum that is always 0, and the version.
const HEADER_BYTES: u64 = MAGIC.len() as u64 + 8;
/// MQTT's largest packet, and the texts that are stored with it.
const MAX_CHUNK_BYTES: u64 = (256 << 20) + (1 << 18);

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("it is not a Mosquitto database")]
    NotADatabase,
    #[error(
        "it has the format {0}, and only 5 and 6 can be read. Start and stop Mosquitto 2, which rewrites it"
    )]
    Version(u32),
    #[error("it is damaged or cut short at byte {0}: {1}")]
    Damaged(u64, &'static str),
    #[error("cannot read it: {0}")]
    Io(#[from] io::Error),
}

pub struct Database<R> {
    pub messages: Messages<R>,
    pub sessions: Vec<Session>,
    pub retained: Vec<MessageKey>,
    /// Mosquitto wrote it as it stopped, and not while it ran.
    pub is_final: bool,
    /// Messages that nothing refers to. They were for clients without a persistent session, or the file lacks its end.
    pub unused_messages: usize,
}

pub struct Session {
    pub client: Client,
    pub subscriptions: Vec<Subscription>,
    /// In each direction, oldest first.
    pub deliveries: Vec<(MessageKey, Delivery)>,
}

/// They sort in the order in which Mosquitto has taken the messages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageKey {
    id: u64,
    offset: u64,
}

pub struct Messages<R> {
    file: BufReader<R>,
    position: u64,
    length: u64,
    chunk: Vec<u8>,
}

struct Stored {
    offset: u64,
    has_retain_flag: bool,
    is_used: bool,
}

/// What has been read so far.
#[derive(Default)]
struct Contents {
    is_final: Option<bool>,
    stored: HashMap<u64, Stored>,
    sessions: Vec<Session>,
    sessions_by_id: HashMap<Vec<u8>, usize>,
    retained: Vec<MessageKey>,
    last_client: chunks::LastClient,
}

impl<R: Read + Seek> Database<R> {
    pub fn read(mut file: R) -> Result<Self, DatabaseError> {
        let length = file.seek(io::SeekFrom::End(0))?;
        file.rewind()?;
        let mut messages = Messages { file: BufReader::new(file), position: 0, length, chunk: Vec::new() };
        let version = messages.read_version()?;
        let mut contents = Contents::default();
        while messages.position < length {
            let offset = messages.position;
            let kind = messages.read_chunk(offset)?;
            contents
                .add(kind, &messages.chunk, offset, version)
                .map_err(|why| DatabaseError::Damaged(offset, why))?;
        }
        let is_final =
            contents.is_final.ok_or(DatabaseError::Damaged(length, "its first chunk is missing"))?;
        let unused = || contents.stored.values().filter(|stored| !stored.is_used);
        if is_final && unused().any(|stored| stored.has_retain_flag) {
            let why = "its list of retained messages is not whole. If you are sure of the file, start and stop Mosquitto once";
            return Err(DatabaseError::Damaged(length, why));
        }
        let unused_messages = unused().count();
        // The messages are then read in the order of the file.
        contents.retained.sort_unstable_by_key(|key| key.offset);
        Ok(Self {
            messages,
            sessions: contents.sessions,
            retained: contents.retained,
            is_final,
            unused_messages,
        })
    }
}

impl<R: Read + Seek> Messages<R> {
    pub fn get(&mut self, key: MessageKey) -> Result<Message<'_>, DatabaseError> {
        self.read_chunk(key.offset)?;
        Message::parse(&self.chunk)
            .ok_or(DatabaseError::Damaged(key.offset, "it has changed while it was read"))
    }

    fn read_version(&mut self) -> Result<u32, DatabaseError> {
        let mut header = Vec::new();
        self.position = (&mut self.file).take(HEADER_BYTES).read_to_end(&mut header)? as u64;
        if !header.starts_with(MAGIC) && !MAGIC.starts_with(&header) {
            return Err(DatabaseError::NotADatabase);
        }
        let version = header.get(MAGIC.len() + 4..).and_then(|bytes| bytes.try_into().ok());
        match version.map(u32::from_be_bytes) {
            Some(version @ (5 | 6)) => Ok(version),
            Some(version) => Err(DatabaseError::Version(version)),
            None => Err(DatabaseError::Damaged(self.position, "its header is not whole")),
        }
    }

    /// Gives its type.
    fn read_chunk(&mut self, offset: u64) -> Result<u32, DatabaseError> {
        let cut_short = || DatabaseError::Damaged(offset, "a chunk runs past the end of the file");
        let room = (self.length - offset).checked_sub(8).ok_or_else(cut_short)?;
        self.file.seek_relative(offset as i64 - self.position as i64)?;
        let mut head = [[0; 4]; 2];
        self.file.read_exact(head.as_flattened_mut())?;
        let [kind, length] = head.map(u32::from_be_bytes);
        if u64::from(length) > room.min(MAX_CHUNK_BYTES) {
            return Err(cut_short());
        }
        self.chunk.resize(length as usize, 0);
        self.file.read_exact(&mut self.chunk)?;
        self.position = offset + 8 + u64::from(length);
        Ok(kind)
    }
}

impl Contents {
    fn add(&mut self, kind: u32, chunk: &[u8], offset: u64, version: u32) -> Result<(), &'static str> {
        match kind {
            1 => self.is_final = Some(chunks::is_final(chunk).ok_or("the broker's state is malformed")?),
            2 => {
                let Message { id, retain, .. } = Message::parse(chunk).ok_or("a message is malformed")?;
                if self
                    .stored
                    .insert(id, Stored { offset, has_retain_flag: retain, is_used: false })
                    .is_some()
                {
                    return Err("two messages have the same id");
                }
            }
            3 => {
                let (client_id, id, delivery) =
                    Delivery::parse(chunk).ok_or("a queued message is malformed")?;
                let key = self.use_message(id)?;
                self.session(client_id)
                    .ok_or("a queued message has no session")?
                    .deliveries
                    .push((key, delivery));
            }
            4 => {
                let key =
                    self.use_message(chunks::retained_id(chunk).ok_or("a retained message is malformed")?)?;
                self.retained.push(key);
            }
            5 => {
                let (client_id, subscription) =
                    Subscription::parse(chunk).ok_or("a subscription is malformed")?;
                // Mosquitto can write those of a bridge that has no persistent session.
                if let Some(session) = self.session(client_id) {
                    session.subscriptions.push(subscription);
                }
            }
            6 => {
                let client =
                    Client::parse(chunk, version, &mut self.last_client).ok_or("a session is malformed")?;
                if self.sessions_by_id.insert(client.id.clone().into(), self.sessions.len()).is_some() {
                    return Err("two sessions have the same client id");
                }
                self.sessions.push(Session { client, subscriptions: Vec::new(), deliveries: Vec::new() });
            }
            _ => return Err("a chunk has an unknown type"),
        }
        Ok(())
    }

    fn use_message(&mut self, id: u64) -> Result<MessageKey, &'static str> {
        let stored = self.stored.get_mut(&id).ok_or("a message is missing")?;
        stored.is_used = true;
        Ok(MessageKey { id, offset: stored.offset })
    }

    fn session(&mut self, client_id: &[u8]) -> Option<&mut Session> {
        Some(&mut self.sessions[*self.sessions_by_id.get(client_id)?])
    }
}

//! No bytes make the reader of `mosquitto.db` panic, and each message that it lists can be read.

#![no_main]

use std::io::Cursor;

use weirmq_mosquitto::database::Database;

/// That of format 6, and the chunk of a broker that has stopped.
const START: &[u8] = b"\0\xB5\0mosquitto db\0\0\0\0\0\0\0\x06\0\0\0\x01\0\0\0\x0A\0\0\0\0\0\0\0\0\x01\x08";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for file in [bytes, &[START, bytes].concat()] {
        let Ok(mut database) = Database::read(Cursor::new(file)) else { continue };
        let queued = database.sessions.iter().flat_map(|session| &session.deliveries).map(|(key, _)| key);
        for key in queued.chain(&database.retained) {
            let message = database.messages.get(*key).unwrap();
            assert!(!message.topic.is_empty());
            assert!(
                message.properties.into_iter().flat_map(|properties| properties.iter()).count() < file.len()
            );
        }
    }
});

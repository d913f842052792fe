//! Large retained messages that the cache has no room for, while subscribers still hold them.
//!
//! Further subscribers share those. Otherwise each device that asks for one firmware image would get its own copy,
//! just when memory is short.

use crate::types::{Message, SHARE_FROM_BYTES};

const MAX_MESSAGES: usize = 64;

/// By version.
#[derive(Default)]
pub(super) struct InUse(Vec<(u64, Message)>);

impl InUse {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, version: u64) -> Option<&Message> {
        self.0.iter().find(|(own, _)| *own == version).map(|(_, message)| message)
    }

    pub fn insert(&mut self, version: u64, message: &Message) {
        if message.size() >= SHARE_FROM_BYTES {
            self.remove_unused();
            if self.0.len() < MAX_MESSAGES {
                self.0.push((version, message.clone()));
            }
        }
    }

    pub fn remove_unused(&mut self) {
        self.0.retain(|(_, message)| message.is_shared());
        self.0.shrink_to_fit();
    }
}

//! routing

pub(crate) mod arena;
pub(crate) mod matcher;
pub(crate) mod retained;
pub(crate) mod routes;
pub(crate) mod trie;

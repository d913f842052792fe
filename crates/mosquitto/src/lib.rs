//! Readers for the files of Mosquitto 1.6 to 2.1. They say what a file holds, and not what WeirMQ makes of it.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

pub mod acl;
pub mod config;
pub mod database;
pub mod dynamic_security;
pub mod passwords;
mod text;

pub use self::text::{Error, Place};

//! The ACL file.

use std::collections::BTreeMap;
use std::path::Path;

use crate::text::{Error, Place, begins_with_hash, read_lines, split_word};

#[derive(Default)]
pub struct AclFile {
    /// The `topic` lines above the first `user` line.
    pub anonymous: Vec<AclLine>,
    pub users: BTreeMap<String, Vec<AclLine>>,
    /// They apply to every client, wherever they stand.
    pub patterns: Vec<AclLine>,
}

pub struct AclLine {
    pub place: Place,
    pub access: Access,
    pub filter: String,
    /// That of the last `user` line above it.
    pub user: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
    Deny,
}

pub fn read(path: &Path) -> Result<AclFile, Error> {
    let mut file = AclFile::default();
    let mut user: Option<String> = None;
    for (place, text) in read_lines(path, begins_with_hash)? {
        match split_word(&text) {
            (word @ ("user" | "topic" | "pattern"), "") => {
                return Err(place.error(format_args!("nothing follows `{word}`")));
            }
            ("user", name) => user = Some(name.into()),
            ("pattern", rest) => file.patterns.push(parse_line(place, rest, &user)?),
            ("topic", rest) => {
                let line = parse_line(place, rest, &user)?;
                user.clone()
                    .map_or(&mut file.anonymous, |name| file.users.entry(name).or_default())
                    .push(line);
            }
            _ => return Err(place.error("a line must begin with user, topic or pattern")),
        }
    }
    Ok(file)
}

fn parse_line(place: Place, text: &str, user: &Option<String>) -> Result<AclLine, Error> {
    let (access, filter) = match split_word(text) {
        (filter, "") | ("readwrite", filter) => (Access::ReadWrite, filter),
        ("read", filter) => (Access::Read, filter),
        ("write", filter) => (Access::Write, filter),
        ("deny", filter) => (Access::Deny, filter),
        _ => return Err(place.error("the word before the topic must be read, write, readwrite or deny")),
    };
    let is_misplaced = |level: &str| level.len() > 1 && level.contains(['+', '#']);
    if filter.split('/').any(is_misplaced) || filter.contains("#/") {
        return Err(place.error(
            "+ and # must each fill a level, and # must be the last. A comment needs a line of its own",
        ));
    }
    Ok(AclLine { place, access, filter: filter.into(), user: user.clone() })
}

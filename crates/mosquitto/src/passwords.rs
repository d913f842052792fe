//! The password file.

use std::path::Path;

use crate::text::{Error, Place, read_lines};

pub struct PasswordLine {
    pub place: Place,
    /// The username and the hash. Mosquitto passes over a line without a colon.
    pub login: Option<(String, String)>,
}

pub fn read(path: &Path) -> Result<Vec<PasswordLine>, Error> {
    // A username may begin with `#` if a space comes before it.
    let is_comment = |line: &[u8]| line.starts_with(b"#");
    let parse = |(place, text): (Place, String)| {
        let mut fields = text.split(':').map(|field| field.trim_ascii().to_owned());
        PasswordLine { place, login: fields.next().zip(fields.next()) }
    };
    Ok(read_lines(path, is_comment)?.into_iter().map(parse).collect())
}

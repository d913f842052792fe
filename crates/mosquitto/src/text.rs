//! The lines of a text file, and errors that name their place.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Error {
    place: Place,
    message: String,
}

impl Place {
    pub fn file(path: &Path) -> Self {
        Self { file: path.into(), line: None }
    }

    pub fn error(&self, message: impl ToString) -> Error {
        Error { place: self.clone(), message: message.to_string() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// Without any byte order mark.
pub(crate) fn read_bytes(place: &Place) -> Result<Vec<u8>, Error> {
    let bytes =
        std::fs::read(&place.file).map_err(|error| place.error(format_args!("cannot read it: {error}")))?;
    if bytes.contains(&0) {
        return Err(place.error("it has NUL bytes, so it is damaged or is UTF-16. Save it as UTF-8"));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

/// Those that are neither blank nor comments, trimmed. A comment need not be UTF-8.
pub(crate) fn read_lines(path: &Path, is_comment: fn(&[u8]) -> bool) -> Result<Vec<(Place, String)>, Error> {
    let file = Place::file(path);
    let mut lines = Vec::new();
    for (index, line) in read_bytes(&file)?.split(|byte| *byte == b'\n').enumerate() {
        let place = Place { line: Some(index + 1), ..file.clone() };
        let trimmed = line.trim_ascii();
        if trimmed.contains(&b'\r') {
            return Err(place.error("a line ends with CR alone. Save the file with LF or CRLF"));
        }
        if !trimmed.is_empty() && !is_comment(line) {
            let text = str::from_utf8(trimmed)
                .map_err(|_| place.error("this is not UTF-8. Save the file as UTF-8"))?;
            lines.push((place, text.into()));
        }
    }
    Ok(lines)
}

pub(crate) fn begins_with_hash(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"#")
}

/// The first word of a trimmed text, and the rest.
pub(crate) fn split_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_ascii_start()))
}

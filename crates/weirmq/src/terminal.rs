//! Printing for people. Text from elsewhere must never act on their terminal.

use std::fmt::Display;
use std::io::Write;

/// The text with its control characters written as escapes.
pub fn escaped(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if is_control(character) { out.extend(character.escape_default()) } else { out.push(character) }
    }
    out
}

/// Control characters, including those that reverse the order of the text after them.
pub fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Prints lines to standard output. Unlike `println!`, it does not panic if the pipe is closed.
pub fn print_out(lines: impl Display) {
    let _ = writeln!(std::io::stdout(), "{lines}");
}

/// Prints one line to standard error, with control characters escaped.
pub fn print_err(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", escaped(&line.to_string()));
}

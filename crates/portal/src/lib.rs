//! The web portal's files, which `build.rs` makes from `web/`.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

use include_dir::{Dir, File, include_dir};

static FILES: Dir = include_dir!("$OUT_DIR/files");

/// The content of one file. `path` has no leading slash.
pub fn file(path: &str) -> Option<&'static [u8]> {
    FILES.get_file(path).map(File::contents)
}

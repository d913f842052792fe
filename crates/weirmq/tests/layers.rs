//! In the large crates, modules import one way, in the order of the table in the crate's `lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

fn source_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.with_extension("rs")];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| source_files(&entry.unwrap().path())).collect()
}

#[test]
fn each_module_imports_only_those_above_it() {
    for name in ["engine", "store", "net", "connectors"] {
        check_layers(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src"));
    }
}

fn check_layers(source: &Path) {
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let layers: Vec<_> =
        root.lines().filter_map(|line| line.strip_prefix("//! | `")?.split('`').next()).collect();
    assert_eq!(layers.len(), fs::read_dir(source).unwrap().count() - 1, "the table lists every module");

    for (position, layer) in layers.iter().enumerate() {
        for file in source_files(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                let module = path.split([':', ')']).next().unwrap();
                assert!(layers[..=position].contains(&module), "{} imports crate::{path}", file.display());
            }
        }
    }
}

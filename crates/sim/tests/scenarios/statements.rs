//! Traces the specifications: each numbered statement that binds a server is tested or waived.
//!
//! A test cites statements in its comment, on lines that start with the version.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

fn collect_citations(folder: &Path, cited: &mut BTreeSet<(String, String)>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("node_modules") {
            collect_citations(&path, cited);
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "py") {
            for line in fs::read_to_string(&path).unwrap().lines() {
                let mut words = line.split_whitespace();
                let (Some("///" | "#"), Some(version @ ("5.0" | "3.1.1"))) = (words.next(), words.next())
                else {
                    continue;
                };
                let ids = words.filter_map(|word| word.strip_prefix('[')?.strip_suffix(']'));
                cited.extend(ids.map(|id| (version.into(), id.into())));
            }
        }
    }
}

#[test]
fn every_statement_that_binds_a_server_is_tested_or_waived() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut cited = BTreeSet::new();
    for folder in ["crates", "tests"] {
        collect_citations(&root.join(folder), &mut cited);
    }
    let mut problems = Vec::new();
    for row in include_str!("statements.tsv").lines().skip(1) {
        let fields: Vec<_> = row.split('\t').collect();
        match (cited.remove(&(fields[0].into(), fields[1].into())), fields.get(2)) {
            (false, None) => problems.push(format!("neither tested nor waived: {row}")),
            (true, Some(_)) => problems.push(format!("tested, so it needs no waiver: {row}")),
            _ => {}
        }
    }
    problems
        .extend(cited.iter().map(|statement| format!("not a statement that binds a server: {statement:?}")));
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

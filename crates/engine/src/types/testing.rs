//! Topics, filters and a reference matcher for property tests.

use proptest::test_runner::{Config, RngSeed};

pub const NAME: &str = r"(a|a!|b|\$s|é|a-level-too-long-to-sit-in-its-node)(/(a|a!|a0|b|\$s|)){0,3}|/|/a";
pub const FILTER: &str =
    r"(a|a!|b|\$s|\+|a-level-too-long-to-sit-in-its-node)(/(a|a!|a0|b|\+|)){0,3}(/#)?|#|/\+|/#";

pub fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1883), failure_persistence: None, ..Config::default() }
}

/// The specification's rules, written as plainly as they can be.
pub fn naive_match(filter: &str, name: &str) -> bool {
    fn walk(filter: &[&str], name: &[&str]) -> bool {
        match (filter, name) {
            (["#"], _) | ([], []) => true,
            ([wanted, filter @ ..], [level, name @ ..]) => {
                (*wanted == "+" || wanted == level) && walk(filter, name)
            }
            _ => false,
        }
    }
    let hidden = name.starts_with('$') && filter.starts_with(['+', '#']);
    !hidden && walk(&filter.split('/').collect::<Vec<_>>(), &name.split('/').collect::<Vec<_>>())
}

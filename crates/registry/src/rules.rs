//! Checking access rules, and turning them into the form that the engine uses.

use weirmq_engine::{Rule, RuleList};

use crate::error::{Error, Result};
use crate::names::check_text;
use crate::rows::RuleRow;

/// In one list. Each is tried for each message, in both directions.
pub const MAX_RULES: usize = 256;
pub(crate) const MAX_FILTER_BYTES: usize = 1024;

pub(crate) fn compile(acl: &[RuleRow]) -> Result<RuleList> {
    if acl.len() > MAX_RULES {
        return Err(Error::invalid("acl", format_args!("give at most {MAX_RULES} rules")));
    }
    let parse = |(index, rule): (usize, &RuleRow)| {
        let field = format!("acl[{index}].filter");
        check_text(&field, &rule.filter, MAX_FILTER_BYTES)?;
        Rule::new(rule.effect, rule.action, &rule.filter).map_err(|error| Error::invalid(field, error))
    };
    acl.iter().enumerate().map(parse).collect()
}

pub fn check_rule(rule: &RuleRow) -> Result<()> {
    compile(std::slice::from_ref(rule)).map(drop)
}

/// Such rules keep devices apart only if none can take another's client id.
pub fn uses_client_id(acl: &[RuleRow]) -> bool {
    acl.iter().any(|rule| rule.filter.split('/').any(|level| level == "%c"))
}

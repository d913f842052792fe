//! Access rules as people write them, such as `allow publish devices/%u/#`.

use serde_json::{Value, json};

use super::output;

pub const RULE_SYNTAX: &str = "allow|deny publish|subscribe|all FILTER";

/// `None` if [`parse_rule`] would not give the same rule back, because its filter begins or ends with a space.
pub fn format_rule(rule: &Value) -> Option<String> {
    let text =
        format!("{} {} {}", rule["effect"].as_str()?, rule["action"].as_str()?, rule["filter"].as_str()?);
    (parse_rule(&text).as_ref() == Ok(rule)).then_some(text)
}

/// The `acl` of a credential or a role.
pub fn rule_table(holder: &Value) -> String {
    let table = output::table(&holder["acl"], &["effect", "action", "filter"]);
    match (table, holder["role"].as_str()) {
        (Some(table), Some(role)) => format!("{table}\nThe rules of the role {role} follow these."),
        (Some(table), None) => table,
        (None, Some(role)) => format!("It has the rules of the role {role}."),
        (None, None) if holder["acl"].is_null() => "Everything in its broker is allowed.".into(),
        (None, None) => "Nothing is allowed.".into(),
    }
}

pub fn parse_rule(text: &str) -> Result<Value, String> {
    let (effect, rest) = first_word(text.trim());
    let (verb, filter) = first_word(rest);
    let mistake = if effect.is_empty() {
        "the rule is empty".into()
    } else if !matches!(effect, "allow" | "deny") {
        format!("{effect:?} is not an effect: a rule begins with allow or deny")
    } else if verb.is_empty() {
        format!("the verb is missing: after {effect} comes publish, subscribe or all")
    } else if !matches!(verb, "publish" | "subscribe" | "all") {
        format!("{verb:?} is not a verb: after {effect} comes publish, subscribe or all")
    } else if filter.is_empty() {
        "the topic filter is missing".into()
    } else {
        return Ok(json!({ "effect": effect, "action": verb, "filter": filter }));
    };
    Err(format!("{mistake}. Write a rule in quotes, like 'allow publish devices/%c/#' or 'deny all admin/#'"))
}

/// The first word, and the text from the second word on.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

//! The access rules that a token or a hook gives a client: in our form, or in either of EMQX's.

use serde::Deserialize;
use serde_json::Value;
use weirmq_codec::QoS;
use weirmq_engine::{Action, Effect, Rule, RuleList};

use crate::rules::{MAX_FILTER_BYTES, MAX_RULES};

/// A rule that has a member which is not known here might allow more than was meant, and so is an error.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    #[serde(alias = "permission")]
    effect: Effect,
    action: WrittenAction,
    #[serde(alias = "topic")]
    filter: String,
    qos: Option<Vec<u8>>,
    retain: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum WrittenAction {
    #[serde(alias = "pub")]
    Publish,
    #[serde(alias = "sub")]
    Subscribe,
    All,
}

/// EMQX's older form: the filters that are allowed.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AllowedFilters {
    r#pub: Vec<String>,
    sub: Vec<String>,
    all: Vec<String>,
}

/// `None` if there is no `acl`. The error is a phrase about the token or the answer.
pub(super) fn read(acl: Option<&Value>, subject: &str, client_id: &str) -> Result<Option<RuleList>, String> {
    let written: Vec<WrittenRule> = match acl {
        None | Some(Value::Null) => return Ok(None),
        Some(lists @ Value::Object(_)) => AllowedFilters::deserialize(lists).map(AllowedFilters::into_rules),
        Some(list) => Vec::deserialize(list),
    }
    .map_err(|error| format!("its acl cannot be read: {error}"))?;
    if written.len() > MAX_RULES {
        return Err(format!("its acl has more than {MAX_RULES} rules"));
    }
    let mut rules = Vec::new();
    for (index, rule) in written.iter().enumerate() {
        let compiled = rule.compile(subject, client_id);
        rules.extend(compiled.map_err(|why| format!("rule {} of its acl is not usable: {why}", index + 1))?);
    }
    Ok(Some(rules.into()))
}

impl AllowedFilters {
    fn into_rules(self) -> Vec<WrittenRule> {
        let lists = [
            (WrittenAction::Publish, self.r#pub),
            (WrittenAction::Subscribe, self.sub),
            (WrittenAction::All, self.all),
        ];
        let rules = lists.into_iter().flat_map(|(action, filters)| {
            filters.into_iter().map(move |filter| WrittenRule {
                effect: Effect::Allow,
                action,
                filter,
                qos: None,
                retain: None,
            })
        });
        rules.collect()
    }
}

impl WrittenRule {
    /// `None` for a rule that decides nothing about any topic.
    fn compile(&self, subject: &str, client_id: &str) -> Result<Option<Rule>, String> {
        if self.filter.len() > MAX_FILTER_BYTES {
            return Err(format!("its filter is over {MAX_FILTER_BYTES} bytes"));
        }
        let mut action = match self.action {
            WrittenAction::Publish => Action::Publish,
            WrittenAction::Subscribe => Action::Subscribe,
            WrittenAction::All => Action::All,
        };
        let filter = match self.filter.strip_prefix("eq ") {
            // EMQX compares such a filter as text. Allowing it allows receiving its topics. Denying it keeps no
            // topic from a client that may write the filter in another way. No publish has such a topic.
            Some(exact) if exact.contains(['+', '#']) => {
                if self.effect == Effect::Deny || action == Action::Publish {
                    return Ok(None);
                }
                action = Action::Subscribe;
                exact.into()
            }
            Some(exact) => exact.into(),
            None => match self.fill_placeholders(subject, client_id)? {
                Some(filter) => filter,
                None => return Ok(None),
            },
        };
        let levels = self.qos.as_deref().unwrap_or(&[0, 1, 2]).iter().map(|&level| QoS::new(level));
        let levels: Vec<_> = levels.collect::<Option<_>>().ok_or("its qos may list only 0, 1 and 2")?;
        let rule = Rule::new(self.effect, action, &filter).map_err(|error| error.to_string())?;
        Ok(Some(rule.for_publishes(&levels, self.retain)))
    }

    /// A name that cannot stand within one level gains nothing from a rule that allows, which gives `None`. A rule
    /// that denies then does so from that level on.
    fn fill_placeholders(&self, subject: &str, client_id: &str) -> Result<Option<String>, String> {
        let mut levels = Vec::new();
        for level in self.filter.split('/') {
            let filled = match level {
                "${username}" => Some("%u".into()),
                "${clientid}" => Some("%c".into()),
                _ => fill_level(level, subject, client_id)?,
            };
            match (filled, self.effect) {
                (Some(level), _) => levels.push(level),
                (None, Effect::Allow) => return Ok(None),
                (None, Effect::Deny) => {
                    levels.push("#".into());
                    break;
                }
            }
        }
        Ok(Some(levels.join("/")))
    }
}

/// For a level such as `device-${clientid}`.
fn fill_level(mut level: &str, subject: &str, client_id: &str) -> Result<Option<String>, String> {
    let mut filled = String::new();
    while let Some((before, rest)) = level.split_once("${") {
        let (name, after) = match rest.split_once('}') {
            Some(("username", after)) => (subject, after),
            Some(("clientid", after)) => (client_id, after),
            _ => return Err("the only placeholders are ${username} and ${clientid}".into()),
        };
        if name.is_empty() || name.contains(['/', '+', '#', '%', '$']) {
            return Ok(None);
        }
        filled.extend([before, name]);
        level = after;
    }
    filled.push_str(level);
    Ok((filled.len() <= MAX_FILTER_BYTES).then_some(filled))
}

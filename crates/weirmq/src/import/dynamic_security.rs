//! The rules of the dynamic security plugin.
//!
//! There, a message is delivered if one list of rules has allowed the subscription and another allows the message.
//! Here one list decides for each message, so it is made from the overlaps of the two.

use weirmq_codec::topic::overlap;
use weirmq_engine::{Action, Effect};
use weirmq_mosquitto::Place;
use weirmq_mosquitto::dynamic_security::{DynamicSecurity, Rule};
use weirmq_registry::rows::RuleRow;

use super::report::Report;
use super::rules::{Placeholders, Rights, can_share, has_placeholder, translate};

/// `username` is `None` for anonymous clients.
pub fn rights(
    file: &DynamicSecurity,
    roles: &[String],
    username: Option<&str>,
    place: &Place,
    report: &mut Report,
) -> Rights {
    let roles = Vec::from_iter(roles.iter().filter_map(|name| file.roles.get(name)));
    let filters = roles.iter().flat_map(|rules| rules.iter()).map(|rule| rule.topic.as_str());
    let placeholders = match username {
        _ if !file.has_placeholders => Placeholders::None,
        None => Placeholders::ForAnonymous,
        Some(name) if name.contains(['/', '+', '#']) || can_share(name, filters) => Placeholders::ForAnyUser,
        Some(name) => Placeholders::ForUser(name),
    };
    let mut list = |rules: Vec<&Rule>, action, allows_the_rest: bool| {
        let row = |is_allowed, filter: &str| RuleRow {
            effect: if is_allowed { Effect::Allow } else { Effect::Deny },
            action,
            filter: filter.into(),
        };
        let rules = rules.into_iter().filter(|rule| !rule.topic.starts_with("$CONTROL"));
        let rules =
            rules.filter_map(|rule| translate(row(rule.allow, &rule.topic), placeholders, place, report));
        let rest: &[&str] = if action == Action::Publish { &["#"] } else { &["#", "$SYS/#"] };
        Vec::from_iter(rules.chain(rest.iter().filter(|_| allows_the_rest).map(|filter| row(true, filter))))
    };
    let of_type =
        |name| roles.iter().flat_map(|rules| rules.iter()).filter(|rule| rule.has_type(name)).collect();
    let mut rules = list(of_type("publishClientSend"), Action::Publish, file.defaults.publish_client_send);
    let receiving =
        list(of_type("publishClientReceive"), Action::Subscribe, file.defaults.publish_client_receive);
    let subscription_rules = subscription_rules(&roles);
    let denials =
        Vec::from_iter(subscription_rules.iter().filter(|rule| !rule.allow).map(|rule| &rule.topic));
    let subscribing = list(subscription_rules, Action::Subscribe, file.defaults.subscribe);
    for filter in denials {
        let message = format_args!(
            "a role denies subscribing to {filter:?}. Its clients now get those topics through no wider filter either. \
             If they need them, remove that rule."
        );
        report.differs(place, message);
    }
    rules.extend(allowed_by_both(&receiving, &subscribing));
    Rights { own: Vec::new(), shared: rules }
}

/// In each role, the literal ones come first.
fn subscription_rules<'a>(roles: &[&'a Vec<Rule>]) -> Vec<&'a Rule> {
    let mut denied_filters = Vec::new();
    let mut rules = Vec::new();
    for role in roles {
        for rule in role.iter().filter(|rule| rule.has_type("subscribeLiteral")) {
            // A client can still subscribe to each topic of such a filter by itself.
            if !rule.allow && rule.topic.contains(['+', '#']) {
                denied_filters.push(&rule.topic);
            } else if !denied_filters.contains(&&rule.topic) {
                rules.push(rule);
            }
        }
        rules.extend(role.iter().filter(|rule| rule.has_type("subscribePattern")));
    }
    rules
}

/// A topic that an outer rule allows, and no inner one matches, can match no later overlap either.
fn allowed_by_both(outer: &[RuleRow], inner: &[RuleRow]) -> Vec<RuleRow> {
    let mut rules = Vec::new();
    for first in outer {
        if first.effect == Effect::Deny {
            rules.push(first.clone());
            continue;
        }
        for second in inner {
            let filter = match second.effect {
                Effect::Allow => overlap(&first.filter, &second.filter),
                // It also holds for the clients whose names make the two filters overlap.
                Effect::Deny if has_placeholder(&first.filter) || has_placeholder(&second.filter) => {
                    Some(second.filter.clone())
                }
                Effect::Deny => overlap(&first.filter, &second.filter),
            };
            rules.extend(filter.map(|filter| RuleRow { filter, ..second.clone() }));
        }
    }
    rules
}

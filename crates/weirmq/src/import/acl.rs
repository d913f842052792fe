//! The rules of an ACL file. Mosquitto tries a user's denials, its grants, the patterns' denials and then their grants.

use weirmq_engine::{Action, Effect};
use weirmq_mosquitto::acl::{Access, AclFile, AclLine};
use weirmq_registry::rows::RuleRow;

use super::report::Report;
use super::rules::{Placeholders, Rights, can_share, has_placeholder, translate};

pub fn of_user(file: &AclFile, username: &str, report: &mut Report) -> Rights {
    let lines = file.users.get(username).map_or(&[][..], Vec::as_slice);
    let mut own = in_order(lines, Placeholders::None, report);
    // Mosquitto gives such a user nothing by any pattern.
    if username.contains(['+', '#']) {
        return Rights { own, shared: Vec::new() };
    }
    if can_share(username, file.patterns.iter().map(|line| line.filter.as_str())) {
        return Rights { own, shared: in_order(&file.patterns, Placeholders::ForAnyUser, report) };
    }
    own.extend(in_order(&file.patterns, Placeholders::ForUser(username), report));
    Rights { own, shared: Vec::new() }
}

/// For a certificate whose name has no `user` line.
pub fn of_other_users(file: &AclFile, report: &mut Report) -> Rights {
    Rights { own: Vec::new(), shared: in_order(&file.patterns, Placeholders::ForAnyUser, report) }
}

pub fn of_anonymous(file: &AclFile, report: &mut Report) -> Rights {
    let own = in_order(&file.anonymous, Placeholders::None, report);
    Rights { own, shared: in_order(&file.patterns, Placeholders::ForAnonymous, report) }
}

/// Points out the lines that may not do what their author meant.
pub fn examine(file: &AclFile, report: &mut Report) {
    for line in &file.patterns {
        let filter = &line.filter;
        if let Some(user) = &line.user {
            let message = format_args!(
                "this pattern is under `user {user}`, but applies to every client, as it did. If {filter:?} is for that \
                 user alone, make it a topic line and import again."
            );
            report.danger(&line.place, message);
        } else if line.access != Access::Deny && !has_placeholder(filter) {
            let message = format_args!(
                "this pattern has no %c or %u, so every client gets {filter:?}. Check that you mean it."
            );
            report.danger(&line.place, message);
        }
    }
    if let Some(line) = file.patterns.iter().find(|line| line.filter.contains("%c")) {
        report.danger(
            &line.place,
            "clients choose their own ids, so one can take another's %c. Pin each credential, or use %u.",
        );
        report.differs(
            &line.place,
            "a client id with a / gains nothing from %c. Give such a client rules of its own.",
        );
    }
    for line in file.users.values().flatten().chain(&file.anonymous) {
        if matches!(line.filter.as_str(), "read" | "write" | "readwrite" | "deny") {
            report.danger(
                &line.place,
                format_args!("this names the topic {:?}. Add the topic that you mean.", line.filter),
            );
        }
    }
}

fn in_order(lines: &[AclLine], placeholders: Placeholders, report: &mut Report) -> Vec<RuleRow> {
    let mut rules = Vec::new();
    for line in lines {
        let (effect, action) = match line.access {
            Access::Read => (Effect::Allow, Action::Subscribe),
            Access::Write => (Effect::Allow, Action::Publish),
            Access::ReadWrite => (Effect::Allow, Action::All),
            Access::Deny => (Effect::Deny, Action::All),
        };
        rules.extend(translate(
            RuleRow { effect, action, filter: line.filter.clone() },
            placeholders,
            &line.place,
            report,
        ));
    }
    rules.sort_by_key(|rule| rule.effect == Effect::Allow);
    rules
}

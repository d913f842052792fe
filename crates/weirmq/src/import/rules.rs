//! Lists of access rules in the making. Where a rule has no exact equal, the list allows less, and never more.

use weirmq_engine::{Action, Effect};
use weirmq_mosquitto::Place;
use weirmq_registry::rows::RuleRow;
use weirmq_registry::{MAX_RULES, check_rule};

use super::report::Report;

/// What a client may do: `own` is tried first, and then `shared`, which becomes its role.
#[derive(Clone, Default, PartialEq)]
pub struct Rights {
    pub own: Vec<RuleRow>,
    pub shared: Vec<RuleRow>,
}

/// What `%c` and `%u` mean in one of Mosquitto's filters.
#[derive(Clone, Copy)]
pub enum Placeholders<'a> {
    /// They stand for themselves.
    None,
    ForAnyUser,
    ForUser(&'a str),
    /// A rule with `%u` is passed over.
    ForAnonymous,
}

impl Rights {
    /// As near as rules come to having none.
    pub fn everything() -> Self {
        let shared = [(Action::All, "#"), (Action::Subscribe, "$SYS/#")];
        let shared =
            shared.map(|(action, filter)| RuleRow { effect: Effect::Allow, action, filter: filter.into() });
        Self { own: Vec::new(), shared: shared.into() }
    }

    /// Leaving out the last rules allows less, because no match denies.
    pub fn within_limit(mut self, whose: &str, place: &Place, report: &mut Report) -> Self {
        if self.own.len().max(self.shared.len()) > MAX_RULES {
            let message = format_args!(
                "only the first {MAX_RULES} rules for {whose} apply, and all else is denied. Use wildcards to need fewer."
            );
            report.not_moved(place, message);
        }
        if self.own.len() > MAX_RULES {
            self.own.truncate(MAX_RULES);
            self.shared.clear();
        }
        self.shared.truncate(MAX_RULES);
        self
    }

    /// As one list, for a client that has no credential.
    pub fn joined(self, whose: &str, place: &Place, report: &mut Report) -> Vec<RuleRow> {
        Self { own: Vec::new(), shared: [self.own, self.shared].concat() }
            .within_limit(whose, place, report)
            .shared
    }
}

/// `None` if the rule is left out.
pub fn translate(
    rule: RuleRow,
    placeholders: Placeholders,
    place: &Place,
    report: &mut Report,
) -> Option<RuleRow> {
    let RuleRow { effect, action, filter: written } = rule;
    if written.starts_with("$share/")
        || (matches!(placeholders, Placeholders::ForAnonymous) && written.contains("%u"))
    {
        return None;
    }
    let mut is_exact = true;
    let mut levels = Vec::new();
    for level in written.split('/') {
        let filled = match placeholders {
            Placeholders::ForUser(name) if !level.contains("%c") => level.replace("%u", name),
            _ => level.into(),
        };
        let is_placeholder =
            matches!(level, "%c" | "%u") && filled == level && !matches!(placeholders, Placeholders::None);
        let has_equal = is_placeholder || !has_placeholder(&filled);
        is_exact &= has_equal;
        levels.push(if has_equal { filled } else { "+".into() });
    }
    let mut rule = RuleRow { effect, action, filter: levels.join("/") };
    let why = match check_rule(&rule) {
        Ok(()) if is_exact => return Some(rule),
        Ok(()) => "here, %c and %u always stand for the client, and must fill a whole level".into(),
        Err(error) => {
            rule.filter = "#".into();
            error.to_string().replace("acl[0].filter: ", "")
        }
    };
    let outcome = match effect {
        Effect::Allow => "is left out".into(),
        Effect::Deny => format!("denies all of {:?}", rule.filter),
    };
    report.not_moved(
        place,
        format_args!("the rule for {written:?} {outcome}: {why}. Write it anew with `weirmq role set`."),
    );
    (effect == Effect::Deny).then_some(rule)
}

pub fn has_placeholder(text: &str) -> bool {
    text.contains("%c") || text.contains("%u")
}

/// Whether a role's `%u` does for this user what it does in these filters of Mosquitto's.
pub fn can_share<'a>(username: &str, mut filters: impl Iterator<Item = &'a str>) -> bool {
    let is_one_level = !username.contains(['/', '+', '#']) && !username.starts_with('$');
    let fits = |level: &str| !level.contains("%u") || (level == "%u" && is_one_level);
    filters.all(|filter| filter.split('/').all(fits))
}

//! Access rules. The first that matches decides, and no match denies.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirmq_codec::QoS;
use weirmq_codec::topic::{self, Filter, TopicError};

use crate::types::{Envelope, block_bytes};

/// Past this many pairs of levels a filter is granted, which is safe because each message is checked too.
const MOST_COMPARISONS: usize = 16_384;
/// A longer topic is split into its levels once, and not again for each rule.
const SHORT_TOPIC_BYTES: usize = 128;
/// What stands for a wildcard in an example topic.
const EXAMPLE_LEVEL: &str = "hello";
/// What is tried in place of `+` and of `#`, in case an earlier rule denies the first.
const EXAMPLE_WILDCARDS: [[&str; 2]; 3] = [[EXAMPLE_LEVEL; 2], ["test"; 2], ["test", "test/hello"]];
/// Examples are made from pairs of this many rules for publishing and for subscribing.
const MAX_EXAMPLE_RULES: usize = 16;
const EXAMPLE_FLAGS: PublishFlags = PublishFlags { qos: QoS::AtLeastOnce, retain: false };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Publish,
    Subscribe,
    All,
}

/// Why a rule's filter is not usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("this is not a topic filter: {0}")]
    Filter(#[from] TopicError),
    #[error("leave out $share/GROUP/: a rule applies to the topics, shared or not")]
    Shared,
    #[error("%c and %u must each fill a whole level, as in devices/%c/state")]
    PartialLevel,
}

/// One rule, whose filter has been checked. **It is part of a stored format,** within a [`super::Subject`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    effect: Effect,
    action: Action,
    filter: Box<str>,
    /// It applies to a publish only at a QoS whose bit is set here, and only with this RETAIN flag, if any.
    qos_bits: u8,
    retain: Option<bool>,
}

pub type RuleList = Arc<[Rule]>;

/// What a rule may ask of a publish, besides its topic.
#[derive(Clone, Copy)]
pub(crate) struct PublishFlags {
    pub qos: QoS,
    pub retain: bool,
}

impl From<&Envelope> for PublishFlags {
    #[inline]
    fn from(envelope: &Envelope) -> Self {
        Self { qos: envelope.qos, retain: envelope.retain }
    }
}

impl Rule {
    pub fn new(effect: Effect, action: Action, filter: &str) -> Result<Self, RuleError> {
        if Filter::parse(filter)?.is_shared() {
            return Err(RuleError::Shared);
        }
        if filter.split('/').any(|level| level.len() > 2 && (level.contains("%c") || level.contains("%u"))) {
            return Err(RuleError::PartialLevel);
        }
        Ok(Self { effect, action, filter: filter.into(), qos_bits: u8::MAX, retain: None })
    }

    /// Among publishes, it then applies only to those at one of these QoS levels, and with this RETAIN flag.
    pub fn for_publishes(self, levels: &[QoS], retain: Option<bool>) -> Self {
        Self { qos_bits: levels.iter().fold(0, |bits, qos| bits | 1 << *qos as u8), retain, ..self }
    }

    fn applies_to(&self, flags: PublishFlags) -> bool {
        self.qos_bits & (1 << flags.qos as u8) != 0 && self.retain.is_none_or(|retain| retain == flags.retain)
    }

    pub(super) fn memory(&self) -> usize {
        size_of::<Self>() + block_bytes(self.filter.len())
    }
}

/// All the rules of one principal: its own, and then its role's.
#[derive(Clone, Debug)]
pub struct Rules {
    /// What `%u` stands for. It is empty for an anonymous client.
    pub username: Arc<str>,
    pub own: Option<RuleList>,
    pub role: Option<RuleList>,
}

impl Rules {
    /// Whether neither list has been replaced.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let addresses =
            |rules: &Self| [&rules.own, &rules.role].map(|list| list.as_deref().map(<[_]>::as_ptr));
        addresses(self) == addresses(other) && self.username == other.username
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.own.as_deref().unwrap_or_default().iter().chain(self.role.as_deref().unwrap_or_default())
    }
}

/// Topics to try a credential on. They are the same topic if one was found that allows both.
#[derive(Debug, PartialEq)]
pub struct ExampleTopics {
    pub publish: Option<String>,
    pub subscribe: Option<String>,
}

impl ExampleTopics {
    /// With `None`, everything is allowed.
    pub fn new(rules: Option<Rules>, client_id: &str) -> Self {
        let Some(rules) = rules else {
            return Self { publish: Some(EXAMPLE_LEVEL.into()), subscribe: Some(EXAMPLE_LEVEL.into()) };
        };
        let access = Access::new(rules, client_id.into());
        let allowed = |action| {
            let rules = access.rules_for(action).filter(|rule| rule.effect == Effect::Allow);
            Vec::from_iter(rules.take(MAX_EXAMPLE_RULES).map(|rule| Vec::from_iter(access.levels(rule))))
        };
        let (to_publish, to_subscribe) = (allowed(Action::Publish), allowed(Action::Subscribe));
        let overlaps = to_publish.iter().flat_map(|a| to_subscribe.iter().filter_map(move |b| overlap(a, b)));
        let may_publish = |name: &String| access.may_publish(name.as_bytes(), EXAMPLE_FLAGS);
        let may_receive = |name: &String| access.may_receive(name.as_bytes());
        let both = overlaps
            .flat_map(|levels| example_topics(&levels))
            .find(|name| may_publish(name) && may_receive(name));
        let examples =
            |filters: &[Vec<Level>]| Vec::from_iter(filters.iter().flat_map(|levels| example_topics(levels)));
        Self {
            publish: both.clone().or_else(|| examples(&to_publish).into_iter().find(may_publish)),
            subscribe: both.or_else(|| examples(&to_subscribe).into_iter().find(may_receive)),
        }
    }
}

/// Topics that a filter matches, and that clients may publish on.
fn example_topics(filter: &[Level]) -> Vec<String> {
    EXAMPLE_WILDCARDS.into_iter().filter_map(|wildcards| example_topic(filter, wildcards)).collect()
}

fn example_topic(filter: &[Level], [one, rest]: [&str; 2]) -> Option<String> {
    let text = |level: &Level| match *level {
        Level::Literal(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
        Level::One => Some(one.into()),
        Level::Rest => Some(rest.into()),
        Level::Never => None,
    };
    let name = filter.iter().map(text).collect::<Option<Vec<_>>>()?.join("/");
    (!topic::is_reserved(name.as_bytes())).then_some(name)
}

/// A principal's rules, as they apply to one client.
pub(crate) struct Access {
    rules: Rules,
    client_id: Arc<str>,
    /// It is not empty, and holds no `+`, `#` or `/`.
    client_id_is_one_level: bool,
    username_is_one_level: bool,
    cost: usize,
}

/// One level of a filter.
#[derive(Clone, Copy, PartialEq)]
enum Level<'a> {
    Literal(&'a [u8]),
    /// `+`
    One,
    /// `#`
    Rest,
    /// It matches no topic.
    Never,
}

impl Access {
    pub fn new(rules: Rules, client_id: Arc<str>) -> Self {
        let is_one_level = |identity: &str| !identity.is_empty() && !identity.contains(['+', '#', '/']);
        let cost = rules.iter().map(|rule| 32 + 4 * rule.filter.len()).sum();
        Self {
            client_id_is_one_level: is_one_level(&client_id),
            username_is_one_level: is_one_level(&rules.username),
            rules,
            client_id,
            cost,
        }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Checking this topic or filter costs at most about as much as moving this many bytes.
    pub fn cost(&self, name: &[u8]) -> usize {
        self.cost + 4 * name.len()
    }

    #[inline(never)]
    pub fn may_publish(&self, name: &[u8], flags: PublishFlags) -> bool {
        self.decide(self.rules_for(Action::Publish).filter(|rule| rule.applies_to(flags)), name)
    }

    #[inline(never)]
    pub fn may_receive(&self, name: &[u8]) -> bool {
        self.decide(self.rules_for(Action::Subscribe), name)
    }

    /// Whether some topic that this pattern matches may be received.
    pub fn may_subscribe(&self, pattern: &str) -> bool {
        let wanted: Vec<_> = topic::levels(pattern.as_bytes()).map(Level::of).collect();
        let mut denied: Vec<Vec<Level>> = Vec::new();
        let mut comparisons = 0;
        for rule in self.rules_for(Action::Subscribe) {
            let levels: Vec<_> = self.levels(rule).collect();
            if rule.effect == Effect::Deny {
                denied.push(levels);
            } else if let Some(both) = overlap(&wanted, &levels) {
                comparisons += denied.len() * both.len();
                if comparisons > MOST_COMPARISONS || !denied.iter().any(|deny| covers(deny, &both)) {
                    return true;
                }
            }
        }
        false
    }

    fn decide<'a>(&'a self, mut rules: impl Iterator<Item = &'a Rule>, name: &[u8]) -> bool {
        let first = if name.len() <= SHORT_TOPIC_BYTES {
            rules.find(|rule| matches(self.levels(rule), topic::levels(name)))
        } else {
            let levels: Vec<_> = topic::levels(name).collect();
            rules.find(|rule| matches(self.levels(rule), levels.iter().copied()))
        };
        first.is_some_and(|rule| rule.effect == Effect::Allow)
    }

    fn rules_for(&self, action: Action) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.action == action || rule.action == Action::All)
    }

    /// A rule's levels, with `%c` and `%u` filled in.
    ///
    /// An identity that is not one ordinary level gains nothing from a rule that allows, and is
    /// denied everything from that level on by a rule that denies.
    fn levels<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = Level<'a>> {
        topic::levels(rule.filter.as_bytes()).enumerate().map(|(depth, level)| {
            let (identity, is_one_level) = match level {
                b"%c" => (self.client_id.as_bytes(), self.client_id_is_one_level),
                b"%u" => (self.rules.username.as_bytes(), self.username_is_one_level),
                _ => return Level::of(level),
            };
            let is_unusable = !is_one_level || (depth == 0 && topic::starts_with_dollar(identity));
            match (is_unusable, rule.effect) {
                (false, _) => Level::Literal(identity),
                (true, Effect::Allow) => Level::Never,
                (true, Effect::Deny) => Level::Rest,
            }
        })
    }
}

impl<'a> Level<'a> {
    fn of(level: &'a [u8]) -> Self {
        match level {
            b"+" => Self::One,
            b"#" => Self::Rest,
            _ => Self::Literal(level),
        }
    }

    /// For first levels: a wildcard does not match one that starts with `$`.
    fn excludes(self, other: Self) -> bool {
        matches!((self, other), (Self::One | Self::Rest, Self::Literal(name)) if topic::starts_with_dollar(name))
    }
}

fn matches<'a>(filter: impl Iterator<Item = Level<'a>>, mut names: impl Iterator<Item = &'a [u8]>) -> bool {
    for (depth, wanted) in filter.enumerate() {
        match (wanted, names.next()) {
            (_, Some(level)) if depth == 0 && wanted.excludes(Level::Literal(level)) => return false,
            (Level::Rest, _) => return true,
            (Level::One, Some(_)) => {}
            (Level::Literal(wanted), Some(level)) if wanted == level => {}
            _ => return false,
        }
    }
    names.next().is_none()
}

/// The filter that matches just the topics that both match, if there are any.
fn overlap<'a>(mut a: &[Level<'a>], mut b: &[Level<'a>]) -> Option<Vec<Level<'a>>> {
    if a[0].excludes(b[0]) || b[0].excludes(a[0]) || b.contains(&Level::Never) {
        return None;
    }
    let mut both = Vec::new();
    loop {
        match (a, b) {
            ([Level::Rest, ..], rest) | (rest, [Level::Rest, ..]) => return Some([&both, rest].concat()),
            ([], []) => return Some(both),
            ([Level::One, ..], [level, ..]) | ([level, ..], [Level::One, ..]) => both.push(*level),
            ([left, ..], [right, ..]) if left == right => both.push(*left),
            _ => return None,
        }
        (a, b) = (&a[1..], &b[1..]);
    }
}

/// Whether `wide` matches every topic that `narrow` does.
fn covers(wide: &[Level], narrow: &[Level]) -> bool {
    overlap(wide, narrow).is_some_and(|both| both == narrow)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::types::testing::{FILTER, NAME, config, naive_match};

    fn access(rules: &[(bool, impl AsRef<str>)], username: &str, client_id: &str) -> Access {
        let rule = |(allows, filter): &(bool, _)| {
            let effect = if *allows { Effect::Allow } else { Effect::Deny };
            Rule::new(effect, Action::All, AsRef::<str>::as_ref(filter)).unwrap()
        };
        let rules =
            Rules { username: username.into(), own: Some(rules.iter().map(rule).collect()), role: None };
        Access::new(rules, client_id.into())
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn the_first_match_decides_and_no_allowed_topic_is_out_of_reach(
            rules in prop::collection::vec((any::<bool>(), FILTER), 0..6),
            filters in prop::collection::vec(FILTER, 8),
            names in prop::collection::vec(NAME, 20),
        ) {
            let access = access(&rules, "user", "client");
            for name in &names {
                let expected = rules.iter().find(|rule| naive_match(&rule.1, name)).is_some_and(|rule| rule.0);
                assert_eq!(access.may_receive(name.as_bytes()), expected, "{name}");
                assert_eq!(access.may_subscribe(name), expected, "{name}");
                for filter in filters.iter().filter(|filter| expected && naive_match(filter, name)) {
                    assert!(access.may_subscribe(filter), "{filter} would bring {name}");
                }
            }
        }
    }

    #[test]
    fn a_filter_that_is_wholly_denied_is_refused() {
        let access = access(&[(false, "a/secret/#"), (true, "a/#"), (true, "b/+/c")], "user", "client");
        for filter in ["a/secret", "a/secret/+", "a/secret/#", "c/#", "b/+", "b/x/d", "$SYS/#"] {
            assert!(!access.may_subscribe(filter), "{filter}");
        }
    }

    #[test]
    fn an_identity_is_one_literal_level() {
        for place in ["%c", "%u"] {
            let with = |rules: &[(bool, String)], identity| access(rules, identity, identity);
            let own = [(true, format!("d/{place}/#")), (true, format!("{place}/x"))];
            let but_own = [(false, format!("d/{place}/set")), (true, "#".into())];
            assert!(
                with(&own, "me").may_publish(b"d/me/a", EXAMPLE_FLAGS)
                    && !with(&own, "me").may_publish(b"d/you/a", EXAMPLE_FLAGS)
            );
            assert!(
                with(&but_own, "me").may_publish(b"d/you/set", EXAMPLE_FLAGS)
                    && !with(&but_own, "me").may_publish(b"d/me/set", EXAMPLE_FLAGS)
            );
            for identity in ["+", "#", "you/a", "you/#"] {
                assert!(!with(&own, identity).may_subscribe("#"), "{identity}");
                assert!(!with(&own, identity).may_receive(b"d/you/a/b"), "{identity}");
                assert!(!with(&but_own, identity).may_publish(b"d/you/a/set", EXAMPLE_FLAGS), "{identity}");
                assert!(!with(&but_own, identity).may_subscribe("d/+/set"), "{identity}");
            }
            assert!(!with(&own, "$SYS").may_subscribe("$SYS/x"));
        }
        // One identity is not searched for the other's placeholder.
        assert!(!access(&[(true, "d/%c")], "admin", "%u").may_publish(b"d/admin", EXAMPLE_FLAGS));
    }
}

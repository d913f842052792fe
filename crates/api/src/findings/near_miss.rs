//! Topics that a filter would match but for case, spaces, or slashes at either end.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use weirmq_codec::topic::Filter;
use weirmq_engine::{ClientView, RecentTopic, Time};

use super::Finding;
use super::format::ago;

/// For one client. Its other subscriptions are most likely wrong in the same way.
const MAX_FINDINGS: usize = 5;
/// The topics that are tried against one client's wildcards, and against those of a whole list.
const MAX_COMPARISONS: usize = 50_000;
const MAX_COMPARISONS_PER_LIST: usize = 5_000_000;

/// A topic, and when it was last published.
type NearMiss = (Arc<[u8]>, Time);

/// The topics that a broker has lately had.
#[derive(Default)]
pub struct RecentTopics {
    /// By their normalized form.
    topics: BTreeMap<String, Vec<RecentTopic>>,
    /// By filter, as a fleet shares its wildcards. Only answers that were costly are kept.
    answers: HashMap<Box<str>, Option<NearMiss>>,
    comparisons: usize,
}

impl RecentTopics {
    pub fn new(recent: impl Iterator<Item = RecentTopic>) -> Self {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for topic in recent {
            topics.entry(normalize(&String::from_utf8_lossy(&topic.name))).or_default().push(topic);
        }
        Self { topics, ..Self::default() }
    }

    /// The same topics, with a new allowance of comparisons.
    pub fn renewed(self) -> Self {
        Self { comparisons: 0, ..self }
    }

    fn look_up(&mut self, text: &str, filter: Filter) -> Option<NearMiss> {
        if let Some(answer) = self.answers.get(text) {
            return answer.clone();
        }
        let mut comparisons = 0;
        let answer =
            self.near_miss(filter, &mut comparisons).map(|topic| (Arc::clone(&topic.name), topic.at));
        self.comparisons += comparisons;
        if comparisons > 100 {
            self.answers.insert(text.into(), answer.clone());
        }
        answer
    }

    /// The latest that this filter nearly matches, unless it is getting messages.
    fn near_miss(&self, filter: Filter, comparisons: &mut usize) -> Option<&RecentTopic> {
        let normalized = normalize(filter.pattern());
        let stem = normalized.split(['+', '#']).next().unwrap_or_default().trim_end_matches('/').to_owned();
        let is_exact = stem == normalized;
        let alike = self
            .topics
            .range(stem.clone()..)
            .take_while(|(name, _)| name.starts_with(&stem) && (!is_exact || **name == stem));
        let mut latest: Option<&RecentTopic> = None;
        for (name, topics) in alike {
            *comparisons += 1;
            for topic in topics {
                if filter.matches(&topic.name) {
                    if topic.had_recipients {
                        return None;
                    }
                } else if latest.is_none_or(|latest| latest.at < topic.at)
                    && Filter::from_pattern(&normalized).matches(name.as_bytes())
                {
                    latest = Some(topic);
                }
            }
        }
        latest
    }
}

pub(super) fn examine(client: &ClientView, recent: &mut RecentTopics, now: Time) -> Vec<Finding> {
    let mut findings = Vec::new();
    let limit = MAX_COMPARISONS_PER_LIST.min(recent.comparisons + MAX_COMPARISONS);
    for (text, _) in client.session.iter().flat_map(|session| &session.subscriptions) {
        if findings.len() == MAX_FINDINGS || recent.comparisons > limit {
            break;
        }
        let Ok(filter) = Filter::parse(text) else { continue };
        if let Some((name, at)) = recent.look_up(text, filter) {
            let name = String::from_utf8_lossy(&name);
            let message = format_args!(
                "Nothing has lately matched its subscription to {text:?}, but {name:?} was published {}. They differ only in \
                 {}, and MQTT compares topics exactly. Correct the one or the other.",
                ago(at, now),
                difference(filter, &name).unwrap_or_default()
            );
            findings.push(Finding::new("topic_near_miss", message));
        }
    }
    findings
}

/// The fewest kinds of difference that keep a filter from matching a name, if it does nearly match.
pub fn difference(filter: Filter, name: &str) -> Option<&'static str> {
    const KINDS: [(Ignored, &str); 7] = [
        ([true, false, false], "case"),
        ([false, true, false], "spaces"),
        ([false, false, true], "a slash at the start or end"),
        ([true, true, false], "case and spaces"),
        ([true, false, true], "case and a slash at the start or end"),
        ([false, true, true], "spaces and a slash at the start or end"),
        ([true, true, true], "case, spaces and a slash at the start or end"),
    ];
    let matches = |ignored| {
        Filter::from_pattern(&normalize_by(filter.pattern(), ignored))
            .matches(normalize_by(name, ignored).as_bytes())
    };
    let is_near = !filter.matches(name.as_bytes()) && matches([true; 3]);
    if !is_near {
        return None;
    }
    KINDS.into_iter().find(|(ignored, _)| matches(*ignored)).map(|(_, words)| words)
}

/// Whether to overlook case, spaces, and slashes at the ends.
type Ignored = [bool; 3];

fn normalize(text: &str) -> String {
    normalize_by(text, [true; 3])
}

fn normalize_by(text: &str, [case, spaces, slashes]: Ignored) -> String {
    let mut text = if case { text.to_lowercase() } else { text.into() };
    text.retain(|character| !(spaces && character.is_whitespace()));
    if slashes { text.trim_matches('/').into() } else { text }
}

//! Which topics cross a bridge in one direction, and what they are called on the other side.

use serde::{Deserialize, Serialize};
use weirmq_codec::QoS;
use weirmq_codec::topic::{self, Filter};

use crate::settings::{Checked, Route, Settings, check_local_filter, invalid, parse_filter};

const MAX_ROUTES: usize = 100;
const MAX_FILTER_BYTES: usize = 1024;

pub(super) struct Routes(Vec<Mapping>);

/// The routes that a bridge has had and no longer has, newest first. Messages that were queued under them still
/// cross by them, and their subscriptions are removed at the far broker. **It is a stored format.**
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FormerRoutes {
    pub(super) out: Vec<Route>,
    pub(super) r#in: Vec<Route>,
}

impl FormerRoutes {
    pub fn after_change(&self, old: &Settings, new: &Settings) -> Self {
        let left = |earlier: &[Route], old: &Option<Vec<Route>>, new: &Option<Vec<Route>>| {
            let all = old.iter().flatten().chain(earlier);
            all.filter(|route| !new.iter().flatten().any(|kept| kept == *route))
                .take(MAX_ROUTES)
                .cloned()
                .collect()
        };
        Self { out: left(&self.out, &old.out, &new.out), r#in: left(&self.r#in, &old.r#in, &new.r#in) }
    }
}

struct Mapping {
    /// With `from` before it.
    filter: String,
    qos: QoS,
    from: String,
    to: String,
}

impl Routes {
    pub fn outbound(routes: Option<&[Route]>) -> Checked<Self> {
        let routes = Self::new("out", routes, |local, remote| (local, remote))?;
        for (index, mapping) in routes.0.iter().enumerate() {
            check_local_filter(&format!("out[{index}].filter"), &mapping.filter)?;
        }
        Ok(routes)
    }

    pub fn inbound(routes: Option<&[Route]>) -> Checked<Self> {
        let routes = Self::new("in", routes, |local, remote| (remote, local))?;
        for (index, Mapping { filter, from, to, .. }) in routes.0.iter().enumerate() {
            let field = format!("in[{index}].filter");
            let parsed = parse_filter(&field, filter)?;
            if parsed.is_shared() && !from.is_empty() {
                return Err(invalid(field, "a shared subscription can have no remote_prefix"));
            }
            if topic::is_reserved(format!("{to}{}", &parsed.pattern()[from.len()..]).as_bytes()) {
                return Err(invalid(field, "these topics are reserved here; give a local_prefix"));
            }
        }
        Ok(routes)
    }

    /// `direction` turns the local and the remote prefix into those of the source and the destination.
    fn new(
        member: &str,
        routes: Option<&[Route]>,
        direction: fn(String, String) -> (String, String),
    ) -> Checked<Self> {
        let routes = routes.unwrap_or_default();
        if routes.len() > MAX_ROUTES {
            return Err(invalid(member, format_args!("give at most {MAX_ROUTES} routes")));
        }
        let mapping = |(index, route): (usize, &Route)| {
            let field = |name| format!("{member}[{index}].{name}");
            let prefix = |name, text: &Option<String>| match text.clone().unwrap_or_default() {
                text if text.is_empty() => Ok(text),
                text => topic::check_name(&text).map(|()| text).map_err(|error| invalid(field(name), error)),
            };
            let (from, to) = direction(
                prefix("local_prefix", &route.local_prefix)?,
                prefix("remote_prefix", &route.remote_prefix)?,
            );
            if route.filter.len() + from.len().max(to.len()) > MAX_FILTER_BYTES {
                return Err(invalid(field("filter"), "with a prefix, it may have 1,024 bytes"));
            }
            if route.filter.is_empty() && to.is_empty() {
                return Err(invalid(field("filter"), "it may be empty only if both prefixes are given"));
            }
            let qos =
                QoS::new(route.qos.unwrap_or(1)).ok_or_else(|| invalid(field("qos"), "give 0, 1 or 2"))?;
            Ok(Mapping { filter: format!("{from}{}", route.filter), qos, from, to })
        };
        routes.iter().enumerate().map(mapping).collect::<Checked<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What to subscribe to at the source. A route that an earlier one covers never applies, and would bring copies.
    pub fn filters(&self) -> impl Iterator<Item = (&str, QoS)> {
        let is_first = |(index, mapping): &(usize, &Mapping)| {
            self.0[..*index].iter().all(|earlier| {
                topic::overlap(&earlier.filter, &mapping.filter).as_ref() != Some(&mapping.filter)
            })
        };
        self.0.iter().enumerate().filter(is_first).map(|(_, mapping)| (&*mapping.filter, mapping.qos))
    }

    pub fn all_filters(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|mapping| &*mapping.filter)
    }

    /// The topic at the destination and the highest QoS, by the first route that matches.
    pub fn map(&self, topic: &str) -> Option<(String, QoS)> {
        let matches = |mapping: &&Mapping| {
            Filter::parse(&mapping.filter).is_ok_and(|filter| filter.matches(topic.as_bytes()))
        };
        self.0.iter().find(matches).map(|mapping| mapping.apply(topic))
    }
}

impl Mapping {
    fn apply(&self, topic: &str) -> (String, QoS) {
        let mapped = match topic.strip_prefix(&self.from) {
            Some(rest) => format!("{}{rest}", self.to),
            // `a/#` also matches `a`.
            None => self.to.strip_suffix('/').unwrap_or(topic).into(),
        };
        (mapped, self.qos)
    }
}

#[test]
fn prefixes_are_exchanged_in_each_direction() {
    let route = |filter: &str, local: &str, remote: &str| Route {
        filter: filter.into(),
        qos: None,
        local_prefix: Some(local.into()),
        remote_prefix: Some(remote.into()),
    };
    let routes = [route("#", "home/", "sites/7/"), route("", "door", "alarm"), route("raw/+", "", "")];
    let (outbound, inbound) =
        (Routes::outbound(Some(&routes)).unwrap(), Routes::inbound(Some(&routes)).unwrap());
    for (local, remote) in
        [("home/a/b", "sites/7/a/b"), ("home", "sites/7"), ("door", "alarm"), ("raw/x", "raw/x")]
    {
        assert_eq!(outbound.map(local).unwrap().0, remote);
        assert_eq!(inbound.map(remote).unwrap().0, local);
    }
    assert!(outbound.map("sites/7/a").is_none() && inbound.map("home/a").is_none());
}

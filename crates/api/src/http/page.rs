//! Paged lists. A cursor is the last item's place in the order, so it stays valid through any change.

use std::collections::BTreeMap;
use std::ops::Bound;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::problem::{ApiResult, Problem};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or `null` on the last.
    pub next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before.
    cursor: Option<String>,
    /// The most items on a page: 100 unless given, and at most 1,000.
    limit: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Search {
    /// Only those with this in their name.
    search: Option<String>,
}

impl Search {
    pub fn finds(&self, name: &str) -> bool {
        self.search.as_ref().is_none_or(|search| name.contains(&search.to_lowercase()))
    }
}

/// Keeps the first page of whatever it is offered, in the order of rank and then name.
pub struct Pager<T> {
    after: Option<(u64, String)>,
    limit: usize,
    /// One more than fits, which shows that there is another page.
    first: BTreeMap<(u64, String), T>,
}

impl Paging {
    pub fn pager<T>(&self) -> ApiResult<Pager<T>> {
        let limit = Some(self.limit.unwrap_or(DEFAULT_LIMIT)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let limit = limit
            .ok_or_else(|| Problem::invalid("limit", format_args!("give a number from 1 to {MAX_LIMIT}")))?;
        let decode = |cursor| {
            let place = BASE64_URL_SAFE_NO_PAD
                .decode(cursor)
                .ok()
                .and_then(|json| serde_json::from_slice(&json).ok());
            place.ok_or_else(|| Problem::invalid("cursor", "give the `next` of an earlier page, unchanged"))
        };
        Ok(Pager { after: self.cursor.as_ref().map(decode).transpose()?, limit, first: BTreeMap::new() })
    }

    /// A page of a map, in the order of its keys.
    pub fn of_map<V, T>(
        &self,
        map: &BTreeMap<String, V>,
        show: impl FnMut(&str, &V) -> T,
    ) -> ApiResult<Page<T>> {
        self.of_some(map, |_, _| true, show)
    }

    /// The same, of those entries that `is_shown` picks.
    pub fn of_some<V, T>(
        &self,
        map: &BTreeMap<String, V>,
        is_shown: impl Fn(&str, &V) -> bool,
        mut show: impl FnMut(&str, &V) -> T,
    ) -> ApiResult<Page<T>> {
        let mut pager = self.pager()?;
        let from = pager.after.as_ref().map_or(Bound::Unbounded, |(_, name)| Bound::Excluded(name.clone()));
        let shown = map.range((from, Bound::Unbounded)).filter(|(name, value)| is_shown(name, value));
        for (name, value) in shown.take(pager.limit + 1) {
            pager.offer(0, name, || show(name, value));
        }
        Ok(pager.finish())
    }
}

impl<T> Pager<T> {
    /// The name from which a list in the order of names carries on.
    pub fn start(&self) -> &str {
        self.after.as_ref().map_or("", |(_, name)| name)
    }

    /// How many more items it takes to know the page, and whether there is another.
    pub fn wanted(&self) -> usize {
        self.limit + 1 - self.first.len()
    }

    pub fn is_full(&self) -> bool {
        self.first.len() > self.limit
    }

    /// Ends the page with what it has. The next item offered shows that there is another.
    pub fn cut(&mut self) {
        self.limit = self.limit.min(self.first.len().max(1));
    }

    /// Keeps an item if it belongs on this page, going by what has been offered so far.
    pub fn offer(&mut self, rank: u64, name: &str, item: impl FnOnce() -> T) {
        let is_at_or_before =
            |(other_rank, other): &(u64, String)| (*other_rank, other.as_str()) >= (rank, name);
        let is_too_late =
            self.is_full() && !self.first.last_key_value().is_some_and(|(last, _)| is_at_or_before(last));
        if !self.after.as_ref().is_some_and(is_at_or_before) && !is_too_late {
            self.first.insert((rank, name.into()), item());
            if self.first.len() > self.limit + 1 {
                self.first.pop_last();
            }
        }
    }

    pub fn finish(mut self) -> Page<T> {
        let has_more = self.is_full();
        if has_more {
            self.first.pop_last();
        }
        let last = self
            .first
            .last_key_value()
            .filter(|_| has_more)
            .map(|(place, _)| serde_json::json!(place).to_string());
        Page {
            items: self.first.into_values().collect(),
            next: last.map(|json| BASE64_URL_SAFE_NO_PAD.encode(json)),
        }
    }
}

impl<T> Page<T> {
    pub fn map<U>(self, change: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(change).collect(), next: self.next }
    }
}

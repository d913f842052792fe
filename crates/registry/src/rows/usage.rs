//! The rows of what brokers have used.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weirmq_engine::BrokerId;

use super::{DELETED_BROKERS, USAGE, prefix};
use crate::timestamp::Timestamp;

/// What a broker used in one hour or month of UTC.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage)]
pub struct UsageRow {
    pub start: Timestamp,
    /// Connections accepted.
    pub connections: u64,
    pub peak_connections: u64,
    pub messages_published: u64,
    pub messages_delivered: u64,
    /// MQTT bytes received. With `bytes_out`, they count against `monthly_traffic`.
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// In bytes, sampled once a second.
    pub peak_storage: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Hour,
    #[default]
    Month,
}

/// One broker's hour or month, as it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeriodRow {
    /// What counts against the quota. A month may include what a deleted broker of the same owner had used.
    #[serde(flatten)]
    pub total: UsageRow,
    /// What is to be billed, oldest first. A row of format 1 has `None`, and is all on its broker's present terms.
    #[serde(default)]
    pub parts: Option<Vec<UsagePart>>,
    /// For a month: the quota notices that have been sent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub notices: BTreeSet<String>,
}

/// What a broker used within one hour or month, while it had one plan and owner.
#[derive(Clone, Serialize, Deserialize)]
pub struct UsagePart {
    pub terms: Terms,
    /// When these terms first applied in the period.
    pub since: Timestamp,
    pub usage: UsageRow,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub plan: String,
    pub owner: Option<Owner>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    /// It tells the account from a later one of the same name.
    pub created_at: Timestamp,
}

/// What is kept of a deleted broker, so that its usage can be found.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeletedBrokerRow {
    pub id: BrokerId,
    pub name: String,
    /// Each account that has owned it.
    pub owners: BTreeSet<String>,
    pub deleted_at: Timestamp,
}

impl UsageRow {
    pub fn empty(start: Timestamp) -> Self {
        Self {
            start,
            connections: 0,
            peak_connections: 0,
            messages_published: 0,
            messages_delivered: 0,
            bytes_in: 0,
            bytes_out: 0,
            peak_storage: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::empty(self.start)
    }

    /// The bytes that count against `monthly_traffic`.
    pub fn traffic(&self) -> u64 {
        self.bytes_in + self.bytes_out
    }

    pub(crate) fn add(&mut self, more: &Self) {
        self.connections += more.connections;
        self.messages_published += more.messages_published;
        self.messages_delivered += more.messages_delivered;
        self.bytes_in += more.bytes_in;
        self.bytes_out += more.bytes_out;
        self.peak_connections = self.peak_connections.max(more.peak_connections);
        self.peak_storage = self.peak_storage.max(more.peak_storage);
    }
}

impl PeriodRow {
    /// A row of which nothing is to be billed.
    pub(crate) fn starting_from(total: UsageRow) -> Self {
        Self { total, parts: Some(Vec::new()), notices: BTreeSet::new() }
    }

    /// Puts a row of format 1 on these terms. Any other stays as it is.
    pub(crate) fn upgraded(mut self, terms: &Terms) -> Self {
        let whole = || vec![UsagePart { terms: terms.clone(), since: self.total.start, usage: self.total }];
        self.parts = Some(self.parts.take().unwrap_or_else(whole));
        self
    }

    pub fn parts(&self) -> &[UsagePart] {
        self.parts.as_deref().unwrap_or_default()
    }

    /// The part on these terms, which is added if there is none yet.
    pub(crate) fn part_mut(&mut self, terms: &Terms, terms_since: Timestamp) -> &mut UsagePart {
        let parts = self.parts.get_or_insert_default();
        let index = parts.iter().position(|part| part.terms == *terms).unwrap_or_else(|| {
            parts.push(UsagePart {
                terms: terms.clone(),
                since: terms_since.max(self.total.start),
                usage: UsageRow::empty(self.total.start),
            });
            parts.len() - 1
        });
        &mut parts[index]
    }
}

impl DeletedBrokerRow {
    pub fn key(&self) -> String {
        prefix(DELETED_BROKERS, self.id)
    }
}

impl Period {
    pub fn start_of(self, now: Timestamp) -> Timestamp {
        if self == Self::Hour { now.start_of_hour() } else { now.start_of_month() }
    }

    pub fn prefix(self, broker: BrokerId) -> String {
        prefix(USAGE, broker) + if self == Self::Hour { "hour/" } else { "month/" }
    }

    pub fn key(self, broker: BrokerId, start: Timestamp) -> String {
        format!("{}{:012}", self.prefix(broker), start.seconds())
    }
}

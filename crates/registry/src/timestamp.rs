//! Times on the wall clock, as the API and the metadata store write them.

use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime, Time};

use crate::error::{Error, Result};

/// A hundred years.
const MAX_EXPIRY_SECONDS: u64 = 100 * 366 * 24 * 60 * 60;

/// A time in RFC 3339 form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Moment, value_type = String, format = DateTime)]
pub struct Timestamp(#[serde(with = "time::serde::rfc3339")] pub OffsetDateTime);

impl Timestamp {
    pub const EARLIEST: Self = Self(OffsetDateTime::UNIX_EPOCH);

    /// To the millisecond.
    pub fn now() -> Self {
        let now = OffsetDateTime::now_utc();
        Self(now - Duration::nanoseconds((now.nanosecond() % 1_000_000).into()))
    }

    /// What a request means by its `expires_at` and `expires_in`.
    pub fn expiry(at: Option<Self>, seconds: Option<u64>) -> Result<Option<Self>> {
        let now = Self::now().0;
        match (at, seconds) {
            (None, None) => Ok(None),
            (Some(_), Some(_)) => Err(Error::invalid("expires_in", "give either this or expires_at")),
            (None, Some(seconds @ 1..=MAX_EXPIRY_SECONDS)) => {
                Ok(Some(Self(now + Duration::seconds(seconds as i64))))
            }
            (None, Some(_)) => {
                Err(Error::invalid("expires_in", "give from 1 second to 100 years, in seconds"))
            }
            (Some(at), None) if at.0 > now && (at.0 - now).whole_seconds() as u64 <= MAX_EXPIRY_SECONDS => {
                Ok(Some(Self(at.0.to_utc().into())))
            }
            (Some(_), None) => Err(Error::invalid("expires_at", "give a time within the next 100 years")),
        }
    }

    pub fn start_of_hour(self) -> Self {
        Self(self.0.replace_time(Time::MIDNIGHT) + Duration::hours(self.0.hour().into()))
    }

    pub fn start_of_month(self) -> Self {
        Self(self.0.replace_time(Time::MIDNIGHT) - Duration::days(i64::from(self.0.day()) - 1))
    }

    pub fn earlier(self, by: std::time::Duration) -> Self {
        Self(self.0 - by)
    }

    pub fn later(self, by: std::time::Duration) -> Self {
        Self(self.0 + by)
    }

    pub fn days_earlier(self, days: i64) -> Self {
        Self(self.0 - Duration::days(days))
    }

    /// Seconds since 1970.
    pub fn seconds(self) -> u64 {
        self.0.unix_timestamp().max(0) as u64
    }
}

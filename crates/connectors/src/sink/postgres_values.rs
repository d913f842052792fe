//! A message's values, as parameters for PostgreSQL.

use std::error::Error;

use bytes::{Bytes, BytesMut};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::template::{Field, Source, Template, Value};

/// PostgreSQL counts time from then.
const YEAR_2000_MILLIS: i64 = 946_684_800_000;

/// How a column's values are sent. The binary forms spare PostgreSQL the parsing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Text,
    /// A JSON column takes the whole payload as it is, and any other text as a string.
    JsonString,
    Bytes,
    Payload,
    Id,
    Time,
}

/// A value for each column, in its [`Encoding`].
pub(super) type Row = Vec<Option<Encoded>>;

#[derive(Debug)]
pub(super) struct Encoded(pub Bytes);

impl Encoding {
    pub fn of(template: &Template, column: &Type) -> Self {
        let is_payload = template.is_only(&Field::Payload);
        match *column {
            Type::BYTEA if is_payload => Self::Payload,
            Type::BYTEA => Self::Bytes,
            Type::JSON | Type::JSONB if !is_payload => Self::JsonString,
            Type::UUID if template.is_only(&Field::Id) => Self::Id,
            Type::TIMESTAMPTZ if template.is_only(&Field::Time) => Self::Time,
            _ => Self::Text,
        }
    }

    pub fn type_name(self) -> &'static str {
        match self {
            Self::Text | Self::JsonString => "text",
            Self::Bytes | Self::Payload => "bytea",
            Self::Id => "uuid",
            Self::Time => "timestamptz",
        }
    }

    pub fn encode(self, template: &Template, source: &Source) -> Result<Option<Bytes>, String> {
        let message = source.message;
        Ok(match self {
            Self::Payload => source.spend(message.payload.len()).map(|()| Some(message.payload.clone()))?,
            Self::Id => Some(Bytes::copy_from_slice(message.uuid().as_bytes())),
            Self::Time => {
                let micros = ((message.unix_nanos / 1_000_000) as i64 - YEAR_2000_MILLIS) * 1000;
                Some(Bytes::copy_from_slice(&micros.to_be_bytes()))
            }
            Self::Text | Self::JsonString | Self::Bytes => match template.fill(source)? {
                Value::Text(text) if self == Self::JsonString => {
                    Some(serde_json::Value::from(text).to_string().into())
                }
                value => value.into_text().map(|text| text.into_owned().into()),
            },
        })
    }
}

impl ToSql for Encoded {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Send + Sync>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

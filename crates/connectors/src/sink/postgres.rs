//! Inserting messages into a table. A batch is one statement, with an array for each column as its parameters.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Statement};
use weirmq_outbound::{Dialler, Reach};

use super::postgres_url::{Driver, PostgresServer, describe};
use super::postgres_values::{Encoded, Encoding, Row};
use super::{SendError, Sink, batch_size, deliver};
use crate::local::Local;
use crate::message::Message;
use crate::settings::{Checked, Settings, invalid};
use crate::status::Failure;
use crate::template::{Field, Source, Template};

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(60);
const TOO_SLOW: &str = "PostgreSQL has not answered within 60 s";
/// PostgreSQL would cut a longer name short.
const MAX_NAME_BYTES: usize = 63;

/// The name, definition and template of each column of the table that is created.
const DEFAULT_COLUMNS: [(&str, &str, &str); 8] = [
    ("id", "uuid PRIMARY KEY", "${id}"),
    ("time", "timestamptz NOT NULL", "${time}"),
    ("topic", "text NOT NULL", "${topic}"),
    ("client_id", "text NOT NULL", "${client_id}"),
    ("qos", "smallint NOT NULL", "${qos}"),
    ("retain", "boolean NOT NULL", "${retain}"),
    ("payload", "text", "${payload?}"),
    ("payload_base64", "text", "${payload_base64?}"),
];

/// The columns of each unique index that `ON CONFLICT` can name.
const UNIQUE_KEYS: &str = "
    SELECT array_agg(a.attname::text) FROM pg_catalog.pg_index i
    JOIN pg_catalog.pg_attribute a
        ON a.attrelid = i.indrelid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
    WHERE i.indrelid = $1::text::regclass AND i.indisunique AND i.indimmediate AND i.indisvalid
        AND i.indpred IS NULL AND i.indexprs IS NULL
    GROUP BY i.indexrelid ORDER BY count(*)";

pub(crate) struct PostgresTarget {
    server: PostgresServer,
    /// Quoted.
    table: String,
    columns: Vec<(String, Template)>,
    creates_table: bool,
    batch_size: u16,
}

struct PostgresSink<'a> {
    columns: &'a [(String, Template)],
    encodings: Vec<Encoding>,
    client: Client,
    insert: Statement,
    /// The same, but it passes over repeats. `None` unless the message's id is in a unique key.
    insert_new: Option<Statement>,
}

impl PostgresTarget {
    pub fn new(settings: &Settings, reach: Reach) -> Checked<Self> {
        let table = Vec::from_iter(settings.table.as_deref().unwrap_or("mqtt_messages").splitn(2, '.'));
        let defaults = DEFAULT_COLUMNS.map(|(name, _, template)| (name.into(), template.into())).into();
        let columns: &BTreeMap<_, _> = settings.columns.as_ref().unwrap_or(&defaults);
        if columns.is_empty() {
            return Err(invalid("columns", "give at least one, or leave this out for the default table"));
        }
        let names =
            table.iter().map(|name| ("table", *name)).chain(columns.keys().map(|name| ("columns", &**name)));
        for (field, name) in names {
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
                return Err(invalid(field, "a name has 1 to 63 bytes, and no control character"));
            }
        }
        Ok(Self {
            server: PostgresServer::new(settings, reach)?,
            table: Vec::from_iter(table.into_iter().map(quote)).join("."),
            columns: Template::parse_all("columns", columns)?,
            creates_table: settings.columns.is_none(),
            batch_size: batch_size(settings, 5000)?,
        })
    }

    pub async fn run(&self, dialler: &Dialler, local: &Local) -> Result<Infallible, Failure> {
        let (sink, driver) = self.open(dialler).await?;
        tokio::select! {
            biased;
            failure = deliver(&sink, self.batch_size, local) => {
                // Only after a timeout is there a statement to cancel, and then the server may be gone.
                let _ = self.server.cancel(dialler, sink.client.cancel_token()).await;
                failure
            }
            why = driver => Err(why?.into()),
        }
    }

    pub async fn test(&self, dialler: &Dialler) -> Result<String, Failure> {
        let (sink, _driver) = self.open(dialler).await?;
        let repeats = match sink.insert_new {
            Some(_) => "A repeat makes no second row.",
            None => "A repeat would make a second row: give the table a unique key on a column with ${id}.",
        };
        Ok(format!("It may insert into {}. {repeats}", self.table))
    }

    /// Each column with its value.
    pub fn preview(&self, message: &Message) -> Result<String, String> {
        let source = Source::new(message);
        let line = |(name, template): &(String, Template)| {
            let value = template.fill(&source)?.into_text();
            Ok(format!("{name} = {}", value.as_deref().unwrap_or("NULL")))
        };
        Ok(self.columns.iter().map(line).collect::<Result<Vec<_>, String>>()?.join("\n"))
    }

    async fn open(&self, dialler: &Dialler) -> Result<(PostgresSink<'_>, Driver), Failure> {
        let (client, driver) = self.server.connect(dialler).await?;
        let sink = timeout(STATEMENT_TIMEOUT, self.prepare(client)).await.map_err(|_| TOO_SLOW)?;
        Ok((sink.map_err(|error| describe(&error))?, driver))
    }

    async fn prepare(&self, client: Client) -> Result<PostgresSink<'_>, tokio_postgres::Error> {
        let insert_into = format!(
            "INSERT INTO {} ({})",
            self.table,
            list(self.columns.iter().map(|(name, _)| quote(name)))
        );
        let numbers = 1..=self.columns.len();
        // It is never run. PostgreSQL only says what types its parameters would have.
        let one_row =
            format!("{insert_into} VALUES ({})", list(numbers.clone().map(|number| format!("${number}"))));
        let one_row = match client.prepare(&one_row).await {
            Err(error) if self.creates_table && error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
                let columns = list(
                    DEFAULT_COLUMNS
                        .iter()
                        .map(|(name, definition, _)| format!("{} {definition}", quote(name))),
                );
                let created = client
                    .batch_execute(&format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.table))
                    .await;
                // That fails if another connection creates it at the same time.
                client.prepare(&one_row).await.map_err(|error| created.err().unwrap_or(error))?
            }
            prepared => prepared?,
        };
        let types = one_row.params();
        let encodings = Vec::from_iter(
            self.columns.iter().zip(types).map(|((_, template), kind)| Encoding::of(template, kind)),
        );
        // A cast to a type without its length cuts no value short. The column then refuses one that is too long.
        // Arrays that are unnested in the select list are read in step, and are not first copied to temporary tables.
        let value = |(number, kind): (usize, &Type)| {
            let element = encodings[number - 1].type_name();
            format!("unnest(${number}::{element}[])::{}.{}", quote(kind.schema()), quote(kind.name()))
        };
        let insert = format!("{insert_into} SELECT {}", list(numbers.zip(types).map(value)));
        let insert_new = match self.key_with_id(&client).await? {
            Some(key) => Some(client.prepare(&format!("{insert} ON CONFLICT ({key}) DO NOTHING")).await?),
            None => None,
        };
        let insert = client.prepare(&insert).await?;
        let sink = PostgresSink { columns: &self.columns, encodings, client, insert, insert_new };
        // With no rows, this only checks the privileges.
        sink.execute(sink.insert_new.as_ref().unwrap_or(&sink.insert), &[]).await?;
        Ok(sink)
    }

    /// A conflict in any other key is not a repeat, and must not be passed over in silence.
    async fn key_with_id(&self, client: &Client) -> Result<Option<String>, tokio_postgres::Error> {
        let has_id = |name: &String| {
            self.columns.iter().any(|(own, template)| own == name && template.is_only(&Field::Id))
        };
        for row in client.query(UNIQUE_KEYS, &[&self.table]).await? {
            let key: Vec<String> = row.try_get(0)?;
            if key.iter().any(has_id) {
                return Ok(Some(list(key.iter().map(|name| quote(name)))));
            }
        }
        Ok(None)
    }
}

impl PostgresSink<'_> {
    async fn execute(
        &self,
        statement: &Statement,
        batch: &[(Message, Row)],
    ) -> Result<(), tokio_postgres::Error> {
        let array = |index: usize| Vec::from_iter(batch.iter().map(|(_, row)| row[index].as_ref()));
        let arrays = Vec::from_iter((0..self.columns.len()).map(array));
        let parameters = Vec::from_iter(arrays.iter().map(|array| array as &(dyn ToSql + Sync)));
        self.client.execute(statement, &parameters).await.map(drop)
    }
}

impl Sink for PostgresSink<'_> {
    type Item = Row;

    fn prepare(&self, message: &Message) -> Result<Row, String> {
        let source = Source::new(message);
        let value = |((_, template), encoding): (&(String, Template), &Encoding)| {
            Ok(encoding.encode(template, &source)?.map(Encoded))
        };
        self.columns.iter().zip(&self.encodings).map(value).collect()
    }

    /// Looking for conflicts first would slow every batch, and repeats are rare.
    async fn send(&self, batch: &[(Message, Row)]) -> Result<(), SendError> {
        let inserting = async {
            match (self.execute(&self.insert, batch).await, &self.insert_new) {
                (Err(error), Some(insert_new)) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {
                    self.execute(insert_new, batch).await
                }
                (outcome, _) => outcome,
            }
        };
        let outcome =
            timeout(STATEMENT_TIMEOUT, inserting).await.map_err(|_| SendError::Failed(TOO_SLOW.into()))?;
        outcome.map_err(|error| match error.code().and_then(|code| code.code().get(..2)) {
            // A bad value, a broken constraint, a view's check, a value that is too large, or a trigger's exception.
            Some("22" | "23" | "44" | "54" | "P0") => SendError::Refused(describe(&error)),
            _ => SendError::Failed(describe(&error).into()),
        })
    }
}

fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

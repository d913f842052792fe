//! Connectors: they take a broker's messages to another broker, a database or a web service, and back from a broker.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! A connector is a persistent session, which the engine keeps, and a task here that takes messages from it. The task
//! is attached to the session only while the far side can be reached, and acknowledges a message only once the far side
//! has. So all that waits is in the log, and a task can be stopped at any time.
//!
//! Each module imports only those above it in this table. A test checks that.
//!
//! | Module | Contents |
//! |---|---|
//! | `settings` | What users write |
//! | `message` | A message with its id, time and publisher |
//! | `template` | Values that are taken from a message |
//! | `status` | A running connector's state and counts, its failures, and the pauses after them |
//! | `packets` | Splitting a stream into MQTT packets |
//! | `local` | The connector's side of its own broker: its session, publishing, and dead letters |
//! | `sink` | Batches for PostgreSQL and HTTP |
//! | `bridge` | Both directions of a connection to another broker |
//! | `connector` | Settings that have been checked, and the task that runs them |
//! | `supervisor` | Starting and stopping the tasks of one node |

mod bridge;
mod connector;
mod local;
mod message;
mod packets;
mod settings;
mod sink;
mod status;
mod supervisor;
mod template;

pub use self::bridge::FormerRoutes;
pub use self::connector::Connector;
pub use self::message::{Message, Record};
pub use self::settings::{ConnectorType, InvalidSetting, Settings};
pub use self::status::{Counts, Incident, State, Status};
pub use self::supervisor::Supervisor;

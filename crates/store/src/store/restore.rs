//! The last step of recovery: giving each broker what the index has of it.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use weirmq_engine::journal::{MessageId, RecoveredQueue, StateRecord};
use weirmq_engine::{Broker, QueueId, Recovery, Shard, Time};

use super::Store;
use crate::error::Error;
use crate::index::{ChunkAction, ChunkSummary, Index, Namespace, NamespaceId};
use crate::log::LogReader;

impl Store {
    /// Makes a broker's shards from what the log has of it. `queues` are those that [`super::Recovered`]
    /// lists for it.
    pub fn restore(
        &mut self,
        broker: &Arc<Broker>,
        queues: &[QueueId],
        now: Time,
    ) -> Result<Vec<Shard>, Error> {
        let (index, reader) = self.indexer.index_and_reader();
        let mut recovery = Recovery::new(broker, now);
        for &id in queues {
            recovery.add_queue(read_queue(index, reader, id)?)?;
            index.unload_unchanged();
        }
        // The broker's own state records: its wills and retained messages.
        if let Some(namespace) = index.namespace(NamespaceId::new(broker.id(), QueueId::NONE)) {
            read_state_records(namespace, reader, |key, value| Ok(recovery.add_state_record(key, value)?))?;
        }
        Ok(recovery.finish())
    }
}

/// Reads a queue's state records, lists its copies in flight, and counts those that wait. No message is read.
fn read_queue(index: &mut Index, reader: &mut LogReader, id: QueueId) -> Result<RecoveredQueue, Error> {
    let namespace = index.namespace(NamespaceId::of_queue(id)).expect("the queue has been recovered");
    let mut queue = RecoveredQueue {
        id,
        records: Vec::new(),
        in_flight: Vec::new(),
        waiting: 0,
        bytes: namespace.copies.bytes(),
        next_expiry: Time::NEVER,
    };
    read_state_records(namespace, reader, |key, value| {
        queue.records.push(StateRecord { key: key.into(), value: value.into() });
        Ok(())
    })?;
    for summary in namespace.copies.summaries() {
        queue.waiting += u64::from(summary.len - summary.in_flight);
        queue.next_expiry = queue.next_expiry.min(summary.next_expiry);
    }
    let choose =
        |summary: &ChunkSummary| if summary.in_flight > 0 { ChunkAction::Load } else { ChunkAction::Skip };
    index.visit(id, MessageId::NONE, choose, |copy_ref| {
        if let Some(flight) = copy_ref.copy.flight {
            queue.in_flight.push((copy_ref.id, flight));
            queue.bytes -= copy_ref.charge();
        }
        Continue(())
    })?;
    Ok(queue)
}

/// Calls `each` with every key and value, in the order of the log, which makes the reads close to sequential.
fn read_state_records(
    namespace: &Namespace,
    reader: &mut LogReader,
    mut each: impl FnMut(&[u8], &[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut state_records: Vec<_> = namespace.state_records().collect();
    state_records.sort_unstable_by_key(|&(key, pointer)| (pointer.at, key));
    let pointers: Vec<_> = state_records.iter().map(|&(_, pointer)| pointer).collect();
    let mut keys = state_records.iter().map(|&(key, _)| key);
    reader.read_values(&pointers, |value| each(keys.next().expect("each pointer has its key"), value))
}

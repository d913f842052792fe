//! Starting and ending a partition's brokers on this node.
//!
//! Every node has every broker, for its policy and credentials. One that runs on another node is empty here,
//! and is on a partition without a lease. To move it, an empty *successor* takes its place.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirmq_engine::{Broker, BrokerId, BrokerState, Partition, Plan, Policy, Shard, Time};
use weirmq_net::WorkerPool;
use weirmq_store::{Recovered, Store};

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::metadata::partition_of;
use crate::meter::Meter;

impl RegistryWriter<'_> {
    /// Runs the brokers of the partition `index` here, with what its log holds. The registry must have been
    /// refreshed since that was read.
    pub fn start_partition(
        &mut self,
        index: usize,
        partition: &Arc<Partition>,
        store: &mut Store,
        recovered: &Recovered,
        workers: &WorkerPool,
        now: Time,
    ) -> Result<()> {
        // Such a broker would pass for a deleted one, and be cleared away.
        if recovered.brokers.keys().any(|id| id.0 > self.server().last_broker_id) {
            return Err(Error::Unavailable(
                "its log holds a broker that the metadata store does not know".into(),
            ));
        }
        let successors = self.make_successors(index, partition)?;
        let by_id = successors.iter().map(|meter| (meter.broker().id(), meter.broker())).collect();
        // The workers must have the shards before a client or a request can reach their brokers.
        workers.resume(restore(&by_id, partition, store, recovered, now)?);
        self.switch_to(index, partition, successors);
        Ok(())
    }

    /// Leaves the brokers of the partition `index` empty on `idle`. No worker may have them any more.
    pub fn stop_partition(&mut self, index: usize, idle: &Arc<Partition>) -> Result<()> {
        let successors = self.make_successors(index, idle)?;
        self.switch_to(index, idle, successors);
        Ok(())
    }

    /// The shards of the brokers in a single server's log, by broker.
    pub(crate) fn restore_all(
        &self,
        store: &mut Store,
        recovered: &Recovered,
        now: Time,
    ) -> Result<Vec<Vec<Shard>>> {
        let by_id = self.brokers().all().values().map(|entry| (entry.id(), entry.broker())).collect();
        restore(&by_id, &self.own.partitions[0], store, recovered, now)
    }

    /// Each is given in its meter.
    fn make_successors(&self, index: usize, partition: &Arc<Partition>) -> Result<Vec<Meter>> {
        let count = self.own.partitions.len();
        let entries = self.brokers().all().values().filter(|entry| partition_of(entry.id(), count) == index);
        entries
            .map(|entry| {
                let successor = entry.broker().successor(partition);
                Meter::open(self.metadata, &successor, self.terms_of(entry.row()), entry.row().created_at)
            })
            .collect()
    }

    fn switch_to(&mut self, index: usize, partition: &Arc<Partition>, successors: Vec<Meter>) {
        self.apply(|state| {
            for meter in &successors {
                state.replace_broker(meter.broker());
            }
        });
        self.own.partitions[index] = Arc::clone(partition);
        for meter in successors {
            self.own.meters.insert(meter);
        }
    }
}

/// The shards of the brokers in a partition's log, by broker.
fn restore(
    brokers: &BTreeMap<BrokerId, &Arc<Broker>>,
    partition: &Arc<Partition>,
    store: &mut Store,
    recovered: &Recovered,
    now: Time,
) -> Result<Vec<Vec<Shard>>> {
    let mut shards = Vec::new();
    for (&id, queues) in &recovered.brokers {
        let broker = match brokers.get(&id) {
            Some(&broker) => Arc::clone(broker),
            // What a crash has left of a deleted broker is cleared away as it would have been then.
            None => {
                let mut policy = Policy::new(Plan::UNLIMITED);
                policy.state = BrokerState::Deleted;
                Broker::new(partition, id, "deleted", policy)
            }
        };
        shards.push(store.restore(&broker, queues, now)?);
    }
    Ok(shards)
}

//! Starting and ending a partition's brokers on this node.
//!
//! Every node has every broker, for its policy and credentials. One that runs elsewhere is empty, and
//! on a host without a lease.

use std::sync::Arc;

use weirmq_engine::{Partition, Time};
use weirmq_net::WorkerPool;
use weirmq_store::{Recovered, Store};

use super::usage::Meter;
use super::{Books, Login, Registry};
use crate::cluster::partition_of;
use crate::error::{Error, Result};
use crate::timestamp::Timestamp;

impl Registry {
    /// Runs a partition's brokers on `host`, with what its log holds. The directory must have been
    /// refreshed since that was read.
    pub fn take_over(
        &self,
        partition: usize,
        host: &Arc<Partition>,
        store: &mut Store,
        recovered: &Recovered,
        remote: &WorkerPool,
        now: Time,
    ) -> Result<()> {
        let mut books = self.lock();
        // It would pass for a deleted one, and be cleared away.
        if recovered.brokers.keys().any(|id| id.0 > books.server.last_broker_id) {
            return Err(Error::Unavailable("its log holds a broker that the directory does not know".into()));
        }
        books.rehost(partition, host)?;
        remote.resume(books.restore(host, store, recovered, now)?);
        books.announce(partition);
        Ok(())
    }

    /// Leaves them empty on `idle`, once no worker has them.
    pub fn give_up(&self, partition: usize, idle: &Arc<Partition>) -> Result<()> {
        let mut books = self.lock();
        books.rehost(partition, idle).map(|()| books.announce(partition))
    }

    /// The connections of this node's brokers, by partition.
    pub fn connections(&self, partitions: usize) -> Vec<u64> {
        let mut counts = vec![0; partitions];
        for (&id, broker) in &self.logins.read().brokers_by_id {
            counts[partition_of(id, partitions)] += broker.connections();
        }
        counts
    }
}

impl Books {
    fn rehost(&mut self, partition: usize, host: &Arc<Partition>) -> Result<()> {
        self.hosts[partition] = Arc::clone(host);
        let count = self.hosts.len();
        for hosted in
            self.brokers.values_mut().filter(|hosted| partition_of(hosted.row.id, count) == partition)
        {
            self.retired.0 = [self.retired.0, hosted.broker.totals()].into_iter().sum();
            self.retired.1.add(&hosted.broker.disconnect_counts());
            hosted.broker = hosted.broker.successor(host);
            hosted.meter = Meter::open(&self.directory, &hosted.broker, Timestamp::now())?;
        }
        Ok(())
    }

    /// Sends new clients to the brokers that [`Self::rehost`] has made.
    fn announce(&mut self, partition: usize) {
        let count = self.hosts.len();
        for hosted in
            self.brokers.values_mut().filter(|hosted| partition_of(hosted.row.id, count) == partition)
        {
            self.logins.write().add_broker(&hosted.row.name, &hosted.broker);
            for login in hosted.credentials.values_mut() {
                let (row, known) = (login.row.clone(), login.known.clone());
                *login = Arc::new(Login { row, broker: Arc::clone(&hosted.broker), known });
                self.logins.write().add(login);
            }
        }
        self.route_anonymous();
    }
}

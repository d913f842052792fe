//! The server's process: its store, and the ways in which it stops and starts.

use std::sync::Arc;

use fastrand::Rng;
use weirmq_engine::{Broker, DisconnectReason, Partition, Policy, Shard, Time};
use weirmq_store::{Error, Options, Stamp, Store, StorePart};

use super::Server;
use super::network::State;

/// The store sizes its segments by its limit at the start. This one gives the smallest.
const LIMIT_FOR_SMALL_SEGMENTS: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// As on SIGTERM.
    Shutdown,
    /// As on SIGKILL.
    Kill,
    PowerCut,
}

impl Stop {
    pub const ALL: [Self; 3] = [Self::Shutdown, Self::Kill, Self::PowerCut];
}

impl Server {
    pub fn start(&mut self, workers: usize) -> Result<(), Error> {
        let woken = Arc::clone(&self.woken);
        let partition = Partition::new(workers, move |worker, broker| {
            woken.lock().expect("no holder panics").insert((worker, broker));
        });
        partition.memory.set_retained_cache(self.retained_cache);
        let max_disk = self.options.max_disk.or(Some(LIMIT_FOR_SMALL_SEGMENTS));
        let (mut store, mut recovered) =
            Store::open(self.disk.mount(), Options { max_disk, ..self.options }, &partition, self.wall)?;
        store.set_max_disk(self.options.max_disk);
        self.now = recovered.now;
        for tenant in &mut self.tenants {
            tenant.broker =
                Broker::new(&partition, tenant.broker.id(), tenant.broker.name(), tenant.policy.clone());
            let queues = recovered.brokers.remove(&tenant.broker.id()).unwrap_or_default();
            tenant.shards = store.restore(&tenant.broker, &queues, self.now)?;
        }
        self.partition = partition;
        self.store = Some(store);
        self.failure = None;
        self.step_store();
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn stop(&mut self, how: Stop, random: &mut Rng) {
        if how == Stop::Shutdown {
            for index in 0..self.network.socket_count() {
                let socket = self.network.socket(index);
                if let State::Attached { worker, connection, .. } = socket.state {
                    let tenant = socket.tenant;
                    self.tenants[tenant].shards[worker].disconnect(
                        connection,
                        DisconnectReason::ShuttingDown,
                        self.now,
                    );
                    self.finish_call(tenant, worker);
                } else {
                    socket.state = State::Closed;
                }
            }
            self.run_until_idle();
            if let Some(store) = self.store.take() {
                self.failure = store.close(self.stamp()).err();
            }
        }
        if how == Stop::PowerCut {
            self.disk.cut_power(random)
        } else {
            self.disk.kill()
        }
        self.network.close_all();
        self.store = None;
        self.partition = Partition::new(1, |_, _| {});
        for tenant in &mut self.tenants {
            tenant.shards = Vec::new();
            tenant.broker = tenant.broker.successor(&self.partition);
        }
    }

    pub fn change_policy(&mut self, tenant: usize, change: impl FnOnce(&mut Policy)) {
        let tenant = &mut self.tenants[tenant];
        change(&mut tenant.policy);
        tenant.broker.change_policy(|policy| *policy = tenant.policy.clone());
        self.run_until_idle();
    }

    /// Runs a task on each shard of a broker, and returns the results.
    pub fn on_each_shard<T>(&mut self, tenant: usize, mut task: impl FnMut(&mut Shard, Time) -> T) -> Vec<T> {
        let answers = self.tenants[tenant].shards.iter_mut().map(|shard| task(shard, self.now)).collect();
        self.run_until_idle();
        answers
    }

    /// Gives each part of the store one step, and returns whether any has more to do at once.
    pub fn step_store(&mut self) -> bool {
        let mut has_more = false;
        for part in StorePart::ALL {
            has_more |= self.step_store_part(part);
        }
        has_more
    }

    pub fn step_store_part(&mut self, part: StorePart) -> bool {
        let stamp = self.stamp();
        if self.is_store_frozen {
            return false;
        }
        let Some(store) = &mut self.store else { return false };
        match store.step(part, stamp) {
            Ok(has_more) => has_more,
            Err(error) => {
                self.store = None;
                self.failure = Some(error);
                false
            }
        }
    }

    pub fn store(&self) -> &Store {
        self.store.as_ref().expect("the store is running")
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { time: self.now, wall: self.wall }
    }
}

//! The server's process: its store, and the ways in which it stops and starts.

use std::sync::Arc;

use fastrand::Rng;
use weirmq_engine::{Broker, DisconnectReason, Partition, Policy, Shard, Time};
use weirmq_store::{Error, Options, Stamp, Store, StorePart};

use super::{State, World};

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

impl World {
    pub fn start(&mut self, workers: usize) -> Result<(), Error> {
        let woken = Arc::clone(&self.woken);
        let host = Partition::new(workers, move |worker, broker| {
            woken.lock().expect("no holder panics").insert((worker, broker));
        });
        let max_disk = self.options.max_disk.or(Some(LIMIT_FOR_SMALL_SEGMENTS));
        let (mut store, mut recovered) =
            Store::open(self.disk.mount(), Options { max_disk, ..self.options }, &host, self.wall)?;
        store.set_max_disk(self.options.max_disk);
        self.now = recovered.now;
        for tenant in &mut self.tenants {
            tenant.broker = Broker::new(&host, tenant.broker.id(), tenant.policy.clone());
            let queues = recovered.brokers.remove(&tenant.broker.id()).unwrap_or_default();
            tenant.shards = store.restore(&tenant.broker, &queues, self.now)?;
        }
        self.host = host;
        (self.store, self.failure) = (Some(store), None);
        self.step_store();
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn stop(&mut self, how: Stop, random: &mut Rng) {
        if how == Stop::Shutdown {
            for socket in 0..self.sockets.len() {
                if let State::Attached { worker, link, .. } = self.sockets[socket].state {
                    let tenant = self.sockets[socket].tenant;
                    self.tenants[tenant].shards[worker].disconnect(
                        link,
                        DisconnectReason::ShuttingDown,
                        self.now,
                    );
                    self.finish_call(tenant, worker);
                } else {
                    self.sockets[socket].state = State::Closed;
                }
            }
            self.settle();
            if let Some(store) = self.store.take() {
                self.failure = store.close(self.stamp()).err();
            }
        }
        if how == Stop::PowerCut {
            self.disk.cut_power(random)
        } else {
            self.disk.kill()
        }
        self.sockets.iter_mut().for_each(|socket| socket.state = State::Closed);
        self.store = None;
        self.host = Partition::new(1, |_, _| {});
        for tenant in &mut self.tenants {
            tenant.shards = Vec::new();
            tenant.broker = tenant.broker.successor(&self.host);
        }
    }

    pub fn change_policy(&mut self, tenant: usize, change: impl FnOnce(&mut Policy)) {
        let tenant = &mut self.tenants[tenant];
        change(&mut tenant.policy);
        tenant.broker.change_policy(|policy| *policy = tenant.policy.clone());
        self.settle();
    }

    /// Does what an operator asks on each shard of a broker, and gives what each has answered.
    pub fn operate<T>(&mut self, tenant: usize, mut order: impl FnMut(&mut Shard, Time) -> T) -> Vec<T> {
        let answers = self.tenants[tenant].shards.iter_mut().map(|shard| order(shard, self.now)).collect();
        self.settle();
        answers
    }

    /// Gives each part of the store one step, and says whether any has more to do at once.
    pub fn step_store(&mut self) -> bool {
        StorePart::ALL.into_iter().filter(|&part| self.step_store_part(part)).count() > 0
    }

    pub fn step_store_part(&mut self, part: StorePart) -> bool {
        let stamp = self.stamp();
        let Some(store) = self.store.as_mut().filter(|_| !self.is_store_frozen) else { return false };
        store.step(part, stamp).unwrap_or_else(|error| {
            (self.store, self.failure) = (None, Some(error));
            false
        })
    }

    pub fn store(&self) -> &Store {
        self.store.as_ref().expect("the store is running")
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { time: self.now, wall: self.wall }
    }
}

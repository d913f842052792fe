//! Threads for the checks that are too slow for a worker. Brokers take turns, and so do the addresses within a broker.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use weirmq_engine::{BrokerId, address_key};

use super::round_robin::RoundRobin;

/// How many checks of one broker may wait, and for how long. The queue is long enough for a fleet that shares a
/// password, all of which is let in once the first has been checked.
const MAX_QUEUE_LENGTH: usize = 16_384;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(5);
/// Each takes a core that the workers could use, and 19 MiB if it hashes passwords.
const MAX_THREADS: usize = 4;

/// Whether a check may do its slow work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Granted,
    /// It has waited too long, or its queue is full. It may be called on any thread, and must not take time.
    Missed,
}

type Check = Box<dyn FnOnce(Turn) + Send>;

#[derive(Default)]
struct BrokerQueue {
    by_address: RoundRobin<IpAddr, VecDeque<(Instant, Check)>>,
    len: usize,
}

#[derive(Default)]
struct Queue(RoundRobin<BrokerId, BrokerQueue>);

impl Queue {
    /// Gives the check back if there is no room.
    fn push(&mut self, broker: BrokerId, address: IpAddr, check: Check) -> Result<(), Check> {
        let own = self.0.queue(broker);
        if own.len == MAX_QUEUE_LENGTH {
            return Err(check);
        }
        own.len += 1;
        own.by_address.queue(address_key(address)).push_back((Instant::now(), check));
        Ok(())
    }

    /// With the time at which it was queued.
    fn pop(&mut self) -> Option<(Instant, Check)> {
        self.0.pop(|own| {
            let check = own.by_address.pop(|checks| Some((checks.pop_front()?, checks.is_empty())))?;
            own.len -= 1;
            debug_assert_eq!(own.len == 0, own.by_address.is_empty());
            Some((check, own.by_address.is_empty()))
        })
    }
}

#[derive(Default)]
pub(super) struct CheckThreads {
    queue: Mutex<Queue>,
    arrived: Condvar,
}

impl CheckThreads {
    /// They last as long as the process.
    pub fn start(name: &str) -> io::Result<Arc<Self>> {
        let threads = Arc::<Self>::default();
        let count =
            thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MAX_THREADS));
        for _ in 0..count {
            let own = Arc::clone(&threads);
            thread::Builder::new().name(name.into()).spawn(move || own.run())?;
        }
        Ok(threads)
    }

    /// `check` is called once in any case.
    pub fn add(&self, broker: BrokerId, address: IpAddr, check: impl FnOnce(Turn) + Send + 'static) {
        let queued = self.queue.lock().push(broker, address, Box::new(check));
        match queued {
            Ok(()) => {
                self.arrived.notify_one();
            }
            Err(check) => check(Turn::Missed),
        }
    }

    fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.arrived.wait_while(&mut queue, |queue| queue.0.is_empty());
            let (queued_at, check) = queue.pop().expect("it is not empty");
            drop(queue);
            check(if queued_at.elapsed() > MAX_QUEUE_TIME { Turn::Missed } else { Turn::Granted });
        }
    }
}

#[test]
fn a_flood_of_logins_delays_another_broker_or_address_by_one_check() {
    let (sender, hosts) = std::sync::mpsc::channel();
    let mut queue = Queue::default();
    let mut add = |broker, host: u8| {
        let sender = sender.clone();
        let check = move |_| sender.send(host).unwrap();
        queue.push(BrokerId(broker), [10, 0, 0, host].into(), Box::new(check)).is_ok()
    };
    assert_eq!((0..MAX_QUEUE_LENGTH + 5).filter(|_| add(1, 1)).count(), MAX_QUEUE_LENGTH);
    assert!(add(2, 2) && add(2, 2) && add(2, 3));
    std::iter::from_fn(|| queue.pop()).for_each(|(_, check)| check(Turn::Granted));
    let hosts = Vec::from_iter(hosts.try_iter());
    assert_eq!((&hosts[..8], hosts.len()), (&[1, 2, 1, 3, 1, 2, 1, 1][..], MAX_QUEUE_LENGTH + 3));
}

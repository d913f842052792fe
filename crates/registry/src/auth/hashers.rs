//! The threads that check chosen passwords. Brokers take turns, and so do the addresses within a broker.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use weirmq_engine::{BrokerId, Busy, Refusal, Time, address_key};
use weirmq_net::AuthResult;

use super::failures::{Attempt, FailedLogins};
use super::round_robin::RoundRobin;
use crate::secrets::HashedPassword;
use crate::state::{Credential, QuickCheck};

/// How many logins of one broker may wait, and for how long. Past either, they get 0x89. The queue is long
/// enough for a fleet that shares a password, all of which is let in once the first has been checked.
const MAX_QUEUE_LENGTH: usize = 16_384;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(5);
/// Each takes 19 MiB, and a core that the workers could use.
const MAX_HASHERS: usize = 4;
/// For this long, the duration of the last hash serves as the delay for a login that has failed already.
const TIMING_LIFETIME: Duration = Duration::from_secs(1);

/// A login that needs a slow hash, or one that has failed and must take as long as if it had needed one.
pub(super) struct SlowCheck {
    /// With the password that has been given. `None` if it has failed already.
    pub credential: Option<(Arc<Credential>, Vec<u8>)>,
    pub attempt: Attempt,
    /// When it was queued, on the engine's clock and on the system's.
    pub queued_at: (Time, Instant),
    pub answer: Box<dyn FnOnce(AuthResult) + Send>,
}

#[derive(Default)]
struct BrokerQueue {
    by_address: RoundRobin<IpAddr, VecDeque<SlowCheck>>,
    len: usize,
}

#[derive(Default)]
struct Queue(RoundRobin<BrokerId, BrokerQueue>);

impl Queue {
    fn push(&mut self, broker: BrokerId, check: SlowCheck) -> Result<(), Refusal> {
        let own = self.0.queue(broker);
        if own.len == MAX_QUEUE_LENGTH {
            return Err(busy());
        }
        own.len += 1;
        own.by_address.queue(address_key(check.attempt.address)).push_back(check);
        Ok(())
    }

    fn pop(&mut self) -> Option<SlowCheck> {
        self.0.pop(|own| {
            let check = own.by_address.pop(|checks| Some((checks.pop_front()?, checks.is_empty())))?;
            own.len -= 1;
            debug_assert_eq!(own.len == 0, own.by_address.is_empty());
            Some((check, own.by_address.is_empty()))
        })
    }
}

pub(super) struct Hashers {
    failures: FailedLogins,
    queue: Mutex<Queue>,
    arrived: Condvar,
    /// When a hash last ended, and how long it took.
    last_hash: Mutex<Option<(Instant, Duration)>>,
}

impl Hashers {
    /// Its threads last as long as the process.
    pub fn start(failures: FailedLogins) -> io::Result<Arc<Self>> {
        let hashers = Arc::new(Self {
            failures,
            queue: Mutex::default(),
            arrived: Condvar::new(),
            last_hash: Mutex::default(),
        });
        let threads =
            thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MAX_HASHERS));
        for _ in 0..threads {
            let own = Arc::clone(&hashers);
            thread::Builder::new().name("passwords".into()).spawn(move || own.run())?;
        }
        Ok(hashers)
    }

    pub fn failures(&self) -> &FailedLogins {
        &self.failures
    }

    pub fn add(&self, broker: BrokerId, check: SlowCheck) -> Result<(), Refusal> {
        self.queue.lock().push(broker, check)?;
        self.arrived.notify_one();
        Ok(())
    }

    fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.arrived.wait_while(&mut queue, |queue| queue.0.is_empty());
            let check = queue.pop().expect("it is not empty");
            drop(queue);
            let result = self.decide(&check);
            (check.answer)(result);
        }
    }

    fn decide(&self, check: &SlowCheck) -> AuthResult {
        let SlowCheck { credential, attempt, queued_at: (queued_at, instant), .. } = check;
        let now = *queued_at + instant.elapsed();
        // Failures may have added up while it waited, and another client may have given the same password.
        self.failures.check_lock(*attempt, now)?;
        let quick = credential
            .as_ref()
            .map_or(QuickCheck::Wrong, |(credential, password)| credential.check_quickly(password));
        let is_right = match (quick, credential) {
            (QuickCheck::Right, _) => true,
            _ if instant.elapsed() > MAX_QUEUE_TIME => {
                self.failures.check_address(attempt.address, now)?;
                return Err(busy());
            }
            (QuickCheck::NeedsHash, Some((credential, password))) => {
                self.timed(|| credential.check(password))
            }
            _ => {
                self.take_as_long_as_a_hash();
                false
            }
        };
        match credential {
            Some((credential, _)) if is_right => super::authenticated(credential),
            _ => Err(self.failures.add(*attempt, now)),
        }
    }

    fn timed<T>(&self, hash: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = hash();
        *self.last_hash.lock() = Some((Instant::now(), began.elapsed()));
        outcome
    }

    /// It mostly sleeps, so that strangers cannot use up a core with names that they make up.
    fn take_as_long_as_a_hash(&self) {
        let recent = self.last_hash.lock().filter(|(ended, _)| ended.elapsed() < TIMING_LIFETIME);
        match recent {
            Some((_, took)) => thread::sleep(took),
            None => drop(self.timed(|| HashedPassword::chosen("only for its time"))),
        }
    }
}

fn busy() -> Refusal {
    Busy::LoginsBehind.into()
}

#[test]
fn a_flood_of_logins_delays_another_broker_or_address_by_one_check() {
    let failures = FailedLogins::new(Arc::default());
    let mut queue = Queue::default();
    let mut add = |broker, host: u8| {
        let attempt = failures.attempt([10, 0, 0, host].into(), "user");
        queue.push(
            BrokerId(broker),
            SlowCheck {
                credential: None,
                attempt,
                queued_at: (Time(0), Instant::now()),
                answer: Box::new(drop),
            },
        )
    };
    assert_eq!((0..MAX_QUEUE_LENGTH + 5).filter(|_| add(1, 1).is_ok()).count(), MAX_QUEUE_LENGTH);
    for (broker, host) in [(2, 2), (2, 2), (2, 3)] {
        add(broker, host).unwrap();
    }
    let hosts =
        std::iter::from_fn(|| queue.pop()).map(|check| check.attempt.address.to_string().pop().unwrap());
    let hosts: String = hosts.collect();
    assert_eq!((&hosts[..8], hosts.len()), ("12131211", MAX_QUEUE_LENGTH + 3));
}

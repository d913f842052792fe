//! The threads that check chosen passwords. Brokers take turns, and so do the addresses within a broker.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use weirmq_engine::{BrokerId, Busy, Refusal, Time, address_key};
use weirmq_net::AuthResult;

use super::failures::{Attempt, Failures};
use super::round_robin::Turns;
use crate::registry::Login;
use crate::secrets::Hashed;

/// Logins of one broker that may wait, and for how long. Past either, they get 0x89. The length takes a
/// fleet that shares a password, all of which is let in once the first has been checked.
const QUEUE_LENGTH: usize = 16_384;
const QUEUE_TIME: Duration = Duration::from_secs(5);
/// Each takes 19 MiB, and a core that the workers could use.
const MOST_HASHERS: usize = 4;
/// How long the time of one hash stands for the next.
const TIMING_LIFE: Duration = Duration::from_secs(1);

/// A login that needs a slow hash, or one that has failed and must take as long as if it had needed one.
pub(super) struct SlowCheck {
    /// With the password that has been given. `None` if it has failed already.
    pub login: Option<(Arc<Login>, Vec<u8>)>,
    pub attempt: Attempt,
    pub asked: (Time, Instant),
    pub answer: Box<dyn FnOnce(AuthResult) + Send>,
}

#[derive(Default)]
struct BrokerQueue {
    by_address: Turns<IpAddr, VecDeque<SlowCheck>>,
    len: usize,
}

#[derive(Default)]
struct Queue(Turns<BrokerId, BrokerQueue>);

impl Queue {
    fn push(&mut self, broker: BrokerId, check: SlowCheck) -> Result<(), Refusal> {
        let own = self.0.queue(broker);
        if own.len == QUEUE_LENGTH {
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
            Some((check, own.by_address.is_empty()))
        })
    }
}

pub(super) struct Hashers {
    pub failures: Failures,
    queue: Mutex<Queue>,
    arrived: Condvar,
    /// When a hash last ended, and how long it took.
    last_hash: Mutex<Option<(Instant, Duration)>>,
}

impl Hashers {
    /// Its threads last as long as the process.
    pub fn start(failures: Failures) -> io::Result<Arc<Self>> {
        let hashers = Arc::new(Self {
            failures,
            queue: Mutex::default(),
            arrived: Condvar::new(),
            last_hash: Mutex::default(),
        });
        for _ in
            0..thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MOST_HASHERS))
        {
            let own = Arc::clone(&hashers);
            thread::Builder::new().name("passwords".into()).spawn(move || own.run())?;
        }
        Ok(hashers)
    }

    pub fn add(&self, broker: BrokerId, check: SlowCheck) -> Result<(), Refusal> {
        self.queue.lock().push(broker, check).inspect(|()| _ = self.arrived.notify_one())
    }

    fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.arrived.wait_while(&mut queue, |queue| queue.0.is_empty());
            let check = queue.pop().expect("it is not empty");
            drop(queue);
            let verdict = self.decide(&check);
            (check.answer)(verdict);
        }
    }

    fn decide(&self, SlowCheck { login, attempt, asked: (asked_at, instant), .. }: &SlowCheck) -> AuthResult {
        let now = *asked_at + instant.elapsed();
        // Failures may have added up while it waited, and another client may have given the same password.
        self.failures.check_lock(*attempt, now)?;
        let known = login.as_ref().map_or(Some(false), |(login, password)| login.check_quickly(password));
        let is_right = match (known, login) {
            (Some(true), _) => true,
            _ if instant.elapsed() > QUEUE_TIME => {
                return self.failures.check_address(attempt.address, now).and(Err(busy()));
            }
            (None, Some((login, password))) => self.timed(|| login.check(password)),
            _ => {
                self.take_as_long_as_a_hash();
                false
            }
        };
        match login {
            Some((login, _)) if is_right => super::welcome(login),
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
        let recent = self.last_hash.lock().filter(|(ended, _)| ended.elapsed() < TIMING_LIFE);
        match recent {
            Some((_, took)) => thread::sleep(took),
            None => drop(self.timed(|| Hashed::chosen("only for its time"))),
        }
    }
}

fn busy() -> Refusal {
    Busy::LoginsBehind.into()
}

#[test]
fn a_flood_of_logins_delays_another_broker_or_address_by_one_check() {
    let failures = Failures::new(Arc::default());
    let mut queue = Queue::default();
    let mut add = |broker, host: u8| {
        let attempt = failures.attempt([10, 0, 0, host].into(), "user");
        queue.push(
            BrokerId(broker),
            SlowCheck { login: None, attempt, asked: (Time(0), Instant::now()), answer: Box::new(drop) },
        )
    };
    assert_eq!((0..QUEUE_LENGTH + 5).filter(|_| add(1, 1).is_ok()).count(), QUEUE_LENGTH);
    [(2, 2), (2, 2), (2, 3)].into_iter().for_each(|(broker, host)| add(broker, host).unwrap());
    let hosts =
        std::iter::from_fn(|| queue.pop()).map(|check| check.attempt.address.to_string().pop().unwrap());
    let hosts: String = hosts.collect();
    assert_eq!((&hosts[..8], hosts.len()), ("12131211", QUEUE_LENGTH + 3));
}

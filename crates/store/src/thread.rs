//! The thread that runs the store.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use weirmq_engine::Host;

use crate::{Clock, Error, Figures, Snapshot, Store};

/// How often an idle store looks for work of its own.
const TICK: Duration = Duration::from_millis(500);
/// How often a write that found no space is tried again.
const RETRY: Duration = Duration::from_millis(100);

pub struct StoreThread {
    handle: StoreHandle,
    thread: JoinHandle<Result<(), Error>>,
}

/// How other threads reach the store.
#[derive(Clone)]
pub struct StoreHandle {
    host: Arc<Host>,
    commands: mpsc::Sender<Command>,
    figures: Arc<Mutex<Figures>>,
}

enum Command {
    SetMaxDisk(Option<u64>),
    Snapshot(mpsc::SyncSender<Snapshot>),
    Stop,
}

impl StoreThread {
    /// `on_end` is called when the store ends, whether it was stopped or has failed.
    pub fn spawn(mut store: Store, clock: Clock, on_end: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        store.report_sizes();
        let (host, (commands, inbox)) = (Arc::clone(&store.host), mpsc::channel());
        let figures = Arc::new(Mutex::new(store.figures()));
        let handle = StoreHandle { host, commands, figures: Arc::clone(&figures) };
        let thread = thread::Builder::new().name("store".into()).spawn(move || {
            let outcome = run(store, clock, &inbox, &figures);
            on_end();
            outcome
        })?;
        Ok(Self { handle, thread })
    }

    pub fn handle(&self) -> &StoreHandle {
        &self.handle
    }

    /// Makes all that has been submitted durable, or returns the error that ended the store earlier.
    pub fn stop(self) -> Result<(), Error> {
        self.handle.send(Command::Stop);
        self.thread.join().expect("the store does not panic")
    }
}

impl StoreHandle {
    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.send(Command::SetMaxDisk(max_disk));
    }

    pub fn figures(&self) -> Figures {
        *self.figures.lock()
    }

    /// Waits for the store to end its present step. `None` if it has stopped.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let (answer, snapshot) = mpsc::sync_channel(1);
        self.send(Command::Snapshot(answer));
        snapshot.recv().ok()
    }

    fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.host.journal.interrupt();
        }
    }
}

fn run(
    mut store: Store,
    clock: Clock,
    inbox: &mpsc::Receiver<Command>,
    figures: &Mutex<Figures>,
) -> Result<(), Error> {
    loop {
        let has_more = store.step(clock.stamp())?;
        *figures.lock() = store.figures();
        match inbox.recv_timeout(if store.is_stalled() { RETRY } else { Duration::ZERO }) {
            Ok(Command::SetMaxDisk(max_disk)) => store.set_max_disk(max_disk),
            Ok(Command::Snapshot(answer)) => _ = answer.send(store.snapshot()?),
            Ok(Command::Stop) | Err(mpsc::RecvTimeoutError::Disconnected) => {
                return store.close(clock.stamp());
            }
            Err(mpsc::RecvTimeoutError::Timeout) if !has_more => store.wait(TICK),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
    }
}

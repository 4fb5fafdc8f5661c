//! The thread that has a reader's cache learn from the rows that requests have noted, off their path.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{ErrorKind, Result, error};

/// Requests are slower while the cache learns. So after a round, the thread rests for up to this many times as long.
const MOST_REST_A_ROUND: f64 = 200.0;
/// It rests for less until it has seen this many rows for each way, so that an empty cache fills quickly.
const WARMING_ROWS_A_WAY: f64 = 10.0;
/// The time for a few requests to be noted together.
const SHORTEST_REST: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_secs(1);

pub struct Learner {
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Signals {
    has_notes: AtomicBool,
    must_end: AtomicBool,
}

impl Learner {
    /// `learn` returns how many rows it has seen. The cache has so many `ways`.
    pub fn start(ways: usize, learn: impl Fn() -> Result<usize> + Send + 'static) -> Result<Self> {
        let signals = Arc::new(Signals { has_notes: true.into(), ..Signals::default() });
        let shared = signals.clone();
        let work = move || {
            let (mut seen, mut rest) = (0, SHORTEST_REST);
            while shared.await_notes(rest) {
                let start = Instant::now();
                match learn() {
                    Ok(rows) => seen += rows,
                    // The memory may come back, as after a refresh.
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        tracing::warn!("the reader's cache has not learnt from some requests: {error}");
                        shared.has_notes.store(true, Relaxed);
                        rest = LONGEST_REST;
                        continue;
                    }
                    Err(error) => return tracing::warn!("the reader's cache has stopped learning: {error}"),
                }
                let warmth = (seen as f64 / (WARMING_ROWS_A_WAY * ways as f64)).min(1.0);
                rest = start.elapsed().mul_f64(1.0 + warmth * MOST_REST_A_ROUND).clamp(SHORTEST_REST, LONGEST_REST);
            }
        };
        let thread = thread::Builder::new().name("hotrow-learner".into()).spawn(work);
        Ok(Self { signals, thread: Some(thread.map_err(|error| error!(Device, "cannot start a thread: {error}"))?) })
    }

    pub fn wake(&self) {
        self.signals.has_notes.store(true, Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Signals {
    /// Waits for notes, and then for `rest`. Returns false if the thread must end instead.
    fn await_notes(&self, rest: Duration) -> bool {
        while !self.must_end.load(Relaxed) && !self.has_notes.swap(false, Relaxed) {
            thread::park();
        }
        let due = Instant::now() + rest;
        while !self.must_end.load(Relaxed) && Instant::now() < due {
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
        }
        !self.must_end.load(Relaxed)
    }
}

impl Drop for Learner {
    fn drop(&mut self) {
        self.signals.must_end.store(true, Relaxed);
        self.wake();
        // A panic has been printed already.
        _ = self.thread.take().map(JoinHandle::join);
    }
}

#[test]
fn it_learns_again_after_a_lack_of_memory() {
    let (sender, rounds) = std::sync::mpsc::channel();
    let learn = move || sender.send(()).map_or(Ok(0), |()| Err(error!(OutOfMemory, "the device is full")));
    let _learner = Learner::start(1, learn).unwrap();
    assert_eq!(rounds.iter().take(2).count(), 2);
}

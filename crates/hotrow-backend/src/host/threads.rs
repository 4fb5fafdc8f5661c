//! The threads that do hotrow's host work.

use std::{cell::Cell, fmt::Display, hint::black_box, panic::resume_unwind, sync::OnceLock, thread};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result, error};

thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

/// A pool of hotrow's own. It is not rayon's global pool, whose threads may be waiting for hotrow.
pub struct Threads {
    pool: ThreadPool,
    flush_subnormals: bool,
}

impl Threads {
    /// Starts `count` threads, or one for each core.
    pub fn start(name: &'static str, count: Option<usize>) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(count.unwrap_or(0)).start_handler(|_| IS_OWN.set(true));
        let pool = builder.thread_name(move |index| format!("{name}-{index}")).build();
        Ok(Self { pool: pool.map_err(not_started)?, flush_subnormals: flushes_subnormals() })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Runs `work` on one of them, so that they share its parallel iterators.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        without_stealing(|| self.pool.install(work))
    }
}

/// The threads for work that does not wait for a disk.
pub fn threads() -> Result<&'static Threads> {
    static POOL: OnceLock<Result<Threads>> = OnceLock::new();
    POOL.get_or_init(|| Threads::start("hotrow", None)).as_ref().map_err(Error::clone)
}

/// Whether the calling thread is one of some [`Threads`].
pub fn is_own_thread() -> bool {
    IS_OWN.get()
}

/// Runs brief tasks on the calling thread and the [`threads`]. It wakes all the threads at once. With rayon's splitting
/// each thread would wake the next, which can take longer than the tasks.
pub fn share<T>(tasks: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) -> Result<()> {
    let threads = threads()?;
    let (helpers, tasks) = (tasks.len().min(threads.count()).saturating_sub(1), Mutex::new(tasks));
    let serve = || std::iter::from_fn(|| tasks.lock().next()).for_each(&work);
    without_stealing(|| {
        threads.pool.in_place_scope(|scope| {
            (0..helpers).for_each(|_| scope.spawn(|_| serve()));
            serve();
        });
    })
}

/// Whether the calling thread can stand in for the [`threads`] in [`run_alone`], and get the same bits.
pub fn can_run_alone() -> bool {
    let is_like_pool = threads().is_ok_and(|threads| threads.flush_subnormals == flushes_subnormals());
    is_like_pool && rayon::current_thread_index().is_none()
}

/// Runs brief `work` on the calling thread, with all its parallel iterators. Waking another thread would take longer.
/// `work` must not panic.
pub fn run_alone(work: impl FnOnce() + Send + 'static) -> Result<()> {
    // Outside a pool the iterators would use rayon's global one. So this thread serves a pool of its own until that ends.
    let mut only_thread = None;
    let keep = |thread| {
        only_thread = Some(thread);
        Ok(())
    };
    ThreadPoolBuilder::new().num_threads(1).spawn_handler(keep).build().map_err(not_started)?.spawn(work);
    only_thread.into_iter().for_each(rayon::ThreadBuilder::run);
    Ok(())
}

/// A program can set this for each of its threads, as `torch.set_flush_denormal` does. New threads inherit it.
fn flushes_subnormals() -> bool {
    (black_box(f32::MIN_POSITIVE) / 2.0).to_bits() == 0
}

fn not_started(error: impl Display) -> Error {
    error!(Device, "cannot start threads: {error}")
}

/// While a thread of the program's own rayon pool waits for another pool, it runs the program's other jobs. One of those
/// may want a lock that this call holds. So such a thread leaves the `wait` to a plain one.
fn without_stealing<T: Send>(wait: impl FnOnce() -> T + Send) -> Result<T> {
    if is_own_thread() || rayon::current_thread_index().is_none() {
        return Ok(wait());
    }
    thread::scope(|scope| {
        let waiter = thread::Builder::new().spawn_scoped(scope, wait);
        let waiter = waiter.map_err(not_started)?;
        Ok(waiter.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

#[test]
fn a_rayon_thread_of_the_program_runs_no_other_job_while_it_waits() {
    let pause = || thread::sleep(std::time::Duration::from_millis(20));
    let waits: [&(dyn Fn() -> Result<()> + Sync); 2] =
        [&|| threads()?.install(pause), &|| share(0..2, |_| (0..1 + u8::from(is_own_thread())).for_each(|_| pause()))];
    for wait in waits {
        let lock = Mutex::new(());
        ThreadPoolBuilder::new().num_threads(1).build().unwrap().scope(|scope| {
            let _held = lock.lock();
            scope.spawn(|_| assert!(!lock.is_locked()));
            wait().unwrap();
        });
    }
}

#[test]
fn work_that_runs_alone_stays_on_its_thread_and_leaves_it_as_it_was() {
    use rayon::prelude::*;
    let (sender, ran_on) = std::sync::mpsc::channel();
    for _ in 0..2 {
        let sender = sender.clone();
        assert!(can_run_alone());
        run_alone(move || (0..500).into_par_iter().for_each(|_| sender.send(thread::current().id()).unwrap())).unwrap();
    }
    assert_eq!(Vec::from_iter(ran_on.try_iter()), [thread::current().id(); 1000]);
    assert!(!threads().unwrap().install(can_run_alone).unwrap());
}

//! Runs several merges at once, all chosen from the same list of files.
//!
//! The tree would move a file into a gap that a running merge is about to cover. That splits the level in two, and
//! can leave an old row above a new one. Such a file must have changed levels since that merge was chosen. So no merge
//! installs its result until all are chosen, and a move ends the choosing. The tree's only hook is its row filter.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc::{Receiver, Sender, channel},
};

use lsm_tree::compaction::{CompactionFilter, Factory, ItemAccessor, Verdict, filter::Context};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// A thread's part in a round. Each channel speaks by closing too.
struct Turn {
    has_begun: Sender<()>,
    all_are_chosen: Receiver<()>,
}

thread_local!(static TURN: Cell<Option<Turn>> = const { Cell::new(None) });

/// Threads that last, since an allocator keeps a merge's memory for each thread that has run one.
pub struct Mergers(ThreadPool);

impl Mergers {
    pub fn start(threads: usize) -> std::io::Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "hotrow-merge".into()).build();
        pool.map(Self).map_err(std::io::Error::other)
    }

    /// Calls `compact` up to once on each thread. Its tree must have the [`Hook`].
    pub fn run(&self, compact: impl Fn() -> lsm_tree::Result<()> + Sync) -> lsm_tree::Result<()> {
        let (mut outcomes, compact) = (Vec::from_iter((0..self.0.current_num_threads()).map(|_| None)), &compact);
        self.0.in_place_scope(|scope| {
            let mut holds = Vec::new();
            for outcome in &mut outcomes {
                let ((has_begun, beginning), (hold, all_are_chosen)) = (channel(), channel());
                holds.push(hold);
                scope.spawn(move |_| {
                    TURN.set(Some(Turn { has_begun, all_are_chosen }));
                    // The turn must end even so, or the round would wait for ever.
                    *outcome = Some(catch_unwind(AssertUnwindSafe(compact)));
                    TURN.take();
                });
                if beginning.recv().is_err() {
                    break;
                }
            }
        });
        outcomes.into_iter().flatten().try_for_each(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

pub struct Hook;

impl Factory for Hook {
    fn name(&self) -> &str {
        "round"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        Merge::begin()
    }
}

/// One that is under way, in a round or alone.
struct Merge(Option<Turn>);

impl Merge {
    fn begin() -> Box<Self> {
        Box::new(Self(TURN.take().filter(|turn| turn.has_begun.send(()).is_ok())))
    }
}

impl CompactionFilter for Merge {
    fn filter_item(&mut self, _: ItemAccessor<'_>, _: &Context) -> lsm_tree::Result<Verdict> {
        Ok(Verdict::Keep)
    }

    fn finish(self: Box<Self>) {
        self.0.and_then(|turn| turn.all_are_chosen.recv().ok());
    }
}

#[test]
fn nothing_is_chosen_after_the_files_have_changed() {
    let mergers = Mergers::start(4).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| mergers.run(|| panic!("damage")))).is_err());
    for (merges, expected) in [(0, "m"), (2, "ccmii"), (9, "cccciiii")] {
        let events = parking_lot::Mutex::new(String::new());
        let compact = || {
            let is_move = events.lock().len() == merges;
            events.lock().push(if is_move { 'm' } else { 'c' });
            if !is_move {
                Merge::begin().finish();
                events.lock().push('i');
            }
            Ok(())
        };
        mergers.run(compact).unwrap();
        assert_eq!(*events.lock(), expected, "c is a merge chosen, i one installed, and m a move");
    }
}

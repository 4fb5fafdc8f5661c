//! Runs several merges at once, all chosen from the same list of files.
//!
//! The tree would move a file into a gap that a running merge is about to cover. That splits the level in two, and
//! can leave an old row above a new one. Such a file must have changed levels since that merge was chosen. So no merge
//! installs its result until all are chosen, and a move ends the choosing. The tree's only hook is its row filter.

use std::{
    cell::Cell,
    panic::resume_unwind,
    sync::mpsc::{Receiver, Sender, channel},
};

use lsm_tree::compaction::{CompactionFilter, Factory, ItemAccessor, Verdict, filter::Context};

/// A thread's part in a round. Each channel speaks by closing too.
struct Turn {
    has_begun: Sender<()>,
    all_are_chosen: Receiver<()>,
}

thread_local!(static TURN: Cell<Option<Turn>> = const { Cell::new(None) });

/// Calls `compact` on up to `most` threads. Its tree must have the [`Hook`].
pub fn run(most: usize, compact: impl Fn() -> lsm_tree::Result<()> + Sync) -> lsm_tree::Result<()> {
    std::thread::scope(|scope| {
        let (mut threads, mut holds, compact) = (Vec::new(), Vec::new(), &compact);
        for _ in 0..most {
            let ((has_begun, beginning), (hold, all_are_chosen)) = (channel(), channel());
            holds.push(hold);
            threads.push(std::thread::Builder::new().name("hotrow-merge".into()).spawn_scoped(scope, move || {
                TURN.set(Some(Turn { has_begun, all_are_chosen }));
                let outcome = compact();
                TURN.take();
                outcome
            })?);
            if beginning.recv().is_err() {
                break;
            }
        }
        drop(holds);
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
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
        run(4, compact).unwrap();
        assert_eq!(*events.lock(), expected, "c is a merge chosen, i one installed, and m a move");
    }
}

//! The kernels of keyed tables, which all run on the compute stream. [`crate::key_map`] describes the map that they keep.

use std::sync::Arc;

use super::{Accesses, BatchIndex, Description, Layout, Mode, holds};
use crate::{
    Buffer, Result, Row, Slots, ensure,
    key_map::{Cut, KeyMap, KeyRecord, KeyTable},
    records::{FILL_ADMITTED, FILL_FOR_READING, FILL_FOR_TRAINING, Run},
};

impl KeyMap {
    fn check(&self) -> Result<()> {
        let (records, cells) = (self.record_count() as usize, self.cells as usize);
        ensure!(cells.is_power_of_two() && cells >= 2 * records, Device, "{cells} cells cannot index {records} keys");
        holds::<KeyTable>("table_records", &self.table_records, self.tables.len())?;
        holds::<Cut>("cuts", &self.cuts, 2 * self.tables.len())?;
        let is_limited = self.tables.iter().any(KeyTable::is_limited);
        holds::<u32>("shortlist", &self.shortlist, if is_limited { self.rows() as usize } else { 0 })?;
        holds::<KeyRecord>("records", &self.records, records)?;
        holds::<u32>("free", &self.free, records)?;
        holds::<u32>("index", &self.index, cells)
    }

    /// Every kernel that uses the map counts as writing all of it.
    fn accesses(&self) -> Accesses {
        let written =
            [&self.records, &self.free, &self.index, &self.clock, &self.cuts, &self.shortlist, &self.counters];
        Accesses::default().reads([&self.table_records]).writes(written)
    }
}

/// Replaces the keys that [`super::CheckIds`] has left among a batch's rows with their rows and slots.
///
/// If the host has misjudged a pool's room, a key gets no row, and the map's first counter says so from then on.
#[derive(Clone)]
pub struct FindKeys {
    /// The map.
    pub map: Arc<KeyMap>,
    /// By position: a key where the slot is [`crate::records::KEYED_SLOT`] plus a keyed table's number, or else a row.
    pub rows: Buffer,
    /// By position: the slot.
    pub slots: Buffer,
    /// The batch's [`crate::records::Verdict`]. If its offsets are bad, no key gets a row.
    pub verdict: Buffer,
    /// How many positions there are.
    pub ids: usize,
    /// Whether every key gets a row. If not, the map does not change, and only admitted keys get theirs.
    pub takes_rows: bool,
    /// A key that gets no row in any table.
    pub padding: Option<crate::Key>,
}

impl FindKeys {
    /// The row of a position that has none. Padding gets it too, since the pools may have grown since the check.
    pub fn end_row(&self) -> Row {
        self.map.first_row + self.map.rows().into()
    }
}

impl Description for FindKeys {
    fn is_empty(&self) -> bool {
        self.ids == 0
    }

    fn check(&self) -> Result<()> {
        holds::<Row>("rows", &self.rows, self.ids)?;
        holds::<u32>("slots", &self.slots, self.ids)?;
        self.map.check()
    }

    fn accesses(&self) -> Accesses {
        self.map.accesses().reads([&self.verdict]).writes([&self.rows, &self.slots])
    }
}

/// What [`FillKeys`] writes for a key that is not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Filling {
    /// Zero weights. The state stays, since a fetch may be writing it.
    ForReading = FILL_FOR_READING,
    /// Zero state, and its initial weights, or zeros if its table has it wait.
    ForTraining = FILL_FOR_TRAINING,
    /// After an update: zero state and its initial weights, if it has waited and [`TrainKeys`] is going to admit it.
    Admitted = FILL_ADMITTED,
}

/// Writes what a pass must see into the slots of one pool's keys that are not admitted.
#[derive(Clone)]
pub struct FillKeys {
    /// The map.
    pub map: Arc<KeyMap>,
    /// The sorted batch, whose rows are in their slots.
    pub index: Arc<BatchIndex>,
    /// The pool's group.
    pub group: usize,
    /// The group's live rows.
    pub slots: Slots,
    /// What to write.
    pub filling: Filling,
}

impl Description for FillKeys {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs().and_then(|()| self.map.check())
    }

    fn accesses(&self) -> Accesses {
        let index = &self.index;
        let accesses = self.map.accesses().reads([&index.verdict, &index.runs, &index.group_runs]);
        accesses.touches(Mode::Write, index.live_rows(), self.slots.regions())
    }
}

/// Copies a batch's runs for [`super::Update`] and [`super::GradientNorm`], which take a run's table and its rounding from
/// its row. In the copy, a key's row is its table's number times 2^48, plus the low 16 bits of the key's high word times
/// 2^32, plus its [`KeyRecord::digest`]. A key that waits has [`crate::records::WAITING_ROW`].
#[derive(Clone)]
pub struct NameRuns {
    /// The map.
    pub map: Arc<KeyMap>,
    /// The tables.
    pub layout: Arc<Layout>,
    /// The sorted batch.
    pub index: Arc<BatchIndex>,
    /// Gets the runs.
    pub named: Buffer,
}

impl Description for NameRuns {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        holds::<Run>("named", &self.named, self.index.ids + 1)?;
        self.index.check_runs().and_then(|()| self.map.check())
    }

    fn accesses(&self) -> Accesses {
        self.map.accesses().reads([&self.index.runs, &self.index.group_runs]).writes([&self.named])
    }
}

/// Ends a step: counts the occurrences of a sound batch's keys, admits those that have enough, and notes that all of
/// them were trained. The clock then goes on if the step counts.
#[derive(Clone)]
pub struct TrainKeys {
    /// The map.
    pub map: Arc<KeyMap>,
    /// The tables.
    pub layout: Arc<Layout>,
    /// The sorted batch.
    pub index: Arc<BatchIndex>,
    /// Whether a step that changes no row counts too, as it does for [`super::CountIdleStep`].
    pub counts_idle: bool,
}

impl TrainKeys {
    /// The first group that is a pool.
    pub fn first_group(&self) -> usize {
        self.layout.groups - self.map.waiting_pool()
    }
}

impl Description for TrainKeys {
    fn is_empty(&self) -> bool {
        !self.index.may_have_rows() && !self.counts_idle
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs().and_then(|()| self.map.check())
    }

    fn accesses(&self) -> Accesses {
        self.map.accesses().reads([&self.index.verdict, &self.index.runs, &self.index.group_runs])
    }
}

/// Has each table that is over its `max_keys` forget the keys of lowest [`KeyRecord::rank`], until it is not. Keys that have
/// expired are the lowest, so they go first. Each table's [`crate::records::KEYS`] must count its admitted records.
///
/// So that a step need not visit every key, it chooses from a **shortlist** of all the keys within each table's **horizon**.
/// Training only raises a rank, so the shortlist lasts until some table has too few keys left there. It then takes in about
/// the square root of the table's limit times its excess, which balances the two costs.
///
/// A GPU finds a cut a byte at a time, by counting how many keys have each value of the next byte.
#[derive(Clone)]
pub struct EvictKeys {
    /// The map.
    pub map: Arc<KeyMap>,
    /// No key's `trained_at` is above this.
    pub latest: u64,
}

impl EvictKeys {
    /// The host does not know the shortlist's length, so a GPU goes through it with at most so many threads.
    pub const MOST_SHORTLIST_THREADS: usize = 1 << 17;

    /// The bytes of a rank that decide a horizon, and then an eviction. They are numbered from the highest, and those before
    /// the first are 0 in every key. A horizon need not be exact, so one byte settles its ties.
    pub fn digits(&self) -> [std::ops::RangeInclusive<u32>; 2] {
        [8, 15].map(|last| self.latest.max(1).leading_zeros() / 8..=last)
    }
}

/// Forgets the keys that have expired, and adds the others to their tables' census, which must have been zeroed.
#[derive(Clone)]
pub struct CountKeys {
    /// The map.
    pub map: Arc<KeyMap>,
}

/// Has the next [`SweepKeys`] leave a batch's keys their rows.
#[derive(Clone)]
pub struct HoldKeys {
    /// The map.
    pub map: Arc<KeyMap>,
    /// The batch, whose keys have been found.
    pub index: Arc<BatchIndex>,
}

impl Description for HoldKeys {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs().and_then(|()| self.map.check())
    }

    fn accesses(&self) -> Accesses {
        self.map.accesses().reads([&self.index.rows])
    }
}

/// Frees the records that say nothing and are not held, and lists all that are free. A key that waits and is not held gives
/// up its row, if there is a record for it that has none. The index is then built anew. The pools' counters must have been
/// zeroed.
#[derive(Clone)]
pub struct SweepKeys {
    /// The map.
    pub map: Arc<KeyMap>,
}

macro_rules! of_the_whole_map {
    ($($kernel:ident),*) => {$(
        impl Description for $kernel {
            fn is_empty(&self) -> bool {
                false
            }

            fn check(&self) -> Result<()> {
                self.map.check()
            }

            fn accesses(&self) -> Accesses {
                self.map.accesses()
            }
        }
    )*};
}

of_the_whole_map!(EvictKeys, CountKeys, SweepKeys);

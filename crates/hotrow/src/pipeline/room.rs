//! How large a batch the buffers are sized for. They grow at once when a batch needs more, and shrink once the batches
//! have been much smaller for a while. Only the order of calls decides when, so it is the same on every backend.

/// Buffers shrink when they are at least this many times as large as they would be made now.
const TOO_LARGE: usize = 3;
/// How many batches in a row must be small before the buffers shrink. It doubles each time that they have, so that a
/// job whose batches are large now and then soon keeps its buffers.
const FIRST_PATIENCE: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// The ids of one batch.
    pub ids: usize,
    /// The ids of all the batches whose rows are pinned at once.
    pub held_ids: usize,
}

impl Room {
    fn max(self, other: Self) -> Self {
        Self { ids: self.ids.max(other.ids), held_ids: self.held_ids.max(other.held_ids) }
    }

    pub fn holds(self, need: Self) -> bool {
        self.max(need) == self
    }
}

pub struct Sizer {
    room: Room,
    /// The room that the tables were built with, which they never go below.
    least: Room,
    batches_in_flight: usize,
    /// How many batches in a row have been small, and the most that they have needed.
    small: (usize, Room),
    patience: usize,
}

impl Sizer {
    pub fn new(least_ids: usize, batches_in_flight: usize) -> Self {
        let least = Room { ids: least_ids, held_ids: least_ids * batches_in_flight };
        Self { room: least, least, batches_in_flight, small: Default::default(), patience: FIRST_PATIENCE }
    }

    pub fn room(&self) -> Room {
        self.room
    }

    /// `base`, grown to hold `need` with some to spare, so that batches of uneven size or number settle quickly.
    fn grown(&self, base: Room, need: Room) -> Room {
        let ids = if need.ids > base.ids { need.ids + need.ids / 4 } else { base.ids };
        let held_ids = base.held_ids.max(ids * self.batches_in_flight);
        Room { ids, held_ids: if need.held_ids > held_ids { need.held_ids + need.held_ids / 2 } else { held_ids } }
    }

    /// Takes in what a batch needs, and returns the room that the buffers should have if that is not what they have.
    pub fn wanted(&mut self, need: Room) -> Option<Room> {
        let (count, most) = std::mem::take(&mut self.small);
        if !self.room.holds(need) {
            return Some(self.grown(self.room, need));
        }
        let enough = self.grown(self.least, most.max(need));
        let is_far_below = |enough: usize, room: usize| enough * TOO_LARGE < room;
        if !is_far_below(enough.ids, self.room.ids) && !is_far_below(enough.held_ids, self.room.held_ids) {
            return None;
        }
        if count + 1 < self.patience {
            self.small = (count + 1, most.max(need));
            return None;
        }
        self.patience = self.patience.saturating_mul(2);
        Some(enough)
    }

    /// Notes that the buffers now have `room`.
    pub fn set(&mut self, room: Room) {
        self.room = room;
    }
}

#[test]
fn buffers_grow_at_once_and_shrink_ever_more_slowly() {
    let mut sizer = Sizer::new(8, 2);
    let mut changes = |ids, batches: usize| {
        let changed = (0..batches).filter_map(|batch| {
            let room = sizer.wanted(Room { ids, held_ids: ids }).inspect(|&room| sizer.set(room))?;
            Some((batch, room.ids, room.held_ids))
        });
        Vec::from_iter(changed)
    };
    assert_eq!([changes(8, 100), changes(100, 100), changes(40, 1000)], [vec![], vec![(0, 125, 250)], vec![]]);
    assert_eq!([changes(1, 63), changes(100, 1), changes(1, 100)], [vec![], vec![], vec![(63, 8, 16)]]);
    assert_eq!([changes(100, 1), changes(20, 200)], [vec![(0, 125, 250)], vec![(127, 25, 50)]]);
}

//! Shuffles a log in its own memory. The order is that of each row's random key, and is never held whole: it is
//! found again for one slice of the keys at a time.

use crate::{log::Log, random::uniform};

/// Each costs a pass over the rows. With this many, a slice takes under half a byte for each row of the log.
const SLICES: u32 = 64;

/// The order that a seed gives to some rows.
#[derive(Clone, Copy)]
pub struct Shuffle {
    /// Decides the keys.
    pub seed: u64,
    /// How many rows there are.
    pub rows: u32,
}

struct Drawn {
    row: u32,
    /// Its place among the rows that no earlier slice has taken.
    place: u32,
}

impl Shuffle {
    /// The numbers of the last `count` rows, in order.
    pub fn last(self, count: usize) -> Vec<u32> {
        let backwards = (0..SLICES).rev().flat_map(|slice| self.sorted(self.draw(slice)).into_iter().rev());
        let mut rows: Vec<_> = backwards.take(count).map(|drawn| drawn.row).collect();
        rows.reverse();
        rows
    }

    /// Puts `log` in order, less the rows that `keeps` refuses. That is given each row's rank, number and label.
    pub fn apply(self, log: &mut Log, keeps: impl Fn(usize, u32, bool) -> bool) {
        let (mut done, mut kept) = (0, 0);
        for slice in 0..SLICES {
            let drawn = self.draw(slice);
            let taken: Vec<_> = drawn.iter().map(|drawn| drawn.place).collect();
            let stays = |(drawn, rank): (Drawn, usize)| {
                keeps(rank, drawn.row, log.labels[done + drawn.place as usize]).then_some(drawn.place)
            };
            let staying: Vec<_> = self.sorted(drawn).into_iter().zip(done..).filter_map(stays).collect();
            let step = Step { done, kept, taken: &taken, staying: &staying };
            step.apply(&mut log.labels);
            log.columns.iter_mut().for_each(|column| step.apply(column));
            (done, kept) = (done + taken.len(), kept + staying.len());
        }
        log.labels.truncate(kept);
        log.columns.iter_mut().for_each(|column| column.truncate(kept));
    }

    fn key(self, row: u32) -> f64 {
        uniform(self.seed, 1, row as usize)
    }

    fn draw(self, slice: u32) -> Vec<Drawn> {
        let (mut drawn, mut place) = (Vec::new(), 0);
        for row in 0..self.rows {
            let own = (self.key(row) * f64::from(SLICES)) as u32;
            if own == slice {
                drawn.push(Drawn { row, place });
            }
            place += u32::from(own >= slice);
        }
        drawn
    }

    fn sorted(self, mut drawn: Vec<Drawn>) -> Vec<Drawn> {
        drawn.sort_unstable_by_key(|drawn| (self.key(drawn.row).to_bits(), drawn.row));
        drawn
    }
}

/// One slice's move. A column has `kept` cells in their final order, and from `done` on those still in the file's.
struct Step<'a> {
    done: usize,
    kept: usize,
    /// The slice's places after `done`, rising.
    taken: &'a [u32],
    /// Those that are kept, in their final order.
    staying: &'a [u32],
}

impl Step<'_> {
    fn apply<T: Copy>(&self, cells: &mut [T]) {
        let waiting = &mut cells[self.done..];
        let moved: Vec<_> = self.staying.iter().map(|&place| waiting[place as usize]).collect();
        // The other cells close up towards the end, which makes room at the start.
        for (index, &end) in self.taken.iter().enumerate().rev() {
            let start = self.taken[..index].last().map_or(0, |&before| before as usize + 1);
            waiting.copy_within(start..end as usize, start + self.taken.len() - index);
        }
        cells[self.kept..][..moved.len()].copy_from_slice(&moved);
    }
}

#[test]
fn the_order_is_that_of_one_sort_of_all_the_keys() {
    for (seed, rows) in [(0, 0), (1, 1), (2, 10), (3, 64), (4, 5000)] {
        let mut expected: Vec<_> = (0..rows).collect();
        expected.sort_by_key(|&row| uniform(seed, 1, row as usize).to_bits());
        let shuffle = Shuffle { seed, rows };
        for start in [0, expected.len() * 9 / 10] {
            assert_eq!(shuffle.last(expected.len() - start), expected[start..]);
        }

        let keeps = |rank, row, is_click| is_click || row % 5 == 1 || rank >= 4000;
        let log_of = |rows: &[u32]| Log {
            labels: rows.iter().map(|row| row % 3 == 0).collect(),
            columns: vec![rows.into(), rows.iter().map(|row| !row).collect()],
        };
        let mut log = log_of(&Vec::from_iter(0..rows));
        shuffle.apply(&mut log, keeps);
        let kept = expected.into_iter().enumerate().filter(|&(rank, row)| keeps(rank, row, row % 3 == 0));
        let expected = log_of(&kept.map(|(_, row)| row).collect::<Vec<_>>());
        assert_eq!((log.labels, log.columns), (expected.labels, expected.columns));
    }
}

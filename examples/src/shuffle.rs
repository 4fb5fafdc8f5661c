//! Shuffles a log in place, by sorting its rows on a random key. To save memory the whole order is never held: the
//! keys' range is cut into slices, and the rows of one slice at a time are found and sorted.

use crate::{log::Log, random::uniform};

/// Each slice costs a pass over the rows. With this many, one takes under half a byte for each row of the log.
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
    /// The row's position among those that no earlier slice has taken.
    position: u32,
}

impl Shuffle {
    /// The original numbers of the last `count` rows of the shuffled order.
    pub fn last(self, count: usize) -> Vec<u32> {
        let backwards = (0..SLICES).rev().flat_map(|slice| self.sorted(self.draw(slice)).into_iter().rev());
        let mut rows: Vec<_> = backwards.take(count).map(|drawn| drawn.row).collect();
        rows.reverse();
        rows
    }

    /// Shuffles `log`, and drops the rows for which `keeps(new position, original number, label)` is false.
    pub fn apply<T: Copy>(self, log: &mut Log<T>, keeps: impl Fn(usize, u32, bool) -> bool) {
        let (mut done, mut kept) = (0, 0);
        for slice in 0..SLICES {
            let drawn = self.draw(slice);
            let taken: Vec<_> = drawn.iter().map(|drawn| drawn.position).collect();
            let stays = |(drawn, rank): (Drawn, usize)| {
                keeps(rank, drawn.row, log.labels[done + drawn.position as usize]).then_some(drawn.position)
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
        let (mut drawn, mut position) = (Vec::new(), 0);
        for row in 0..self.rows {
            let own = (self.key(row) * f64::from(SLICES)) as u32;
            if own == slice {
                drawn.push(Drawn { row, position });
            }
            position += u32::from(own >= slice);
        }
        drawn
    }

    fn sorted(self, mut drawn: Vec<Drawn>) -> Vec<Drawn> {
        drawn.sort_unstable_by_key(|drawn| (self.key(drawn.row).to_bits(), drawn.row));
        drawn
    }
}

/// Moves one slice's rows to their final positions in a column. Beforehand, the first `kept` values are in their final
/// order, and the values from `done` on are still in the file's order.
struct Step<'a> {
    done: usize,
    kept: usize,
    /// The positions of the slice's rows, counted from `done`, in rising order.
    taken: &'a [u32],
    /// The positions in `taken` of the rows that are kept, in their final order.
    staying: &'a [u32],
}

impl Step<'_> {
    fn apply<T: Copy>(&self, values: &mut [T]) {
        let waiting = &mut values[self.done..];
        let moved: Vec<_> = self.staying.iter().map(|&position| waiting[position as usize]).collect();
        // The values outside this slice close up towards the end, which makes room at the start.
        for (index, &end) in self.taken.iter().enumerate().rev() {
            let start = self.taken[..index].last().map_or(0, |&before| before as usize + 1);
            waiting.copy_within(start..end as usize, start + self.taken.len() - index);
        }
        values[self.kept..][..moved.len()].copy_from_slice(&moved);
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

//! A stable radix sort. A long list is split by its top digit, on all threads, until each part fits a core's cache.

use hotrow_backend::sort::passes;
use rayon::prelude::*;

use crate::view::View;

/// The word to sort by, and what goes with it.
pub type Item = [u32; 2];

/// Below this, counting digits costs more than comparing does.
const FEWEST_FOR_DIGITS: usize = 64;
/// The longest list that one thread sorts is its share of all the work, held to this range.
const UNSPLIT: (usize, usize) = (1 << 15, 1 << 18);
/// As many bits as keep the counts in the first-level cache.
const DIGIT_BITS: u32 = 11;
const TOP_BITS: u32 = 8;
/// Items in one task of a split.
const TASK_ITEMS: usize = 1 << 15;

#[inline(always)]
fn digit([word, _]: Item, shift: u32, bits: u32) -> usize {
    (word >> shift) as usize & ((1u64 << bits) - 1) as usize
}

/// Sorts `items` by the low `bits` of their words. They are among `all_items` being sorted at once.
/// It spoils `spare`, which is as long.
pub fn sort(items: &mut [Item], spare: &mut [Item], bits: u32, all_items: usize) {
    let most_unsplit = (all_items / rayon::current_num_threads()).clamp(UNSPLIT.0, UNSPLIT.1);
    sort_into(items, spare, bits, most_unsplit, false);
}

fn sort_into(items: &mut [Item], spare: &mut [Item], bits: u32, most_unsplit: usize, ends_in_spare: bool) {
    if items.len() > most_unsplit && bits > 0 {
        let rest = bits.saturating_sub(TOP_BITS);
        let (mut parts, mut spares) = (spare, items);
        let lengths = split(spares, parts, |item| digit(item, rest, bits - rest));
        let cut = |length| parts.split_off_mut(..length).zip(spares.split_off_mut(..length));
        let pairs: Vec<_> = lengths.into_iter().filter_map(cut).collect();
        return pairs
            .into_par_iter()
            .for_each(|(part, spare)| sort_into(part, spare, rest, most_unsplit, !ends_in_spare));
    }
    let (mut sorted, mut other, mut is_in_spare) = (items, spare, false);
    if sorted.len() < FEWEST_FOR_DIGITS || bits == 0 {
        sorted.sort_by_key(|&item| digit(item, 0, bits));
    } else {
        // Scattered writes would wait for each line in turn.
        other.fill([0; 2]);
        for pass in passes((1 << bits) - 1, DIGIT_BITS.min(sorted.len().ilog2() + 1)) {
            scatter(sorted, other, pass.bits, |item| digit(item, pass.shift, pass.bits));
            (sorted, other, is_in_spare) = (other, sorted, !is_in_spare);
        }
    }
    if is_in_spare != ends_in_spare {
        other.copy_from_slice(sorted);
    }
}

fn scatter(items: &[Item], output: &mut [Item], bits: u32, digit_of: impl Fn(Item) -> usize) {
    let places = &mut [0u32; 1 << DIGIT_BITS][..1 << bits];
    items.iter().for_each(|&item| places[digit_of(item)] += 1);
    places.iter_mut().fold(0, |before, count| before + std::mem::replace(count, before));
    for &item in items {
        let place = &mut places[digit_of(item)];
        output[*place as usize] = item;
        *place += 1;
    }
}

/// The same on all threads. Returns how many items have each digit.
fn split(items: &[Item], output: &mut [Item], digit_of: impl Fn(Item) -> usize + Sync) -> [usize; 1 << TOP_BITS] {
    let count_digits = |task: &[Item]| {
        let mut counts = [0u32; 1 << TOP_BITS];
        task.iter().for_each(|&item| counts[digit_of(item)] += 1);
        counts
    };
    let mut places: Vec<_> = items.par_chunks(TASK_ITEMS).map(count_digits).collect();
    let mut next = 0;
    let lengths = std::array::from_fn(|digit| {
        let first = next;
        places.iter_mut().for_each(|counts| next += std::mem::replace(&mut counts[digit], next));
        (next - first) as usize
    });
    let output = View::from(output);
    items.par_chunks(TASK_ITEMS).zip(places).for_each(|(task, mut places)| {
        for &item in task {
            let place = &mut places[digit_of(item)];
            *output.at(*place as usize) = item;
            *place += 1;
        }
    });
    lengths
}

#[test]
fn every_path_sorts_stably() {
    let lengths = [0, 1, FEWEST_FOR_DIGITS - 1, FEWEST_FOR_DIGITS, 5000, UNSPLIT.0 + 1, 5 * TASK_ITEMS + 3];
    for (length, bits) in lengths.into_iter().flat_map(|length| [0, 1, 7, 11, 12, 23, 32].map(|bits| (length, bits))) {
        // Most share one word or lie near it, so that a part is split again and again.
        let word =
            |position: u32| hotrow_backend::init::mix(position).unbounded_shr([0, 20, 32, 32][position as usize % 4]);
        let mut items: Vec<_> =
            (0..length as u32).map(|position| [word(position).unbounded_shr(32 - bits), position]).collect();
        let mut expected = items.clone();
        expected.sort();
        sort(&mut items, &mut vec![[u32::MAX; 2]; length], bits, 0);
        assert!(items == expected, "{length} items of {bits} bits");
    }
}

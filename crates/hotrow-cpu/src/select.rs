//! Grouped index select.

use hotrow_backend::{
    Buffer, Format, Result,
    kernel::{Member, SelectRows, Selection, SumPicks},
    records::{BAD_ID, Fault, SEGMENT},
};
use rayon::prelude::*;

use crate::{
    append::Appender,
    floats::{narrow, widen},
    isa::Isa,
    vector::add_scaled,
    view::{self, IntegersView, View},
};

/// The least that one task writes.
const TASK_BYTES: usize = 32 << 10;
/// Rows are asked for this many picks ahead, and this many bytes of each: the processor finds the rest.
const AHEAD: (usize, usize) = (8, 256);
/// An output this large would not stay in the caches.
const UNCACHED_BYTES: usize = 32 << 20;
/// Columns that are summed together.
const COLUMNS: usize = 1024;

/// The ids of each member. The first bad one is reported.
fn checked_ids(selection: &Selection) -> Result<Vec<IntegersView<'_>>> {
    let members = &selection.members;
    let ids = members.iter().map(|member| IntegersView::of(&member.ids, member.picks)).collect::<Result<Vec<_>>>()?;
    let fault = members.par_iter().zip(&ids).enumerate().find_map_first(|(number, (member, ids))| {
        let position = (0..member.picks).find(|&position| row_of(member, ids, position).is_none())?;
        let (value, position, samples) = (ids.get(position) as u64, position as u32, member.rows as u32);
        Some(Fault { kind: BAD_ID, value, position, bag: number as u32, samples, ..Fault::default() })
    });
    fault.map_or(Ok(()), |fault| view::report(&selection.report, fault)).map(|()| ids)
}

#[inline(always)]
fn row_of(member: &Member, ids: &IntegersView<'_>, position: usize) -> Option<usize> {
    Some(ids.get(position) as usize).filter(|&row| row < member.rows)
}

fn rows_of(bytes: &mut [u8], row_bytes: usize) -> impl IndexedParallelIterator<Item = (usize, &mut [u8])> {
    let row_bytes = row_bytes.max(1);
    bytes.par_chunks_exact_mut(row_bytes).enumerate().with_min_len(TASK_BYTES.div_ceil(row_bytes))
}

pub fn select_rows(SelectRows(selection): &SelectRows) -> Result<()> {
    let row_bytes = |member: &Member| member.width * selection.format.bytes();
    let is_large =
        selection.members.iter().map(|member| member.picks * row_bytes(member)).sum::<usize>() >= UNCACHED_BYTES;
    selection.members.par_iter().zip(checked_ids(selection)?).try_for_each(|(member, ids)| {
        let (row_bytes, input) = (row_bytes(member), View::<u8>::of(&member.by_row)?);
        let (output, task_rows) =
            (view::write::<u8>(&member.by_pick, member.picks * row_bytes)?, TASK_BYTES.div_ceil(row_bytes.max(1)));
        output.par_chunks_mut(task_rows * row_bytes.max(1)).enumerate().for_each(|(task, output)| {
            let mut output = Appender::new(output, is_large);
            for position in task * task_rows..member.picks.min((task + 1) * task_rows) {
                if let Some(later) = row_of(member, &ids, (position + AHEAD.0).min(member.picks - 1)) {
                    input.prefetch(later * row_bytes, row_bytes.min(AHEAD.1));
                }
                match row_of(member, &ids, position) {
                    Some(row) => output.copy(input.slice(row * row_bytes..(row + 1) * row_bytes)),
                    None => output.zeros(row_bytes),
                }
            }
        });
        Ok(())
    })
}

pub fn scratch_bytes(SumPicks(selection): &SumPicks) -> usize {
    4 * (selection.starts() + selection.picks())
}

/// A counting sort. The picks of `row` end up in `positions`, from `starts[row]` up to the next start.
fn sort_picks(member: &Member, ids: &IntegersView<'_>, starts: &mut [u32], positions: &mut [u32]) {
    let picks = (0..member.picks).filter_map(|position| Some((position, row_of(member, ids, position)?)));
    starts.fill(0);
    picks.clone().for_each(|(_, row)| starts[row] += 1);
    (1..starts.len()).for_each(|row| starts[row] += starts[row - 1]);
    for (position, row) in picks.rev() {
        starts[row] -= 1;
        positions[starts[row] as usize] = position as u32;
    }
}

/// One member's output gradient, in the order of its rows.
struct Sorted<'a> {
    format: Format,
    row_bytes: usize,
    gradient: View<'a, u8>,
    starts: &'a [u32],
    positions: &'a [u32],
}

impl Sorted<'_> {
    #[inline(always)]
    fn sum_row(&self, row: usize, output: &mut [u8], [total, segment, room]: &mut [[f32; COLUMNS]; 3]) {
        let (first, end) = (self.starts[row] as usize, self.starts[row + 1] as usize);
        let piece_bytes = COLUMNS * self.format.bytes();
        for (piece, output) in output.chunks_mut(piece_bytes).enumerate() {
            let columns = output.len() / self.format.bytes();
            let start_of = |position: u32| position as usize * self.row_bytes + piece * piece_bytes;
            total[..columns].fill(0.0);
            for start in (first..end).step_by(SEGMENT as usize) {
                segment[..columns].fill(0.0);
                for item in start..end.min(start + SEGMENT as usize) {
                    if let Some(&later) = self.positions.get(item + AHEAD.0) {
                        self.gradient.prefetch(start_of(later), output.len().min(AHEAD.1));
                    }
                    let at = start_of(self.positions[item]);
                    add_scaled(segment, 1.0, widen(self.format, self.gradient.slice(at..at + output.len()), room));
                }
                add_scaled(total, 1.0, &segment[..columns]);
            }
            narrow(self.format, &total[..columns], output);
        }
    }
}

pub fn sum_picks(step @ SumPicks(selection): &SumPicks, isa: Isa, scratch: &Buffer) -> Result<()> {
    let mut free = view::write::<u32>(scratch, scratch_bytes(step) / 4)?;
    let share = |member: &Member| {
        let (own, rest) = std::mem::take(&mut free).split_at_mut(member.rows + 1 + member.picks);
        free = rest;
        own.split_at_mut(member.rows + 1)
    };
    let shares: Vec<_> = selection.members.iter().map(share).collect();
    let members = selection.members.par_iter().zip(checked_ids(selection)?).zip(shares);
    members.try_for_each(|((member, ids), (starts, positions))| {
        sort_picks(member, &ids, starts, positions);
        let (format, row_bytes) = (selection.format, member.width * selection.format.bytes());
        let sorted = Sorted { format, row_bytes, gradient: View::of(&member.by_pick)?, starts, positions };
        rows_of(view::write(&member.by_row, member.rows * row_bytes)?, row_bytes).for_each_init(
            || Box::new([[0.0; COLUMNS]; 3]),
            |sums, (row, output)| {
                isa.run(
                    #[inline(always)]
                    || sorted.sum_row(row, output, sums),
                )
            },
        );
        Ok(())
    })
}

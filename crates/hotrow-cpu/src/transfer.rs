//! Kernels that fill and copy rows.
//!
//! - `init_rows` writes one table's initial weights. A task takes consecutive keys.
//! - `move_rows` reads a list of moves, and copies each row between its slot and its home or a staging buffer. A task
//!   takes consecutive moves, and prefetches a burst of them before it copies them.
//! - `publish_moves` copies some of a list's moves to where a host job can read it, on one thread.
//! - `copy_bytes` copies between two buffers. A task takes 32 MiB.

use hotrow_backend::{
    Key, Result, Slot,
    kernel::{CopyBytes, Direction, InitRows, MoveList, MoveRows, PublishMoves},
    records::{Move, STATE_ONLY, SWAP},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    lookahead::BURST_ROWS,
    rows::{RowsView, SlotsView},
    view::Buffers,
};

/// The fewest rows in one task.
const TASK_ROWS: usize = 256;

/// The bytes in one task of a copy: so many that the C library's `memcpy` uses non-temporal stores.
const COPY_TASK_BYTES: usize = 32 << 20;

impl Execute for InitRows {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let InitRows { rows, table, initializer } = self;
        let view = RowsView::of(buffers, rows)?;
        let keys = (0..(table.end - table.start) as usize).into_par_iter().with_min_len(TASK_ROWS);
        keys.map(|key| Key(key as u64)).for_each(|key| {
            // SAFETY: each key comes once and has a place of its own, and other streams use the table only after this
            // kernel.
            let weights = unsafe { view.weights.row_mut((table.start + key.0).0 as usize) };
            isa.run(
                #[inline(always)]
                || initializer.fill(key, rows.format, weights),
            )
        });
        Ok(())
    }
}

/// The position after the moves of the first `buckets` of a list.
fn end_of(buffers: &Buffers, list: &MoveList, buckets: u32) -> Result<usize> {
    let end = buffers.read::<u32>(&list.ends, 0..buckets as usize)?.last().map_or(0, |&end| end as usize);
    Ok(end.min(buffers.listed(list)?.len()))
}

impl Execute for MoveRows {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (listed, positions) =
            (buffers.read::<Move>(&self.moves.buffer, buffers.listed(&self.moves)?)?, self.positions());
        for route in self.routes.iter() {
            let first = end_of(buffers, &self.moves, route.buckets.start)?.max(positions.start as usize);
            let end = end_of(buffers, &self.moves, route.buckets.end)?.min(positions.end as usize);
            if first >= end {
                continue;
            }
            let outside = match &self.packed {
                None => RowsView::of(buffers, &route.home)?,
                Some(packed) => {
                    let start = (first - positions.start as usize) * packed.cell_words as usize;
                    let format = packed.format(route.slots.main.format);
                    RowsView::packed(buffers.rows(&packed.buffer)?, start, end - first, format)
                }
            };
            move_route(self, &listed[first..end], SlotsView::of(buffers, &route.slots)?, outside);
        }
        Ok(())
    }
}

fn move_route(kernel: &MoveRows, listed: &[Move], slots: SlotsView<'_>, outside: RowsView<'_>) {
    let bursts = listed.par_chunks(BURST_ROWS).with_min_len(TASK_ROWS / BURST_ROWS).enumerate();
    bursts.for_each(|(number, burst)| {
        let moves = burst.iter().zip(number * BURST_ROWS..).filter(|(listed, _)| listed.slot != Slot::NONE);
        let moves = moves.map(|(listed, position)| {
            let index = if kernel.packed.is_some() { position } else { listed.place.0 as usize };
            let (outer, inner) = ((&outside, index), slots.find(listed.slot));
            (listed.kind(), if kernel.direction == Direction::In { (outer, inner) } else { (inner, outer) })
        });
        for (_, ((from, from_index), (to, to_index))) in moves.clone() {
            from.prefetch_start(from_index);
            to.prefetch_start(to_index);
        }
        for (kind, ((from, from_index), (to, to_index))) in moves {
            // SAFETY: the two sides are in different buffers, and no two moves of a list have the same slot or, if they
            // write it, the same place. Events keep other streams from writing what a move reads, or touching what it
            // writes.
            unsafe {
                if kind == SWAP {
                    to.weights.row_mut(to_index).swap_with_slice(from.weights.row_mut(from_index));
                    to.state.row_mut(to_index).swap_with_slice(from.state.row_mut(from_index));
                    continue;
                }
                if kind != STATE_ONLY {
                    to.weights.row_mut(to_index).copy_from_slice(from.weights.row(from_index));
                }
                if kernel.with_state {
                    to.state.row_mut(to_index).copy_from_slice(from.state.row(from_index));
                }
            }
        }
    });
}

impl Execute for PublishMoves {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let PublishMoves { moves, buckets, positions, to } = self;
        let end = end_of(buffers, moves, *buckets)?.min(positions.end as usize);
        let published = buffers.read::<Move>(&moves.buffer, 1 + end.min(positions.start as usize)..1 + end)?;
        *buffers.only(to)? = published.len() as u32;
        buffers.write(to, 1..1 + published.len())?.copy_from_slice(published);
        Ok(())
    }
}

impl Execute for CopyBytes {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let from = buffers.read::<u8>(&self.from, self.from_offset..self.from_offset + self.bytes)?;
        let to = buffers.write(&self.to, self.to_offset..self.to_offset + self.bytes)?;
        to.par_chunks_mut(COPY_TASK_BYTES)
            .zip(from.par_chunks(COPY_TASK_BYTES))
            .for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }
}

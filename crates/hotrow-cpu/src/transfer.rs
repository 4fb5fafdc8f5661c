use hotrow_backend::{
    Result,
    kernel::{CopyBytes, Direction, FarIndex, InitRows, MoveRows, PublishMoves},
    records::{Move, NONE, STATE_ONLY},
};
use rayon::prelude::*;

use crate::view::{self, RowsView, SlotsView, View};

/// Rows in one task.
const TASK_ROWS: usize = 256;

/// Large enough that the C library writes past the caches.
const COPY_TASK_BYTES: usize = 32 << 20;

pub fn init_rows(InitRows { rows, table, initializer }: &InitRows) -> Result<()> {
    let view = RowsView::of(rows)?;
    let ids = (0..(table.end - table.start) as usize).into_par_iter().with_min_len(TASK_ROWS);
    ids.for_each(|id| initializer.fill(id as u64, rows.format, view.weights_mut(table.start as usize + id)));
    Ok(())
}

pub fn move_rows(step: &MoveRows) -> Result<()> {
    let (slots, far) = (SlotsView::of(&step.slots)?, RowsView::of(&step.far)?);
    let moves = view::listed(&step.moves)?.par_iter().with_min_len(TASK_ROWS).enumerate();
    moves.filter(|(_, listed)| listed.slot != NONE).for_each(|(place, listed)| {
        let near = slots.find(listed.slot);
        let far = (&far, if step.far_index == FarIndex::Row { listed.row as usize } else { place });
        let (from, to) = if step.direction == Direction::In { (far, near) } else { (near, far) };
        if listed.run != STATE_ONLY {
            to.0.weights_mut(to.1).copy_from_slice(from.0.weights(from.1));
        }
        if step.with_state {
            to.0.state_mut(to.1).copy_from_slice(from.0.state_mut(from.1));
        }
    });
    Ok(())
}

pub fn publish_moves(PublishMoves { moves, to }: &PublishMoves) -> Result<()> {
    let with_header = 1 + View::<u32>::of(&moves.buffer)?.get(0) as usize;
    view::write::<Move>(to, with_header)?.copy_from_slice(view::read(&moves.buffer, with_header)?);
    Ok(())
}

pub fn copy_bytes(step: &CopyBytes) -> Result<()> {
    let from = View::<u8>::of(&step.from)?.slice(step.from_offset..step.from_offset + step.bytes);
    let to = View::of(&step.to)?.slice_mut(step.to_offset..step.to_offset + step.bytes);
    to.par_chunks_mut(COPY_TASK_BYTES)
        .zip(from.par_chunks(COPY_TASK_BYTES))
        .for_each(|(to, from)| to.copy_from_slice(from));
    Ok(())
}

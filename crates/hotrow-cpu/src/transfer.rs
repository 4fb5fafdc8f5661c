use hotrow_backend::{
    Result,
    kernel::{CopyBytes, Direction, FarIndex, InitRows, MoveRows, PublishMoves},
    records::{Move, NONE, STATE_ONLY},
};
use rayon::prelude::*;

use crate::view::{self, RowsView, SlotsView, View};

/// Rows in one task.
const TASK_ROWS: usize = 256;

pub fn init_rows(InitRows { rows, table, initializer }: &InitRows) -> Result<()> {
    let (view, width) = (RowsView::of(rows)?, rows.format.width as usize);
    let ids = (0..(table.end - table.start) as usize).into_par_iter().with_min_len(TASK_ROWS);
    ids.for_each(|id| initializer.fill(id as u64, view.weights_mut(table.start as usize + id, width)));
    Ok(())
}

pub fn move_rows(step: &MoveRows) -> Result<()> {
    let (slots, far) = (SlotsView::of(&step.slots)?, RowsView::of(&step.far)?);
    let width = step.far.format.width as usize;
    let state = if step.with_state { step.far.format.state as usize } else { 0 };
    let moves = view::listed(&step.moves)?.par_iter().with_min_len(TASK_ROWS).enumerate();
    moves.filter(|(_, listed)| listed.slot != NONE).for_each(|(place, listed)| {
        let near = slots.find(listed.slot);
        let far = (&far, if step.far_index == FarIndex::Row { listed.row as usize } else { place });
        let (from, to) = if step.direction == Direction::In { (far, near) } else { (near, far) };
        if listed.run != STATE_ONLY {
            to.0.weights_mut(to.1, width).copy_from_slice(from.0.weights(from.1, 0, width));
        }
        if state > 0 {
            to.0.state_mut(to.1, state).copy_from_slice(from.0.state_mut(from.1, state));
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
    View::of(&step.to)?.slice_mut(step.to_offset..step.to_offset + step.bytes).copy_from_slice(from);
    Ok(())
}

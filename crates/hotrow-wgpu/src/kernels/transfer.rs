use hotrow_backend::{
    Page, Result,
    kernel::{CopyBytes, Direction, FarIndex, InitRows, MoveRows, PublishMoves},
    records,
};
use hotrow_shaders::wgsl;

use super::{BLOCK, Queue, whole};
use crate::shader::Module;

pub const TRANSFER: Module = Module::new("transfer", &[wgsl::FLOATS, wgsl::TRANSFER]);

/// Enough threads to keep the link to the host busy. Every pair of pages takes a launch, most of which find no work.
const LINK_THREADS: usize = 1024 * BLOCK;

records! {
    pub struct PageView {
        first_row: u64,
        rows: u32,
        pitch: u32,
        state_start: u32,
        state_pitch: u32,
        padding: u64,
    }

    pub struct TransferParams {
        near: PageView,
        far: PageView,
        words: u32,
        state: u32,
        lanes: u32,
        by_row: u32,
        inward: u32,
        row_key: u32,
        column_key: u32,
        step: f32,
        first_id: u64,
        first_in_page: u32,
        rows: u32,
        width: u32,
        encoding: u32,
    }
}

fn view_of(first_row: u64, page: &Page) -> PageView {
    let (state_start, state_pitch) = (page.state_start as u32, page.state_pitch as u32);
    PageView { first_row, rows: page.rows as u32, pitch: page.pitch as u32, state_start, state_pitch, padding: 0 }
}

pub(super) fn init_rows(queue: &Queue<'_, '_>, InitRows { rows, table, initializer }: &InitRows) -> Result<()> {
    for page in rows.pages.iter() {
        let (first, end) = (table.start.max(page.first_row), table.end.min(page.first_row + page.rows));
        let params = TransferParams {
            far: view_of(page.first_row, page),
            words: rows.format.words(),
            width: rows.format.width,
            encoding: rows.format.encoding as u32,
            row_key: initializer.keys[0],
            column_key: initializer.keys[1],
            step: initializer.step,
            first_id: first - table.start,
            first_in_page: (first - page.first_row) as u32,
            rows: end.saturating_sub(first) as u32,
            ..TransferParams::default()
        };
        let threads = (params.rows * params.words) as usize;
        queue.threads((TRANSFER, "init_rows"), threads, &params, &[("far", whole(&page.buffer)?)])?;
    }
    Ok(())
}

pub(super) fn move_rows(queue: &Queue<'_, '_>, step: &MoveRows) -> Result<()> {
    let (words, state) = (step.far.format.words(), if step.with_state { step.far.format.state } else { 0 });
    let lanes = (words + state).next_power_of_two().min(32);
    let by_row = step.far_index == FarIndex::Row;
    let threads = step.moves.capacity * lanes as usize;
    let threads = if queue.backend.info.emulated { threads } else { threads.min(LINK_THREADS) };
    for far in step.far.pages.iter().filter(|far| by_row || far.first_row < step.moves.capacity as u64) {
        for (first_slot, near) in step.slots.pages() {
            let params = TransferParams {
                near: view_of(first_slot, near),
                far: view_of(far.first_row, far),
                words,
                state,
                lanes,
                by_row: by_row.into(),
                inward: (step.direction == Direction::In).into(),
                ..TransferParams::default()
            };
            let bindings =
                [("list", whole(&step.moves.buffer)?), ("near", whole(&near.buffer)?), ("far", whole(&far.buffer)?)];
            queue.threads((TRANSFER, "move_rows"), threads, &params, &bindings)?;
        }
    }
    Ok(())
}

pub(super) fn publish_moves(queue: &Queue<'_, '_>, PublishMoves { moves, to }: &PublishMoves) -> Result<()> {
    let bindings = [("list", whole(&moves.buffer)?), ("published", whole(to)?)];
    queue.threads((TRANSFER, "publish_moves"), moves.capacity + 1, &TransferParams::default(), &bindings)
}

pub(super) fn copy_bytes(queue: &Queue<'_, '_>, step: &CopyBytes) -> Result<()> {
    queue.launch.admit("copy_bytes", 1, 1)?;
    let (from, to) = (step.from.handle()?, step.to.handle()?);
    queue.backend.gpu.encode(|encoder| {
        encoder.copy_buffer_to_buffer(from, step.from_offset as u64, to, step.to_offset as u64, step.bytes as u64);
    });
    Ok(())
}

//! Launches `transfer.cu`, and copies bytes.

use hotrow_backend::{
    Key, Result,
    init::InitialValues,
    kernel::{CopyBytes, InitRows, PublishMoves},
    records,
};

use super::{ConstPtr, Enqueue, ListHeader, MutPtr, Queue, address_of, modules, pointer};
use crate::Address;

/// Blocks that fill the link. More would only take multiprocessors from the work beside them.
const LINK_BLOCKS: usize = 32;

records! {
    pub struct TransferParams {
        list: MutPtr<ListHeader>,
        ends: ConstPtr<u32>,
        published: MutPtr<ListHeader>,
        /// The first row that `init_rows` writes.
        weights: MutPtr<u32>,
        first_key: Key,
        rows: u64,
        buckets: u32,
        first_position: u32,
        end_position: u32,
        pitch: u32,
        words: u32,
        width: u32,
        encoding: u32,
        values: InitialValues,
        padding: u32,
    }
}

modules! {
    TRANSFER(TransferParams),
}

impl Enqueue for InitRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let InitRows { rows, table, initializer } = self;
        let page = &rows.pages[0];
        let params = TransferParams {
            weights: pointer(&page.buffer)?.offset(table.start.0 as usize * page.pitch),
            pitch: page.pitch as u32,
            first_key: initializer.first_key,
            rows: table.end - table.start,
            words: rows.format.words(),
            width: rows.format.width,
            encoding: rows.format.encoding as u32,
            values: initializer.values(),
            ..TransferParams::default()
        };
        queue.threads("init_rows", params.rows as usize * params.words as usize, &params)
    }
}

impl Enqueue for PublishMoves {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let PublishMoves { moves, buckets, positions, to } = self;
        let params = TransferParams {
            list: pointer(&moves.buffer)?,
            ends: pointer(&moves.ends)?,
            published: pointer(to)?,
            buckets: *buckets,
            first_position: positions.start,
            end_position: positions.end,
            ..TransferParams::default()
        };
        queue.blocks("publish_moves", queue.blocks_for(positions.len() + 1).min(LINK_BLOCKS), &params)
    }
}

impl Enqueue for CopyBytes {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        queue.launch.admit("copy_bytes", 1, 1)?;
        let from = address_of(&self.from)? + self.from_offset as Address;
        let to = address_of(&self.to)? + self.to_offset as Address;
        // SAFETY: the launcher has checked both ranges.
        queue.send("copy_bytes", |driver, stream| unsafe { driver.copy(stream, to, from, self.bytes) })
    }
}

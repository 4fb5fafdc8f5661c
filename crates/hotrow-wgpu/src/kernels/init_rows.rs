//! Launches `init_rows.wgsl`, which writes a table's initial values.

use hotrow_backend::{Key, Result, init::InitialValues, kernel::InitRows, records};

use super::{Enqueue, Queue, modules, whole};

modules! {
    INIT(InitParams) = [FLOATS, INITIAL, INIT_ROWS],
}

records! {
    pub struct InitParams {
        /// The key of the first row to write.
        first_key: Key,
        /// The index of that row in its page.
        first_in_page: u32,
        rows: u32,
        width: u32,
        encoding: u32,
        words: u32,
        /// The words from one row's weights to the next.
        pitch: u32,
        values: InitialValues,
    }
}

impl Enqueue for InitRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let InitRows { rows, table, initializer } = self;
        let (row_bytes, most_bytes) = (4 * rows.format.words() as usize, queue.backend.bulk_bytes());
        let piece_rows = (most_bytes / row_bytes).max(1);
        let pieces = rows.pages.iter().flat_map(|page| {
            let (first, end) = (table.start.0.max(page.first), table.end.0.min(page.first + page.rows));
            (first..end).step_by(piece_rows).map(move |first| (page, first, (end - first).min(piece_rows as u64)))
        });
        for (page, first, count) in pieces {
            queue.gpu().make_room_for(count as usize * row_bytes, most_bytes)?;
            let params = InitParams {
                pitch: page.pitch as u32,
                words: rows.format.words(),
                width: rows.format.width,
                encoding: rows.format.encoding as u32,
                values: initializer.values(),
                first_key: initializer.first_key + (first - table.start.0),
                first_in_page: (first - page.first) as u32,
                rows: count as u32,
            };
            let threads = (params.rows * params.words) as usize;
            queue.threads((INIT, "init_rows"), threads, &params, &[("page", whole(&page.buffer)?)])?;
        }
        Ok(())
    }
}

//! Reads all the rows of a table that were ever written, from the files and from memory. It writes nothing to an
//! undamaged store, whose disk may be full. No worker may be busy during any of these calls.

use std::ops::{ControlFlow, Range};

use bytemuck::cast_slice_mut;
use hotrow_backend::{Key, Result, error};

use super::{DiskStore, Found, Open, engine_key, keys::SHELF_PLACES, lost, split_engine_key};
use crate::files::damaged;

impl DiskStore {
    /// Notes which rows are newest in the L2 cache or a write buffer, so that [`Self::count_written`],
    /// [`Self::read_written`] and [`Self::lost`] see them. No worker may be busy.
    pub fn list_rows_in_memory(&mut self) -> Result<()> {
        self.shared.poison.check()?;
        self.keys_in_memory = self.shared.with(|open| {
            let mut keys = open.engine.buffered();
            open.groups.iter().for_each(|group| keys.extend(group.cache.dirty_keys()));
            keys.sort_unstable();
            keys.dedup();
            Ok(keys)
        })?;
        Ok(())
    }

    /// How many rows of a table were ever written, as of the last [`Self::list_rows_in_memory`]. It fails if any is
    /// lost. An error of `check`, which is asked now and then, stops the count.
    pub fn count_written(&self, table: usize, check: impl Fn() -> Result<()>) -> Result<u64> {
        let count = self.survey(table, check)?;
        self.check_none_lost(table, self.keys(table, Key(0))).map(|()| count)
    }

    /// Reads all of a table, so that the damage to it is known, and counts the rows that are left. An error of `check`
    /// stops it.
    pub fn survey(&self, table: usize, check: impl Fn() -> Result<()>) -> Result<u64> {
        const ROWS_BETWEEN_CHECKS: u64 = 1 << 14;
        let (mut count, mut checked) = (0, Ok(()));
        self.scan(self.keys(table, Key(0)), |_, _| {
            count += 1;
            if count % ROWS_BETWEEN_CHECKS == 0 {
                checked = check();
            }
            if checked.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        checked.map(|()| count)
    }

    /// The ids and packed words of at most `most` written rows, from `first_id` on. It fails if one among them is lost.
    pub fn read_written(&self, table: usize, first_id: Key, most: usize) -> Result<(Vec<Key>, Vec<u32>)> {
        let (format, mut words, mut in_memory, mut all_fit) =
            (self.contents.format(table), Vec::new(), Vec::new(), true);
        let ids = self.first_written(table, self.keys(table, first_id), most, |key, row| {
            let start = words.len();
            words.resize(start + format.packed_pitch(), 0);
            match row {
                None => in_memory.push((key, start)),
                Some(row) if row.len() != format.bytes() => all_fit = false,
                Some(row) => cast_slice_mut(&mut words[start..])[..row.len()].copy_from_slice(row),
            }
        })?;
        self.shared.with(|open| {
            if !all_fit {
                return Err(damaged("a row has the wrong size"));
            }
            read_from_memory(open, self.contents.engine_number(table), &in_memory, &mut words)
        })?;
        // Version 1 of the store could hold NaN and infinity.
        words.chunks_mut(format.packed_pitch()).for_each(|row| format.make_finite(row));
        Ok((ids, words))
    }

    /// The first `most` of `ids` whose rows were ever written, as of the last [`Self::list_rows_in_memory`]. It fails if a
    /// row before the last of them is lost.
    pub fn written_ids(&self, table: usize, ids: Range<Key>, most: usize) -> Result<Vec<Key>> {
        let first = self.keys(table, ids.start).start;
        self.first_written(table, first..first + (ids.end - ids.start), most, |_, _| {})
    }

    /// Passes `visit` each written engine key of a table in order, with its value unless that is in memory.
    pub(super) fn each_written(&self, table: usize, mut visit: impl FnMut(u64, Option<&[u8]>)) -> Result<()> {
        self.scan(self.keys(table, Key(0)), |key, value| {
            visit(key, value);
            ControlFlow::Continue(())
        })
    }

    /// Scans a table's engine `keys` until it has found `most` rows, and returns their ids. It fails if it passed a lost row.
    fn first_written(
        &self,
        table: usize,
        mut keys: Range<u64>,
        most: usize,
        mut visit: impl FnMut(u64, Option<&[u8]>),
    ) -> Result<Vec<Key>> {
        let mut ids = Vec::new();
        self.scan(keys.clone(), |key, row| {
            visit(key, row);
            ids.push(split_engine_key(key).1);
            if ids.len() < most {
                return ControlFlow::Continue(());
            }
            keys.end = key + 1;
            ControlFlow::Break(())
        })?;
        self.check_none_lost(table, keys).map(|()| ids)
    }

    /// The ids of a table's rows that are known to be lost, as of the last [`Self::list_rows_in_memory`].
    pub fn lost(&self, table: usize) -> Result<Vec<Range<u64>>> {
        self.lost_ids(self.keys(table, Key(0)))
    }

    /// Makes a table's lost rows count as never written.
    pub fn reset_lost(&mut self, table: usize) -> Result<()> {
        self.shared.with(|open| {
            open.engine.damage().forget(self.keys(table, Key(0)));
            // A lost row may have been cached before its block was damaged.
            open.groups.iter().for_each(|group| group.cache.forget_clean());
            Ok(())
        })
    }

    fn check_none_lost(&self, table: usize, keys: Range<u64>) -> Result<()> {
        let first = self.lost_ids(keys)?.first().map(|ids| Key(ids.start));
        self.shared.named(first.map_or(Ok(()), |id| Err(lost(&self.contents.tables[table].name, id))))
    }

    /// The ids of the lost rows among `keys`, which are engine keys of one table.
    fn lost_ids(&self, keys: Range<u64>) -> Result<Vec<Range<u64>>> {
        let (mut lost, first_key) = (Vec::new(), engine_key(split_engine_key(keys.start).0, Key(0)));
        for suspects in self.shared.with(|open| Ok(open.engine.damage().within(keys)))? {
            let mut next = suspects.start;
            let mut add_up_to = |end: u64| {
                lost.extend((next < end).then(|| next - first_key..end - first_key));
                next = end + 1;
                ControlFlow::Continue(())
            };
            self.scan(suspects.clone(), |rewritten, _| add_up_to(rewritten))?;
            let _ = add_up_to(suspects.end);
        }
        Ok(lost)
    }

    /// Passes `visit` each written engine key in order, with its row unless that is in memory. It repairs any damage.
    fn scan(&self, mut keys: Range<u64>, mut visit: impl FnMut(u64, Option<&[u8]>) -> ControlFlow<()>) -> Result<()> {
        self.despite_damage(|open| {
            let (rest, mut flow) = (keys.clone(), ControlFlow::Continue(()));
            let [first, end] =
                [rest.start, rest.end].map(|bound| self.keys_in_memory.partition_point(|&key| key < bound));
            let mut in_memory = self.keys_in_memory[first..end].iter().copied().peekable();
            open.engine.scan(rest, &mut |stored, row| {
                while flow.is_continue()
                    && let Some(key) = in_memory.next_if(|&key| key <= stored)
                {
                    (flow, keys.start) = (visit(key, None), key + 1);
                }
                if flow.is_continue() && keys.start <= stored {
                    (flow, keys.start) = (visit(stored, Some(row)), stored + 1);
                }
                flow
            })?;
            if flow.is_continue() {
                let _ = in_memory.try_for_each(|key| visit(key, None));
            }
            Ok(())
        })
    }

    fn keys(&self, table: usize, first_id: Key) -> Range<u64> {
        let of_table = || (self.contents.engine_number(table), self.contents.tables[table].rows);
        let (number, ids) = self.shelf_at(table).map_or_else(of_table, |number| (number, SHELF_PLACES));
        engine_key(number, Key(0)) + first_id.0..engine_key(number, Key(0)) + ids
    }
}

/// Reads rows of one table into `words`. Each of `rows` is an engine key, and the word at which its row goes.
fn read_from_memory(open: &Open, table: usize, rows: &[(u64, usize)], words: &mut [u32]) -> Result<()> {
    let unlisted = || error!(Io, "a row that was written has gone");
    let mut group = None;
    for &(key, start) in rows {
        group = group.or_else(|| open.groups.iter().find(|group| group.tables.iter().any(|&(_, ours)| ours == table)));
        let group = group.ok_or_else(unlisted)?;
        let row = cast_slice_mut(&mut words[start..][..group.format.bytes() / 4]);
        if !group.cache.read(key, row) && open.engine.get(&[key], row)? != [Found::Row] {
            return Err(unlisted());
        }
    }
    Ok(())
}

//! Making a tree with damaged blocks whole again, at the cost of the rows that were in them.

use std::ops::{Range, RangeInclusive};

use lsm_tree::{InternalValue, Result};

use super::{
    index_cache::IndexCache,
    sealed::{self, Sealed, number_of},
    search::{Lookup, Snapshot},
};

/// If a damaged block is for no more keys than this, its file's filter is asked about each one.
const MOST_TRIED_KEYS: u64 = 1 << 20;

/// What the damage in a tree's files costs.
#[derive(Default)]
pub struct Survey<'a> {
    pub damaged: Vec<&'a Sealed>,
    /// Every key whose newest row may have been in a damaged block is in one of these.
    pub lost: Vec<Range<u64>>,
    /// The lost keys that may have an older row, which must not be taken for the newest. They rise.
    pub stale: Vec<u64>,
}

fn overlap(one: &RangeInclusive<u64>, other: &RangeInclusive<u64>) -> bool {
    one.start() <= other.end() && other.start() <= one.end()
}

/// Reads all the files.
pub fn survey<'a>(snapshot: &'a Snapshot, indexes: &IndexCache) -> Result<Survey<'a>> {
    let (mut survey, mut holes) = (Survey::default(), Vec::new());
    for file in snapshot.files() {
        if !sealed::is_sound(&file.table.path)? {
            survey.damaged.push(file);
            for (keys, handle) in file.blocks()? {
                holes.extend(file.rows(handle)?.is_none().then_some(keys));
            }
        }
    }
    let mut search = snapshot.search(indexes);
    for hole in holes {
        let suspects = if hole.end() - hole.start() < MOST_TRIED_KEYS {
            hole.collect()
        } else {
            survey.lost.push(*hole.start()..hole.end().saturating_add(1));
            keys_with_rows(snapshot, &hole)?
        };
        for key in suspects {
            if matches!(search.find(key)?, Lookup::Damaged) {
                survey.lost.push(key..key + 1);
                survey.stale.push(key);
            }
        }
    }
    survey.stale.sort_unstable();
    survey.stale.dedup();
    Ok(survey)
}

/// The keys in `hole` that any file has a row for.
fn keys_with_rows(snapshot: &Snapshot, hole: &RangeInclusive<u64>) -> Result<Vec<u64>> {
    let mut found = Vec::new();
    for file in snapshot.files().filter(|file| overlap(&file.keys, hole)) {
        for (_, handle) in file.blocks()?.into_iter().filter(|(keys, _)| overlap(keys, hole)) {
            for row in file.rows(handle)?.unwrap_or_default() {
                found.extend(Some(number_of(&row.key.user_key)?).filter(|key| hole.contains(key)));
            }
        }
    }
    Ok(found)
}

/// Rewrites a file without its damaged blocks. The tree that it belongs to must not read it again.
pub fn drop_damaged_blocks(file: &Sealed) -> Result<()> {
    let (mut blocks, mut is_empty) = (file.blocks()?.into_iter(), true);
    sealed::rewrite(&file.table.path, || {
        let Some((_, handle)) = blocks.next() else {
            // A file cannot be empty. This key was in a damaged block, so it is lost or has a newer row.
            let filler = InternalValue::new_tombstone(file.keys.start().to_be_bytes(), 0);
            return Ok(std::mem::take(&mut is_empty).then(|| vec![filler]));
        };
        let rows = file.rows(handle)?.unwrap_or_default();
        is_empty &= rows.is_empty();
        Ok(Some(rows))
    })
}

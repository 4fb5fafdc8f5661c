//! The part of `look_up` that searches a patch.

use hotrow_backend::{
    Key, Slot, host,
    kernel::{PatchCell, PatchIndex, Readable},
    records::{Feature, NONE},
};

use crate::Isa;

/// The cells of this many ids are prefetched together.
const BURST: usize = 128;

/// Gives each of a feature's `ids` its row in the patch, or [`NONE`]. One that the patch has, or has removed, loses its slot.
#[inline(never)]
pub fn find_patched<T: Copy + Into<i64>>(
    isa: Isa,
    tables: &Readable,
    patch: PatchIndex<'_>,
    feature: &Feature,
    ids: &[T],
    slots: &mut [Slot],
    rows: &mut [u32],
) {
    let is_keyed = feature.is_keyed();
    let PatchCell { id: first, owner, .. } = match is_keyed {
        true => PatchCell::of_key(feature.first_row.0 as u32, Key(0)),
        false => PatchCell::of_row(feature.first_row),
    };
    let sought = |&id: &T| PatchCell { id: first.wrapping_add(id.into().cast_unsigned()), owner, row: 0 };
    for ((ids, slots), rows) in ids.chunks(BURST).zip(slots.chunks_mut(BURST)).zip(rows.chunks_mut(BURST)) {
        isa.run(
            #[inline(always)]
            || rows.iter_mut().zip(ids).for_each(|(at, id)| *at = patch.first_cell(sought(id)) as u32),
        );
        rows.iter().for_each(|&at| host::prefetch_line(patch.cells.as_ptr().wrapping_add(at as usize).cast()));
        for ((id, slot), row) in ids.iter().zip(slots).zip(rows) {
            let key = Key((*id).into().cast_unsigned());
            let is_read = if is_keyed { tables.padding_key != Some(key) } else { key.0 < feature.rows };
            let found = patch.search_from(*row as usize, sought(id)).ok().filter(|_| is_read);
            (*slot, *row) = found.map_or((*slot, NONE), |at| (Slot::NONE, patch.cells[at].row));
        }
    }
}

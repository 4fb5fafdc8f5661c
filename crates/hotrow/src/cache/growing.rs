//! What the cache does when the pools of keyed tables grow. The ways and their rows stay, so the cache stays warm. The
//! homes, the map of places and the area are replaced.

use std::{collections::BTreeMap, mem::offset_of, sync::Arc};

use hotrow_backend::{
    Launcher, Memory, RowOrder, Stream,
    kernel::{CopyBytes, Lasting},
    records::{NONE, TableTally},
};

use super::{Area, Cache, CacheShape, Fixed, GroupRows, directory};
use crate::{
    Result,
    home::{HostRows, MAP_BYTES_A_ROW, Path},
    memory::{Allocator, copy_rows},
    tables::Catalog,
};

/// The parts of a cache for larger pools, allocated but still empty.
pub struct Grown {
    fixed: Fixed,
    area: Area,
    /// The new homes in host memory of the staged groups that grow.
    staged: BTreeMap<usize, HostRows>,
}

impl Cache {
    /// Allocates what `shape` needs beyond this cache's own, from which it may differ only in its pools' rows.
    pub fn grown(&self, launcher: &Launcher, catalog: &Catalog, shape: CacheShape) -> Result<Grown> {
        let (allocator, mut rows, mut staged) = (Allocator::new(launcher), Vec::new(), BTreeMap::new());
        for ((group, old), kept) in shape.groups.iter().zip(&self.shape().groups).zip(&self.fixed.rows) {
            let mut home = kept.home.clone();
            if group.rows > old.rows && group.path != Path::Staged {
                home = allocator.rows(&group.name, group.rows, group.format, RowOrder::Packed, Memory::HostVisible)?;
            } else if group.rows > old.rows && !catalog.is_on_disk(group.number) {
                let home = HostRows::in_memory(group.rows, group.format, std::iter::empty());
                staged.insert(group.number, home.map_err(|error| error.during(&group.name))?);
            }
            rows.push(GroupRows { ways: kept.ways.clone(), home });
        }
        let lasting = Lasting { map: directory::map_of_places(&allocator, &shape)?, ..self.fixed.lasting.clone() };
        let fixed = Fixed { shape, lasting, rows, ..self.fixed };
        Ok(Grown { area: fixed.area_if_it_fits(&allocator, self.area.room, &self.area.needs)?, fixed, staged })
    }

    /// Copies its homes and its map into `grown`, and takes that. It needs what [`Self::replace_area`] does.
    pub fn take_grown(
        &mut self,
        launcher: &Launcher,
        catalog: &Catalog,
        Grown { fixed, area, staged }: Grown,
    ) -> Result<()> {
        let old = std::mem::replace(&mut self.fixed, fixed);
        for ((group, from), to) in old.shape.groups.iter().zip(&old.rows).zip(&self.fixed.rows) {
            if from.home.count() < to.home.count() {
                copy_rows(launcher, &from.home, &to.home, RowOrder::Packed)?;
            }
            let starts = [&old, &self.fixed].map(|fixed| fixed.shape.records[group.number].map_start);
            if starts[0] != NONE {
                let [from_offset, to_offset] = starts.map(|start| start as usize * MAP_BYTES_A_ROW as usize);
                let (from, to) = (old.lasting.map.clone(), self.fixed.lasting.map.clone());
                let bytes = (group.rows * MAP_BYTES_A_ROW) as usize;
                launcher.run(Stream::Compute, CopyBytes { from, from_offset, to, to_offset, bytes })?;
            }
        }
        for (group, larger) in staged {
            let homes = Arc::make_mut(&mut self.staged_homes.groups);
            homes.get_mut(&group).map_or(Ok(()), |(home, _)| home.move_into(larger))?;
        }
        for (number, entry) in catalog.entries.iter().enumerate().filter(|(_, entry)| entry.table.is_keyed()) {
            let offset = number * size_of::<TableTally>() + offset_of!(TableTally, first_row);
            launcher.upload(&self.fixed.lasting.table_tallies, offset, &[catalog.first_row(entry)])?;
        }
        self.replace_area(launcher, area)
    }
}

//! The lookup that changes nothing: it checks a request, finds each row wherever it lies, and pools the bags. It has no
//! sort, no plan and no pins, so any number may run at once.

use std::{ops::Range, sync::Arc};

use super::{Accesses, BatchShape, Description, Directory, Group, Integers, Layout, Patch, Region, Report, holds};
use crate::{Buffer, Format, Key, Result, Row, Rows, key_map::KeyMap, records::LookupVerdict};

/// A set of tables as lookups find it.
#[derive(Clone)]
pub struct Readable {
    /// The tables.
    pub layout: Arc<Layout>,
    /// Their groups, with the rows on the device.
    pub groups: Arc<[Group]>,
    /// Each group's rows at home. A group of device tables has none, and nor has one on disk.
    pub homes: Vec<Rows>,
    /// The shape of a batch of one sample. A feature's first bag is then its number.
    pub sample: Arc<BatchShape>,
    /// Holds the sample's [`BatchShape::features`].
    pub features: Buffer,
    /// Holds the sample's [`BatchShape::grouped`].
    pub grouped_features: Buffer,
    /// The cache. Without it every host table's row is read in its own place at home, which must be up to date. The CPU
    /// takes none, and wgpu needs it if there are host tables.
    pub directory: Option<Arc<Directory>>,
    /// The map of keys, if any table is keyed.
    pub keys: Option<Arc<KeyMap>>,
    /// A key that reads zeros in every keyed table.
    pub padding_key: Option<Key>,
    /// Rows that are read in place of the tables' own. wgpu takes none.
    pub patch: Option<Arc<Patch>>,
}

impl Readable {
    /// The shape of the output for so many samples and ids.
    #[inline]
    pub fn output(&self, samples: usize, ids: usize) -> [usize; 2] {
        let first = &self.sample.features[0];
        if self.layout.sequence { [ids, first.width as usize] } else { [samples, first.pitch as usize] }
    }
}

/// Where a lookup notes some of the rows that it was asked for, so that the cache can learn from them later.
#[derive(Clone)]
pub struct Notes {
    /// Gets a [`Row`] for each position that is a multiple of `stride`: that of a cached table, or else
    /// [`Layout::end_row`].
    pub rows: Buffer,
    /// The rows of the buffer that this lookup writes.
    pub range: Range<u32>,
    /// The positions from one noted row to the next.
    pub stride: u32,
}

/// Pools a request of the same number of samples for every feature, with the bits that [`super::Pool`] gives. A row that
/// is not in the cache is read at its home.
#[derive(Clone)]
pub struct Lookup {
    /// The tables. None is on disk.
    pub tables: Arc<Readable>,
    /// The bags of each feature.
    pub samples: usize,
    /// How many ids there are, padding included.
    pub id_count: usize,
    /// The caller's ids.
    pub ids: Integers,
    /// The caller's offsets, or nothing for one id a bag.
    pub offsets: Option<Integers>,
    /// The caller's `f32` weight for each id.
    pub weights: Option<Buffer>,
    /// Gets every element of the result.
    pub output: Buffer,
    /// The output's format.
    pub format: Format,
    /// Whether a bad request's output is all NaN, because nobody will see its fault in time. It needs a side stream.
    pub marks_bad_output: bool,
    /// Whether to note an event after the checks, in [`crate::Launch::checked`]. It needs a side stream.
    pub marks_checks: bool,
    /// One [`LookupVerdict`], which no other lookup uses meanwhile.
    pub verdict: Buffer,
    /// Where bad input is reported.
    pub report: Report,
    /// Where rows are noted, if anywhere.
    pub notes: Option<Notes>,
}

impl Lookup {
    /// The bags of all the features.
    pub fn bags(&self) -> usize {
        self.samples * self.tables.sample.features.len()
    }

    /// The elements of the output.
    pub fn elements(&self) -> usize {
        self.tables.output(self.samples, self.id_count).iter().product()
    }
}

impl Description for Lookup {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.ids.check("ids", self.id_count)?;
        self.offsets.iter().try_for_each(|offsets| offsets.check("offsets", self.bags() + 1))?;
        self.weights.iter().try_for_each(|weights| holds::<f32>("weights", weights, self.id_count))?;
        self.notes.iter().try_for_each(|notes| holds::<Row>("notes", &notes.rows, notes.range.end as usize))?;
        holds::<LookupVerdict>("verdict", &self.verdict, 1)?;
        holds::<u8>("output", &self.output, self.elements() * self.format.bytes())
    }

    fn accesses(&self) -> Accesses {
        let Readable { layout, groups, homes, features, grouped_features, directory, keys, patch, .. } = &*self.tables;
        let rows = groups.iter().flat_map(|group| group.slots.regions()).chain(homes.iter().flat_map(Rows::regions));
        Accesses::default()
            .reads([&self.ids.buffer, features, grouped_features])
            .reads(self.offsets.iter().map(|offsets| &offsets.buffer).chain(&self.weights))
            .reads(rows)
            .reads(directory.iter().flat_map(|directory| directory.searched()).map(Region::from))
            .reads(keys.iter().flat_map(|map| [&map.index, &map.records, &map.clock]))
            .reads(patch.iter().flat_map(|patch| [&patch.cells, &patch.rows, &patch.start_records]))
            .writes([&self.output, &self.verdict, &layout.progress])
            .writes(self.notes.iter().map(|notes| &notes.rows))
            .writes([&self.report])
    }
}

//! What is fixed about a cache when its tables are built: each group's ways and path, and what follows from them.

use hotrow_backend::{
    HostAccess, Info, RowFormat, host,
    records::{CacheGroup, NONE, WAYS},
};

use super::{Claim, share_budget};
use crate::{
    Placement, Result, ensure,
    home::{Chooser, Path},
    tables::Catalog,
};

/// About how many buckets the moves are sorted into. On an H100, rows that are in order to within 16 MiB cross the link
/// as fast as rows in exact order.
const BUCKETS: u64 = 2048;
/// A bucket has at least about this many bytes of rows.
const LEAST_BUCKET_BYTES: u64 = 4 << 20;
/// The most rows of a group that is used in place at home. Its slots then number its ways, its near entries and all its
/// places within 32 bits.
const MOST_ROWS_USED_AT_HOME: u64 = 1 << 30;

/// One group of host or disk tables.
pub struct GroupShape {
    /// Its number among all the groups.
    pub number: usize,
    /// Its tables, as errors name them.
    pub name: String,
    pub rows: u64,
    pub format: RowFormat,
    pub ways: u32,
    pub path: Path,
    /// See [`CacheGroup::spills_home`].
    pub spills_home: bool,
    /// Whether a row is any quicker to reach in a near entry than in a far one.
    pub gains_by_near: bool,
    /// The fraction of the features that read it.
    pub feature_share: f64,
}

impl GroupShape {
    /// Whether a lookup can read its rows at home.
    pub fn is_readable_at_home(&self, info: &Info) -> bool {
        // wgpu numbers them after the cache's slots.
        let has_numbers = info.host_access == HostAccess::Shared || self.rows <= MOST_ROWS_USED_AT_HOME;
        self.path != Path::Staged && has_numbers && (self.format.state == 0 || is_usable_packed(self.format))
    }

    /// Whether its far entries are in the host memory that all such groups share.
    pub fn uses_arena(&self) -> bool {
        !self.spills_home && self.displaceable_rows() > 0
    }

    /// How many of its rows can be without a way, or lose theirs: none if every row has a way of its own.
    pub fn displaceable_rows(&self) -> u64 {
        if is_whole(self.rows, self.ways) { 0 } else { self.rows }
    }
}

fn is_whole(rows: u64, ways: u32) -> bool {
    u64::from(ways) >= rows.next_multiple_of(WAYS.into())
}

/// Whether the kernels that compute on rows can do so in packed order, given that they load whole chunks where the
/// width is a multiple of 4.
fn is_usable_packed(format: RowFormat) -> bool {
    !format.width.is_multiple_of(4) || format.words().is_multiple_of(4) || format.encoding.is_quantized()
}

/// Sums over some groups, which bound what a plan can move. The host never learns which rows missed, or how a batch's
/// ids are spread over the groups.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    pub rows: usize,
    displaceable_rows: usize,
    /// The ways of the groups that have displaceable rows.
    contested_ways: usize,
}

impl Bounds {
    fn of<'a>(groups: impl Iterator<Item = &'a GroupShape>) -> Self {
        groups.fold(Self::default(), |sum, group| Self {
            rows: sum.rows + group.rows as usize,
            displaceable_rows: sum.displaceable_rows + group.displaceable_rows() as usize,
            contested_ways: sum.contested_ways + group.displaceable_rows().min(group.ways.into()) as usize,
        })
    }

    pub fn most_misses(self, ids: usize) -> usize {
        ids.min(self.rows)
    }

    /// How many of `count` rows can be without a way, or lose theirs.
    pub fn displaceable(self, count: usize) -> usize {
        count.min(self.displaceable_rows)
    }

    /// Each miss can push a row out of a way, and each released row can leave the overflow area.
    pub fn most_victims(self, ids: usize, released_ids: usize) -> usize {
        self.displaceable(ids.min(self.contested_ways) + released_ids)
    }
}

pub struct CacheShape {
    pub groups: Vec<GroupShape>,
    /// A record for every group of the catalog, with no overflow entries yet.
    pub records: Vec<CacheGroup>,
    /// How many buckets the moves are sorted into.
    pub buckets: u32,
    /// How many of the buckets, from the first, belong to the groups on the staged path.
    pub staged_buckets: u32,
    /// The rows of the groups that swap.
    pub mapped_rows: u32,
    /// Whether the tables have an optimizer, without which there are never victims.
    pub trains: bool,
    pub all: Bounds,
    pub staged: Bounds,
}

impl CacheShape {
    /// Shares `budget` among the host and disk tables, and chooses their paths. Only tests have a `wanted` path.
    pub fn new(info: &Info, catalog: &Catalog, budget: u64, trains: bool, wanted: Option<Path>) -> Result<Self> {
        let cached =
            Vec::from_iter(catalog.groups.iter().enumerate().filter(|(_, group)| group.placement != Placement::Device));
        let claims = Vec::from_iter(cached.iter().map(|&(number, group)| Claim {
            rows: group.claimed_rows(),
            row_bytes: group.format.bytes() as u64,
            is_vast: catalog.is_on_disk(number) || group.is_pool(),
        }));
        let mut chooser = Chooser::new(info, host::threads()?.count(), wanted);
        let groups = cached.into_iter().zip(share_budget(budget, &claims)).map(|((number, group), ways)| {
            let (rows, format) = (group.row_count(), group.format);
            // A pool keeps its ways and its path as it grows. Its sets are full, so that it is cached whole while it fits,
            // and its map of places is always worth having, beside its far larger map of keys.
            let ways = if group.is_pool() && ways > WAYS { ways - ways % WAYS } else { ways };
            let path = match group.is_pool() {
                _ if catalog.is_on_disk(number) => Path::Staged,
                true => chooser.choose(1, ways, format, trains),
                false => chooser.choose(rows, ways, format, trains && !is_whole(rows, ways)),
            };
            // A launch of wgpu could not bind a whole home beside the cache.
            let is_in_reach = path != Path::Staged && info.host_access == HostAccess::Shared;
            let spills_home =
                is_in_reach && rows <= MOST_ROWS_USED_AT_HOME && is_usable_packed(format) && !is_whole(rows, ways);
            GroupShape {
                number,
                name: catalog.describe_group(number),
                rows,
                format,
                ways,
                path,
                spills_home,
                gains_by_near: !(spills_home && path == Path::Direct && !info.has_link()),
                feature_share: group.features.len() as f64 / catalog.features.len() as f64,
            }
        });
        let groups = Vec::from_iter(groups);
        let mapped: u64 = groups.iter().filter(|group| group.path == Path::Swapping).map(|group| group.rows).sum();
        ensure!(
            mapped < NONE.into(),
            Limit,
            "the host tables would have {mapped} rows that swap, and the limit is {NONE}"
        );
        let (all, staged) =
            (Bounds::of(groups.iter()), Bounds::of(groups.iter().filter(|group| group.path == Path::Staged)));
        let mut shape =
            Self { groups, records: Vec::new(), buckets: 0, staged_buckets: 0, mapped_rows: 0, trains, all, staged };
        shape.lay_out_directory(catalog);
        shape.lay_out_buckets(catalog);
        Ok(shape)
    }

    /// Where a group of the catalog is among the cached ones.
    pub fn index_of(&self, number: usize) -> Option<usize> {
        self.groups.binary_search_by_key(&number, |group| group.number).ok()
    }

    pub fn group(&self, number: usize) -> Option<&GroupShape> {
        self.index_of(number).map(|index| &self.groups[index])
    }

    pub fn ways(&self) -> usize {
        self.groups.iter().map(|group| group.ways as usize).sum()
    }

    pub fn sets(&self) -> u32 {
        self.records.last().map_or(0, |last| last.first_set + last.sets)
    }

    fn lay_out_directory(&mut self, catalog: &Catalog) {
        for (number, group) in catalog.groups.iter().enumerate() {
            let (first_table, end_table) = (group.tables.start as u32, group.tables.end as u32);
            let (first_row, first_set) = (group.rows.start, self.sets());
            let mut record =
                CacheGroup { first_row, first_set, first_table, end_table, map_start: NONE, ..Default::default() };
            if let Some(&GroupShape { rows, ways, path, spills_home, .. }) = self.group(number) {
                (record.ways, record.sets, record.spills_home) = (ways, ways.div_ceil(WAYS).max(1), spills_home.into());
                if path == Path::Swapping {
                    (record.map_start, self.mapped_rows) = (self.mapped_rows, self.mapped_rows + rows as u32);
                }
            }
            self.records.push(record);
        }
    }

    fn lay_out_buckets(&mut self, catalog: &Catalog) {
        // A store sorts the rows that it is asked for by itself.
        let bytes = |group: &GroupShape| group.rows.saturating_mul(group.format.bytes() as u64);
        let in_memory = self.groups.iter().filter(|group| !catalog.is_on_disk(group.number));
        let bucket_bytes = (in_memory.map(bytes).fold(0, u64::saturating_add) / BUCKETS).max(LEAST_BUCKET_BYTES);
        let (staged, others): (Vec<_>, Vec<_>) = self.groups.iter().partition(|group| group.path == Path::Staged);
        for group in staged.into_iter().chain(others) {
            let bucket_rows =
                if catalog.is_on_disk(group.number) { group.rows } else { bucket_bytes / group.format.bytes() as u64 };
            let record = &mut self.records[group.number];
            (record.first_bucket, record.bucket_bits) = (self.buckets, bucket_rows.next_power_of_two().ilog2());
            self.buckets += group.rows.div_ceil(1 << record.bucket_bits) as u32;
            if group.path == Path::Staged {
                self.staged_buckets = self.buckets;
            }
        }
    }
}

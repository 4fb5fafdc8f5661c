//! Launches a lookup: `check_lookup` of `check_ids.cu`, and then `lookup.cu` for each precision.

use hotrow_backend::{
    Encoding, Key, Result, Row,
    kernel::{LongBags, Lookup, PatchCell, Readable, Share},
    records,
    records::{FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Feature, NONE, Verdict},
};

use super::{
    BLOCK, ConstPtr, Enqueue, MutPtr, Queue,
    cache::CacheParams,
    fault_of,
    groups::{GROUPS_A_LAUNCH, Part, SlotsView, parts},
    ids::CheckParams,
    keys::MapView,
    modules, pointer, pointer_at, pointer_or_null,
};

/// The chunks of an 8-bit or 4-bit row that a lane holds.
const QUANTIZED_CHUNKS: u32 = 4;
/// The most lanes in a team. No wave has fewer.
const MOST_LANES: u32 = 32;
/// The ids that a thread of `check_lookup` takes, so that its blocks are few enough to count off quickly.
const CHECKS_A_THREAD: usize = 8;
/// A smaller request is not worth a launch for long bags, unless its bags average [`LONG_MEAN`] ids.
const LEAST_IDS_WITH_LONG_BAGS: usize = 1 << 15;
const LONG_MEAN: usize = 64;

records! {
    /// Where one group's rows are, and how its bags are shared out.
    pub struct LookupGroup {
        slots: SlotsView,
        /// Null for device tables.
        home: ConstPtr<u32>,
        first_row: Row,
        /// The pitch of its rows at home and in the patch.
        home_pitch: u32,
        width: u32,
        /// A team has 2 to this power of lanes.
        lane_bits: u32,
        first_feature: u32,
        first_block: u32,
        blocks_a_feature: u32,
    }

    pub struct LookupParams {
        groups: [LookupGroup; GROUPS_A_LAUNCH],
        /// Its pointers are null if all rows are read at home.
        cache: CacheParams,
        map: MapView,
        /// Null if there is no patch.
        patch: ConstPtr<PatchCell>,
        patch_rows: ConstPtr<u32>,
        patch_starts: ConstPtr<u64>,
        features: ConstPtr<Feature>,
        grouped_features: ConstPtr<Feature>,
        verdict: ConstPtr<Verdict>,
        ids: ConstPtr<()>,
        offsets: ConstPtr<()>,
        weights: ConstPtr<f32>,
        output: MutPtr<()>,
        notes: MutPtr<Row>,
        padding: Key,
        has_padding: u32,
        note_stride: u32,
        first_group: u32,
        group_count: u32,
        feature_count: u32,
        samples: u32,
        bags: u32,
        id_count: u32,
        wide_ids: u32,
        wide_offsets: u32,
        format: u32,
        mean: u32,
        sequence: u32,
        marks_bad_output: u32,
        /// Bags with at least this many ids are left to `look_up_long`.
        long_bag: u32,
        bags_per_id: f32,
        blocks_a_bag: u32,
        last_patch_cell: u32,
        patch_salt: u32,
        unused: u32,
    }
}

const _: () = assert!(size_of::<LookupParams>() <= 4096, "a launch's parameters are limited to 4 KiB");

modules! {
    LOOKUP(LookupParams; QUANTIZED_CHUNKS) for [ENCODING, WEIGHTED, SEARCHES] in [
        [FORMAT_F32, 0, 1], [FORMAT_F16, 1, 0], [FORMAT_INT8, 0, 0], [FORMAT_INT4, 0, 0],
    ],
}

impl Enqueue for Lookup {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Readable { layout, groups, features, grouped_features, keys, padding_key, patch, .. } = &*self.tables;
        let (bags, ids, feature_count) = (self.bags(), self.id_count, self.tables.sample.features.len() as u32);
        let notes =
            self.notes.as_ref().map(|notes| pointer_at(&notes.rows, notes.range.start as usize * size_of::<Row>()));
        let check = CheckParams {
            ids: pointer(&self.ids.buffer)?,
            offsets: pointer_or_null(self.offsets.as_ref().map(|offsets| &offsets.buffer))?,
            features: pointer(features)?,
            verdict: pointer(&self.verdict)?,
            fault: fault_of(&self.report)?,
            progress: pointer(&layout.progress)?,
            rows: notes.transpose()?.unwrap_or_default(),
            end_row: layout.end_row,
            id_count: ids as u32,
            bags: bags as u32,
            feature_count,
            usual_samples: self.samples as u32,
            wide_ids: self.ids.wide.into(),
            wide_offsets: self.offsets.as_ref().is_some_and(|offsets| offsets.wide).into(),
            skips_bad_ids: layout.skips_bad_ids.into(),
            allows_padding: layout.allows_padding.into(),
            bags_per_id: bags as f32 / ids.max(1) as f32,
            noted_rows: self.notes.as_ref().map_or(0, |notes| notes.range.len() as u32),
            is_lookup: 1,
            ..CheckParams::default()
        };
        let resident_blocks = 8 * queue.backend.context.driver.properties().multiprocessors;
        let blocks = ids.max(bags + 1).div_ceil(BLOCK * CHECKS_A_THREAD).min(resident_blocks);
        queue.blocks("check_lookup", blocks, &check)?;
        if self.marks_checks {
            queue.launch.checked = Some(queue.backend.record_on(queue.stream())?);
        }

        let widest = groups.iter().map(|group| group.format().width as usize).fold(1, usize::max);
        let has_long_bags = !layout.sequence && (ids >= LEAST_IDS_WITH_LONG_BAGS || ids >= LONG_MEAN * bags);
        let long = LongBags::of(if has_long_bags { ids } else { 0 }, bags, widest);
        let mut params = LookupParams {
            cache: self.tables.directory.as_deref().map(CacheParams::of).transpose()?.unwrap_or_default(),
            map: keys.as_deref().map(MapView::of).transpose()?.unwrap_or_default(),
            patch: pointer_or_null(patch.as_ref().map(|patch| &patch.cells))?,
            patch_rows: pointer_or_null(patch.as_ref().map(|patch| &patch.rows))?,
            patch_starts: pointer_or_null(patch.as_ref().map(|patch| &patch.start_records))?,
            last_patch_cell: patch.as_ref().map_or(0, |patch| patch.cell_count - 1),
            patch_salt: patch.as_ref().map_or(0, |patch| patch.salt),
            features: check.features,
            grouped_features: pointer(grouped_features)?,
            verdict: check.verdict.cast_const(),
            ids: check.ids,
            offsets: check.offsets,
            weights: pointer_or_null(self.weights.as_ref())?,
            output: pointer(&self.output)?,
            notes: check.rows,
            padding: padding_key.unwrap_or_default(),
            has_padding: padding_key.is_some().into(),
            note_stride: self.notes.as_ref().map_or(NONE, |notes| notes.stride),
            feature_count,
            samples: self.samples as u32,
            bags: check.bags,
            id_count: check.id_count,
            wide_ids: check.wide_ids,
            wide_offsets: check.wide_offsets,
            format: self.format as u32,
            mean: layout.mean.into(),
            sequence: layout.sequence.into(),
            marks_bad_output: self.marks_bad_output.into(),
            long_bag: long.length,
            bags_per_id: check.bags_per_id,
            blocks_a_bag: long.blocks_a_bag,
            ..LookupParams::default()
        };
        let searches = keys.is_some() || groups.iter().any(|group| group.is_cached);
        for part in parts(groups, Share::All) {
            let (blocks, variant) =
                (share_out(self, &part, &mut params)?, [part.encoding, self.weights.is_some().into(), searches.into()]);
            queue.variant_blocks("look_up", variant, blocks, &params)?;
            queue.variant_blocks("look_up_long", variant, long.blocks, &params)?;
        }
        Ok(())
    }
}

/// Describes the groups of one launch in `params`, and returns its blocks.
fn share_out(lookup: &Lookup, part: &Part<'_>, params: &mut LookupParams) -> Result<usize> {
    (params.first_group, params.group_count) = (part.first, part.groups.len() as u32);
    let (is_sequence, mut blocks) = (lookup.tables.layout.sequence, 0);
    for ((view, group), number) in params.groups.iter_mut().zip(part.groups).zip(part.first as usize..) {
        let (format, home) = (group.format(), lookup.tables.homes[number].pages.first());
        let chunks_a_lane = match format.encoding {
            Encoding::F32 => 1,
            Encoding::F16 | Encoding::Bf16 => 2,
            Encoding::Int8 | Encoding::Int4 => QUANTIZED_CHUNKS,
        };
        let lanes_a_bag = format.width.div_ceil(4 * chunks_a_lane);
        let lanes = lanes_a_bag.next_power_of_two().min(MOST_LANES);
        let (teams_a_bag, bags) =
            (lanes_a_bag.div_ceil(lanes), if is_sequence { lookup.id_count } else { lookup.samples });
        let blocks_a_feature = (bags * (teams_a_bag * lanes) as usize).div_ceil(BLOCK);
        *view = LookupGroup {
            slots: SlotsView::of(&group.slots)?,
            home: pointer_or_null(home.map(|page| &page.buffer))?,
            first_row: group.rows.start,
            home_pitch: home.map_or(format.packed_pitch(), |page| page.pitch) as u32,
            width: format.width,
            lane_bits: lanes.ilog2(),
            first_feature: group.features.start as u32,
            first_block: blocks as u32,
            blocks_a_feature: blocks_a_feature as u32,
        };
        blocks = if is_sequence { blocks_a_feature } else { blocks + blocks_a_feature * group.features.len() };
    }
    Ok(blocks)
}

//! The structs that kernels keep in buffers, and the constants that kernels share with the host. Every shader module
//! is given all of them: see [`mod@crate::declarations`].

use crate::{
    Place, Row, Slot,
    declarations::{Declared, Type},
};

/// Declares `u32` constants, and lists them by name for the shaders.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        pub(crate) const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}
pub(crate) use constants;

/// Declares records, and lists them for the shaders.
macro_rules! shared_records {
    ($($(#[$($attribute:tt)*])* pub struct $name:ident $fields:tt)*) => {
        crate::records! { $($(#[$($attribute)*])* pub struct $name $fields)* }
        pub(crate) const RECORDS: &[Type] = &[$($name::TYPE),*];
    };
}

constants! {
    /// No value. As a slot, it marks a bad id, padding, or a row that has no slot yet.
    NONE = u32::MAX;
    /// A run is summed in segments of this many terms from its own start, and then the segments in order. That order
    /// does not depend on where a row is, so neither do the bits of the sum.
    SEGMENT = 128;
    /// Pooling shares out a feature's output in tiles of this many 4-column chunks.
    POOL_TILE = 256;
    /// A block that pools a long bag takes this many chunks of the bag's rows.
    LONG_BAG_CHUNKS = 16;

    /// The input is good.
    SOUND = 0;
    /// An id is outside its table. It reads as zeros, and its batch updates nothing.
    BAD_ID = 1;
    /// The offsets are not a partition of the ids. The whole batch reads as zeros and updates nothing.
    BAD_OFFSET = 2;
    /// A calibration example has a NaN logit, or a label other than 0 and 1. Its batch is not counted.
    BAD_EXAMPLE = 3;
    /// A segment length is negative or runs past the values. Its logit and all after it are in segment 0.
    BAD_LENGTH = 4;
    /// An element of a gradient is not finite. Its batch updates nothing.
    BAD_GRADIENT = 5;
    /// A per-sample weight is not finite. Its batch updates nothing.
    BAD_WEIGHT = 6;
    /// A caller's own count of a bin's examples or positives is negative or not finite. The bin is not in use.
    BAD_COUNT = 7;
    /// A caller's own boundary is out of order, or outside 0 to 1.
    BAD_BOUNDARY = 8;
    /// A row could not be fetched, and its slot holds [`UNFETCHED`]. Its batch updates nothing.
    BAD_ROW = 9;
    /// An id is outside its table, and the rest of its batch trains. This is a fault's kind, and never a verdict's.
    SKIPPED_ID = 10;
    /// A cache had more rows to hold than ways and overflow entries. This and the two kinds after it are *overruns*,
    /// which are bugs in hotrow: see `kernel/cache.rs`.
    OVERFLOW_AREA_FULL = 11;
    /// A cache had more dirty rows to write back than its list of victims takes.
    VICTIMS_FULL = 12;
    /// A plan had more rows to fetch than its list of misses takes.
    MISSES_FULL = 13;
    /// The batch updates nothing and counts no step, and that is no error: its gradient has overflowed under a loss scale,
    /// or was scaled by a factor that is not finite. This is a verdict's kind, and never a fault's.
    SKIPPED = 14;
    /// A pool of keyed tables had fewer free rows than the host took it to have. It is an overrun too.
    POOL_FULL = 15;
    /// Fills a row that could not be fetched. It is NaN in every encoding, so no stored row starts with it.
    UNFETCHED = u32::MAX;
    /// The bits of the `f32` 2^56. An optimizer that squares gradients clamps them to it, so that a row's squares have
    /// a finite sum.
    SQUARED_LIMIT_BITS = (127 + 56) << 23;

    /// [`crate::Format::F32`].
    FORMAT_F32 = 0;
    /// [`crate::Format::F16`].
    FORMAT_F16 = 1;
    /// [`crate::Format::Bf16`].
    FORMAT_BF16 = 2;
    /// [`crate::Encoding::Int8`].
    FORMAT_INT8 = 3;
    /// [`crate::Encoding::Int4`].
    FORMAT_INT4 = 4;

    /// The kind of optimizer that has no state.
    SGD = 0;
    /// The state is a sum of squares for each column.
    ADAGRAD = 1;
    /// The state is one sum of mean squares.
    ROWWISE_ADAGRAD = 2;
    /// [`ROWWISE_ADAGRAD`] with weight decay or a largest norm.
    REGULARIZED_ADAGRAD = 3;
    /// The state is a first moment for each column, then a second moment for each.
    ADAM = 4;
    /// The state is a first moment for each column, then one second moment.
    PARTIAL_ROWWISE_ADAM = 5;

    /// [`crate::kernel::Factor::Number`].
    FACTOR_NUMBER = 0;
    /// [`crate::kernel::Factor::InBuffer`].
    FACTOR_IN_BUFFER = 1;
    /// [`crate::kernel::Factor::Clipping`].
    FACTOR_CLIPPING = 2;

    /// Shifted logits are clamped to plus or minus this, past which their probability is exactly 0 or 1.
    LOGIT_LIMIT = 128;
    /// A guide entry is an interval's first bin, and from this bit up the number of edges in the interval.
    GUIDE_SHIFT = 24;
    /// The most edges that a guide entry can count. An interval that shows this many may have more.
    GUIDE_FULL = 255;

    /// Ways in a set of a cache. `kernel/cache.rs` says what a cache's sketch, bids and eras are.
    WAYS = 16;
    /// Words in a set's count-min sketch, each with eight 4-bit counters for rows that the set does not hold.
    SKETCH_WORDS = 30;
    /// The counters that each row has in its set's sketch.
    SKETCH_HASHES = 3;
    /// A set halves its sketch after this many bids. It halves its ways' counts too only if a watched bidder has come
    /// back, so that a scan does not wear down the counts of the hot rows.
    AGE_AFTER = 256;
    /// A set watches one bidder for this many bids, to see whether it bids again, and then picks another.
    WATCH_FOR = 64;
    /// The bit of a set's clock that says a watched row has bid again, which no row of a scan does.
    CAME_BACK = 1 << 31;
    /// A bidder with this count is hot. If it was also its set's last hot bidder, the set halves all its counts at
    /// once. Otherwise a cache with few misses would keep stale rows, since [`AGE_AFTER`] bids would take many steps.
    HOT_COUNT = 3;
    /// The bits of a set's clock that hold part of the last hot bidder's hash. The hash is inverted, because place 0
    /// hashes to 0 and would match a new set.
    HOT_TAG = 0x7fff_f000;
    /// The bits of a set's clock that hold the era in which its counts were made.
    ERA = 0xe00;
    /// The lowest bit of [`ERA`], and so the step from one era to the next.
    ERA_STEP = 0x200;
    /// A hit rate of 1, in the fixed point of a [`GroupTally`].
    ALL_HIT = 1 << 15;
    /// Popularity is taken to be shifting while more than one miss in this many is a hot bidder that has come back.
    MISSES_A_RETURN = 64;
    /// An era ends when [`GroupTally::evidence`] passes this plus the number of sets.
    LEAST_EVIDENCE = 256;
    /// A bid is a count above this many bits of inverted run number, so the hottest and earliest is the largest.
    BID_SHIFT = 28;

    /// The bits of a state word that count uses; also the largest count.
    COUNT_MASK = 15;
    /// The bit of a state word that says a row is there.
    VALID = 16;
    /// The bit of a state word that says the row is newer than its home.
    DIRTY = 32;
    /// The bit of a state word that says the row came without its optimizer state. Such a row is never dirty.
    WEIGHTS_ONLY = 64;
    /// The bit of a state word that says a victim took the row's place at home. The row got the victim's old place,
    /// and must be written there when it leaves, changed or not.
    DISPLACED = 128;
    /// One pin. The bits of a state word from here up count the batches that use the row.
    PIN = 256;

    /// The kind of move that copies a row one way.
    COPY = 0;
    /// The kind of move that gives a weights-only row its state, and keeps its weights.
    STATE_ONLY = 1;
    /// The kind of move that exchanges what is in a slot with what is at a place.
    SWAP = 2;
    /// A move's tag is its group times this, plus its kind.
    MOVE_KINDS = 4;

    /// A table's count of the distinct rows asked for, batch by batch.
    REQUESTED = 0;
    /// A table's count of whole rows fetched into a way. The next index counts weights-only rows.
    ADMITTED = 1;
    /// A table's count of whole rows fetched into an overflow entry. The next index counts weights-only rows.
    OVERFLOWED = 3;
    /// A table's count of weights-only rows whose optimizer state was fetched later.
    COMPLETED = 5;
    /// A table's count of rows pushed out of a way.
    EVICTED = 6;
    /// A table's count of dirty rows written back.
    WRITTEN_BACK = 7;
    /// How many counts a table has.
    TABLE_COUNTS = 8;

    /// Until a key has been found, its slot is this plus its table's number among the keyed ones. `key_map.rs` says what
    /// records, pools and sweeps are.
    KEYED_SLOT = NONE - (1 << 15);
    /// The count of a key that has a row of its own.
    ADMITTED_KEY = u32::MAX;
    /// The bits of a record's state that hold one more than its table's number among the keyed ones, or 0 if it is free.
    OWNER = 0xffff;
    /// The bit of a record's state that says it or its row has changed since the last flush.
    CHANGED = 1 << 16;
    /// During a sweep, the bit of a record's state that says a batch in flight uses its row.
    HELD_BY_BATCH = 1 << 17;
    /// [`crate::kernel::Filling::ForReading`].
    FILL_FOR_READING = 0;
    /// [`crate::kernel::Filling::ForTraining`].
    FILL_FOR_TRAINING = 1;
    /// [`crate::kernel::Filling::Admitted`].
    FILL_ADMITTED = 2;
    /// A pool's count of the records that the last sweep found free.
    LISTED = 0;
    /// A pool's count of the records that have been asked for since.
    TAKEN = 1;
    /// A keyed table's count of admitted keys. Between two `count_keys` some may have expired, and writes are left out.
    KEYS = 0;
    /// A keyed table's count of keys that wait, as of the last `count_keys`.
    WAITING = 1;
    /// A keyed table's count of keys that training has admitted.
    ADMISSIONS = 0;
    /// A keyed table's count of admitted keys that were found to have expired.
    EXPIRIES = 1;
    /// A keyed table's count of keys that left because it was full.
    EVICTIONS = 2;
    /// A table's part of the shortlist is sized for an excess of at least this many keys in each step.
    LEAST_EXCESS = 16;
}

/// The row that [`crate::kernel::NameRuns`] gives a key that waits, and whose gradient is dropped.
pub const WAITING_ROW: Row = Row(u64::MAX);

shared_records! {
    /// One feature of a batch, and the table it reads.
    pub struct Feature {
        /// The row of the table's key 0, or a keyed table's number among the keyed ones.
        first_row: Row,
        /// The table's rows, or 0 if it is keyed.
        rows: u64,
        /// The slot of a device table's key 0, which is 0 if it is keyed; [`NONE`] for a cached table.
        first_slot: Slot,
        /// The table's width.
        width: u32,
        /// The table's group.
        group: u32,
        /// Its first bag.
        first_bag: u32,
        /// How many bags it has.
        samples: u32,
        /// Where its first bag starts in the output.
        first_element: u32,
        /// The elements from one of its bags to the next in the output.
        pitch: u32,
        /// How many tiles of [`POOL_TILE`] the features before it have, in row order.
        first_tile: u32,
    }

    /// One table, in row order.
    pub struct TableEntry {
        /// The row of its key 0. A keyed table has its number times 2^48: see [`crate::kernel::NameRuns`].
        first_row: Row,
        /// Its learning rate.
        learning_rate: f32,
        /// A hash of the seed and its name, for stochastic rounding.
        noise_salt: u32,
    }

    /// The optimizer: how a row's gradient changes the row. A field that its kind does not use is 0.
    pub struct Rule {
        /// [`SGD`] or one of the constants after it.
        kind: u32,
        /// Whether 16-bit weights are rounded at random, and not to the nearest.
        stochastic: u32,
        /// Keeps divisors above zero.
        epsilon: f32,
        /// The decay rate of the first moment.
        beta1: f32,
        /// The decay rate of the second moment.
        beta2: f32,
        /// Weight decay that is added to the gradient.
        l2: f32,
        /// Weight decay that is applied apart from the gradient.
        decay: f32,
        /// The largest norm that an update leaves a row with.
        max_norm: f32,
    }

    /// The counts that a set of tables keeps on the device as it trains.
    pub struct Progress {
        /// The steps that have been counted.
        steps: u64,
        /// Bad ids that were skipped.
        skipped_ids: u64,
        /// During an update, `1 - beta1^steps`.
        first_bias: f32,
        /// During an update, `1 - beta2^steps`.
        second_bias: f32,
    }

    /// Whether one input passed its checks. It stays on the device, for later kernels to obey.
    pub struct Verdict {
        /// [`SOUND`], or what is wrong.
        kind: u32,
        /// While the check runs, the inverted index of the first bad offset or per-sample weight. Otherwise 0.
        #[wgsl(atomic)]
        first_bad_offset: u32,
        /// While the check runs, the inverted index of the first bad id, example, run or element of a gradient.
        /// Otherwise 0.
        #[wgsl(atomic)]
        first_bad_item: u32,
        /// While the check runs, the bad ids that it has skipped. Otherwise 0.
        #[wgsl(atomic)]
        skipped: u32,
    }

    /// The verdict of a lookup, whose checks take one launch.
    pub struct LookupVerdict {
        /// Whether the request passed them.
        verdict: Verdict,
        /// While they run, the blocks that have finished. Otherwise 0.
        finished_blocks: u32,
    }

    /// The first bad input that one call's kernels have found.
    pub struct Fault {
        /// The bad id, offset, length or row; for an example, the bits of its logit and, above them, of its label.
        value: u64,
        /// [`SOUND`] if there is none, or what is wrong.
        kind: u32,
        /// The index of the bad value.
        position: u32,
        /// The bag, or the member of a grouped select, that it belongs to.
        bag: u32,
        /// The bag's index within its feature, or for a select the member's number of rows.
        samples: u32,
        /// Ids or segment values in the batch.
        ids: u32,
        /// The bag's feature.
        feature: u32,
        /// Bags in the batch.
        bags: u32,
        /// For [`SKIPPED_ID`], how many ids the batch skipped.
        skipped: u32,
    }

    /// What one id adds to its row's gradient.
    #[simt(align = 8)]
    pub struct Term {
        /// Where its bag starts in the output gradient.
        element: u32,
        /// The factor: 1, or one over the length of the bag for a mean. The sort multiplies it by the per-sample
        /// weight.
        scale: f32,
    }

    /// All the uses of one row in a batch. The next run's start is its end.
    #[simt(align = 16)]
    pub struct Run {
        /// The row.
        row: Row,
        /// Its first position in sorted order.
        start: u32,
        /// Where its row is.
        slot: Slot,
    }

    /// One row to copy. A list of moves starts with a header of this size, whose first word is their number.
    #[simt(align = 16)]
    pub struct Move {
        /// Where the row lies at home.
        place: Place,
        /// Its slot, or [`NONE`] to leave it out.
        slot: Slot,
        /// Its group and its kind: see [`MOVE_KINDS`].
        tag: u32,
    }

    /// What a plan must fetch for one run.
    #[simt(align = 16)]
    pub struct Miss {
        /// The row's own place, until the plan has found where the row lies now.
        place: Place,
        /// The own place of the victim that the row swaps with, or [`NONE`].
        partner: u32,
        /// The tag of its [`Move`], or [`NONE`] if there is nothing to fetch.
        tag: u32,
    }

    /// One group's part of the cache. A group of device tables has no sets and no entries.
    pub struct CacheGroup {
        /// Its first row.
        first_row: Row,
        /// Its first [`Set`] among those of all groups.
        first_set: u32,
        /// How many sets it has: at least one if it is cached.
        sets: u32,
        /// How many of its slots are ways.
        ways: u32,
        /// Its first near [`Overflow`] entry among those of all groups.
        first_entry: u32,
        /// How many near entries it has. Their slots follow its ways.
        near_entries: u32,
        /// Its first table.
        first_table: u32,
        /// One past its last table.
        end_table: u32,
        /// Where its part of the map of places starts, or [`NONE`] if its rows never leave their own places.
        map_start: u32,
        /// Whether a row that gets a far entry is used where it lies at home, and is not fetched.
        spills_home: u32,
        /// The first of the buckets by which its moves are sorted.
        first_bucket: u32,
        /// A place shifted right by this, which is at most 63, is its bucket among the group's.
        bucket_bits: u32,
        /// The slot after its last one, from which a lookup numbers the rows at home.
        end_slot: u32,
    }

    /// One set of the cache's directory. Way `w` of a group's set `s` is its slot `w * sets + s`, if it has that many.
    #[simt(align = 16)]
    pub struct Set {
        /// The low word of the own place of each way's row.
        low: [u32; WAYS as usize],
        /// The high word of the own place of each way's row.
        high: [u32; WAYS as usize],
        /// Each way's count, flags and pins.
        state: [u32; WAYS as usize],
        /// While a plan runs, the best bids for a way, in falling order. Otherwise 0.
        #[wgsl(atomic)]
        bids: [u32; WAYS as usize],
        /// A count-min sketch of rows that were refused or evicted. Under LRU, the plan that last used each way.
        sketch: [u32; SKETCH_WORDS as usize],
        /// The hash of the bidder that is being watched.
        watched: u32,
        /// Bids since the sketch was last halved, then [`ERA`], [`HOT_TAG`] and [`CAME_BACK`].
        clock: u32,
    }

    /// One entry of the overflow area.
    #[simt(align = 16)]
    pub struct Overflow {
        /// Its row.
        row: Row,
        /// Its flags and pins.
        state: u32,
        /// One more than the next entry in its hash chain, or 0.
        next: u32,
    }

    /// The use of the far overflow entries, which all groups share. A [`GroupTally`] for each group follows it.
    pub struct Tally {
        /// Rows of this plan that took a far entry.
        #[wgsl(atomic)]
        placed: u32,
        /// Far entries that this plan has found free.
        #[wgsl(atomic)]
        free: u32,
        /// On a GPU, the runs of this plan's batch.
        runs: u32,
        /// Far entries that earlier plans have used.
        high_water: u32,
        /// [`SOUND`], or the kind of the cache's first overrun, such as [`VICTIMS_FULL`].
        #[wgsl(atomic)]
        overrun: u32,
    }

    /// The use of one group's near overflow entries, and what its policy has seen.
    pub struct GroupTally {
        /// Rows of this plan that need an overflow entry.
        #[wgsl(atomic)]
        placed: u32,
        /// Free near entries whose victims wait to swap with a miss.
        #[wgsl(atomic)]
        free_to_swap: u32,
        /// The other free near entries.
        #[wgsl(atomic)]
        free_empty: u32,
        /// Rows of this plan that lack their weights or their state.
        #[wgsl(atomic)]
        missed: u32,
        /// Hot bidders of this plan that were also their set's last.
        #[wgsl(atomic)]
        returns: u32,
        /// The hit rate of the last few plans, out of [`ALL_HIT`].
        recent_rate: u32,
        /// What that was before it fell by a quarter, if it has.
        usual_rate: u32,
        /// How far returns have outweighed misses since it fell. A scan lowers the rate too, but brings no returns.
        evidence: u32,
        /// A multiple of [`ERA_STEP`], within [`ERA`].
        era: u32,
    }

    /// What a cache has done for one table.
    pub struct TableTally {
        /// The table's first row.
        first_row: Row,
        /// [`REQUESTED`] and the counts after it.
        #[wgsl(atomic)]
        counts: [u64; TABLE_COUNTS as usize],
    }

    /// How a logit finds its bin, with no `f64` and no division by the bins' width.
    ///
    /// A calibrator's *edges* are `bins - 1` shifted logits, and a logit's bin is the number of them below its own.
    /// A guess narrows that search to a few edges, and most often to none. For even bins it comes from the probability,
    /// give or take a margin for the backend's rounding. For others it comes from a *guide*,
    /// which follows the edges and has an entry for each interval of shifted logits.
    pub struct Binning {
        /// The logarithm of the positive weight, rounded.
        shift: f32,
        /// What the rounding of `shift` lost.
        shift_rest: f32,
        /// Bins in a segment.
        bins: u32,
        /// Segments besides segment 0.
        segments: u32,
        /// Entries in the guide; 0 for even bins.
        intervals: u32,
        /// Even bins: the probability at which they start. Otherwise the shifted logit `z` is in interval
        /// `trunc(z * scale) - origin`, clamped.
        origin: f32,
        /// Even bins: how many there are for a unit of probability. Otherwise a power of two, so that intervals are exact.
        scale: f32,
        /// Unused.
        padding: u32,
    }

    /// What the device has counted in one calibration bin, and what the host knew before.
    pub struct Bin {
        /// Examples counted on the device.
        #[wgsl(atomic)]
        examples: u64,
        /// Positives counted on the device.
        #[wgsl(atomic)]
        positives: u64,
        /// How many examples the device must count before the bin is in use.
        examples_needed: u64,
        /// Examples that the host loaded.
        loaded_examples: f32,
        /// Positives that the host loaded.
        loaded_positives: f32,
    }
}

impl Move {
    /// The tag of a move of `kind` in `group`.
    pub fn tag(group: usize, kind: u32) -> u32 {
        group as u32 * MOVE_KINDS + kind
    }

    /// The number of its row's group.
    pub fn group(&self) -> usize {
        (self.tag / MOVE_KINDS) as usize
    }

    /// [`COPY`], [`STATE_ONLY`] or [`SWAP`].
    pub fn kind(&self) -> u32 {
        self.tag % MOVE_KINDS
    }
}

/// The bytes of a list of `moves`, header included.
pub fn move_list_bytes(moves: usize) -> usize {
    (moves + 1) * size_of::<Move>()
}

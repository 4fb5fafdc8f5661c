//! Each kernel as launches of `shaders/simt`.

mod bags;
mod cache;
mod calibration;
mod gradient;
mod groups;
mod ids;
mod runs;
mod select;
mod transfer;
mod update;

use hotrow_backend::{
    Buffer, Kernel, Launch, Result,
    kernel::Report,
    records::{self, FORMAT_BF16, FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Record, Shape},
};
use hotrow_shaders::File;

use self::{
    groups::GroupView,
    select::{MemberView, Members, SumView},
    transfer::{Head, RowsView},
};
use crate::{Address, Driver, Handle, SimtBackend, resources::Region};

/// Threads in every block.
pub const BLOCK: usize = 256;
/// Blocks for each multiprocessor in a launch that strides: enough to fill it and to even out the tail.
const BLOCKS_A_MULTIPROCESSOR: usize = 32;

/// The constants that only these kernels use.
pub const CONSTANTS: &[(&str, u32)] = &[
    ("BLOCK", BLOCK as u32),
    ("TILE", ids::TILE as u32),
    ("DIGIT_BITS", ids::DIGIT_BITS),
    ("GROUPS_A_LAUNCH", groups::GROUPS_A_LAUNCH as u32),
    ("TALLY_WORKING_WORDS", records::TALLY_WORKING_BYTES as u32 / 4),
    ("LINE_LANES", hotrow_backend::teams::LINE_LANES),
    ("SELECT_TILE", select::TILE as u32),
    ("CARRIED_MEMBERS", select::CARRIED_MEMBERS as u32),
    ("CARRIED_SUMS", select::CARRIED_SUMS as u32),
    ("RECIPROCAL_BITS", select::RECIPROCAL_BITS),
];

/// The values of a module's switches. Each variant is compiled when it is first launched.
pub type Variant = [u32; 3];

/// A source file, and the structs that its kernels take.
pub struct Module {
    pub file: File,
    pub shapes: &'static [Shape],
    /// The macros that a [`Variant`] sets.
    pub switches: &'static [&'static str],
    /// Variants that together reach every branch of its text.
    pub samples: &'static [Variant],
}

/// The one parameter of every kernel of a module.
trait Params: Record {
    const MODULE: Module;
}

macro_rules! modules {
    ($($params:ty => $file:ident $(+ $nested:ident)* $([$($switch:ident),*] in $samples:expr)?,)*) => {
        $(impl Params for $params {
            const MODULE: Module = {
                let plain = Module {
                    file: hotrow_shaders::simt::$file,
                    shapes: const { &[records::shape::<Self>() $(, records::shape::<$nested>())*] },
                    switches: &[],
                    samples: &[[0; 3]],
                };
                Module { $(switches: &[$(stringify!($switch)),*], samples: &$samples,)? ..plain }
            };
        })*
        pub const MODULES: &[Module] = &[$(<$params>::MODULE),*];
    };
}

modules! {
    ids::CheckParams => CHECK_IDS,
    ids::GroupParams => GROUP_IDS,
    bags::PoolParams => POOL + GroupView [ENCODING, WEIGHTED] in [[FORMAT_F32, 0, 0], [FORMAT_F16, 1, 0], [FORMAT_INT8, 0, 0]],
    bags::PositionParams => POSITIONS [ENCODING] in [[FORMAT_F32, 0, 0], [FORMAT_INT4, 0, 0]],
    gradient::ScreenParams => GRADIENT,
    update::UpdateParams => UPDATE [ENCODING, RULE, HELD_CHUNKS] in [
        [FORMAT_F32, records::SGD, 1],
        [FORMAT_BF16, records::ADAGRAD, 0],
        [FORMAT_F32, records::ROWWISE_ADAGRAD, 0],
        [FORMAT_F32, records::ROWWISE_ADAGRAD, 4],
        [FORMAT_F16, records::REGULARIZED_ADAGRAD, 4],
        [FORMAT_F32, records::ADAM, 2],
        [FORMAT_F16, records::PARTIAL_ROWWISE_ADAM, 0],
    ],
    runs::RunsParams => RUNS,
    cache::CacheParams => CACHE,
    transfer::TransferParams => TRANSFER + RowsView + Head,
    calibration::CalibrationParams => CALIBRATION [ITEMS] in [[calibration::FEW_ITEMS, 0, 0], [calibration::MANY_ITEMS, 0, 0]],
    calibration::ReadParams => READ_BINS,
    select::SelectParams => SELECT_ROWS + Members + MemberView,
    select::NumberParams => NUMBER_PICKS + SumView,
    select::SumParams => SUM_PICKS,
}

/// Where kernels find a buffer.
pub fn address_of(buffer: &Buffer) -> Result<Address> {
    Ok(buffer.handle::<Region>()?.address)
}

fn fault_of(report: &Report) -> Result<Address> {
    Ok(address_of(&report.faults)? + report.offset as Address)
}

/// Queues the launches of one kernel.
struct Queue<'a, 'b> {
    backend: &'a SimtBackend,
    launch: &'a mut Launch<'b>,
}

impl Queue<'_, '_> {
    /// Queues one admitted launch, copy or clear.
    fn send(&self, name: &str, call: impl Fn(&dyn Driver, Handle) -> Result<()>) -> Result<()> {
        let stream = self.backend.stream(self.launch.stream()).handle();
        let sent = self.backend.context.queue(|driver| call(driver, stream)).and_then(|()| self.launch.settle());
        sent.map_err(|error| error.during(format_args!("launch `{name}`")))
    }

    fn blocks<P: Params>(&self, name: &'static str, blocks: usize, params: &P) -> Result<()> {
        self.variant_blocks(name, [0; 3], blocks, params)
    }

    fn variant_blocks<P: Params>(&self, name: &'static str, variant: Variant, blocks: usize, params: &P) -> Result<()> {
        if !self.launch.admit(name, blocks, BLOCK)? {
            return Ok(());
        }
        let (function, params) = (self.backend.function(&P::MODULE, variant, name)?, bytemuck::bytes_of(params));
        // SAFETY: the parameters have the kernel's layout and point into buffers whose sizes the launcher has
        // checked, and a buffer outlives the work queued on it.
        self.send(name, |driver, stream| unsafe {
            driver.launch(stream, function, blocks as u32, BLOCK as u32, params)
        })
    }

    /// The blocks for a kernel that strides over at most `threads` items.
    fn blocks_for(&self, threads: usize) -> usize {
        threads.div_ceil(BLOCK).min(self.backend.context.driver.properties().multiprocessors * BLOCKS_A_MULTIPROCESSOR)
    }

    fn threads<P: Params>(&self, name: &'static str, threads: usize, params: &P) -> Result<()> {
        self.blocks(name, self.blocks_for(threads), params)
    }

    /// The address of scratch buffer `number`, with room for `words` of 32 bits.
    fn scratch(&mut self, number: usize, words: usize) -> Result<Address> {
        address_of(&self.launch.scratch(number, 4 * words)?)
    }

    /// Zeroes the first `bytes` of a buffer.
    fn clear(&self, buffer: &Buffer, bytes: usize) -> Result<()> {
        self.launch.admit("clear", 1, 1)?;
        let address = address_of(buffer)?;
        // SAFETY: the range is inside the buffer.
        self.send("clear", |driver, stream| unsafe { driver.zero(stream, address, bytes.min(buffer.bytes())) })
    }
}

pub fn run(backend: &SimtBackend, launch: &mut Launch<'_>, kernel: &Kernel) -> Result<()> {
    let queue = &mut Queue { backend, launch };
    match kernel {
        Kernel::CheckIds(step) => ids::check_ids(queue, step),
        Kernel::GroupIds(step) => ids::group_ids(queue, step),
        Kernel::Locate(step) => ids::locate(queue, step),
        Kernel::Pool(step) => bags::pool(queue, step),
        Kernel::ScreenGradient(step) => gradient::screen_gradient(queue, step),
        Kernel::WeightGradient(step) => bags::weight_gradient(queue, step),
        Kernel::Update(step) => update::update(queue, step),
        Kernel::CheckRows(step) => runs::check_rows(queue, step),
        Kernel::MarkRows(step) => runs::mark_rows(queue, step),
        Kernel::PlanCache(step) => cache::plan_cache(queue, step),
        Kernel::Release(step) => cache::release(queue, step),
        Kernel::CollectDirty(step) => cache::collect_dirty(queue, step),
        Kernel::FindRows(step) => cache::find_rows(queue, step),
        Kernel::InitRows(step) => transfer::init_rows(queue, step),
        Kernel::MoveRows(step) => transfer::move_rows(queue, step),
        Kernel::PublishMoves(step) => transfer::publish_moves(queue, step),
        Kernel::CopyBytes(step) => transfer::copy_bytes(queue, step),
        Kernel::CountBins(step) => calibration::count_bins(queue, step),
        Kernel::PrepareBins(step) => calibration::prepare_bins(queue, step),
        Kernel::ReadBins(step) => calibration::read_bins(queue, step),
        Kernel::Calibrate(step) => calibration::calibrate(queue, step),
        Kernel::SelectRows(step) => select::select_rows(queue, step),
        Kernel::SumPicks(step) => select::sum_picks(queue, step),
    }
}

//! Runs each kernel as launches of `shaders/simt`. Each file here declares its shaders' parameters and constants.
//!
//! A module that reads rows is compiled on demand for each precision, and `update` for each optimizer and number of
//! chunks too. All other options are parameters, so they compile nothing.

mod bags;
mod cache;
mod calibration;
mod gradient;
mod groups;
mod ids;
mod keys;
mod lookup;
mod move_rows;
mod pending;
mod pointer;
mod runs;
mod select;
mod transfer;
mod update;

use hotrow_backend::{
    Buffer, Kernel, Launch, Result,
    declarations::{Declarations, Declared},
    kernel::Report,
    match_kernel, records,
    records::{Fault, Move},
};
use hotrow_shaders::File;

use self::pointer::{ConstPtr, MutPtr, pointer, pointer_at, pointer_or_null};
use crate::{Address, Driver, Grid, Handle, SimtBackend, resources::Region};

/// Threads in a block, unless its module says otherwise.
pub const BLOCK: usize = 256;
/// The most blocks for each multiprocessor, in a launch whose threads loop over the items: enough to fill it and to
/// even out the tail.
const BLOCKS_A_MULTIPROCESSOR: usize = 32;

/// The modules that each file of this folder launches.
pub const ALL_MODULES: &[&[Module]] = &[
    ids::MODULES,
    bags::MODULES,
    lookup::MODULES,
    gradient::MODULES,
    update::MODULES,
    pending::MODULES,
    runs::MODULES,
    cache::MODULES,
    keys::MODULES,
    move_rows::MODULES,
    transfer::MODULES,
    calibration::MODULES,
    select::MODULES,
];

records! {
    /// The start of a list of [`Move`]s, which follow it.
    pub struct ListHeader {
        count: u32,
        padding: [u32; 3],
    }
}

const _: () = assert!(size_of::<ListHeader>() == size_of::<Move>());

/// The values of a module's switches. Each variant is compiled when it is first launched.
pub type Variant = [u32; 3];

/// A `.cu` file, and what Rust declares for it.
pub struct Module {
    pub file: File,
    pub declarations: Declarations,
    /// Threads in each of its blocks.
    pub block: usize,
    /// The macros that a [`Variant`] sets.
    pub switches: &'static [&'static str],
    /// Variants that together reach every branch of its text.
    pub samples: &'static [Variant],
}

/// The one parameter of every kernel of a module.
trait Params: Declared {
    const MODULE: Module;
}

/// Lists the modules that a file launches, each as `FILE(Params, OtherRecords; CONSTANTS)`. One with blocks of its
/// own size goes on with `by THREADS`, and one that is compiled in variants with `for [SWITCHES] in [SAMPLES]`.
macro_rules! modules {
    ($(
        $file:ident($params:ty $(, $record:ty)* $(; $($constant:ident),*)?)
        $(by $block:ident)?
        $(for [$($switch:ident),*] in $samples:expr)?,
    )*) => {
        $(impl super::Params for $params {
            const MODULE: super::Module = {
                let plain = super::Module {
                    file: hotrow_shaders::simt::$file,
                    declarations: hotrow_backend::declarations!(super::ListHeader, $params $(, $record)* $(; $($constant),*)?),
                    block: [$($block,)? super::BLOCK][0],
                    switches: &[],
                    samples: &[[0; 3]],
                };
                super::Module { $(switches: &[$(stringify!($switch)),*], samples: &$samples,)? ..plain }
            };
        })*
        pub const MODULES: &[super::Module] = &[$(<$params as super::Params>::MODULE),*];
    };
}
use modules;

/// Where kernels find a buffer.
pub fn address_of(buffer: &Buffer) -> Result<Address> {
    Ok(buffer.handle::<Region>()?.address + buffer.start() as Address)
}

fn fault_of(report: &Report) -> Result<MutPtr<Fault>> {
    pointer_at(&report.faults, report.offset)
}

/// Queues the launches of one kernel.
struct Queue<'a, 'b> {
    backend: &'a SimtBackend,
    launch: &'a mut Launch<'b>,
}

impl Queue<'_, '_> {
    fn stream(&self) -> Handle {
        let own = || self.backend.stream(self.launch.stream()).handle();
        self.launch.side_stream.map_or_else(own, |side| Handle(side.handle()))
    }

    /// Queues one admitted launch, copy or clear.
    fn send(&self, name: &str, call: impl Fn(&dyn Driver, Handle) -> Result<()>) -> Result<()> {
        let stream = self.stream();
        let sent = self.backend.context.queue(|driver| call(driver, stream)).and_then(|()| self.launch.settle());
        sent.map_err(|error| error.during(format_args!("launch `{name}`")))
    }

    fn blocks<P: Params>(&self, name: &'static str, blocks: usize, params: &P) -> Result<()> {
        self.variant_blocks(name, [0; 3], blocks, params)
    }

    fn variant_blocks<P: Params>(&self, name: &'static str, variant: Variant, blocks: usize, params: &P) -> Result<()> {
        if !self.launch.admit(name, blocks, P::MODULE.block)? {
            return Ok(());
        }
        let (function, params) = (self.backend.function(&P::MODULE, variant, name)?, bytemuck::bytes_of(params));
        let grid = Grid { kernel: name, blocks: blocks as u32, threads: P::MODULE.block as u32 };
        // SAFETY: the parameters have the kernel's layout and point into buffers whose sizes the launcher has
        // checked, and a buffer outlives the work queued on it.
        self.send(name, |driver, stream| unsafe { driver.launch(stream, function, grid, params) })
    }

    /// The blocks for a kernel whose threads loop over at most `threads` items.
    fn blocks_for(&self, threads: usize) -> usize {
        threads.div_ceil(BLOCK).min(self.backend.context.driver.properties().multiprocessors * BLOCKS_A_MULTIPROCESSOR)
    }

    fn threads<P: Params>(&self, name: &'static str, threads: usize, params: &P) -> Result<()> {
        self.blocks(name, self.blocks_for(threads), params)
    }

    /// Zeroes the first `bytes` of a buffer.
    fn clear(&self, buffer: &Buffer, bytes: usize) -> Result<()> {
        self.launch.admit("clear", 1, 1)?;
        let address = hotrow_backend::check_range("clear", buffer, 0, bytes).and_then(|()| address_of(buffer))?;
        // SAFETY: the range is inside the buffer.
        self.send("clear", |driver, stream| unsafe { driver.zero(stream, address, bytes) })
    }

    /// Points to scratch buffer `number`, with room for `count` values.
    fn scratch<T>(&mut self, number: usize, count: usize) -> Result<MutPtr<T>> {
        pointer(&self.launch.scratch(number, count * size_of::<T>())?)
    }
}

/// How a kernel runs on this backend. Every kernel of `hotrow_backend::kernel` must have an implementation.
trait Enqueue {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()>;
}

pub fn run(backend: &SimtBackend, launch: &mut Launch<'_>, kernel: &Kernel) -> Result<()> {
    let queue = &mut Queue { backend, launch };
    match_kernel!(kernel, kernel => kernel.enqueue(queue))
}

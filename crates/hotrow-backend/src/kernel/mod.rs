//! The kernels that a backend can run, each described by a struct of its buffers and sizes. A backend may run one as
//! several launches, each named for its stage. Otherwise a kernel has the same name in `shaders/wgsl`, `shaders/simt`
//! and the CPU crate.
//!
//! A new kernel is listed at the end of this file. The compiler then asks each backend for its implementation, because
//! they all dispatch through [`match_kernel!`](crate::match_kernel!).

mod access;
mod bags;
mod cache;
mod calibration;
mod ids;
mod keys;
mod lookup;
mod patch;
mod pending;
mod runs;
mod select;
mod transfer;

pub use access::{Access, Accesses, Effect, Mode, Reach, Region, Storage};
pub use bags::*;
pub use cache::*;
pub use calibration::*;
pub use ids::*;
pub use keys::*;
pub use lookup::*;
pub use patch::*;
pub use pending::*;
pub use runs::*;
pub use select::*;
pub use transfer::*;

use crate::{Buffer, Result, error};

/// Where one call's kernels leave the first [`crate::records::Fault`] that they find. It starts as zeros.
#[derive(Clone)]
pub struct Report {
    /// Holds the faults of many calls.
    pub faults: Buffer,
    /// The byte at which this call's fault starts.
    pub offset: usize,
}

/// What the launcher needs to know of every kernel.
trait Description {
    /// Whether there is nothing to do.
    fn is_empty(&self) -> bool;
    /// Checks that the buffers hold what the sizes say.
    fn check(&self) -> Result<()>;
    /// All that it reads and writes, on any backend.
    fn accesses(&self) -> Accesses;
}

/// Checks that the buffer called `name` has room for `count` values of `T`.
fn holds<T>(name: &str, buffer: &Buffer, count: usize) -> Result<()> {
    if count.checked_mul(size_of::<T>()).is_some_and(|bytes| bytes <= buffer.bytes()) {
        return Ok(());
    }
    Err(error!(Limit, "`{name}` has {} bytes, too few for {count} elements", buffer.bytes()))
}

macro_rules! kernels {
    (tables { $($kernel:ident = $name:literal,)* } ops { $($op:ident = $op_name:literal,)* }) => {
        /// Any kernel: one of those that the tables run, or an [`Op`].
        #[derive(Clone)]
        pub enum Kernel {
            $(#[doc = concat!("See [`", stringify!($kernel), "`].")] $kernel($kernel),)*
            /// A kernel that has nothing to do with tables.
            Op(Op),
        }

        /// A kernel of calibration or select, which work on a caller's tensors and know no table.
        #[derive(Clone)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($op), "`].")] $op($op),)*
        }

        impl Kernel {
            /// Its name in errors.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$kernel(_) => $name,)*
                    $(Self::Op(Op::$op(_)) => $op_name,)*
                }
            }
        }

        $(impl From<$kernel> for Kernel {
            fn from(kernel: $kernel) -> Self {
                Self::$kernel(kernel)
            }
        })*

        $(impl From<$op> for Kernel {
            fn from(op: $op) -> Self {
                Self::Op(Op::$op(op))
            }
        })*

        /// `match_kernel!(any, one => expression)` matches the [`Kernel`] `any`, and evaluates the expression with
        /// `one` bound to the struct inside. The expression is compiled once for each kernel's type.
        #[macro_export]
        macro_rules! match_kernel {
            ($any:expr, $one:ident => $expression:expr) => {
                match $any {
                    $($crate::Kernel::$kernel($one) => $expression,)*
                    $($crate::Kernel::Op($crate::kernel::Op::$op($one)) => $expression,)*
                }
            };
        }
    };
}

kernels! {
    tables {
        CheckIds = "check_ids",
        GroupIds = "group_ids",
        Locate = "locate",
        Pool = "pool",
        Lookup = "look_up",
        ScreenGradient = "screen_gradient",
        WeightGradient = "weight_gradient",
        Update = "update",
        AppendBatch = "append_batch",
        ScaleTerms = "scale_terms",
        GradientNorm = "gradient_norm",
        CountIdleStep = "count_idle_step",
        CheckRows = "check_rows",
        PlanCache = "plan_cache",
        Release = "release",
        CollectDirty = "collect_dirty",
        FindRows = "find_rows",
        FindKeys = "find_keys",
        FillKeys = "fill_keys",
        NameRuns = "name_runs",
        TrainKeys = "train_keys",
        EvictKeys = "evict_keys",
        CountKeys = "count_keys",
        HoldKeys = "hold_keys",
        SweepKeys = "sweep_keys",
        InitRows = "init_rows",
        MoveRows = "move_rows",
        PublishMoves = "publish_moves",
        CopyBytes = "copy_bytes",
    }
    ops {
        CountBins = "count_bins",
        PrepareBins = "prepare_bins",
        ReadBins = "read_bins",
        Calibrate = "calibrate",
        SelectRows = "select_rows",
        SumPicks = "sum_picks",
    }
}

impl Kernel {
    pub(crate) fn is_empty(&self) -> bool {
        match_kernel!(self, kernel => kernel.is_empty())
    }

    pub(crate) fn check(&self) -> Result<()> {
        match_kernel!(self, kernel => kernel.check())
    }

    /// All that it reads and writes, on any backend.
    pub fn accesses(&self) -> Accesses {
        match_kernel!(self, kernel => kernel.accesses())
    }
}

//! Checkpoints and change files: safetensors files that are written and read a piece at a time, in bounded memory.
//!
//! Callers pass packed rows, laid out as [`Contents::format`] says. A file has weights and moments apart.

mod change_files;
mod file;
mod fitting;
mod flushed;
mod foreign;
mod holder;
mod keys;
mod reader;
mod saved;
mod shards;
mod state;
mod tensors;
mod writer;

use std::ops::Range;

pub use change_files::ChangeFiles;
pub use fitting::Fitting;
use hotrow_backend::{Encoding, RowFormat};
pub use keys::{SavedKeys, WaitingKey};
pub use reader::Reader;
use safetensors::Dtype;
pub use saved::{Form, Saved};
pub use state::Scalars;
pub use writer::{Collector, Listing, Sequence, Sink, Writer};

use crate::Contents;

/// The metadata key that says what the file is, and holds the version of its format.
const KIND: &str = "hotrow.checkpoint";
const NEWEST_VERSION: u32 = 4;
/// What a change file has in place of [`KIND`].
const CHANGES_KIND: &str = "hotrow.changes";
const NEWEST_CHANGES_VERSION: u32 = 1;
/// The metadata keys of a file's [`crate::Position`], and of the one that a change file applies to.
const POSITION: &str = "hotrow.position";
const FOLLOWS: &str = "hotrow.follows";
/// The metadata key of the [`Contents`].
const HEADER: &str = "hotrow.tables";
/// The tensor that holds the checksum of each tensor, in the order of their names. Its own entry holds the checksum of
/// the file's header.
const CHECKSUMS: &str = "hotrow.crc32";
const PIECE_BYTES: usize = 2 << 20;

/// How many rows, with their ids, make one piece of a long copy.
pub fn piece_rows(format: RowFormat) -> usize {
    (PIECE_BYTES / (4 * format.packed_pitch() + size_of::<u64>())).max(1)
}

/// One of a checkpoint's tensors, in memory.
pub struct Named<Data> {
    /// Its name in a file.
    pub name: String,
    /// Its type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values, in row-major order.
    pub data: Data,
}

/// A tensor that holds the same part of each row of a table.
struct Column {
    name: String,
    dtype: Dtype,
    /// Which bytes of a packed row the tensor holds.
    bytes: Range<usize>,
}

impl Column {
    fn shape(&self, rows: u64) -> Vec<usize> {
        vec![rows as usize, 8 * self.bytes.len() / self.dtype.bitsize()]
    }
}

/// A table's tensors: its weights, and then its optimizer's moments.
fn columns(contents: &Contents, table: usize) -> Vec<Column> {
    let (name, format) = (&contents.tables[table].name, contents.format(table));
    let (width, state) = (format.width as usize, 4 * format.words() as usize);
    let dtype = match format.encoding {
        Encoding::F32 => Dtype::F32,
        Encoding::F16 => Dtype::F16,
        Encoding::Bf16 => Dtype::BF16,
        Encoding::Int8 | Encoding::Int4 => Dtype::U8,
    };
    let weights = Column { name: format!("{name}.weight"), dtype, bytes: 0..format.encoding.bytes(width) };
    let moments = contents.optimizer.iter().flat_map(|optimizer| optimizer.moments(width)).zip(["first", "second"]);
    let moments = moments.filter(|(words, _)| !words.is_empty()).map(|(words, which)| Column {
        name: format!("{name}.{which}_moment"),
        dtype: Dtype::F32,
        bytes: state + 4 * words.start..state + 4 * words.end,
    });
    [weights].into_iter().chain(moments).collect()
}

/// The name of the tensor of ids, which a table has if it is keyed, or the checkpoint holds only some of its rows.
fn ids_name(contents: &Contents, table: usize) -> String {
    format!("{}.ids", contents.tables[table].name)
}

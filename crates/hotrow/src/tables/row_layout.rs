//! How rows lie in the bytes that are imported and exported.

use hotrow_backend::RowFormat;

use crate::{Result, ensure};

const MOST_ALIGNMENT: usize = 4096;
/// An `f16` scale and an `f16` bias.
const HEADER_BYTES: usize = 4;

/// The layout of [`crate::Tables::import_rows`] and [`crate::Tables::export_rows`]. Each row is little-endian, with zeros
/// after it up to a multiple of an *alignment* in bytes. A number converts to [`Self::scale_first`] with that alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    alignment: usize,
    has_scale_last: bool,
}

impl RowLayout {
    /// An 8-bit or 4-bit row starts with its scale and its bias. This is the layout of FBGEMM's inference tables, which
    /// align rows to 16 on a GPU and to 1 on a CPU.
    pub fn scale_first(alignment: usize) -> Self {
        Self { alignment, has_scale_last: false }
    }

    /// The `f16` scale and bias follow a row's last code. This is the layout of FBGEMM's `reverse_qparam`, and with an
    /// alignment of 1 that of PyTorch's `embedding_bag_4bit_prepack`.
    pub fn scale_last(alignment: usize) -> Self {
        Self { alignment, has_scale_last: true }
    }

    /// Rows of `format` in this layout.
    pub(crate) fn of(self, format: RowFormat) -> Result<LaidOut> {
        let alignment = self.alignment;
        ensure!(
            (1..=MOST_ALIGNMENT).contains(&alignment),
            InvalidInput,
            "`row_alignment` is {alignment}, and must be from 1 to {MOST_ALIGNMENT}"
        );
        let size = format.encoding.bytes(format.width as usize);
        let moved = if self.has_scale_last && format.encoding.is_quantized() { HEADER_BYTES } else { 0 };
        Ok(LaidOut { size, moved, pitch: size.next_multiple_of(alignment), alignment })
    }
}

impl From<usize> for RowLayout {
    fn from(alignment: usize) -> Self {
        Self::scale_first(alignment)
    }
}

/// The rows of one table in a [`RowLayout`].
#[derive(Clone, Copy)]
pub(crate) struct LaidOut {
    size: usize,
    /// The bytes at the start of a stored row that come at its end here.
    moved: usize,
    pub pitch: usize,
    pub alignment: usize,
}

impl LaidOut {
    /// Copies the row at `position` among `bytes` into its stored words.
    pub fn read(self, bytes: &[u8], position: usize, words: &mut [u32]) {
        let stored = &mut bytemuck::cast_slice_mut(words)[..self.size];
        stored.copy_from_slice(&bytes[position * self.pitch..][..self.size]);
        stored.rotate_right(self.moved);
    }

    /// Copies a row's stored words to `position` among `bytes`.
    pub fn write(self, words: &[u32], position: usize, bytes: &mut [u8]) {
        let row = &mut bytes[position * self.pitch..][..self.size];
        row.copy_from_slice(&bytemuck::cast_slice(words)[..self.size]);
        row.rotate_left(self.moved);
    }
}

//! Which rows of a device or host group have changed since the last flush: a bit for each.

use std::{ops::Range, sync::Arc};

use hotrow_backend::{
    Buffer, Download, Launcher, Memory, Stream,
    kernel::{BatchIndex, MarkRows},
};

use crate::{Result, heap::zeroed};

const WORD_BITS: u64 = u32::BITS as u64;
const MOST_PAGE_BYTES: usize = 64 << 20;

pub struct Marks {
    group: usize,
    /// Those that training has set since they were last collected. Each page has a bit for a range of keys.
    on_device: Vec<(Range<u64>, Buffer)>,
    /// All the others, by row.
    on_host: Vec<u32>,
}

impl Marks {
    /// None is set.
    pub fn new(launcher: &Launcher, group: usize, keys: Range<u64>) -> Result<Self> {
        let on_host = zeroed((keys.end - keys.start).div_ceil(WORD_BITS) as usize)?;
        let page_keys = 8 * (MOST_PAGE_BYTES.min(launcher.info().limits.binding_bytes) / 16 * 16);
        let page = |first: u64| {
            let keys = first..keys.end.min(first + page_keys as u64);
            let bytes = (keys.end - keys.start).div_ceil(8) as usize;
            Ok((keys, launcher.allocate("the marks of changed rows", bytes, Memory::Device)?))
        };
        Ok(Self { group, on_device: keys.clone().step_by(page_keys).map(page).collect::<Result<_>>()?, on_host })
    }

    pub fn mark_trained(&self, launcher: &Launcher, index: &Arc<BatchIndex>) -> Result<()> {
        for (keys, marks) in self.on_device.iter().cloned() {
            launcher.run(Stream::Compute, MarkRows { index: index.clone(), group: self.group, keys, marks })?;
        }
        Ok(())
    }

    pub fn mark_written(&mut self, rows: &[u64]) {
        rows.iter().for_each(|row| self.on_host[(row / WORD_BITS) as usize] |= 1 << (row % WORD_BITS));
    }

    /// Waits, and moves the device's marks to the host.
    pub fn collect(&mut self, launcher: &Launcher) -> Result<()> {
        let mut own = self.on_host.iter_mut();
        for (keys, buffer) in &self.on_device {
            let mut words = zeroed::<u32>((keys.end - keys.start).div_ceil(WORD_BITS) as usize)?;
            launcher.download(&mut [Download { buffer, offset: 0, into: bytemuck::cast_slice_mut(&mut words) }])?;
            let mut is_marked = false;
            for (word, own) in words.iter_mut().zip(&mut own).filter(|(word, _)| **word != 0) {
                (*own, is_marked) = (*own | std::mem::take(word), true);
            }
            if is_marked {
                launcher.upload(buffer, 0, &words)?;
            }
        }
        Ok(())
    }

    /// The collected rows from `first` on, in order.
    pub fn rows_from(&self, first: u64) -> impl Iterator<Item = u64> {
        let words = (first / WORD_BITS..).zip(self.on_host.iter().skip((first / WORD_BITS) as usize));
        let rows_of = |(place, &word): (u64, &u32)| {
            (0..WORD_BITS).filter(move |bit| word >> bit & 1 == 1).map(move |bit| place * WORD_BITS + bit)
        };
        words.filter(|(_, word)| **word != 0).flat_map(rows_of).filter(move |&row| row >= first)
    }

    /// Forgets the collected rows.
    pub fn clear(&mut self) {
        // Pages that were never marked stay untouched, and take no memory.
        self.on_host.iter_mut().filter(|word| **word != 0).for_each(|word| *word = 0);
    }
}

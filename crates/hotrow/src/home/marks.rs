//! Which rows of a device or host group have changed since the last flush, or the last file: a bit for each.

use std::ops::Range;

use hotrow_backend::{Download, Launcher, Memory, Place, Row, kernel::MarkPage};

use crate::{MemoryUse, Result, heap::zeroed};

const WORD_BITS: u64 = u32::BITS as u64;
const MOST_PAGE_BYTES: usize = 64 << 20;

pub struct Marks {
    /// The marks that training has set since the last [`Self::collect`].
    on_device: Vec<MarkPage>,
    /// The marks that were collected or set by the host, by place.
    on_host: Vec<u32>,
}

impl Marks {
    /// With no `launcher`, only the host can set them.
    pub fn new(launcher: Option<&Launcher>, group: usize, rows: Range<Row>) -> Result<Self> {
        let on_host = zeroed((rows.end - rows.start).div_ceil(WORD_BITS) as usize)?;
        let Some(launcher) = launcher else { return Ok(Self { on_device: Vec::new(), on_host }) };
        let page_rows = 8 * (MOST_PAGE_BYTES.min(launcher.info().limits.binding_bytes) / 16 * 16);
        let page = |first: Row| {
            let rows = first..rows.end.min(first + page_rows as u64);
            let bytes = (rows.end - rows.start).div_ceil(8) as usize;
            Ok(MarkPage { group, rows, bits: launcher.allocate("the marks of changed rows", bytes, Memory::Device)? })
        };
        Ok(Self {
            on_device: (rows.start.0..rows.end.0).step_by(page_rows).map(Row).map(page).collect::<Result<_>>()?,
            on_host,
        })
    }

    pub fn memory(&self) -> MemoryUse {
        let on_device = self.on_device.iter().map(|page| page.bits.bytes()).sum();
        MemoryUse::on_device(on_device) + MemoryUse::on_host(size_of_val(&self.on_host[..]))
    }

    /// For an update to set.
    pub fn pages(&self) -> impl Iterator<Item = MarkPage> {
        self.on_device.iter().cloned()
    }

    pub fn mark_written(&mut self, places: &[Place]) {
        places.iter().for_each(|Place(place)| self.on_host[(place / WORD_BITS) as usize] |= 1 << (place % WORD_BITS));
    }

    /// Waits, and moves the device's marks to the host.
    pub fn collect(&mut self, launcher: &Launcher) -> Result<()> {
        let mut own = self.on_host.iter_mut();
        for page in &self.on_device {
            let (buffer, mut words) = (&page.bits, zeroed::<u32>(page.words())?);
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

    /// The marked places from `first` on, in order. Marks that are still on the device are left out.
    pub fn places_from(&self, Place(first): Place) -> impl Iterator<Item = Place> {
        let words = (first / WORD_BITS..).zip(self.on_host.iter().skip((first / WORD_BITS) as usize));
        let places_of = |(number, &word): (u64, &u32)| {
            (0..WORD_BITS).filter(move |bit| word >> bit & 1 == 1).map(move |bit| number * WORD_BITS + bit)
        };
        words.filter(|(_, word)| **word != 0).flat_map(places_of).filter(move |&place| place >= first).map(Place)
    }

    /// Clears the marks that are on the host.
    pub fn clear(&mut self) {
        // Pages that were never marked stay untouched, and take no memory.
        self.on_host.iter_mut().filter(|word| **word != 0).for_each(|word| *word = 0);
    }
}

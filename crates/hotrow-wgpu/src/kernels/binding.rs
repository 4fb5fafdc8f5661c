//! What a launch is given: its parameters, and the parts of buffers, pages and tensors that it binds.

use std::ops::Range;

use hotrow_backend::{Buffer, Page, Result, kernel::Report, records::Fault};

use crate::{
    bind_groups::{Binding, Handle},
    pages::{PageEntry, PageLimit},
};

/// Binds some bytes of a buffer. A binding is whole words, so a range of 16-bit values may reach a little further.
pub fn part(buffer: &Buffer, bytes: Range<usize>) -> Result<Binding<'_>> {
    Ok((Handle::of(buffer)?, buffer.start() + bytes.start..buffer.start() + bytes.end.next_multiple_of(4)))
}

pub fn whole(buffer: &Buffer) -> Result<Binding<'_>> {
    part(buffer, 0..buffer.bytes())
}

/// Binds the weights of a page. In packed order, as at home, that is the whole page.
pub fn weights_of(page: &Page) -> Result<Binding<'_>> {
    part(&page.buffer, 0..4 * page.state_start.max(page.rows as usize * page.pitch))
}

/// Some of a group's pages, each with its first slot.
pub type SlotPages<'a> = [(u64, &'a Page)];

pub fn entries_of(pages: &SlotPages<'_>) -> Vec<PageEntry> {
    pages.iter().map(|&(first, page)| PageEntry::new(first, page)).collect()
}

pub fn slots_of(pages: &SlotPages<'_>) -> Range<u32> {
    let end = pages.last().map_or(0, |(first, page)| first + page.rows);
    pages.first().map_or(0, |(first, _)| *first as u32)..end as u32
}

/// Binds some part of each page to `name`.
pub fn bind_each<'a>(
    name: &'static str,
    pages: &SlotPages<'a>,
    part: impl Fn(&'a Page) -> Result<Binding<'a>>,
) -> Result<Vec<(&'static str, Binding<'a>)>> {
    pages.iter().map(|(_, page)| Ok((name, part(page)?))).collect()
}

pub fn fault_of(report: &Report) -> Result<Binding<'_>> {
    part(&report.faults, report.offset..report.offset + size_of::<Fault>())
}

/// A window of an output or a gradient. Work that starts in `elements` ends within `reach`, which fits one binding as
/// `f32`.
pub struct ElementWindow {
    pub elements: Range<u32>,
    pub reach: Range<usize>,
}

impl ElementWindow {
    pub fn of<'a>(&self, tensor: &'a Buffer, element_bytes: usize) -> Result<Binding<'a>> {
        part(tensor, self.reach.start * element_bytes..self.reach.end * element_bytes)
    }
}

/// The windows that cover an output or a gradient.
pub struct Windows {
    pub all: Vec<ElementWindow>,
    pub limit: PageLimit,
}

impl Windows {
    /// The windows that a pipeline is made for.
    pub fn size(&self) -> usize {
        self.limit.size_for(self.all.len())
    }

    pub fn fit_one_launch(&self) -> bool {
        self.all.len() <= self.limit.pages()
    }

    /// The windows of each launch, of a tensor that its shader calls `name`.
    pub fn sets<'a>(&self, name: &'static str, tensor: &'a Buffer) -> Result<Vec<WindowSet<'a>>> {
        let set = |windows: &[ElementWindow]| {
            let entry = |window: &ElementWindow| PageEntry { start: window.elements.start, ..PageEntry::default() };
            Ok(WindowSet {
                elements: windows[0].elements.start..windows[windows.len() - 1].elements.end,
                entries: windows.iter().map(entry).collect(),
                bindings: windows.iter().map(|window| Ok((name, window.of(tensor, 4)?))).collect::<Result<_>>()?,
            })
        };
        self.all.chunks(self.limit.pages()).map(set).collect()
    }
}

/// The windows that one launch binds.
pub struct WindowSet<'a> {
    pub elements: Range<u32>,
    pub entries: Vec<PageEntry>,
    pub bindings: Vec<(&'static str, Binding<'a>)>,
}

/// A launch's parameters.
pub trait Params {
    fn fields(&self) -> &[u8];

    /// The entries that are in use in one of the module's [`Module::page_lists`].
    fn page_list(&self, _number: usize) -> &[PageEntry] {
        &[]
    }
}

impl<T: bytemuck::Pod> Params for T {
    fn fields(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// Parameters with their lists of pages.
pub struct Paged<'a, T>(pub T, pub &'a [&'a [PageEntry]]);

impl<T: bytemuck::Pod> Params for Paged<'_, T> {
    fn fields(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0)
    }

    fn page_list(&self, number: usize) -> &[PageEntry] {
        self.1[number]
    }
}

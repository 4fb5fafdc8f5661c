//! Lets one launch reach an array that spans many bindings: pages of rows, or windows of an output.
//!
//! A module has up to two *lists* of such bindings. The items of a list's bindings are numbered one after another, and
//! the parameters end with a [`PageEntry`] for each binding, such as `page0` and `page1` for the list `page`. WGSL cannot
//! index bindings, so a shader's file marks the lines that depend on one, with `$` for its number in the list:
//!
//! - `#each LIST: TEXT` is repeated for every binding.
//! - `#find LIST(ITEM): TEXT` runs for the binding that holds the item, which a binary search finds.

use std::ops::Range;

use hotrow_backend::{Page, records, records::NONE};

/// The most pages that a launch takes on any device. They hold 128 GB where bindings are largest.
const MOST_PAGES: usize = 64;

records! {
    /// Offsets and pitches count words, and a window has none.
    pub struct PageEntry {
        /// The number of its first item.
        start: u32,
        pitch: u32,
        state_start: u32,
        state_pitch: u32,
    }
}

impl PageEntry {
    /// An entry that the search never picks.
    pub const UNUSED: Self = Self { start: NONE, pitch: 0, state_start: 0, state_pitch: 0 };

    pub fn new(start: u64, page: &Page) -> Self {
        let (pitch, state_start, state_pitch) = (page.pitch as u32, page.state_start as u32, page.state_pitch as u32);
        Self { start: start as u32, pitch, state_start, state_pitch }
    }
}

/// How many pages a kernel's launches can take.
#[derive(Clone, Copy)]
pub struct PageLimit(usize);

impl PageLimit {
    /// For a kernel that has `others` storage bindings, and `each` more for every page, where a launch may have `most`.
    pub fn new(most: usize, others: usize, each: usize) -> Self {
        Self(((most - others) / each).min(MOST_PAGES))
    }

    pub fn pages(self) -> usize {
        self.0
    }

    /// The pages that a pipeline is made for, to take `pages`. There are few sizes, because each is compiled apart.
    pub fn size_for(self, pages: usize) -> usize {
        if pages <= 1 { 1 } else { pages.next_power_of_two().max(4).min(self.0) }
    }
}

/// Writes out the marked lines of a shader. `length_of` gives the length of a list, by its name.
pub fn expand(text: &str, length_of: impl Fn(&str) -> usize) -> String {
    let expand_line = |line: &str| {
        let (marker, text) = line.trim_start().strip_prefix('#')?.split_once(':')?;
        if let Some(list) = marker.strip_prefix("each ") {
            return Some((0..length_of(list)).map(|number| numbered(text, number)).collect());
        }
        let (list, item) = marker.strip_prefix("find ")?.strip_suffix(')')?.split_once('(')?;
        Some(search(&format!("{item} < p.{list}$.start"), text, 0..length_of(list)))
    };
    text.lines().map(|line| expand_line(line).unwrap_or_else(|| line.into()) + "\n").collect()
}

fn numbered(text: &str, number: usize) -> String {
    text.replace('$', &number.to_string())
}

fn search(test: &str, text: &str, numbers: Range<usize>) -> String {
    if numbers.len() == 1 {
        return numbered(text, numbers.start);
    }
    let middle = numbers.start + numbers.len() / 2;
    let (before, after) = (search(test, text, numbers.start..middle), search(test, text, middle..numbers.end));
    format!("if {} {{{before} }} else {{{after} }}", numbered(test, middle))
}

#[test]
fn marked_lines_are_written_out_for_each_binding() {
    let text = "#each a: f$;\ng\n  #find bcd(x): h($);";
    assert_eq!(expand(text, |_| 1), " f0;\ng\n h(0);\n");
    let search = "if x < p.bcd1.start { h(0); } else {if x < p.bcd2.start { h(1); } else { h(2); } }";
    assert_eq!(expand(text, str::len), format!(" f0;\ng\n{search}\n"));
}

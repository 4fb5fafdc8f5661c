//! What the examples' plots share.

use std::path::Path;

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

/// The font of all text.
pub const FONT: &str = "sans-serif";
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
pub const COLOURS: [RGBColor; 3] = [RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(0, 114, 178)];

/// What a plot is drawn on.
pub type Page<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Writes what `draw` puts on a white page of `size` as an SVG file.
pub fn write(path: &Path, size: (u32, u32), draw: impl FnOnce(&Page<'_>) -> Result<()>) -> Result<()> {
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    draw(&page)?;
    page.present()?;
    drop(page);
    crate::program::write_file(path, |file| file.write_all(svg.as_bytes()))
}

/// A line's mark in a legend.
pub fn key(colour: RGBAColor) -> impl Fn((i32, i32)) -> PathElement<(i32, i32)> {
    move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2))
}

//! The reliability diagram.

use std::path::Path;

use anyhow::Result;
use hotrow::CalibrationReport;
use hotrow_examples::chart::{self, COLOURS, FONT, Page, key};
use plotters::prelude::*;

/// The radius of a point that holds every row.
const LARGEST_POINT: f64 = 16.0;

pub fn write(path: &Path, report: &CalibrationReport) -> Result<()> {
    chart::write(path, (680, 700), |page| draw(page, report))
}

fn draw(page: &Page<'_>, report: &CalibrationReport) -> Result<()> {
    // Without a shift, its line would hide the raw one.
    let lines = match report.raw == report.shifted {
        true => vec![("raw (no shift)", &report.raw, COLOURS[0])],
        false => vec![("raw", &report.raw, COLOURS[0]), ("shift", &report.shifted, COLOURS[1])],
    };
    let lines = [lines, vec![("bins", &report.binned, COLOURS[2])]].concat();
    let rows = || lines.iter().flat_map(|(_, scores, _)| &scores.reliability);
    let top = (1.1 * rows().map(|row| row.predicted.max(row.observed)).fold(1e-6, f64::max)).min(1.0);

    let mut chart = ChartBuilder::on(page)
        .caption("Reliability on held-out rows", (FONT, 22))
        .margin(20)
        .x_label_area_size(50)
        .y_label_area_size(65)
        .build_cartesian_2d(0.0..top, 0.0..top)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).label_style((FONT, 16));
    mesh.x_desc("Mean predicted probability").y_desc("Observed share of positives").draw()?;

    let grey = BLACK.mix(0.4);
    chart.draw_series(LineSeries::new([(0.0, 0.0), (top, top)], grey))?.label("perfect").legend(key(grey));
    for &(name, scores, colour) in &lines {
        let total: u64 = scores.reliability.iter().map(|row| row.examples).sum();
        let points = scores.reliability.iter().map(|row| (row.predicted, row.observed));
        let label =
            format!("{name}: log loss {:.5}, calibration error {:.5}", scores.log_loss, scores.calibration_error);
        chart
            .draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?
            .label(label)
            .legend(key(colour.into()));
        chart.draw_series(points.zip(&scores.reliability).map(|(point, row)| {
            let radius = (LARGEST_POINT * (row.examples as f64 / total as f64).sqrt()).max(2.0);
            Circle::new(point, radius, colour.mix(0.8).filled())
        }))?;
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8)).label_font((FONT, 16)).draw()?;
    Ok(())
}

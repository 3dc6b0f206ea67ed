//! Latency and bandwidth against size, as a picture.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::side::{Bench, Link, Side};
use super::spread;

const ROUNDS: usize = 3;

struct Line {
    name: &'static str,
    colour: RGBColor,
    /// What measures the round trip, and the bandwidth, at a size.
    sides: fn(usize) -> [Side; 2],
}

fn ours(link: Link, size: usize) -> [Side; 2] {
    let messages = Side::Rivelet {
        link,
        arguments: format!("--test bandwidth --size {size} --messages"),
        figure: "/mib_per_s",
    };
    [Side::latency(link, size), messages]
}

const LINES: [Line; 4] = [
    Line {
        name: "ucx_perftest, shared memory",
        colour: RGBColor(120, 120, 120),
        sides: |size| [Side::UcxLatency(size), Side::UcxBandwidth(size)],
    },
    Line {
        name: "rivelet, shared memory",
        colour: RGBColor(0, 114, 178),
        sides: |size| ours(Link::Shm, size),
    },
    Line {
        name: "rivelet, TCP",
        colour: RGBColor(213, 94, 0),
        sides: |size| ours(Link::Tcp, size),
    },
    Line {
        name: "rivelet, RUDP",
        colour: RGBColor(0, 158, 115),
        sides: |size| ours(Link::Rudp, size),
    },
];

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

/// One side for each program that the chart needs.
pub(super) fn sides() -> impl Iterator<Item = Side> {
    LINES.iter().flat_map(|line| (line.sides)(SIZES[0]))
}

pub(super) fn draw(bench: &mut Bench<'_>, file: &Path) -> Result<()> {
    let picture = SVGBackend::new(file, (1000, 420)).into_drawing_area();
    picture.fill(&WHITE)?;
    let panels = [
        (
            "Round trip of a message, µs",
            0.1..10_000.0,
            SeriesLabelPosition::UpperLeft,
        ),
        (
            "Messages one way, MiB/s",
            10.0..20_000.0,
            SeriesLabelPosition::LowerRight,
        ),
    ];
    for (which, (area, (title, range, legend))) in
        picture.split_evenly((1, 2)).iter().zip(panels).enumerate()
    {
        let sizes = (6.0..1.4e6)
            .log_scale()
            .with_key_points(SIZES.map(|size| size as f64).into());
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(50)
            .build_cartesian_2d(sizes, range.log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_desc("Size in bytes")
            .x_label_formatter(&|size| label(*size as usize))
            .y_label_formatter(&|figure| format!("{figure}"))
            .label_style(("sans-serif", 14))
            .draw()?;
        let medians = measure(bench, which)?;
        for (line, points) in LINES.iter().zip(medians) {
            let style = line.colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style.filled()).point_size(3))?
                .label(line.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(legend)
            .background_style(WHITE)
            .label_font(("sans-serif", 14))
            .draw()?;
    }
    Ok(picture.present()?)
}

/// Each line's points. The lines take turns at each size.
fn measure(bench: &mut Bench<'_>, which: usize) -> Result<[Vec<(f64, f64)>; LINES.len()]> {
    let mut points = [const { Vec::new() }; LINES.len()];
    for size in SIZES {
        let mut figures = [const { Vec::new() }; LINES.len()];
        for _ in 0..ROUNDS {
            for (line, figures) in LINES.iter().zip(&mut figures) {
                figures.push(bench.measure(&(line.sides)(size)[which])?);
            }
        }
        for (points, figures) in points.iter_mut().zip(figures) {
            points.push((size as f64, spread(figures.into_iter())[1]));
        }
    }
    Ok(points)
}

fn label(size: usize) -> String {
    match size {
        ..1024 => size.to_string(),
        1024..1_048_576 => format!("{}K", size >> 10),
        _ => format!("{}M", size >> 20),
    }
}

//! The results as bar charts in SVG.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::units;
use crate::bench::contender::{Contender, Role};
use crate::bench::results::{
    Figure, SERVER_CPU, Series, Spread, StageResults, THROUGHPUT, WORST_WAIT,
};
use crate::bench::workload::Workload;

const COLUMNS: usize = 2;
const PANEL_WIDTH: i32 = 440;
const MARGIN: i32 = 16;
const HEADER_HEIGHT: i32 = 64;
const ROW_HEIGHT: i32 = 20;
const LABEL_WIDTH: i32 = 160;
const LONGEST_BAR: i32 = 195;

// The background is opaque, so that a chart reads the same on a light and on a dark page.
const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const FAINT_INK: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const DLOCK_BAR: RGBColor = RGBColor(0x09, 0x69, 0xda);
const PEER_BAR: RGBColor = RGBColor(0xe8, 0x9a, 0x3c);
const LIMIT_BAR: RGBColor = RGBColor(0xb7, 0xbe, 0xc6);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Chart {
    file: &'static str,
    title: &'static str,
    figure: Figure,
    unit: fn(f64) -> String,
    panels: Vec<Panel>,
}

struct Panel {
    title: String,
    bars: Vec<Bar>,
}

struct Bar {
    label: String,
    role: Role,
    value: Spread,
}

/// Returns the title and the file name of each chart that had something to show.
pub fn draw(stages: &[StageResults], folder: &Path) -> Result<Vec<(&'static str, &'static str)>> {
    use Workload::*;
    let base = &stages[0];
    let speed = || {
        Chart::new("Lock and release cycles a second (more is better)", THROUGHPUT, units::number)
    };
    let wait = Chart::new("Worst wait for the lock (less is better)", WORST_WAIT, units::time);
    let cpu = Chart::new("Server CPU time a cycle (less is better)", SERVER_CPU, units::time);
    let charts = [
        speed().of_workloads("throughput.svg", base, &[Orders, Sale, SaleSolo, Solo]),
        speed().of_workloads("primitives.svg", base, &[Hot, Relay, Reads, Semaphore]),
        wait.of_workloads("worst-wait.svg", base, &[Sale, Pods]),
        cpu.of_workloads("server-cpu.svg", base, &[Orders, Sale, Solo, Relay]),
        speed().of_settings("settings.svg", &stages[1..], Sale),
    ];
    let drawn = charts.iter().filter(|chart| !chart.panels.is_empty());
    drawn.map(|chart| chart.draw(folder).map(|()| (chart.title, chart.file))).collect()
}

impl Chart {
    fn new(title: &'static str, figure: Figure, unit: fn(f64) -> String) -> Self {
        Self { file: "", title, figure, unit, panels: Vec::new() }
    }

    fn of_workloads(
        mut self,
        file: &'static str,
        stage: &StageResults,
        workloads: &[Workload],
    ) -> Self {
        for &workload in workloads {
            self.add_panel(stage, workload);
        }
        Self { file, ..self }
    }

    fn of_settings(
        mut self,
        file: &'static str,
        stages: &[StageResults],
        workload: Workload,
    ) -> Self {
        for stage in stages {
            self.add_panel(stage, workload);
        }
        Self { file, ..self }
    }

    /// Shows dlock's default cell only, and solo together with solo-awaited.
    fn add_panel(&mut self, stage: &StageResults, workload: Workload) {
        let awaited = stage.on(Workload::SoloAwaited).filter(|_| workload == Workload::Solo);
        let shown = stage.on(workload).chain(awaited).filter(|series| {
            series.contender.role() != Role::Dlock || series.contender == Contender::Dlock
        });
        let bar = |series: &Series| Bar {
            label: label(series),
            role: series.contender.role(),
            value: series.spread(self.figure),
        };
        let bars = shown.map(bar).sorted_by(|a, b| b.value.median.total_cmp(&a.value.median));
        if bars.len() > 0 {
            let title = format!("{workload}: {}", stage.setting);
            self.panels.push(Panel { title, bars: bars.collect() });
        }
    }

    fn draw(&self, folder: &Path) -> Result<()> {
        let rows = self.panels.chunks(COLUMNS);
        let width = 2 * MARGIN + COLUMNS as i32 * PANEL_WIDTH;
        let height = HEADER_HEIGHT + rows.clone().map(row_height).sum::<i32>();
        let path = folder.join(self.file);
        let area = SVGBackend::new(&path, (width as u32, height as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw_text(self.title, &text(22, &INK, HPos::Left), (MARGIN, 24))?;
        let key =
            "Bars are medians, lines span the repeats. Each panel has its own scale, from zero.";
        area.draw_text(key, &text(15, &FAINT_INK, HPos::Left), (MARGIN, 46))?;

        let mut top = HEADER_HEIGHT;
        for row in rows {
            for (panel, left) in row.iter().zip((MARGIN..).step_by(PANEL_WIDTH as usize)) {
                self.draw_panel(panel, &area.margin(top, 0, left, 0))?;
            }
            top += row_height(row);
        }
        Ok(area.present()?)
    }

    fn draw_panel(&self, panel: &Panel, area: &Area) -> Result<()> {
        let heading = ("sans-serif", 17, FontStyle::Bold).into_font().color(&INK);
        area.draw_text(&panel.title, &heading, (0, 6))?;
        let most = panel.bars.iter().map(|bar| bar.value.most).fold(f64::MIN_POSITIVE, f64::max);
        let x = |value: f64| LABEL_WIDTH + (value / most * f64::from(LONGEST_BAR)).ceil() as i32;
        for (bar, y) in panel.bars.iter().zip((2 * ROW_HEIGHT..).step_by(ROW_HEIGHT as usize)) {
            let Spread { least, median, most } = bar.value;
            let colour = match bar.role {
                Role::Dlock => DLOCK_BAR,
                Role::Peer => PEER_BAR,
                Role::Limit => LIMIT_BAR,
            };
            area.draw_text(&bar.label, &text(16, &INK, HPos::Right), (LABEL_WIDTH - 8, y))?;
            area.draw(&Rectangle::new(
                [(LABEL_WIDTH, y - 7), (x(median), y + 7)],
                colour.filled(),
            ))?;
            area.draw(&PathElement::new([(x(least), y), (x(most), y)], INK))?;
            area.draw_text(&(self.unit)(median), &text(16, &INK, HPos::Left), (x(most) + 6, y))?;
        }
        Ok(())
    }
}

fn label(series: &Series) -> String {
    match (series.workload, series.contender.role()) {
        (_, Role::Limit) => format!("limit: {}", series.contender),
        (Workload::Solo, _) => format!("{}, dropped", series.contender),
        (Workload::SoloAwaited, _) => format!("{}, awaited", series.contender),
        _ => series.contender.to_string(),
    }
}

fn row_height(panels: &[Panel]) -> i32 {
    let bars = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0);
    (bars as i32 + 2) * ROW_HEIGHT + 4
}

fn text(size: i32, colour: &'static RGBColor, anchor: HPos) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(colour).pos(Pos::new(anchor, VPos::Center))
}

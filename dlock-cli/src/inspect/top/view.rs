//! What `dlock top` draws.

use std::cmp::Reverse;
use std::time::Duration;

use dlock::{Participant, Status};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Row, Table};

use crate::duration::brief;
use crate::exit::presentable;
use crate::inspect::cycles;
use crate::inspect::describe::{self, NOTHING};
use crate::text::escape;

/// More than any terminal has.
const MOST_ROWS: usize = 300;
const MOST_CYCLES: usize = 3;

struct Column {
    title: &'static str,
    width: Constraint,
    /// The narrowest terminal that has room for it.
    needs: u16,
    cell: fn(&Status) -> Option<String>,
}

const COLUMNS: [Column; 8] = {
    use Constraint::{Fill, Length};
    const fn column(
        title: &'static str,
        width: Constraint,
        needs: u16,
        cell: fn(&Status) -> Option<String>,
    ) -> Column {
        Column { title, width, needs, cell }
    }
    [
        column("NAME", Fill(3), 0, |it| Some(it.name.clone())),
        column("KIND", Length(9), 80, |it| Some(describe::kind(it))),
        column("HOLDERS", Length(7), 100, |it| Some(it.holders.len().to_string())),
        column("WAITERS", Length(7), 0, |it| Some(it.waiters.len().to_string())),
        column("WAITED", Length(6), 44, |it| it.waiters.first().map(describe::age)),
        column("HELD", Length(6), 0, |it| it.holders.first().map(describe::age)),
        column("PROCESS", Fill(2), 60, |it| it.holders.first().map(describe::process)),
        column("LABEL", Fill(2), 100, |it| it.holders.first().map(|holder| holder.label.clone())),
    ]
};

/// What is worth keeping of one scan.
pub struct Scan {
    summary: String,
    cycles: Vec<String>,
    most_contended: Vec<Status>,
    longest_held: Vec<Status>,
}

impl Scan {
    pub fn new(statuses: Vec<Status>, period: Duration) -> Self {
        let count = |of: fn(&Status) -> usize| statuses.iter().map(of).sum::<usize>();
        let summary = format!(
            "locks {}  holders {}  waiters {}  every {}  q quits",
            statuses.len(),
            count(|it| it.holders.len()),
            count(|it| it.waiters.len()),
            brief(period),
        );
        let most_contended =
            rank(&statuses, |it| Some((it.waiters.len(), it.waiters.first()?.age)));
        // A ticket is no stuck holder.
        let is_at_work = |holder: &&Participant| !holder.is_detached;
        let longest_held = rank(&statuses, |it| Some(it.holders.iter().find(is_at_work)?.age));
        Self { summary, cycles: cycles::find(&statuses), most_contended, longest_held }
    }
}

/// The statuses with the highest scores, of those that have one.
fn rank<S: Ord + Copy>(statuses: &[Status], score: impl Fn(&Status) -> Option<S>) -> Vec<Status> {
    let mut scored: Vec<_> = statuses.iter().filter_map(|it| Some((score(it)?, it))).collect();
    scored.sort_by_key(|(score, _)| Reverse(*score));
    scored.into_iter().take(MOST_ROWS).map(|(_, status)| status.clone()).collect()
}

#[derive(Default)]
pub struct View {
    scan: Option<Scan>,
    /// Why the scan that is shown is not the latest.
    error: Option<dlock::Error>,
}

impl View {
    pub fn update(&mut self, scan: dlock::Result<Scan>) {
        self.error = scan.map(|scan| self.scan = Some(scan)).err();
    }

    pub fn draw(&self, frame: &mut Frame) {
        let contended = self.scan.as_ref().map_or(0, |scan| scan.most_contended.len() as u16);
        // A title, a header, the rows and a gap, in half of the screen at most.
        let upper_height = (contended + 3).min(frame.area().height / 2);
        let cycles = self.scan.iter().flat_map(|scan| &scan.cycles).take(MOST_CYCLES);
        let cycles = Text::from_iter(cycles.map(|cycle| escape(cycle))).red();
        let heights = [1, cycles.height() as u16, upper_height].map(Constraint::Length);
        let heights = heights.into_iter().chain([Constraint::Fill(1)]);
        let [first_line, warnings, upper, lower] = Layout::vertical(heights).areas(frame.area());
        let summary = match (&self.error, &self.scan) {
            (Some(error), _) => Line::from(presentable(&format!("stale: {error}"))).red(),
            (None, Some(scan)) => Line::from(scan.summary.as_str()),
            (None, None) => Line::from("scanning"),
        };
        frame.render_widget(summary, first_line);
        frame.render_widget(cycles, warnings);
        if let Some(scan) = &self.scan {
            draw_table(frame, upper, "Most contended ", &scan.most_contended);
            draw_table(frame, lower, "Longest held ", &scan.longest_held);
        }
    }
}

fn draw_table(frame: &mut Frame, area: Rect, title: &str, statuses: &[Status]) {
    let columns = || COLUMNS.iter().filter(|column| column.needs <= area.width);
    let rows = statuses.iter().map(|status| {
        let cells = columns().map(|column| (column.cell)(status).filter(|cell| !cell.is_empty()));
        Row::new(cells.map(|cell| escape(cell.as_deref().unwrap_or(NOTHING)).into_owned()))
    });
    let table = Table::new(rows, columns().map(|column| column.width))
        .header(Row::new(columns().map(|column| column.title)).reversed())
        .block(Block::new().borders(Borders::TOP).title(title.bold()));
    frame.render_widget(table, area);
}

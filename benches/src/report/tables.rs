//! The results as Markdown tables.

use comfy_table::{CellAlignment, Table, presets};

use super::units::{count, number, percent, ratio, time};
use super::verdicts::Verdict;
use crate::bench::contender::{Contender, Role};
use crate::bench::options::Sizes;
use crate::bench::results::{FEW, SERVER_CPU, Series, StageResults, THROUGHPUT, WORST_WAIT};
use crate::bench::workload::Workload;

const MIB: f64 = 1024.0 * 1024.0;

/// A heading, and how to fill a cell under it.
type Column<'a, Row> = (&'a str, &'a dyn Fn(&Row) -> String);

/// The first `labels` columns are text, and the rest numbers.
fn table<Row>(rows: &[Row], labels: usize, columns: &[Column<Row>]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(columns.iter().map(|column| column.0));
    table.add_rows(rows.iter().map(|row| columns.iter().map(move |column| column.1(row))));
    for column in table.column_iter_mut().skip(labels) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

pub fn verdicts(verdicts: &[Verdict]) -> String {
    table(
        verdicts,
        2,
        &[
            ("Workload", &|verdict| verdict.workload.to_string()),
            ("What", &|verdict| verdict.subject.clone()),
            ("Target", &Verdict::target),
            ("Measured", &|verdict| (verdict.unit)(verdict.measured)),
            ("Verdict", &|verdict| if verdict.is_met() { "met" } else { "**missed**" }.into()),
        ],
    )
}

/// With `mixed`, the rows are of several workloads, and say which.
pub fn cycles(stage: &StageResults, rows: &[&Series], mixed: bool) -> String {
    let columns: &[Column<&Series>] = &[
        ("Workload", &|series| series.workload.to_string()),
        ("Contender", &|series| series.contender.to_string()),
        ("Cycles/s", &|series| number(series.median(THROUGHPUT))),
        ("Spread", &|series| spread(series)),
        ("dlock is", &|series| lead(stage, series).map(ratio).unwrap_or_default()),
        ("Median wait", &|series| time(series.median(|run| run.summary.median_wait.as_secs_f64()))),
        ("p99 wait", &|series| time(series.median(|run| run.summary.p99_wait.as_secs_f64()))),
        ("Worst wait", &|series| time(series.median(WORST_WAIT))),
        ("Fairness", &|series| format!("{:.2}", series.median(|run| run.summary.fairness))),
        ("Out of turn", &|series| out_of_turn(series).map(percent).unwrap_or_default()),
        ("Server CPU", &|series| time(series.median(SERVER_CPU))),
        ("Commands", &|series| number(series.median(|run| run.server.commands))),
        ("Client MiB", &|series| number(series.median(|run| run.resident_bytes as f64) / MIB)),
    ];
    let has_order = rows.iter().any(|series| out_of_turn(series).is_some());
    let wanted = |column: &&Column<&Series>| match column.0 {
        "Workload" => mixed,
        "Out of turn" => has_order,
        _ => true,
    };
    let columns: Vec<_> = columns.iter().filter(wanted).copied().collect();
    table(rows, 1 + usize::from(mixed), &columns)
}

fn spread(series: &Series) -> String {
    let speed = series.spread(THROUGHPUT);
    match series.samples.len() {
        1 => String::new(),
        _ => format!("±{:.0}%", 50.0 * (speed.most - speed.least) / speed.median),
    }
}

/// The default cell's speed over this contender's.
fn lead(stage: &StageResults, series: &Series) -> Option<f64> {
    let ours = stage.find(series.workload, Contender::Dlock)?;
    (series.contender.role() != Role::Dlock)
        .then(|| ours.median(THROUGHPUT) / series.median(THROUGHPUT))
}

fn out_of_turn(series: &Series) -> Option<f64> {
    (series.workload == Workload::Relay).then(|| series.median(|run| run.summary.out_of_turn))
}

pub fn holds(stage: &StageResults) -> String {
    table(
        &stage.holds,
        1,
        &[
            ("Contender", &|(contender, _)| contender.to_string()),
            ("Lost", &|(_, hold)| count(hold.lost)),
            ("Client bytes a lock", &|(_, hold)| number(hold.bytes_per_lock)),
            ("Script calls a round", &|(_, hold)| number(hold.calls_per_round)),
            ("Server CPU, of one core", &|(_, hold)| percent(hold.server_cpu)),
        ],
    )
}

pub fn scalings(stage: &StageResults, sizes: &Sizes) -> String {
    let [few, many] = [FEW, sizes.crowd.get()].map(count);
    table(
        &stage.scalings,
        2,
        &[
            ("Primitive", &|row| row.primitive.to_string()),
            ("Contender", &|row| row.contender.to_string()),
            (&format!("Server time at {few}"), &|row| time(row.few.server.script_seconds)),
            (&format!("At {many}"), &|row| time(row.many.server.script_seconds)),
            ("Growth", &|row| ratio(row.growth())),
            (&format!("Operations/s at {few}"), &|row| number(THROUGHPUT(&row.few))),
            (&format!("At {many}"), &|row| number(THROUGHPUT(&row.many))),
        ],
    )
}

//! The printed result of a run.

use strum::{IntoEnumIterator, VariantArray};

use crate::faults::{self, Fault, Schedule};
use crate::trial::Trial;
use dlock_workload::check;
use dlock_workload::locks::Lock;

const VIOLATIONS_SHOWN: usize = 8;
const LABEL_WIDTH: usize = 24;
const COLUMN_WIDTH: usize = 11;

/// Prints a column for each topology.
pub fn print_table(trials: &[Trial]) {
    let names = trials.iter().map(|trial| trial.topology.to_string());
    print_line("", names.chain(["total".into()]));
    let row = |label: &str, count: &dyn Fn(&Trial) -> usize| {
        let counts: Vec<_> = trials.iter().map(count).collect();
        let total = counts.iter().sum();
        print_line(label, counts.into_iter().chain([total]).map(|count| count.to_string()));
    };
    row("faults", &|trial| trial.strikes.len());
    for &fault in Fault::VARIANTS {
        let count = |trial: &Trial| trial.strikes.iter().filter(|it| it.fault == fault).count();
        row(&format!("  {fault}"), &count);
    }
    row("changes of primary", &|trial| trial.strikes.iter().filter(|it| it.has_deposed).count());
    row("overlapping faults", &|trial| faults::overlapping(&trial.strikes));
    row("seconds of faults", &|trial| trial.seconds);
    row("  with a grant", &|trial| trial.seconds_with_a_grant);
    row("acquisitions", &|trial| trial.acquisitions);
    row("holds", &|trial| trial.holds.len());
    for lock in Lock::iter().filter(|lock| *lock != Lock::Latch) {
        row(&format!("  {lock}"), &|trial| {
            trial.holds.iter().filter(|it| it.lock.is_like(lock)).count()
        });
    }
    row("losses", &|trial| trial.holds.iter().filter(|hold| hold.was_lost).count());
    row("  before the deadline", &|trial| check::cut_short(&trial.holds).count());
    row("counter updates", &|trial| trial.counter_updates);
    row("latch waits served", &|trial| trial.latches_opened);
    row("violations", &|trial| trial.violations.len());
}

fn print_line(label: &str, cells: impl Iterator<Item = String>) {
    let cells: String = cells.map(|cell| format!("{cell:>COLUMN_WIDTH$}")).collect();
    println!("{label:LABEL_WIDTH$}{cells}");
}

/// Prints the earliest violations, each with the faults that led up to it.
pub fn print_violations(trial: &Trial) {
    let (topology, start) = (trial.topology, trial.during.0);
    let mut violations: Vec<_> = trial.violations.iter().collect();
    violations.sort_by_key(|violation| (violation.time().is_none(), violation.time()));
    for violation in violations.iter().take(VIOLATIONS_SHOWN) {
        let Some(time) = violation.time() else {
            println!("{topology}: {violation}");
            continue;
        };
        let latest = |&schedule: &Schedule| {
            let mut strikes = trial.strikes.iter();
            let strike =
                strikes.rfind(|it| it.fault.schedule() == schedule && it.during.0 <= time)?;
            Some(format!("{:.2?} after {}", time - strike.during.0, strike.fault))
        };
        let causes: Vec<_> = Schedule::VARIANTS.iter().filter_map(latest).collect();
        println!("{topology} at {:.3?} ({}): {violation}", time - start, causes.join(", "));
    }
    if violations.len() > VIOLATIONS_SHOWN {
        println!("{topology}: and {} more", violations.len() - VIOLATIONS_SHOWN);
    }
}

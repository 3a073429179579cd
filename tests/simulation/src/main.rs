//! `cargo xtask simulate`: searches seeds for a violation, or replays one.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Parser;
use dlock_simulation::{Kind, Plan, Problem, Topology, Trial, explain};
use parking_lot::Mutex;

/// Runs the whole client on simulated deployments under overlapping faults, in virtual time
#[derive(Parser)]
#[command(bin_name = "cargo xtask simulate")]
struct Arguments {
    /// Replay this seed; with --minutes, search from it on [default: a random start]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// For how long to search [default: 1]
    #[arg(long, value_name = "M", value_parser = minutes)]
    minutes: Option<Duration>,
    /// Only seeds on plain, sentinel, cluster or quorum
    #[arg(long, value_name = "T")]
    topology: Option<Topology>,
    /// Only seeds of the kind storm, mild or maintenance
    #[arg(long, value_name = "K")]
    kind: Option<Kind>,
    /// Only problems of this kind, such as Overlap
    #[arg(long, value_name = "P")]
    problem: Option<String>,
    /// Count the failing seeds, in place of stopping at the first
    #[arg(long)]
    keep_going: bool,
    /// Print every request and reply of a replay
    #[arg(long, requires = "seed", conflicts_with = "minutes")]
    trace: bool,
    /// [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
}

#[derive(Default)]
struct Totals {
    seeds: usize,
    faults: usize,
    acquisitions: usize,
    simulated: Duration,
    failing: BTreeMap<(Topology, Kind, &'static str), BTreeMap<u64, Problem>>,
}

fn minutes(text: &str) -> anyhow::Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!(minutes > 0.0 && minutes <= 24.0 * 60.0, "it must be above 0, and a day at most");
    Ok(Duration::from_secs_f64(minutes * 60.0))
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let first = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000_000));
    let is_replay = arguments.seed.is_some() && arguments.minutes.is_none();
    let cores = arguments.threads.or(thread::available_parallelism().ok()).map_or(1, usize::from);
    let (started, next, totals) =
        (Instant::now(), AtomicU64::new(first), Mutex::new(Totals::default()));
    let search = || {
        while started.elapsed() < arguments.minutes.unwrap_or(Duration::from_secs(60))
            && (arguments.keep_going || totals.lock().failing.is_empty())
        {
            try_seed(&arguments, next.fetch_add(1, Relaxed), &totals);
        }
    };
    if is_replay {
        try_seed(&arguments, first, &totals);
    } else {
        thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(search))));
    }

    let Totals { seeds, faults, acquisitions, simulated, failing } = totals.into_inner();
    let speed = simulated.div_duration_f64(started.elapsed());
    println!("{seeds} seeds from {first}: {faults} faults, {acquisitions} acquisitions");
    println!("{} simulated seconds, {speed:.0} for each real one", simulated.as_secs());
    for ((topology, kind, problem), seeds) in &failing {
        println!("{problem} in {} seeds of {kind} on {topology}", seeds.len());
        for (seed, problem) in seeds.iter().take(6) {
            println!("  {seed}, {}: {problem}", problem.describe_time());
        }
    }
    let stories =
        failing.iter().filter(|_| !arguments.keep_going).take(if is_replay { 3 } else { 1 });
    for ((_, _, problem), seeds) in stories {
        seeds
            .first_key_value()
            .and_then(|(&seed, _)| explain(&Plan::new(seed), problem))
            .inspect(|story| println!("\n{story}"));
    }
    if failing.is_empty() {
        println!("No violation");
    }
    ExitCode::from(u8::from(!failing.is_empty()))
}

fn try_seed(arguments: &Arguments, seed: u64, totals: &Mutex<Totals>) {
    let plan = Plan { is_traced: arguments.trace, ..Plan::new(seed) };
    let topology = plan.deployment.topology;
    if arguments.topology.is_some_and(|it| it != topology)
        || arguments.kind.is_some_and(|it| it != plan.kind)
    {
        return;
    }
    let trial = Trial::run(&plan);
    let mut totals = totals.lock();
    totals.seeds += 1;
    totals.faults += trial.faults;
    totals.acquisitions +=
        trial.logs.iter().flat_map(|log| &log.records).filter(|it| it.is_acquisition()).count();
    totals.simulated += trial.length;
    for problem in trial.problems {
        if arguments.problem.as_ref().is_none_or(|wanted| wanted == problem.kind()) {
            let seeds = totals.failing.entry((topology, plan.kind, problem.kind())).or_default();
            seeds.entry(seed).or_insert(problem);
        }
    }
}

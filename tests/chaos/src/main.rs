//! Runs dlock on real servers under random faults, and checks what its users saw.
//!
//! For each topology, [`worker`] processes use every primitive and write a history, while
//! [`faults`] strike them, the servers and the links. Afterwards the history is judged.
//! Another mode measures the [`table`] of what single events cost.

mod backup;
mod clock;
mod crew;
mod eviction;
mod faults;
mod network;
mod probe;
mod recorder;
mod stage;
mod summary;
mod table;
mod timeline;
mod trial;
mod verdict;
mod worker;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{bail, ensure};
use clap::Parser;
use dlock_testkit::{Binary, Server, Topology};
use strum::VariantArray;

use crate::faults::Fault;
use crate::network::Network;
use crate::table::Event;
use crate::trial::{Plan, Trial};
use dlock_workload::check::Violation;

const XTASK_OPTIONS: &str = "\
Options of cargo xtask:
      --release  Build with optimizations, as a long run should
      --ci       The self-check and a short round";
const SELF_CHECK_LENGTH: Duration = Duration::from_secs(2);
/// On a machine that is badly overloaded, the workers may hold too little for one to do.
const SELF_CHECK_TRIES: usize = 3;

/// Runs dlock on real servers under random faults, and checks the recorded history
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos", after_help = XTASK_OPTIONS)]
struct Arguments {
    /// Picks the faults and the workers' choices, though not their timing [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// For how long faults strike
    #[arg(long, value_name = "M", default_value = "1", value_parser = minutes)]
    minutes: Duration,
    /// single, replicated, sentinel, cluster or quorum; may be repeated [default: all at once]
    #[arg(long, value_name = "T")]
    topology: Vec<Topology>,
    /// Strike with only these faults, separated by commas [default: all]
    #[arg(long, value_name = "F", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// The workers' lease. With a short one, more holds run out; with a long one, more are claimed back
    #[arg(long, value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=10))]
    lease: u64,
    /// How many replicas must confirm each grant [default: none]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Keep the servers full, so that they evict keys with a TTL
    #[arg(long, conflicts_with_all = ["self_check", "table"])]
    evict: bool,
    /// The Redis or Valkey program to run
    #[arg(long, value_name = "PATH")]
    server: Option<PathBuf>,
    /// Test the checker: send half the workers to another server, and pass only if it finds two holders
    #[arg(long, conflicts_with_all = ["minutes", "topology", "faults", "replicas", "table"])]
    self_check: bool,
    /// Measure what each single event costs, with the default timeouts of dlock and Redis
    #[arg(long, conflicts_with_all = ["seed", "minutes", "faults", "lease", "replicas"])]
    table: bool,
    /// Measure only these events, separated by commas [default: all]
    #[arg(long, value_name = "E", value_delimiter = ',', requires = "table")]
    events: Vec<Event>,
}

fn minutes(text: &str) -> anyhow::Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!(minutes > 0.0 && minutes <= 24.0 * 60.0, "it must be above 0, and a day at most");
    Ok(Duration::from_secs_f64(minutes * 60.0))
}

fn main() -> ExitCode {
    // A backtrace of this program would say nothing about a violation.
    obey().map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn obey() -> anyhow::Result<()> {
    if let Ok(orders) = env::var(worker::ORDERS_VARIABLE) {
        return worker::run(serde_json::from_str(&orders)?);
    }
    if let Ok(orders) = env::var(probe::ORDERS_VARIABLE) {
        return probe::run(serde_json::from_str(&orders)?);
    }
    let arguments = Arguments::parse();
    let binary = arguments.server.map_or_else(Binary::find, Binary::at)?;
    let topologies = chosen(&arguments.topology, &Topology::ALL);
    let mut faults = chosen(&arguments.faults, Fault::VARIANTS);
    faults.retain(|fault| !arguments.self_check && topologies.iter().any(|&it| fault.suits(it)));
    let server = Server::builder().binary(binary.clone());
    if arguments.table {
        let network = Network::enter()?;
        println!("On {binary}\n");
        let events = chosen(&arguments.events, Event::VARIANTS);
        return table::run(&events, &topologies, &server, network);
    }
    let network = faults.contains(&Fault::Partition).then(Network::enter).transpose()?;
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Seed {seed}, on {binary}");
    let plan = Plan {
        seed,
        length: arguments.minutes,
        lease: Duration::from_secs(arguments.lease),
        replicas: arguments.replicas,
        server: if arguments.evict { eviction::configure(server) } else { server },
        evicts: arguments.evict,
        network,
        faults,
        misdirects_workers: false,
    };
    if arguments.self_check { check_the_checker(plan) } else { run(&plan, &topologies) }
}

/// Those of `all` that the user has named, or all of them if none.
fn chosen<T: Copy + PartialEq>(named: &[T], all: &[T]) -> Vec<T> {
    all.iter().copied().filter(|it| named.is_empty() || named.contains(it)).collect()
}

fn run(plan: &Plan, topologies: &[Topology]) -> anyhow::Result<()> {
    println!("Faults strike for {:.0?}\n", plan.length);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |&topology| scope.spawn(move || Trial::run(plan, topology));
        let running: Vec<_> = topologies.iter().map(start).collect();
        running.into_iter().map(|trial| trial.join().expect("a trial does not panic")).collect()
    });
    let mut trials = Vec::new();
    for (topology, outcome) in topologies.iter().zip(outcomes) {
        match outcome {
            Ok(trial) => trials.push(trial),
            Err(error) => eprintln!("{topology} broke off: {error:#}"),
        }
    }
    summary::print_table(&trials);
    println!();
    trials.iter().for_each(summary::print_violations);
    save_timeline(&trials, "timeline.svg")?;

    let violations: usize = trials.iter().map(|trial| trial.violations.len()).sum();
    ensure!(violations == 0, "{violations} violations with --seed {}", plan.seed);
    ensure!(trials.len() == topologies.len(), "a topology broke off with --seed {}", plan.seed);
    println!("No violation");
    Ok(())
}

fn check_the_checker(plan: Plan) -> anyhow::Result<()> {
    let plan = Plan { length: SELF_CHECK_LENGTH, misdirects_workers: true, ..plan };
    for _ in 0..SELF_CHECK_TRIES {
        let trial = Trial::run(&plan, Topology::Single)?;
        let is_overlap = |it: &&Violation| matches!(it, Violation::Overlap { .. });
        let overlaps: Vec<_> = trial.violations.iter().filter(is_overlap).collect();
        if let Some(first) = overlaps.first() {
            let count = overlaps.len();
            println!(
                "With workers on two servers the checker finds {count} overlaps, such as\n{first}"
            );
            return save_timeline(&[trial], "self-check.svg");
        }
    }
    bail!("the checker did not find two holders with workers on two servers")
}

/// Saves it in `chaos` under the target directory, which this program is two levels below.
fn save_timeline(trials: &[Trial], name: &str) -> anyhow::Result<()> {
    let program = env::current_exe()?;
    let directory = program.ancestors().nth(2).unwrap_or(Path::new(".")).join("chaos");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join(name), timeline::draw(trials)?)?;
    println!("Timeline: {}", directory.join(name).display());
    Ok(())
}

//! `cargo xtask interop`: dlock on one lock with its previous release, with the real Redisson, and
//! with the libraries that use `SET NX PX`. Workers are those of the benchmarks, where they have one.

mod checks;
mod plain;
mod previous;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use dlock_benches::worker;

use self::checks::{CHECKS, Pair};
use dlock_benches::program::{self, JavaWorker, REDISSON_VERSION};
use dlock_benches::protocol::Topology;
use dlock_benches::servers::Servers;

/// From before 3.22, where Redisson began to use sharded channels in Cluster.
const OLD_REDISSON_VERSION: &str = "3.19.1";

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    Interop(Options),
    #[command(hide = true)]
    Worker(worker::Options),
    #[command(hide = true)]
    Client {
        arguments: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Peer {
    /// dlock 0.1.0, built from this repository's history
    Previous,
    /// Needs Java and Maven
    Redisson,
    /// redis-py, node-redlock, redsync and rslock; needs Python, Node and Go
    Plain,
}

/// Check that dlock can share a lock with its previous release and with other libraries
#[derive(clap::Args)]
struct Options {
    /// Whom to share locks with
    #[arg(long, value_delimiter = ',', default_values = ["previous", "redisson", "plain"])]
    with: Vec<Peer>,
    /// The Redisson releases to fetch from Maven
    #[arg(long, value_name = "VERSION", value_delimiter = ',', default_values = [REDISSON_VERSION, OLD_REDISSON_VERSION])]
    redisson: Vec<String>,
    /// The servers for Redisson
    #[arg(long, value_delimiter = ',', default_values = ["single", "cluster"])]
    topology: Vec<Topology>,
    /// Run only the checks whose title has this text
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Interop(options) => run(&options),
        Command::Worker(options) => worker::run(options),
        Command::Client { arguments } => Ok(previous::client::serve(&arguments)?),
    }
}

/// Runs every check, and fails if any did.
fn run(options: &Options) -> Result<()> {
    let (mut passed, mut failed) = (0, 0);
    let mut report = |title: &str, outcome: Result<String>| match outcome {
        Ok(finding) => {
            println!("  ok      {title}: {finding}");
            passed += 1;
        }
        Err(error) => {
            println!("  FAILED  {title}: {error:#}");
            failed += 1;
        }
    };
    for peer in &options.with {
        match peer {
            Peer::Previous => previous::run(&options.filter, &mut report)?,
            Peer::Plain => plain::run(&options.filter, &mut report)?,
            Peer::Redisson => run_with_redisson(options, &mut report)?,
        }
    }
    ensure!(passed + failed > 0, "no check has {:?} in its title", options.filter);
    println!("{passed} passed, {failed} failed");
    ensure!(failed == 0, "dlock does not share locks as it should");
    Ok(())
}

fn run_with_redisson(
    options: &Options,
    report: &mut impl FnMut(&str, Result<String>),
) -> Result<()> {
    let checks: Vec<_> =
        CHECKS.iter().filter(|(title, _)| title.contains(&options.filter)).collect();
    if checks.is_empty() {
        return Ok(());
    }
    if let Some(tool) = program::missing(JavaWorker::TOOLS) {
        bail!("`{tool}` is not on PATH: interop needs Maven and a JDK of version 17 or later");
    }
    let usable = |topology| !matches!(topology, &Topology::Sentinel | &Topology::Quorum);
    ensure!(options.topology.iter().all(usable), "interop runs on single, replica and cluster");
    for version in &options.redisson {
        let java = JavaWorker::build(version)?;
        for &topology in &options.topology {
            println!("Redisson {version}, {topology}");
            let servers = Servers::start(topology, Default::default())?;
            let mut pair = Pair::start(&servers, &java)?;
            for (title, check) in &checks {
                let outcome = check(&pair, title);
                let has_failed = outcome.is_err();
                report(title, outcome);
                if has_failed {
                    // A worker may be stuck in a wait.
                    pair.kill()?;
                    pair = Pair::start(&servers, &java)?;
                }
            }
        }
    }
    Ok(())
}

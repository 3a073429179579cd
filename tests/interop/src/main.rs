//! `cargo xtask interop`: dlock and the real Redisson on one lock. The workers are those of the
//! benchmarks.

mod checks;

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
}

/// Check that dlock and Redisson can share a lock (needs Java and Maven)
#[derive(clap::Args)]
struct Options {
    /// The Redisson releases to fetch from Maven
    #[arg(long, value_name = "VERSION", value_delimiter = ',', default_values = [REDISSON_VERSION, OLD_REDISSON_VERSION])]
    redisson: Vec<String>,
    /// The servers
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
    }
}

/// Runs every check, and fails if any did.
fn run(options: &Options) -> Result<()> {
    if let Some(tool) = program::missing(JavaWorker::TOOLS) {
        bail!("`{tool}` is not on PATH: interop needs Maven and a JDK of version 17 or later");
    }
    let usable = |topology| !matches!(topology, &Topology::Sentinel | &Topology::Quorum);
    ensure!(options.topology.iter().all(usable), "interop runs on single, replica and cluster");
    let checks: Vec<_> =
        CHECKS.iter().filter(|(title, _)| title.contains(&options.filter)).collect();
    ensure!(!checks.is_empty(), "no check has {:?} in its title", options.filter);

    let (mut passed, mut failed) = (0, 0);
    for version in &options.redisson {
        let java = JavaWorker::build(version)?;
        for &topology in &options.topology {
            println!("Redisson {version}, {topology}");
            let servers = Servers::start(topology, Default::default())?;
            let mut pair = Pair::start(&servers, &java)?;
            for (title, check) in &checks {
                match check(&pair, title) {
                    Ok(finding) => {
                        println!("  ok      {title}: {finding}");
                        passed += 1;
                    }
                    Err(error) => {
                        println!("  FAILED  {title}: {error:#}");
                        failed += 1;
                        // A worker may be stuck in a wait.
                        pair.kill()?;
                        pair = Pair::start(&servers, &java)?;
                    }
                }
            }
        }
    }
    println!("{passed} passed, {failed} failed");
    ensure!(failed == 0, "dlock and Redisson do not share a lock as they should");
    Ok(())
}

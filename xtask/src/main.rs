//! The project's own commands. Each subcommand is one module.

mod bench;
mod build;
mod chaos;
mod demo;
mod interop;
mod lint;
mod package;
mod server;
mod simulate;
mod test;

use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure dlock's backends and runtimes beside other lock libraries
    Bench(bench::HarnessOptions),
    /// Run every primitive under random faults, and check the history
    Chaos(bench::HarnessOptions),
    /// Run a flash sale without a lock, with dlock, and with holders that die and stall
    Demo(demo::Options),
    /// Check that dlock shares locks with other libraries (needs Java, Maven, Python, Node and Go)
    Interop(bench::HarnessOptions),
    /// Search for violations with the whole client, in virtual time
    Simulate(bench::HarnessOptions),
    /// Run all tests, and the conformance suite on each backend, runtime and topology
    Test(test::Options),
    /// Check formatting, clippy and rustdoc on all code
    Lint,
    /// Package the crates, use them from outside the checkout, and build every set of features
    Package {
        /// Only this half
        part: Option<package::Part>,
    },
    /// Print the path of a Redis or Valkey server, installing one if there is none
    Server {
        /// A conda-forge package to use, such as redis-server=6.2 or valkey-server
        spec: Option<String>,
    },
}

fn main() -> anyhow::Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    match Task::parse() {
        Task::Bench(options) => bench::run(&shell, &options),
        Task::Chaos(options) => chaos::run(&shell, &options),
        Task::Demo(options) => demo::run(&shell, options),
        Task::Interop(options) => interop::run(&shell, &options),
        Task::Simulate(options) => simulate::run(&shell, &options),
        Task::Test(options) => test::run(&shell, &options),
        Task::Lint => lint::run(&shell),
        Task::Package { part } => package::run(&shell, part),
        Task::Server { spec } => server::run(&shell, spec.as_deref()),
    }
}

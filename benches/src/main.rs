//! The harness's command line. `cargo xtask` finds a server program and then runs this.

use clap::Parser;
use dlock_benches::{bench, worker};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    Bench(Box<bench::Options>),
    #[command(hide = true)]
    Worker(worker::Options),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Bench(options) => bench::run(&options),
        Command::Worker(options) => worker::run(options),
    }
}

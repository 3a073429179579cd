//! `cargo xtask interop`. The options belong to the harness, in `benches`.

use xshell::{Shell, cmd};

use crate::bench::{HarnessOptions, run_with_server};

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let harness = cmd!(shell, "cargo run --package dlock-benches -- interop");
    run_with_server(shell, harness.args(&options.words))
}

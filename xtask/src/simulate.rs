//! `cargo xtask simulate`. The options belong to the program, in `tests/simulation`.

use xshell::Shell;

use crate::bench::HarnessOptions;
use crate::build::{Build, program};

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let program = program(shell, "simulate", Build::Package("dlock-simulation", &[]), true)?;
    Ok(shell.cmd(program).args(&options.words).quiet().run()?)
}

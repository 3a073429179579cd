//! `cargo xtask interop`. Its options but `--ci` belong to the harness, in `benches`.

use xshell::Shell;

use crate::bench::{HarnessOptions, run_with_server};
use crate::build::{Build, program};

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let (ci, words): (Vec<_>, Vec<_>) = options.words.iter().partition(|word| *word == "--ci");
    let build = if ci.is_empty() { Build::Package("dlock-benches", &[]) } else { Build::LikeTests };
    let harness = program(shell, "harness", build, false)?;
    run_with_server(shell, shell.cmd(harness).arg("interop").args(words))
}

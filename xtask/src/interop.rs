//! `cargo xtask interop`. Its options but `--ci` belong to the program in `tests/interop`.

use xshell::Shell;

use crate::bench::{HarnessOptions, run_with_server};
use crate::build::{Build, program};

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let (ci, words): (Vec<_>, Vec<_>) = options.words.iter().partition(|word| *word == "--ci");
    let build = if ci.is_empty() { Build::Package("dlock-interop", &[]) } else { Build::LikeTests };
    let checks = program(shell, "interop", build, false)?;
    run_with_server(shell, shell.cmd(checks).arg("interop").args(words))
}

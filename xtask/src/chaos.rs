//! `cargo xtask chaos`. Most options belong to the program, in `tests/chaos`.

use xshell::Shell;

use crate::bench::{HarnessOptions, run_with_server};
use crate::build::{Build, program};

const SHORT_ROUND_MINUTES: &str = "0.8";

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let has = |option: &str| options.words.iter().any(|it| it.split('=').next() == Some(option));
    let words = || options.words.iter().filter(|word| !matches!(&word[..], "--release" | "--ci"));

    let build =
        if has("--release") { Build::Package("dlock-chaos", &[]) } else { Build::LikeTests };
    let program = program(shell, "dlock-chaos", build, has("--release"))?;
    let run = |mode: &[&str]| {
        let command = shell.cmd(&program).args(mode).args(words());
        match has("--server") {
            true => Ok(command.quiet().run()?),
            false => run_with_server(shell, command),
        }
    };
    if !has("--ci") {
        return run(&[]);
    }
    run(&["--self-check"])?;
    run(&["--minutes", SHORT_ROUND_MINUTES])
}

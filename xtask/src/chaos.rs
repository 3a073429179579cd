//! `cargo xtask chaos`. Most options belong to the program, in `dlock-chaos`.

use std::env;

use xshell::{Shell, cmd};

use crate::bench::{HarnessOptions, run_with_server};

const SHORT_ROUND_MINUTES: &str = "0.4";

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    let has = |option: &str| options.words.iter().any(|it| it.split('=').next() == Some(option));
    let words = || options.words.iter().filter(|word| !matches!(&word[..], "--release" | "--ci"));

    let (profile, folder) =
        if has("--release") { ("release", "release") } else { ("dev", "debug") };
    let packages: &[&str] = match has("--ci") {
        // With a test among its targets, Cargo picks the features that it does for the tests.
        true => &["--workspace", "--all-features", "--bin=dlock-chaos", "--test=arguments"],
        false => &["--package=dlock-chaos"],
    };
    cmd!(shell, "cargo build --profile={profile} {packages...}").quiet().run()?;
    let program = env::current_exe()?.with_file_name("..").join(folder).join("dlock-chaos");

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

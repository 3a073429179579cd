//! `cargo xtask bench`. The options belong to the harness, in `benches`.

use xshell::{Cmd, Shell, cmd};

use crate::server;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct HarnessOptions {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    pub words: Vec<String>,
}

pub fn run(shell: &Shell, options: &HarnessOptions) -> anyhow::Result<()> {
    if options.words.iter().all(|word| word == "--peers") {
        run_with_server(shell, cmd!(shell, "cargo bench --package dlock-benches"))?;
    }
    let harness = cmd!(shell, "cargo run --release --package dlock-benches -- bench");
    run_with_server(shell, harness.args(&options.words))
}

pub fn run_with_server(shell: &Shell, command: Cmd) -> anyhow::Result<()> {
    Ok(command.env("DLOCK_TEST_SERVER", server::find_or_install(shell)?).quiet().run()?)
}

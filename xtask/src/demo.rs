//! `cargo xtask demo`: builds the flash sale in `examples/flash-sale` with only the features that it needs.

use xshell::Shell;

use crate::bench::run_with_server;
use crate::build::{Build, program};

#[derive(clap::Args)]
pub struct Options {
    /// The Redis client under dlock
    #[arg(long, default_value = "redis-rs", value_parser = ["redis-rs", "fred"])]
    backend: String,
    /// The buyers' async runtime
    #[arg(long, default_value = "tokio", value_parser = ["tokio", "async-std"])]
    runtime: String,
    /// Your own server, Cluster or Sentinel, on which the demo touches only keys of its own
    /// [default: $DLOCK_DEMO_URL, else a throwaway server]
    #[arg(long)]
    url: Option<String>,
    /// Build with optimizations, which takes longer and sells faster
    #[arg(long)]
    release: bool,
    /// Reuse what `cargo xtask test` has built
    #[arg(long, hide = true)]
    ci: bool,
}

pub fn run(shell: &Shell, options: Options) -> anyhow::Result<()> {
    let Options { backend, runtime, url, release, ci } = options;
    let url = url.or_else(|| shell.var("DLOCK_DEMO_URL").ok());
    let has_tls = |url: &String| ["rediss", "valkeys"].iter().any(|it| url.starts_with(it));
    let features =
        [backend.as_str(), &runtime, if url.iter().any(has_tls) { "tls" } else { "" }].join(",");
    let options = ["--quiet", "--features", &features];
    let build = if ci { Build::LikeTests } else { Build::Package("dlock-demo", &options) };
    eprintln!("Building the demo");
    let demo = shell.cmd(program(shell, "dlock-demo", build, release)?);
    let demo = demo.args(["--backend", &backend, "--runtime", &runtime]);
    match url {
        // Other users can read a command line, and the URL may hold a password.
        Some(url) => Ok(demo.env("DLOCK_DEMO_URL", url).quiet().run()?),
        None => run_with_server(shell, demo),
    }
}

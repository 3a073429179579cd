//! A flash sale on real Redis. Start with [`buyer`], which is all that an application needs.

mod buyer;
mod crowd;
mod sale;
mod setup;
mod shop;

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Parser;
use dlock_testkit::Server;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::sale::Sale;
use crate::setup::Setup;

/// Runs a flash sale on the server at $DLOCK_DEMO_URL, or else on a throwaway one
#[derive(Parser)]
struct Arguments {
    /// redis-rs, or fred with the feature of that name
    #[arg(long, default_value = "redis-rs")]
    backend: String,
    /// tokio, or async-std with the feature of that name
    #[arg(long, default_value = "tokio")]
    runtime: String,
}

fn main() -> ExitCode {
    let outcome = match env::var(crowd::ROLE_VARIABLE) {
        Ok(orders) => be_a_crowd(&orders),
        Err(_) => run_the_sale(Arguments::parse()),
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0).into()
}

fn be_a_crowd(orders: &str) -> anyhow::Result<()> {
    let (setup, role): (Setup, _) = serde_json::from_str(orders)?;
    setup.block_on(crowd::run(&setup, role))
}

fn run_the_sale(Arguments { backend, runtime }: Arguments) -> anyhow::Result<()> {
    let (url, _own_server) = match env::var("DLOCK_DEMO_URL") {
        Ok(url) => (url, None),
        Err(_) => Server::start().map(|server| (server.url(), Some(server)))?,
    };
    let prefix = format!("{{dlock-demo-{:016x}}}:", fastrand::u64(..));
    let setup = Setup { url, prefix, backend, runtime };
    setup.block_on(async {
        let (locks, shop) = setup.connect().await?;
        // So that Ctrl-C leaves no keys on the user's server either.
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        println!("A flash sale, with dlock on {} and {}.", setup.backend, setup.runtime);
        let outcome =
            Sale { setup: &setup, shop: &shop, is_interrupted: &is_interrupted }.run().await;
        outcome.and(shop::clear(&setup.url, &setup.prefix, &locks).await)
    })
}

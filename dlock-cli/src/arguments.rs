//! The command line as a whole.

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::connection::{self, Connection};
use crate::{inspect, latch, run, ticket, unlock};

const EXAMPLES: &str = "\
Examples:
  export DLOCK_URL=redis://redis.internal
  dlock doctor                                Is this server safe for locks?
  dlock run deploy -- ./deploy.sh             One deploy at a time, across machines
  dlock run --once-per 1h report -- ./report  In the crontab of every host
  dlock ls 'stock:*'                          Who holds what

Environment:
  DLOCK_URL       The default for --url. A quorum's URLs are separated by white space.
  DLOCK_PASSWORD  The password, in place of the URL's. It needs no percent-encoding.
  DLOCK_SENTINEL_PASSWORD  The same for the Sentinels themselves.

Exit codes:
  1 busy or timed out, 64 bad usage, 69 server unreachable, 74 local error, 75 lock lost,
  77 refused by the server, 78 unsafe server";

/// Locks across machines, on Redis or Valkey
#[derive(Parser)]
#[command(name = "dlock", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub subcommand: Subcommand,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Run a command under a lock: flock(1) across machines
    Run(run::Run),
    /// Take a lock for a time, and print a ticket to it
    Acquire(ticket::Acquire),
    /// Move the end of a ticket's hold
    Extend(ticket::Extend),
    /// End a ticket's hold
    Release(ticket::Release),
    /// List the locks that are in use
    #[command(alias = "list")]
    Ls(inspect::List),
    /// Show who holds a lock and who waits for it
    Show(inspect::Show),
    /// Watch the most contended and the longest held locks
    Top(inspect::Top),
    /// Take a lock from a holder that is stuck
    Unlock(unlock::Unlock),
    /// Wait until several jobs are done
    #[command(subcommand)]
    Latch(latch::Latch),
    /// Check that this deployment is safe for locks
    Doctor(crate::doctor::Doctor),
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  source <(dlock completions bash)")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// Print the man page, or write one for each subcommand
    #[command(
        after_help = "Examples:\n  dlock man | man -l -\n  dlock man ~/.local/share/man/man1"
    )]
    Man {
        /// Where to write all pages
        #[arg(value_hint = clap::ValueHint::DirPath)]
        directory: Option<PathBuf>,
    },
}

impl Arguments {
    pub fn definition() -> clap::Command {
        connection::accept_urls(Self::command())
    }

    pub fn read() -> anyhow::Result<Self> {
        let matches = Self::definition().try_get_matches()?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        arguments.connection.take_urls(&matches);
        Ok(arguments)
    }
}

#[test]
fn the_definition_is_consistent() {
    Arguments::definition().debug_assert();
}

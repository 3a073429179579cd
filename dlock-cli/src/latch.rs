//! `dlock latch`

use std::time::Duration;

use dlock::Error;

use crate::connection::Connection;
use crate::waiting::{self, Patience};
use crate::{duration, exit, text};

const EXAMPLES: &str = "\
Examples:
  dlock latch set import-42 3                 Three shards to go
  dlock latch down import-42 --id shard-a     On each worker, when it is done
  dlock latch wait import-42 -w 1h && ./publish";

#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Latch {
    /// Set the count; exit with 1 if the latch is already set
    Set {
        /// The latch's name; use a new one for each round
        name: String,
        /// How many times it must be counted down
        count: u32,
        /// How long the latch lasts [default: 24h]
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        lifetime: Option<Duration>,
    },
    /// Count down by one, and print the count that is left
    Down {
        /// The latch's name
        name: String,
        /// Who is done; each id counts once, so a job can be retried
        #[arg(long)]
        id: Option<String>,
    },
    /// Wait until the latch is set and its count is zero
    Wait {
        /// The latch's name
        name: String,
        #[command(flatten)]
        patience: Patience,
    },
}

impl Latch {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let locks = match &self {
            Self::Wait { patience, .. } => patience.connect(connection.builder()?).await?,
            _ => connection.connect().await?,
        };
        match self {
            Self::Set { name, count, lifetime } => {
                let latch = lifetime.into_iter().fold(locks.latch(&name), dlock::Latch::lifetime);
                if !latch.try_set_count(count).await? {
                    exit::warn(format!("the latch {name:?} is already set"));
                    return Ok(exit::NO);
                }
            }
            Self::Down { name, id } => {
                let left = match id {
                    Some(id) => locks.latch(name).count_down_as(id).await?,
                    None => locks.latch(name).count_down().await?,
                };
                text::print(|output| writeln!(output, "{left}"))?;
            }
            Self::Wait { name, patience } => {
                let latch = locks.latch(&name);
                let deadline = patience.deadline();
                let wait = patience.persist(deadline, async || match patience.limit() {
                    Some(_) => latch.wait().timeout(deadline.left()).await,
                    None => latch.wait().await,
                });
                let describe = async || match latch.count().await? {
                    Some(count) => Ok(format!("{name}: {count} to go")),
                    None => Ok(format!("{name}: not set yet")),
                };
                match waiting::show_during(wait, describe).await {
                    Err(Error::TimedOut(_)) => return Ok(patience.exit_code(exit::NO)),
                    waited => waited?,
                }
            }
        }
        Ok(exit::SUCCESS)
    }
}

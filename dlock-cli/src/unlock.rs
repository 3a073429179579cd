//! `dlock unlock`

use std::time::Duration;

use dlock::Error;

use crate::connection::Connection;
use crate::inspect::{Named, describe};
use crate::{duration, exit, text, waiting};

const AFTER_HELP: &str = "\
The holder is told at once. The lock passes on when it has stopped: within moments if it is alive,
and within its lease otherwise. The exit code is 1 if nobody held the lock.

Examples:
  dlock unlock --force deploy
  dlock unlock --force --token 1798781236155763 deploy    Not a holder that has come since";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Unlock {
    #[command(flatten)]
    lock: Named,
    /// Confirm that the holder may still be at work
    #[arg(short, long, required = true)]
    force: bool,
    /// Only the holder with this token
    #[arg(long)]
    token: Option<u64>,
    /// Pass the lock on at once, even if its holder is still at work
    #[arg(long)]
    allow_two_holders: bool,
    /// Exit with 1 if the holder has not stopped by then; the lock still passes on later
    #[arg(short = 'w', long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

impl Unlock {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let (lock, name) = (self.lock.on(&connection.connect().await?), &self.lock.name);
        let read_holders = async || {
            let mut status = lock.status().await?;
            status.holders.retain(|it| self.token.is_none() || it.token == self.token);
            Ok(describe::holders(&status))
        };
        let holders = read_holders().await?;
        let mut unlock = lock.force_unlock().timeout(self.timeout.unwrap_or(Duration::MAX));
        if let Some(token) = self.token {
            unlock = unlock.token(token);
        }
        if self.allow_two_holders {
            unlock = unlock.allow_two_holders();
        }
        let state = async || Ok(format!("{name}: {}", read_holders().await?));
        let complaint = match (waiting::show_during(unlock, state).await, self.token) {
            (Ok(true), _) => {
                let line = format!("unlocked {name:?}, which was {holders}");
                text::print(|output| writeln!(output, "{}", text::escape(&line)))?;
                return Ok(exit::SUCCESS);
            }
            (Ok(false), None) => format!("nobody holds {name:?}"),
            (Ok(false), Some(token)) => format!("nobody holds {name:?} with token {token}"),
            (Err(Error::TimedOut(_)), _) => format!("{name:?} is still {}", read_holders().await?),
            (Err(error), _) => return Err(error.into()),
        };
        exit::warn(complaint);
        Ok(exit::NO)
    }
}

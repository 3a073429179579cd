//! `dlock unlock`

use crate::connection::Connection;
use crate::inspect::{Named, describe};
use crate::{exit, text};

const AFTER_HELP: &str = "\
The holder learns of it at its next renewal, and until then there may be two. A holder that has
died needs no unlocking: its lease runs out. The exit code is 1 if nobody held the lock.

Example:
  dlock unlock --force deploy";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Unlock {
    #[command(flatten)]
    lock: Named,
    /// Confirm that the holder may still be at work
    #[arg(short, long, required = true)]
    force: bool,
}

impl Unlock {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let lock = self.lock.on(&connection.connect().await?);
        let holders = describe::holders(&lock.status().await?);
        if !lock.force_unlock().await? {
            exit::warn(format!("nobody holds {:?}", lock.name()));
            return Ok(exit::NO);
        }
        let line = format!("unlocked {:?}, which was {holders}", lock.name());
        text::print(|output| writeln!(output, "{}", text::escape(&line)))?;
        Ok(exit::SUCCESS)
    }
}

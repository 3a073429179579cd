//! `dlock ls`

use dlock::Status;

use super::describe::{self, NOTHING};
use super::{cycles, json};
use crate::connection::Connection;
use crate::{exit, text};

const AFTER_HELP: &str = "\
The table shows the oldest holder of each lock; --json and `dlock show` give them all.
Processes that wait for each other in a cycle are pointed out on standard error.

Examples:
  dlock ls 'stock:*'
  dlock ls --waiting --json | jq -r '.[].name'";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct List {
    /// Only names that match this glob: * ? [a-z], and \ to escape them
    #[arg(default_value = "*")]
    pattern: String,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Only locks that somebody waits for
    #[arg(long)]
    waiting: bool,
    /// Also the records of work that has run once
    #[arg(short, long)]
    all: bool,
}

impl List {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let is_wanted = |status: &Status| {
            (self.all || !describe::is_record(status))
                && (!self.waiting || !status.waiters.is_empty())
        };
        let locks = super::connect_to_look(connection).await?;
        let statuses = locks.list_if(&self.pattern, is_wanted).await?;
        text::print(|output| {
            if self.json {
                let locks: Vec<_> = statuses.iter().map(json::Lock::from).collect();
                return writeln!(output, "{}", text::json(&locks)?);
            }
            let header =
                [&["NAME", "KIND", "HOLDERS", "WAITERS"], &describe::PARTICIPANT_HEADER[..]];
            text::write_table(output, &header.concat(), statuses.iter().map(row))
        })?;
        cycles::find(&statuses).iter().for_each(exit::warn);
        Ok(exit::SUCCESS)
    }
}

fn row(status: &Status) -> Vec<String> {
    let Status { name, holders, waiters, .. } = status;
    let lock = [
        name.clone(),
        describe::kind(status),
        holders.len().to_string(),
        waiters.len().to_string(),
    ];
    let nobody = || describe::PARTICIPANT_HEADER.map(|_| NOTHING.into());
    lock.into_iter()
        .chain(holders.first().map_or_else(nobody, describe::participant_cells))
        .collect()
}

//! `dlock ls`

use dlock::Status;

use super::describe::{self, NOTHING};
use super::json;
use crate::connection::Connection;
use crate::{exit, text};

const AFTER_HELP: &str = "\
The table shows the oldest holder of each lock; --json and `dlock show` give them all.

Examples:
  dlock ls 'stock:*'
  dlock ls --json | jq -r '.[] | select(.waiters != []) | .name'";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct List {
    /// Only names that match this glob: * ? [a-z], and \ to escape them
    #[arg(default_value = "*")]
    pattern: String,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl List {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let statuses = super::connect_to_look(connection).await?.list(&self.pattern).await?;
        text::print(|output| {
            if self.json {
                let locks: Vec<_> = statuses.iter().map(json::Lock::from).collect();
                return writeln!(output, "{}", text::json(&locks)?);
            }
            let header =
                [&["NAME", "KIND", "HOLDERS", "WAITERS"], &describe::PARTICIPANT_HEADER[..]];
            text::write_table(output, &header.concat(), statuses.iter().map(row))
        })?;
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

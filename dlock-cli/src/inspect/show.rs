//! `dlock show`

use dlock::{Access, Participant};

use super::{Named, describe, json};
use crate::connection::Connection;
use crate::{exit, text};

const EXAMPLES: &str = "\
Examples:
  dlock show deploy
  dlock show --json deploy | jq -e '.holders != []'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Show {
    #[command(flatten)]
    lock: Named,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Show {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let locks = super::connect_to_look(connection).await?;
        let status = self.lock.on(&locks).status().await?;
        let last_run = match self.lock.family.is_foreign() || locks.is_quorum() {
            true => None,
            false => locks.last_run(&self.lock.name).await?,
        };
        text::print(|output| {
            if self.json {
                return writeln!(
                    output,
                    "{}",
                    text::json(&json::Shown::new(&status, last_run.as_ref()))?
                );
            }
            writeln!(output, "{}: {}", text::escape(&status.name), describe::kind(&status))?;
            if let Some(run) = &last_run {
                writeln!(output, "{}", text::escape(&describe::last_run(run)))?;
            }
            let holders =
                status.holders.iter().map(|it| row(describe::role(&status, it).into(), it));
            let waiters = status.waiters.iter().zip(1..);
            let waiters = waiters.map(|(waiter, place)| row(format!("waiter {place}"), waiter));
            let header = [&["ROLE", "ACCESS"], &describe::PARTICIPANT_HEADER[..]].concat();
            text::write_table(output, &header, holders.chain(waiters))
        })?;
        Ok(exit::SUCCESS)
    }
}

fn row(role: String, participant: &Participant) -> Vec<String> {
    let access = match participant.access {
        Access::Permits(count) => format!("{}={count}", describe::access(participant)),
        _ => describe::access(participant).into(),
    };
    [role, access].into_iter().chain(describe::participant_cells(participant)).collect()
}

//! `dlock acquire`, `dlock extend` and `dlock release`: one hold across the steps of a pipeline.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use dlock::{Client, Error, Guard};
use tokio::time::{Instant, sleep};

use crate::connection::Connection;
use crate::inspect::describe;
use crate::process::signals::{ENDING, Signals};
use crate::request::Request;
use crate::run::Ancestors;
use crate::waiting::{self, Deadline, Patience, RETRY_AFTER};
use crate::{duration, exit};

const EXAMPLES: &str = "\
Examples:
  DLOCK_TICKET=$(dlock acquire deploy --for 30m) || exit
  export DLOCK_TICKET
  dlock run --ticket \"$DLOCK_TICKET\" -- ./migrate    On any machine
  dlock extend --for 1h
  dlock release";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct Acquire {
    #[command(flatten)]
    request: Request,
    /// How long the lock is held, unless it is extended or released
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse_hold_time)]
    duration: Duration,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Extend {
    #[command(flatten)]
    ticket: Ticket,
    /// How long the lock is held from now
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse_hold_time)]
    duration: Duration,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Release {
    #[command(flatten)]
    ticket: Ticket,
}

#[derive(clap::Args)]
struct Ticket {
    /// What `dlock acquire` has printed
    #[arg(value_name = "TICKET", env = "DLOCK_TICKET", hide_env_values = true)]
    text: String,
    #[command(flatten)]
    patience: Patience,
}

impl Acquire {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let (request, names) = (&self.request, self.request.names());
        let (mut signals, deadline) = (Signals::catch(&ENDING)?, request.patience.deadline());
        let locks = signals.interrupt(request.patience.connect(connection.builder()?)).await??;
        if locks.is_quorum() {
            return Err(exit::bad_usage("a quorum has no tickets; use `dlock run`"));
        }
        let ancestors = Ancestors::read(connection);
        for name in &names {
            if ancestors.token_of(&locks, request, name).await?.is_some() {
                return Err(exit::bad_usage(format!(
                    "this runs inside a `dlock run` that holds {name:?}"
                )));
            }
        }
        let label = ancestors.label(request.label.clone().unwrap_or("dlock acquire".into()));
        let take = async || request.take(&locks, &names, deadline, &label).await;
        let taking = request.show_during(&locks, &names, request.patience.persist(deadline, take));
        let Some(guard) = waiting::unless_interrupted(&locks, &mut signals, taking).await?? else {
            request.explain_refusal(&locks, &names).await;
            return Ok(request.patience.exit_code(exit::NO));
        };
        if request.verbose {
            guard
                .tokens()
                .for_each(|(name, token)| exit::warn(format!("took {name:?} with token {token}")));
        }
        let ticket = detach(&locks, guard, self.duration).await?;
        if let Err(error) = writeln!(io::stdout(), "{ticket}") {
            locks.resume(ticket).await?.release().await?;
            return Err(error).context("released the lock, since its ticket cannot be written");
        }
        Ok(exit::SUCCESS)
    }
}

impl Extend {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let extend =
            async |locks: &Client, guard| detach(locks, guard, self.duration).await.map(drop);
        self.ticket.use_for(connection, extend).await
    }
}

impl Release {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        self.ticket.use_for(connection, async |_, guard| guard.release().await).await
    }
}

impl Ticket {
    async fn use_for(
        &self,
        connection: &Connection,
        action: impl AsyncFnOnce(&Client, Guard) -> dlock::Result<()>,
    ) -> anyhow::Result<u8> {
        let (deadline, locks) =
            (self.patience.deadline(), self.patience.connect(connection.builder()?).await?);
        let ancestors = Ancestors::read(connection);
        match self
            .patience
            .persist(deadline, async || resume(&locks, &ancestors, &self.text, deadline).await)
            .await?
        {
            Some((guard, _)) => Ok(action(&locks, guard).await.map(|()| exit::SUCCESS)?),
            None => Ok(self.patience.exit_code(exit::NO)),
        }
    }
}

/// Takes over a ticket's hold, and gives the time at which that would have ended. `None` if it cannot
/// be had until `deadline`, as when another step is using it.
pub async fn resume(
    locks: &Client,
    ancestors: &Ancestors,
    ticket: &str,
    deadline: Deadline,
) -> dlock::Result<Option<(Guard, Instant)>> {
    let mut refused = None;
    loop {
        let asked_at = Instant::now();
        let obstacle = match locks.follow_ticket(ticket).await? {
            (holder, Some(latest)) => match locks.resume(&latest).await {
                // Another step was quicker, or the next look finds the hold gone.
                Err(Error::Lost(_)) if refused.as_ref() != Some(&latest) => {
                    refused = Some(latest);
                    continue;
                }
                Err(Error::Lost(_)) => {
                    "the semaphore is over its limit, since its server went back to old data".into()
                }
                resumed => return Ok(Some((resumed?, asked_at + holder.lease_left))),
            },
            (holder, None) if ancestors.include(&holder) => {
                let text = "this runs inside the `dlock run` that is using the ticket, and would wait for itself";
                return Err(Error::BadInput(text.into()));
            }
            (holder, None) => format!("{} is using the ticket", describe::process(&holder)),
        };
        if deadline.left().is_zero() {
            exit::warn(obstacle);
            return Ok(None);
        }
        sleep(deadline.left().min(RETRY_AFTER)).await;
    }
}

/// A detach that fails releases the hold, and that must not be cut short by the exit.
pub async fn detach(locks: &Client, guard: Guard, duration: Duration) -> dlock::Result<String> {
    let detached = guard.detach_for(duration).await;
    if detached.is_err() {
        locks.shutdown().await;
    }
    detached
}

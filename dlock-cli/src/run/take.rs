//! Getting a hold that a command can start under, and ending it.

use std::time::Duration;

use dlock::{Client, Error, Guard, Held, OnceRun, Result};
use tokio::time::Instant;

use super::{Ancestors, Run, Timing};
use crate::waiting::Deadline;
use crate::{exit, ticket};

pub enum Hold {
    Lock(Guard),
    /// With the time at which the ticket would have run out.
    Ticket(Guard, Instant),
    Once(Box<OnceRun>),
}

impl Hold {
    pub fn held(&self) -> &Held {
        match self {
            Self::Lock(guard) | Self::Ticket(guard, _) => guard,
            Self::Once(run) => run,
        }
    }

    /// A server that is out of reach by now is only worth a warning: the work had its lock.
    pub async fn end(self, locks: &Client, exit_code: u8, is_done: bool) -> Result<()> {
        let (ended, risk) = match self {
            Self::Once(run) if is_done => {
                (run.exit_code(exit_code.into()).finish().await, "the job may run again")
            }
            Self::Once(run) => (
                run.exit_code(exit_code.into()).give_up().await,
                "a retry may be skipped for a lease",
            ),
            Self::Lock(guard) => (guard.release().await, "the lock may stay taken for a lease"),
            Self::Ticket(guard, end) => {
                let left = (end - Instant::now()).max(locks.lease());
                (ticket::detach(locks, guard, left).await.map(drop), "the ticket's hold has ended")
            }
        };
        match ended {
            Err(error) if error.is_transient() => exit::warn(format!("{risk}: {error}")),
            ended => ended?,
        }
        Ok(())
    }
}

/// What `dlock run` is to take.
pub struct Wanted<'a> {
    pub locks: &'a Client,
    pub ancestors: &'a Ancestors,
    /// Those that no ancestor holds.
    pub names: &'a [&'a str],
    pub label: String,
    pub deadline: Deadline,
}

impl Run {
    /// Gives a hold with time enough left to start a command under it, or `None` for "busy".
    pub(super) async fn take(&self, wanted: &Wanted<'_>, timing: Timing) -> Result<Option<Hold>> {
        loop {
            let Some(hold) = self.take_any(wanted).await? else { return Ok(None) };
            if timing.is_fresh(hold.held()) {
                return Ok(Some(hold));
            }
            match hold.held().renew().await {
                // It came while this process was stopped. Nothing has run, so it can ask again.
                Err(Error::Lost(_)) if wanted.deadline.left() != Duration::ZERO => {}
                renewed => return renewed.map(|()| Some(hold)),
            }
        }
    }

    async fn take_any(&self, wanted: &Wanted<'_>) -> Result<Option<Hold>> {
        let Wanted { locks, ancestors, names, ref label, deadline } = *wanted;
        if self.ticket {
            let resumed =
                ticket::resume(locks, ancestors, &self.request.lock.name, deadline).await?;
            return Ok(resumed.map(|(guard, end)| Hold::Ticket(guard, end)));
        }
        Ok(match self.once_per {
            Some(period) => self.take_tick(wanted, period).await?.map(Box::new).map(Hold::Once),
            None => self.request.take(locks, names, deadline, label).await?.map(Hold::Lock),
        })
    }
}

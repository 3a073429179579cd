//! `--once-per`: one run of each tick, among the hosts that share a crontab.

use std::time::Duration;

use dlock::{Error, OnceRun, OnceStart, Result};
use tokio::time::sleep;

use super::Run;
use super::take::Wanted;
use crate::inspect::describe;
use crate::{duration, exit};

impl Run {
    /// `None` if the tick is done, or another host is running the job.
    pub(super) async fn take_tick(
        &self,
        wanted: &Wanted<'_>,
        period: Duration,
    ) -> Result<Option<OnceRun>> {
        let Wanted { locks, names, ref label, deadline, .. } = *wanted;
        let once = locks.once(names[0], period).scheduled().label(label);
        let once = if self.no_retry { once.no_retry() } else { once };
        loop {
            let wait = self.request.patience.limit().map_or(Duration::ZERO, |_| deadline.left());
            match once.clone().wait(wait).start().await {
                Ok(OnceStart::Yours(run)) => return Ok(Some(run)),
                Ok(OnceStart::DoneBefore | OnceStart::RunningElsewhere) => return Ok(None),
                Err(Error::Paused { remaining, .. }) if remaining < deadline.left() => {
                    sleep(remaining / 2).await
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// The exit code of a tick that was not taken. That another host has it is the normal course. But hosts
/// start within half a period of each other, so a run that was older than that is an earlier tick's.
pub(super) async fn judge_skip(
    wanted: &Wanted<'_>,
    period: Duration,
    waited: Duration,
) -> Result<u8> {
    let status = wanted.locks.status(wanted.names[0]).await?;
    let is_overdue =
        |it: &&dlock::Participant| !it.is_detached && it.age.saturating_sub(waited) > period / 2;
    let Some(runner) = status.holders.iter().find(is_overdue) else { return Ok(exit::SUCCESS) };
    exit::warn(format!(
        "skipped {:?}, since an earlier run has not ended: {} began it {} ago",
        status.name,
        describe::process(runner),
        duration::brief(runner.age),
    ));
    Ok(exit::NO)
}

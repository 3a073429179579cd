//! When a schedule's next run is due. That and its last run are a record of their own, since they
//! have to outlast the one that keeps runs apart.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Once;
use super::run::record_action;
use crate::clock::Instant;
use crate::inspect::{Extent, Participant};
use crate::locks::Handle;
use crate::protocol::batch::millis;
use crate::protocol::keys::Keyspace;
use crate::{Client, Kind, Result};

/// So a schedule keeps its rhythm through a tick that is missed.
const PERIODS_REMEMBERED: u32 = 3;

/// The latest run of a [scheduled](Once::scheduled) `once`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LastRun {
    /// When it began, by the server's clock.
    pub started: SystemTime,
    /// The host that ran it.
    pub host: String,
    /// The process that ran it.
    pub pid: Option<u32>,
    /// Its label.
    pub label: String,
    /// Whether it succeeded; `None` for one that is [not retried](Once::no_retry) and has not ended.
    pub succeeded: Option<bool>,
    /// The [exit code](super::OnceRun::exit_code) that it was given.
    pub exit_code: Option<i32>,
}

/// As it is stored, with times on the server's clock.
#[derive(Serialize, Deserialize)]
struct Note {
    period_ms: u64,
    due: Option<Due>,
    started_ms: u64,
    succeeded: Option<bool>,
    exit_code: Option<i32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Due {
    at_ms: u64,
    /// How much earlier the schedule may still move, to follow ticks that come before it.
    slack_ms: u64,
}

/// One run's place in its schedule.
#[derive(Debug)]
pub(super) struct Tick {
    once: Once,
    /// When its caller came, which decides what tick it is.
    arrived: Instant,
    arrived_ms: u64,
    started_ms: u64,
    due: Option<Due>,
}

/// Looking at a schedule.
impl Client {
    /// The latest run of the [scheduled](Once::scheduled) `once` with this key, if it ended within the
    /// last three periods.
    pub async fn last_run(&self, key: impl AsRef<str>) -> Result<Option<LastRun>> {
        let (_, last) = read(self, key.as_ref()).await?;
        Ok(last.map(|(Participant { host, pid, label, .. }, note)| {
            let Note { started_ms, succeeded, exit_code, .. } = note;
            let started = SystemTime::UNIX_EPOCH + Duration::from_millis(started_ms);
            LastRun { started, host, pid, label, succeeded, exit_code }
        }))
    }
}

fn notes_of(client: &Client, key: &str) -> Handle {
    Handle::on(client, client.keyspace().lock(Keyspace::RUNS, key, Kind::Mutex), key)
}

/// Returns the server's time too.
async fn read(client: &Client, key: &str) -> Result<(u64, Option<(Participant, Note)>)> {
    let mut found = notes_of(client, key).snapshot(Extent::Record).await?;
    Ok((
        found.server_ms,
        found.status.holders.pop().zip(serde_json::from_slice(&found.result).ok()),
    ))
}

impl Tick {
    pub(super) async fn begin(once: &Once, waited_since: Option<Instant>) -> Result<Self> {
        let (started_ms, last) = read(once.client(), once.mutex.name()).await?;
        let same_schedule = last.filter(|(_, note)| note.period_ms == millis(once.period));
        let (due, now) = (same_schedule.and_then(|(_, note)| note.due), once.client().now());
        let arrived = waited_since.unwrap_or(now);
        let arrived_ms = started_ms.saturating_sub(millis(now - arrived));
        Ok(Self { once: once.clone(), arrived, arrived_ms, started_ms, due })
    }

    pub(super) fn has_run(&self) -> bool {
        self.due.is_some_and(|due| self.arrived_ms + millis(self.once.period) / 2 < due.at_ms)
    }

    fn next_due(&self) -> Due {
        next_due(self.due, self.arrived_ms, millis(self.once.period))
    }

    /// A run is allowed from half a period before it is due.
    pub(super) fn time_until_next(&self) -> Duration {
        let due = self.arrived
            + Duration::from_millis(self.next_due().at_ms.saturating_sub(self.arrived_ms));
        due - (self.once.client().now() + self.once.period / 2)
    }

    pub(super) fn note(
        &self,
        token: u64,
        succeeded: Option<bool>,
        exit_code: Option<i32>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let Self { once, started_ms, .. } = self;
        let counts = succeeded == Some(true) || !once.is_retried;
        let due = if counts { Some(self.next_due()) } else { self.due };
        let note = Note {
            period_ms: millis(once.period),
            due,
            started_ms: *started_ms,
            succeeded,
            exit_code,
        };
        let json = serde_json::to_vec(&note).unwrap_or_default();
        let action = record_action(once, once.period * PERIODS_REMEMBERED, token, json, false);
        let notes = notes_of(once.client(), once.mutex.name());
        async move { notes.run(action).await.map(drop) }
    }
}

/// When the run after one that started at `started` is due.
fn next_due(due: Option<Due>, started: u64, period: u64) -> Due {
    let most_slack = period / 4;
    let Some(due) = due else { return Due { at_ms: started + period, slack_ms: most_slack } };
    // Its record was removed by hand, or lost, and this is the same tick again.
    if started + period / 2 + period / 8 < due.at_ms {
        return due;
    }
    let tick = due.at_ms + (started + period / 2).saturating_sub(due.at_ms) / period * period;
    // Following starts halfway finds the real ticks of a schedule that began late, or by hand. With no
    // bound on following early ones, a frequent caller would run ever more often.
    let later = started.saturating_sub(tick) / 2;
    let earlier = (tick.saturating_sub(started) / 2).min(due.slack_ms);
    Due {
        at_ms: tick + period + later - earlier,
        slack_ms: (due.slack_ms + later - earlier).min(most_slack),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000;
    const DAY: u64 = 24 * HOUR;

    /// Which of these starts run.
    fn runs(starts: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut due = None;
        let mut runs = |started: &u64| {
            let is_allowed = due.is_none_or(|due: Due| started + DAY / 2 >= due.at_ms);
            due = if is_allowed { Some(next_due(due, *started, DAY)) } else { due };
            is_allowed
        };
        starts.into_iter().filter(|it| runs(it)).collect()
    }

    #[test]
    fn every_tick_runs_once_however_late_its_hosts_start() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut hosts = |day| {
            let mut starts = [(); 3].map(|()| day * DAY + random.u64(..DAY / 2));
            starts.sort_unstable();
            starts
        };
        let days: Vec<_> = runs((0..2000).flat_map(&mut hosts)).iter().map(|it| it / DAY).collect();
        assert_eq!(days, (0..2000).collect::<Vec<_>>());
    }

    #[test]
    fn a_short_day_after_a_very_late_run_still_runs() {
        let starts = [HOUR, DAY + HOUR + DAY / 2 - 1, 2 * DAY, 3 * DAY, 4 * DAY + HOUR];
        assert_eq!(runs(starts), starts);
    }

    #[test]
    fn a_schedule_that_began_very_late_finds_its_ticks_before_a_short_day() {
        let starts = [DAY / 2 - 1, DAY, 2 * DAY - HOUR, 3 * DAY - HOUR];
        assert_eq!(runs(starts), starts);
    }

    #[test]
    fn a_frequent_caller_gets_one_run_a_period() {
        assert_eq!(runs((0..1000 * 24 * 60).map(|minute| minute * 60_000)).len(), 1001);
    }

    #[test]
    fn missed_ticks_are_not_made_up_for() {
        let starts = [0, 2 * DAY + HOUR, 2 * DAY + 2 * HOUR, 3 * DAY];
        assert_eq!(runs(starts), [0, 2 * DAY + HOUR, 3 * DAY]);
    }
}

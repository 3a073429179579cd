//! Running work once per key and period. The record of a run is its own hold, detached.

use std::ops::Deref;
use std::time::Duration;

use crate::clock::Instant;
use crate::limits::{self, check};
use crate::{Client, Error, Guard, Held, Result};

/// The most by which a scheduled run may come early.
const MOST_SLACK: Duration = Duration::from_secs(30);

/// Runs a piece of work once per key and period, across all processes.
///
/// Work that fails, or whose process crashes, leaves no record, so another may try. That includes
/// a crash after the work and before its record: the work then runs again. Only the work's own
/// store can close that gap, with a transaction or the [token](Held::token).
///
/// The key is the name of a mutex, which stays taken while the run is remembered.
///
/// ```
/// # use dlock_core as dlock;
/// # use std::time::Duration;
/// # async fn charge() -> dlock::Result<()> { Ok(()) }
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// use dlock::OnceOutcome;
/// match locks.once("order:17", Duration::from_secs(3600)).run(|_| charge()).await? {
///     OnceOutcome::Ran(()) => println!("charged"),
///     OnceOutcome::DoneBefore => println!("already charged"),
///     OnceOutcome::RunningElsewhere => println!("being charged"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Once {
    client: Client,
    key: String,
    period: Duration,
    is_scheduled: bool,
    label: String,
}

/// What came of [`Once::run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnceOutcome<T> {
    /// The work ran here, and gave this.
    Ran(T),
    /// It has already succeeded in this period.
    DoneBefore,
    /// Another caller is running it now, and may yet fail.
    RunningElsewhere,
}

/// What came of [`Once::start`].
#[derive(Debug)]
pub enum OnceStart {
    /// The work is this caller's to do.
    Yours(OnceRun),
    /// It has already succeeded in this period.
    DoneBefore,
    /// Another caller is running it now, and may yet fail.
    RunningElsewhere,
}

/// The right to run the work. Dropping it lets another try. The methods of [`Held`] work on it.
#[derive(Debug)]
#[must_use = "dropping this lets another caller run the work"]
pub struct OnceRun {
    guard: Guard,
    period: Duration,
    /// For a schedule, when the next run is allowed.
    next_run: Option<Instant>,
}

impl Client {
    /// Work that must not run again for `period` after it has succeeded.
    pub fn once(&self, key: impl Into<String>, period: Duration) -> Once {
        Once {
            client: self.clone(),
            key: key.into(),
            period,
            is_scheduled: false,
            label: String::new(),
        }
    }
}

impl Once {
    /// For work that a scheduler starts every `period` on several hosts. The period then counts
    /// from the start of the run, and ends early by a quarter or by 30 s, whichever is less, so
    /// that the next tick is not taken for a repeat of this one.
    pub fn scheduled(self) -> Self {
        Self { is_scheduled: true, ..self }
    }

    /// Describes the run in the key's status.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Runs `work`, unless it is done or running. If the hold is lost, `work` is dropped where it
    /// stands. An error of dlock's after `work` has succeeded means that the run may be unrecorded.
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops `work`, and lets another caller try.
    pub async fn run<T, E, F>(&self, work: impl FnOnce(Held) -> F) -> Result<OnceOutcome<T>, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let run = match self.start().await? {
            OnceStart::Yours(run) => run,
            OnceStart::DoneBefore => return Ok(OnceOutcome::DoneBefore),
            OnceStart::RunningElsewhere => return Ok(OnceOutcome::RunningElsewhere),
        };
        let result = run.while_held(work).await?;
        if result.is_ok() {
            run.finish().await?;
        } else {
            // The work's own error says more, and the release goes on in the background.
            let _ = run.give_up().await;
        }
        result.map(OnceOutcome::Ran)
    }

    /// The first half of [`Self::run`], for work that is not a future.
    ///
    /// # Cancel safety
    ///
    /// It can be dropped at any point, and leaves nothing behind.
    pub async fn start(&self) -> Result<OnceStart> {
        check("the period of a once", self.period, limits::LEASE)?;
        self.client.refuse_on_quorum("the record of a once")?;
        let mutex = self.client.mutex(&self.key);
        loop {
            if let Some(guard) = mutex.try_lock().label(&self.label).await? {
                let slack = MOST_SLACK.min(self.period / 4);
                let next_run = self.is_scheduled.then(|| self.client.now() + self.period - slack);
                return Ok(OnceStart::Yours(OnceRun { guard, period: self.period, next_run }));
            }
            match mutex.status().await?.holders.first() {
                Some(holder) if holder.is_detached => return Ok(OnceStart::DoneBefore),
                Some(_) => return Ok(OnceStart::RunningElsewhere),
                None => {}
            }
        }
    }
}

impl OnceRun {
    /// Records that the work has succeeded.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the record is finished in the background.
    pub async fn finish(self) -> Result<()> {
        let remember_for = self.next_run.map_or(self.period, |next| next - self.guard.now());
        if remember_for.is_zero() {
            return self.guard.release().await;
        }
        self.guard.leave_standing(Some(remember_for.max(*limits::LEASE.start()))).await
    }

    /// Records nothing, and returns once another caller can try.
    pub async fn give_up(self) -> Result<()> {
        self.guard.release().await
    }
}

crate::locks::no_clone::forbid_clone!(OnceRun);

impl Deref for OnceRun {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.guard
    }
}

//! Running work once per key and period. A run holds a mutex, and its record takes that hold's place.

mod record;
mod run;
mod schedule;

use std::time::Duration;

use futures::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::record::{Contents, Fingerprint};
pub use self::run::OnceRun;
pub use self::schedule::LastRun;
use crate::clock::Instant;
use crate::inspect::{Extent, Role};
use crate::limits::{self, check};
use crate::{Acquire, Client, Error, Held, Kind, Mutex, Result, TryAcquire};

/// Runs a piece of work once per key and period, across all processes.
///
/// Work that fails, or whose process crashes, leaves no record, so another may try. That includes
/// a crash after the work and before its record: the work then runs again. Only the work's own
/// store can close that gap, with a transaction or the [token](Held::token).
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
#[must_use = "nothing runs until `run`, `get_or_run` or `start` is awaited"]
pub struct Once {
    mutex: Mutex,
    period: Duration,
    is_scheduled: bool,
    is_retried: bool,
    label: String,
    wait: Duration,
    lease: Duration,
    max_hold: Option<Duration>,
    fingerprint: Option<Fingerprint>,
}

/// What came of [`Once::run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the work may be running elsewhere, and may yet fail"]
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
#[must_use = "the work is only this caller's to do if this is `Yours`"]
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub enum OnceStart {
    /// The work is this caller's to do.
    Yours(OnceRun),
    /// It has already succeeded in this period.
    DoneBefore,
    /// Another caller is running it now, and may yet fail.
    RunningElsewhere,
}

enum Standing {
    Ours(Box<OnceRun>),
    Done(Contents),
    /// With the timeout that says by whom.
    Running(Error),
}

impl Once {
    pub(crate) fn new(client: &Client, key: impl Into<String>, period: Duration) -> Self {
        Self {
            mutex: client.mutex(key.into()),
            period,
            is_scheduled: false,
            is_retried: true,
            label: String::new(),
            wait: Duration::ZERO,
            lease: client.lease(),
            max_hold: None,
            fingerprint: None,
        }
    }

    /// For work that a scheduler starts every `period` on several hosts. Every tick then runs once,
    /// even if its start is late by up to half a period. A caller that comes more often gets one run
    /// a period on average.
    pub fn scheduled(self) -> Self {
        Self { is_scheduled: true, ..self }
    }

    /// Counts a run from its start, so that it is not tried again in this period if it fails or its
    /// process dies.
    pub fn no_retry(self) -> Self {
        Self { is_retried: false, ..self }
    }

    /// Describes the run in the key's status.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// How long a run keeps others out if its process dies, in place of the client's lease.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Drops work that has run for this long, and lets another caller try. A timeout around
    /// [`Self::run`] does not, since the work goes on without its caller.
    pub fn max_hold(self, most: Duration) -> Self {
        Self { max_hold: Some(most), ..self }
    }

    /// Waits for this long while another caller runs the work. All who wait are woken together when
    /// it has succeeded, and one of them takes over if it fails.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Says what the key stands for, such as a request's body. A key that was recorded with another
    /// fingerprint is then [`Error::BadInput`]. Only a hash of it is stored.
    pub fn fingerprint(self, payload: impl AsRef<[u8]>) -> Self {
        Self { fingerprint: Some(record::fingerprint(payload.as_ref())), ..self }
    }

    /// Runs `work`, unless it is done or running. If the hold is lost, `work` is dropped where it
    /// stands. An error of dlock's after `work` has succeeded means that the run may be unrecorded.
    ///
    /// For work that borrows or is not `Send`, use [`Self::start`].
    ///
    /// # Cancel safety
    ///
    /// If it is dropped once `work` has begun, that goes on in a task of its own and is recorded.
    pub async fn run<T, E, F>(&self, work: impl FnOnce(Held) -> F) -> Result<OnceOutcome<T>, E>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        Ok(match self.start().await? {
            OnceStart::Yours(run) => {
                OnceOutcome::Ran(self.see_through(run, work, |_, _| ()).await?)
            }
            OnceStart::DoneBefore => OnceOutcome::DoneBefore,
            OnceStart::RunningElsewhere => OnceOutcome::RunningElsewhere,
        })
    }

    /// Like [`Self::run`], but stores the result with the record, as JSON, and gives it to every
    /// repeat. If another caller is still running the work after the [wait](Self::wait), it fails
    /// with [`Error::TimedOut`].
    ///
    /// A result that is over [the limit](limits::RESULT_BYTES) still goes to its own caller, and
    /// the run is recorded. Repeats then fail with [`Reason::NoResult`](crate::error::Reason).
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # use std::time::Duration;
    /// # async fn charge() -> dlock::Result<String> { Ok(String::new()) }
    /// # async fn example(locks: dlock::Client, body: &str) -> dlock::Result<()> {
    /// let order = locks.once("order:17", Duration::from_secs(3600)).fingerprint(body);
    /// let receipt = order.wait(Duration::from_secs(10)).get_or_run(|_| charge()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As for [`Self::run`].
    pub async fn get_or_run<T, E, F>(&self, work: impl FnOnce(Held) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: From<Error> + Send + 'static,
    {
        match self.standing(true).await? {
            Standing::Ours(run) => self.see_through(*run, work, Contents::keep).await,
            Standing::Done(contents) => Ok(contents.result(self.mutex.name())?),
            Standing::Running(timeout) => Err(timeout.into()),
        }
    }

    /// The first half of [`Self::run`], for work that is not a future, or that borrows.
    ///
    /// # Cancel safety
    ///
    /// It can be dropped at any point. With [`Self::no_retry`] the run may then count, and otherwise
    /// nothing is left behind.
    pub async fn start(&self) -> Result<OnceStart> {
        Ok(match self.standing(false).await? {
            Standing::Ours(run) => OnceStart::Yours(*run),
            Standing::Done(_) => OnceStart::DoneBefore,
            Standing::Running(_) => OnceStart::RunningElsewhere,
        })
    }

    fn client(&self) -> &Client {
        &self.mutex.0.client
    }

    fn try_lock(&self) -> TryAcquire {
        let attempt = self.mutex.try_lock().label(&self.label).lease(self.lease);
        self.max_hold.into_iter().fold(attempt, TryAcquire::max_hold)
    }

    async fn see_through<T, E, F>(
        &self,
        mut run: OnceRun,
        work: impl FnOnce(Held) -> F,
        keep: fn(&mut Contents, &T),
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let work = work(Held::clone(&run));
        let whole = async move {
            let result = run.while_held(|_| work).await?;
            if result.as_ref().map(|value| keep(&mut run.contents, value)).is_ok() {
                run.finish().await?;
            } else {
                // The work's own error says more, and the release goes on in the background.
                let _ = run.give_up().await;
            }
            result
        };
        self.client().finish_anyway(whole.boxed()).await
    }

    async fn standing(&self, wants_result: bool) -> Result<Standing> {
        check("the period of a once", self.period, limits::LEASE)?;
        let client = self.client();
        client.refuse_on_quorum("the record of a once")?;
        let deadline = client.now() + self.wait;
        let limit = if self.wait.is_zero() { Instant::NEVER } else { deadline };
        client.within(limit, self.take_or_read(deadline, wants_result)).await
    }

    async fn take_or_read(&self, deadline: Instant, wants_result: bool) -> Result<Standing> {
        let wrong_kind =
            |found| Error::WrongKind { name: self.mutex.name().into(), found, asked: Kind::Once };
        let (arrived, mut has_waited) = (self.client().now(), false);
        let mut taken = self.try_lock().await;
        loop {
            match taken {
                Ok(Some(guard)) => {
                    let run = OnceRun::begin(self, guard, has_waited.then_some(arrived)).await?;
                    return Ok(run.map_or(Standing::Done(Contents::default()), |it| {
                        Standing::Ours(it.into())
                    }));
                }
                Err(Error::WrongKind { found: Kind::Once, .. })
                    if !wants_result && self.fingerprint.is_none() =>
                {
                    return Ok(Standing::Done(Contents::default()));
                }
                Err(Error::WrongKind { found: Kind::Once, .. })
                | Ok(None)
                | Err(Error::TimedOut(_)) => {}
                Err(Error::WrongKind { found, .. }) => return Err(wrong_kind(found)),
                Err(error) => return Err(error),
            }
            let found = self.mutex.0.shared_snapshot(Extent::Record).await?;
            let roles: Vec<_> = found.status.holders.iter().map(|holder| holder.role).collect();
            taken = match (&roles[..], deadline - self.client().now()) {
                // Release 0.1 stored nothing with it, and may have left an earlier run's result in the key.
                ([Role::Detached], _) => return Ok(Standing::Done(Contents::default())),
                ([Role::Record], _) => {
                    let contents = Contents::decode(&found.result);
                    contents.check_fingerprint(self.fingerprint, self.mutex.name())?;
                    return Ok(Standing::Done(contents));
                }
                ([Role::Ticket], _) => return Err(wrong_kind(Kind::Mutex)),
                ([], _) if found.status.waiters.is_empty() => self.try_lock().await,
                (_, Duration::ZERO) => {
                    let mut timeout = crate::error::Timeout::from(self.mutex.name());
                    timeout.holders = found.status.holders;
                    return Ok(Standing::Running(Error::TimedOut(timeout)));
                }
                (_, left) => {
                    has_waited = true;
                    let lock = self.mutex.lock().label(&self.label).lease(self.lease).timeout(left);
                    self.max_hold.into_iter().fold(lock, Acquire::max_hold).await.map(Some)
                }
            };
        }
    }
}

//! The futures that take a lock, and their options.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span};

use super::claiming::Claiming;
use super::site::{Patience, Site, Wish};
use super::{Guard, Held, MultiLock, Owner};
use crate::clock::Instant;
use crate::runtime::until;
use crate::{Error, Result};

pub(super) enum Subject {
    One(Site),
    Many(MultiLock),
    Invalid(Error),
}

struct Plan {
    subject: Subject,
    wish: Wish,
    /// Zero is one attempt.
    timeout: Duration,
    /// Whether "busy" is an error.
    insists: bool,
}

impl Plan {
    fn patience(&self) -> Patience {
        match self.timeout {
            Duration::ZERO => None,
            Duration::MAX => Some(Instant::NEVER),
            timeout => Some(Instant::now() + timeout),
        }
    }

    fn start(self) -> Attempt {
        let patience = self.patience();
        match self.subject {
            Subject::One(site)
                if site.is_direct(&self.wish) && (patience.is_some() || !self.insists) =>
            {
                if let Err(error) = site.check(&self.wish) {
                    return Attempt::failed(error);
                }
                let (span, manner) = (span(&site), site.manner(&self.wish, patience));
                Attempt::Direct(site.into_request(&self.wish, manner, patience).instrument(span))
            }
            _ => Attempt::Boxed(self.run(patience).boxed()),
        }
    }

    async fn run(self, patience: Patience) -> Result<Option<Guard>> {
        let Self { subject, wish, insists, .. } = self;
        let (guard, first) = match &subject {
            Subject::One(site) => {
                site.check(&wish)?;
                (site.take(&wish, patience).instrument(span(site)).await?, site)
            }
            Subject::Many(multi) => {
                let first = multi.check(&wish)?;
                (multi.take(&wish, patience).instrument(span(first)).await?, first)
            }
            Subject::Invalid(error) => return Err(error.clone()),
        };
        if guard.is_none() && insists { Err(first.lock.timed_out()) } else { Ok(guard) }
    }
}

fn span(site: &Site) -> Span {
    tracing::debug_span!(target: "dlock", "acquire", name = ?site.lock.name())
}

/// A plan until it is first polled.
enum Attempt {
    Planned(Plan),
    Direct(Instrumented<Claiming>),
    Boxed(BoxFuture<'static, Result<Option<Guard>>>),
    Finished,
}

impl Attempt {
    fn new(subject: Subject, wish: Wish, timeout: Duration) -> Self {
        Self::Planned(Plan { subject, wish, timeout, insists: !timeout.is_zero() })
    }

    fn failed(error: Error) -> Self {
        Self::Boxed(Box::pin(async { Err(error) }))
    }

    fn change(&mut self, change: impl FnOnce(&mut Plan)) {
        match self {
            Self::Planned(plan) => change(plan),
            _ => {
                *self =
                    Self::failed(Error::bad_input("options must be set before the lock is awaited"))
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Guard>>> {
        if matches!(self, Self::Planned(_))
            && let Self::Planned(plan) = std::mem::replace(self, Self::Finished)
        {
            *self = plan.start();
        }
        let result = ready!(match self {
            Self::Direct(claiming) => claiming.poll_unpin(context),
            Self::Boxed(future) => future.poll_unpin(context),
            Self::Planned(_) | Self::Finished => Poll::Pending,
        });
        *self = Self::Finished;
        Poll::Ready(result)
    }
}

/// A future that waits for a lock and gives a [`Guard`]. It borrows nothing, and does nothing until
/// it is polled.
///
/// ```
/// # use dlock_core as dlock;
/// # use std::time::Duration;
/// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
/// let guard = stock.lock().timeout(Duration::from_secs(2)).label("order 17").await?;
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// It can be dropped at any point. That gives up its place in the queue, and releases the lock if
/// the server had already granted it.
#[must_use = "a lock is only taken when this is awaited"]
pub struct Acquire(Attempt);

/// A future that makes one attempt at a lock. `Ok(None)` means that the lock is busy; a server
/// that is down is an error.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(report: dlock::Mutex) -> dlock::Result<()> {
/// match report.try_lock().await? {
///     Some(guard) => println!("building the report with token {}", guard.token()),
///     None => println!("another process is building it"),
/// }
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// It can be dropped at any point. That releases the lock if the server had already granted it.
#[must_use = "a lock is only taken when this is awaited"]
pub struct TryAcquire(Attempt);

macro_rules! shared_options {
    ($future:ident) => {
        impl $future {
            /// Holds the lock for `lease` from its grant, with no renewal.
            pub fn fixed_lease(mut self, lease: Duration) -> Self {
                self.0.change(|plan| plan.wish.fixed_lease = Some(lease));
                self
            }

            /// Describes this holder in the lock's status. Only tasks with the same label hand a
            /// mutex to each other without a round trip.
            pub fn label(mut self, label: impl AsRef<str>) -> Self {
                self.0.change(|plan| plan.wish.label = Some(label.as_ref().into()));
                self
            }

            /// Takes the lock for `owner`, who may take it again while holding it.
            pub fn owner(mut self, owner: &Owner) -> Self {
                self.0.change(|plan| plan.wish.owner = Some(owner.clone()));
                self
            }
        }

        impl fmt::Debug for $future {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($future)).finish_non_exhaustive()
            }
        }
    };
}

shared_options!(Acquire);
shared_options!(TryAcquire);

impl Acquire {
    pub(super) fn new(subject: Subject, wish: Wish) -> Self {
        Self(Attempt::new(subject, wish, Duration::MAX))
    }

    /// Fails with [`Error::TimedOut`] if the lock is still taken after `timeout`. Zero makes
    /// exactly one attempt. A server that has not answered at all gets half a second more, and is
    /// then [`Error::Unreachable`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.change(|plan| plan.timeout = timeout);
        self
    }

    /// Takes the lock, runs `work`, and releases it. If the lock is lost, `work` is dropped where
    /// it stands and the result is [`Error::Lost`].
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn ship(token: u64) {}
    /// # async fn example(order: dlock::Mutex) -> dlock::Result<()> {
    /// order.lock().run(|held| async move { ship(held.token()).await }).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops `work`, and then releases the lock.
    pub async fn run<F: Future>(self, work: impl FnOnce(Held) -> F) -> Result<F::Output> {
        run_under(self.await?, work).await
    }
}

impl TryAcquire {
    pub(super) fn new(subject: Subject, wish: Wish) -> Self {
        Self(Attempt::new(subject, wish, Duration::ZERO))
    }

    /// Like [`Acquire::run`], but gives `Ok(None)` without running `work` if the lock is busy.
    pub async fn run<F: Future>(self, work: impl FnOnce(Held) -> F) -> Result<Option<F::Output>> {
        match self.await? {
            Some(guard) => run_under(guard, work).await.map(Some),
            None => Ok(None),
        }
    }
}

async fn run_under<F: Future>(guard: Guard, work: impl FnOnce(Held) -> F) -> Result<F::Output> {
    let output = guard.while_held(work).await?;
    match guard.release().await {
        // The work was done under the lock, and the release goes on in the background.
        Err(error) if !error.is_transient() => Err(error),
        _ => Ok(output),
    }
}

impl Held {
    /// Runs `work` until it ends or the hold does. It is never polled once the hold is over.
    pub(crate) async fn while_held<F: Future>(
        &self,
        work: impl FnOnce(Held) -> F,
    ) -> Result<F::Output> {
        let mut work = std::pin::pin!(work(self.clone()));
        let checked = std::future::poll_fn(|context| match self.check() {
            Ok(()) => work.as_mut().poll(context).map(Ok),
            Err(lost) => Poll::Ready(Err(lost)),
        });
        until(self.lost(), checked).await.unwrap_or_else(|| Err(self.lost_error()))
    }
}

impl Future for Acquire {
    type Output = Result<Guard>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // A plan that insists never gives `None`.
        self.0.poll(context).map(|guard| guard?.ok_or(Error::ShutDown))
    }
}

impl Future for TryAcquire {
    type Output = Result<Option<Guard>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context)
    }
}

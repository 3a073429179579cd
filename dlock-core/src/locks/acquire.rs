//! The futures that take a lock, and their options.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::OptionFuture;

use super::attempt::{Attempt, Subject};
use super::handle::Options;
use super::held::Part;
use super::multi::Member;
use super::{Guard, Held, Owner, Write};
use crate::backend::Value;
use crate::protocol::fence;
use crate::{Error, Result};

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
            /// Gives this hold a lease of its own: how long it lasts if its process dies. It is
            /// renewed like any other.
            pub fn lease(mut self, lease: Duration) -> Self {
                self.0.change(|plan| plan.options.lease = Some(lease));
                self
            }

            /// Ends the hold this long after it was had, however well it is renewed. A holder that
            /// hangs is then [told](Held::lost), and the lock passes on. See [`Held::extend`].
            pub fn max_hold(mut self, most: Duration) -> Self {
                self.0.change(|plan| plan.options.max_hold = Some(most));
                self
            }

            /// Holds the lock for `lease` from its grant, with no renewal.
            pub fn fixed_lease(mut self, lease: Duration) -> Self {
                self.0.change(|plan| plan.options.fixed_lease = Some(lease));
                self
            }

            /// Describes this holder in the lock's status. Only tasks with the same label share a turn.
            pub fn label(mut self, label: impl AsRef<str>) -> Self {
                self.0.change(|plan| plan.options.label = Some(label.as_ref().into()));
                self
            }

            /// Takes the lock for `owner`, who may take it again while holding it.
            pub fn owner(mut self, owner: &Owner) -> Self {
                self.0.change(|plan| plan.options.owner = Some(owner.clone()));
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
    pub(super) fn new(subject: Subject, options: Options) -> Self {
        Self(Attempt::new(subject, options, Duration::MAX))
    }

    pub(super) fn into_member(self) -> Result<Member> {
        self.0.into_member()
    }

    /// Fails with [`Error::TimedOut`] if the lock is still taken after `timeout`. Zero makes
    /// exactly one attempt. A server that has not answered at all gets half a second more, and is
    /// then [`Error::Unreachable`]. By the time of the error, the caller has left the queue.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.change(|plan| plan.timeout = timeout);
        self
    }

    /// Takes the lock, and gives the reply to `read` with the guard. The read is [fenced](Held::fenced),
    /// and travels with the request for the lock or with the [commit](Guard::commit) of the task before.
    /// It may run more than once, so it must not write. If it fails, the lock is released.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
    /// use dlock::Write;
    /// let (guard, left) = stock.lock().reading(Write::command("GET").key("stock:42")).await?;
    /// if let Some(left @ 1..) = left.as_int() {
    ///     guard.commit(Write::command("SET").key("stock:42").arg(left - 1)).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As for the lock alone.
    pub async fn reading(mut self, read: Write) -> Result<(Guard, Value)> {
        let body = Arc::new(read.0);
        self.0.read_ahead(&body)?;
        let guard = self.await?;
        let Part { claim, hold, .. } = &guard.held.parts[0];
        let early = OptionFuture::from(claim.early_read(hold)).await;
        let early = early.and_then(|reply| fence::decode(reply.ok()?.ok()?).ok()?);
        let value = match early {
            Some(ran) => ran.result?,
            None => guard.run_fenced(&body).await?,
        };
        Ok((guard, value))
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
    pub(super) fn new(subject: Subject, options: Options) -> Self {
        Self(Attempt::new(subject, options, Duration::ZERO))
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

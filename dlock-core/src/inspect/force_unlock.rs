//! Taking a lock from its holders.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};

use super::snapshot::{Extent, Role};
use super::status::Participant;
use crate::clock::Instant;
use crate::error::{Cause, Reason};
use crate::locks::Handle;
use crate::protocol::{Action, EntryId, Op, Outcome, Release};
use crate::{Error, Result};

/// By this age, a hold is listed under the token of the task that has it.
const TOKEN_IS_LISTED_AFTER: Duration = Duration::from_millis(150);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A future that takes a lock from its present holders, and gives whether there were any.
///
/// Each holder is told at once and cannot renew. The lock passes on, and the future is ready, when
/// they have stopped trusting it: within milliseconds for a live process, and within its lease
/// otherwise. A ticket or the record of a `once` is removed at once.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
/// if let Some(token) = stock.status().await?.holders.first().and_then(|stuck| stuck.token) {
///     stock.force_unlock().token(token).await?;
/// }
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// If it is dropped, any of the holders may have been revoked. Their locks then pass on all the same.
#[must_use = "nothing is unlocked until this is awaited"]
pub struct ForceUnlock {
    plan: Plan,
    running: Option<BoxFuture<'static, Result<bool>>>,
}

#[derive(Clone, Debug)]
struct Plan {
    handle: Handle,
    token: Option<u64>,
    timeout: Duration,
    allows_two_holders: bool,
}

impl ForceUnlock {
    pub(crate) fn new(handle: Handle) -> Self {
        Self::of(Plan { handle, token: None, timeout: Duration::MAX, allows_two_holders: false })
    }

    fn of(plan: Plan) -> Self {
        Self { plan, running: None }
    }

    /// Only the holder with this token, so that it cannot hit one that has come since.
    pub fn token(self, token: u64) -> Self {
        Self::of(Plan { token: Some(token), ..self.plan })
    }

    /// Fails with [`Error::TimedOut`] if a holder has not gone after `timeout`. It stays revoked.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self::of(Plan { timeout, ..self.plan })
    }

    /// Passes the lock on at once. A holder that is alive then works beside the next one, until it
    /// hears of it. Fenced writes and tokens still hold.
    pub fn allow_two_holders(self) -> Self {
        Self::of(Plan { allows_two_holders: true, ..self.plan })
    }
}

impl Plan {
    async fn run(self) -> Result<bool> {
        let client = &self.handle.client;
        let deadline = client.now() + self.timeout;
        let unlocking = async {
            let holders = self.holders().await?;
            let removed = try_join_all(holders.iter().map(|it| self.remove(it, deadline))).await?;
            Ok(removed.contains(&true))
        };
        client.within(deadline, unlocking).await
    }

    async fn holders(&self) -> Result<Vec<Participant>> {
        let read = async || Ok::<_, Error>(self.handle.snapshot(Extent::All).await?.status.holders);
        let mut holders = read().await?;
        if self.token.is_some() && holders.iter().any(|it| it.age < TOKEN_IS_LISTED_AFTER) {
            self.handle.client.driver().sleep(TOKEN_IS_LISTED_AFTER).await;
            holders = read().await?;
        }
        holders.retain(|holder| self.token.is_none() || holder.token == self.token);
        Ok(holders)
    }

    /// Names the holder by its id, so that a late or repeated request cannot hit a later one.
    async fn remove(&self, holder: &Participant, deadline: Instant) -> Result<bool> {
        let Handle { client, lock, .. } = &self.handle;
        let Some(entry) = EntryId::from_bytes(&holder.id).filter(|_| holder.role != Role::Foreign)
        else {
            return self.evict(holder).await;
        };
        let is_there = async |action| {
            let answer = client.driver().run_op(&Op { lock: lock.clone(), entry, action }).await?;
            Ok::<_, Error>(answer.outcome == Outcome::Done)
        };
        let revoke = Action::Revoke(client.keyspace().revocations(&entry.client).into());
        if !is_there(revoke.clone()).await? {
            return Ok(false);
        } else if self.allows_two_holders {
            return is_there(Action::Leave(Release::Forced)).await.map(|_| true);
        }
        // Each repeat also tells the holder again, and marks the hold on a server that took over.
        let mut pause = Duration::from_millis(2);
        while is_there(revoke.clone()).await? {
            if deadline <= client.now() {
                return Err(lock.timed_out());
            }
            client.driver().sleep(pause.min(deadline - client.now())).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
        Ok(true)
    }

    async fn evict(&self, holder: &Participant) -> Result<bool> {
        if !self.allows_two_holders {
            let text = "its holder is another library's, which cannot be told. If that is known \
                        to be dead or stuck, unlock with .allow_two_holders()";
            return Err(Error::bad_input(Cause::new(Reason::ForeignHolder, text)));
        }
        Ok(self.handle.run(Action::Evict(holder.label.as_str().into())).await? == Outcome::Done)
    }
}

impl Future for ForceUnlock {
    type Output = Result<bool>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<bool>> {
        let Self { plan, running } = &mut *self;
        running.get_or_insert_with(|| plan.clone().run().boxed()).poll_unpin(context)
    }
}

impl fmt::Debug for ForceUnlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ForceUnlock").field(&self.plan).finish()
    }
}

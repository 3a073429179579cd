//! The countdown latch.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::handle::{Handle, Options};
use crate::backend::Value;
use crate::clock::Instant;
use crate::driver::Call;
use crate::limits::{self, check};
use crate::protocol::batch::millis;
use crate::protocol::script;
use crate::runtime::until;
use crate::{Client, Error, Kind, Result};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// A count that processes bring down to zero while others wait for that.
///
/// A latch lasts for its [lifetime](Self::lifetime) from when it is set, and stays at zero until
/// then, so a waiter that comes late returns at once. Use a new name for each round, or
/// [delete](Self::delete) it.
///
/// ```
/// # use dlock_core as dlock;
/// # use std::time::Duration;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let shards = locks.latch("import:2027-01-01");
/// shards.try_set_count(2).await?;
/// shards.count_down_as("shard a").await?;
/// shards.count_down_as("shard b").await?;
/// shards.wait().timeout(Duration::from_secs(60)).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Latch {
    pub(super) handle: Handle,
    lifetime: Duration,
}

/// A latch that is set: its count, and the id of the call that set it.
pub(crate) type Reading = Option<(u32, Vec<u8>)>;

impl Latch {
    pub(crate) fn new(client: &Client, name: impl AsRef<str>) -> Self {
        Self { handle: Handle::new(client, name.as_ref(), Kind::Latch), lifetime: DEFAULT_LIFETIME }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.handle.lock.name()
    }

    /// How long the latch lasts if this handle sets it. The default is 24 hours.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// Sets the count, unless the latch is already set. Returns whether this call set it.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, the latch may or may not have been set.
    pub async fn try_set_count(&self, count: u32) -> Result<bool> {
        check("a latch's count", count, 0..=*limits::PERMITS.end())?;
        check("a latch's lifetime", self.lifetime, limits::LEASE)?;
        let (id, count, lifetime) =
            (self.fresh_id(), count.to_string(), millis(self.lifetime).to_string());
        let reading = self.run(&[b"set", &id, count.as_bytes(), lifetime.as_bytes()]).await?;
        Ok(reading.is_some_and(|(_, setter)| setter == id))
    }

    /// Counts down by one, and returns the count that is left. However often the request has to be
    /// repeated, it counts once. Fails with [`Error::NoLatch`] if the latch is not set.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped or fails, it may or may not have counted. [`Self::count_down_as`] can be
    /// called again.
    pub async fn count_down(&self) -> Result<u32> {
        self.count_down_for(&self.fresh_id()).await
    }

    /// Like [`Self::count_down`], but each `participant` counts only once.
    pub async fn count_down_as(&self, participant: impl AsRef<str>) -> Result<u32> {
        let participant = participant.as_ref();
        check("a participant's length in bytes", participant.len(), limits::NAME_BYTES)?;
        self.count_down_for(participant.as_bytes()).await
    }

    /// Deletes the latch, so that it can be set again, and returns whether it was set. Those who wait
    /// for it get [`Error::NoLatch`].
    ///
    /// # Cancel safety
    ///
    /// If it is dropped or fails, the latch may or may not have been deleted. It never deletes one
    /// that was set after it returned.
    pub async fn delete(&self) -> Result<bool> {
        let Some((_, setter)) = self.run(&[b"read"]).await? else { return Ok(false) };
        self.run(&[b"delete", &setter]).await.map(|_| true)
    }

    /// The count, or `None` if the latch is not set.
    pub async fn count(&self) -> Result<Option<u32>> {
        Ok(self.read().await?.map(|(count, _)| count))
    }

    /// Waits until the count is zero, and first until the latch is set if it is not. Fails with
    /// [`Error::NoLatch`] if the latch expires or is deleted meanwhile.
    pub fn wait(&self) -> LatchWait {
        LatchWait { latch: self.clone(), timeout: None, running: None }
    }

    async fn count_down_for(&self, participant: &[u8]) -> Result<u32> {
        Ok(self.run(&[b"down", participant]).await?.ok_or_else(|| self.not_set())?.0)
    }

    fn not_set(&self) -> Error {
        Error::NoLatch(self.name().into())
    }

    fn fresh_id(&self) -> [u8; 24] {
        self.handle.client.driver().update(|machine, _| machine.fresh_id()).to_bytes()
    }

    /// A zero counts only once a failover cannot take it back, since waiters act on it.
    pub(super) async fn read(&self) -> Result<Reading> {
        match self.run(&[b"read"]).await? {
            Some((0, _)) => self.run(&[b"confirm"]).await,
            reading => Ok(reading),
        }
    }

    async fn run(&self, arguments: &[&[u8]]) -> Result<Reading> {
        let Handle { client, lock, .. } = &self.handle;
        self.handle.check(&Options::weighing(1, 1))?;
        let command = script::LATCH.call(1, lock.key.len()).arg(lock.key.as_bytes());
        let command = arguments.iter().fold(command, |command, argument| command.arg(argument));
        let (script, writes) = (Some(script::LATCH.clone()), arguments[0] != b"read");
        let creates = (arguments[0] == b"set").then(|| lock.key.clone());
        let reply = client
            .driver()
            .run_call(
                &Call { script, slot: lock.slot, writes, creates, ..Call::read(command) },
                true,
            )
            .await?;
        match reply.as_array() {
            Some([Value::Bytes(form), ..]) if form.is_empty() => Ok(None),
            Some([Value::Bytes(form), ..]) if form != Kind::Latch.form() => {
                Err(lock.in_use_as(form))
            }
            Some([_, Value::Int(count), Value::Bytes(setter)]) => {
                Ok(Some((*count as u32, setter.clone())))
            }
            _ => Err(Error::unexpected_reply("the latch script")),
        }
    }

    async fn wait_within(self, timeout: Option<Duration>) -> Result<()> {
        let client = &self.handle.client;
        let deadline =
            timeout.filter(|it| !it.is_zero()).map_or(Instant::NEVER, |it| client.now() + it);
        client.within(deadline, self.reach_zero(timeout)).await
    }

    async fn reach_zero(&self, timeout: Option<Duration>) -> Result<()> {
        let started = self.handle.client.now();
        let first = self.read().await?;
        let is_open = |reading: &Reading| matches!(reading, Some((0, _)));
        let reached_zero = async {
            let mut reading = first.clone();
            while !is_open(&reading) {
                let watched = reading.map(|(_, setter)| setter);
                reading = self.changed_from(watched.clone()).await?;
                if watched.is_some()
                    && watched.as_ref() != reading.as_ref().map(|(_, setter)| setter)
                {
                    return Err(self.not_set());
                }
            }
            Ok(())
        };
        match timeout {
            None => reached_zero.await,
            Some(Duration::ZERO) if !is_open(&first) => Err(self.handle.lock.timed_out()),
            Some(timeout) => {
                let limit = self
                    .handle
                    .client
                    .driver()
                    .sleep(timeout.saturating_sub(self.handle.client.now() - started));
                match until(limit, reached_zero).await {
                    Some(result) => result,
                    // A last look tells a latch that is not at zero from a server that is down.
                    None if is_open(&self.read().await?) => Ok(()),
                    None => Err(self.handle.lock.timed_out()),
                }
            }
        }
    }
}

/// A future that waits for a [`Latch`] to reach zero. It borrows nothing.
///
/// # Cancel safety
///
/// It only watches, and can be dropped at any point.
#[must_use = "nothing is waited for until this is awaited"]
pub struct LatchWait {
    latch: Latch,
    timeout: Option<Duration>,
    running: Option<BoxFuture<'static, Result<()>>>,
}

impl LatchWait {
    /// Fails with [`Error::TimedOut`] if the count is not zero after `timeout`. A server that
    /// does not answer gets half a second more, and is then [`Error::Unreachable`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), running: None, ..self }
    }
}

impl Future for LatchWait {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { latch, timeout, running } = &mut *self;
        running
            .get_or_insert_with(|| latch.clone().wait_within(*timeout).boxed())
            .poll_unpin(context)
    }
}

impl fmt::Debug for LatchWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LatchWait").field("latch", &self.latch).finish_non_exhaustive()
    }
}

//! The multi-lock.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures::future::try_join_all;

use super::attempt::Subject;
use super::handle::{Handle, Options, WaitUntil};
use crate::clock::Instant;
use crate::error::Reason;
use crate::limits::{self, check};
use crate::machine::FIRST_ANSWER_GRACE;
use crate::runtime::until;
use crate::{Acquire, Client, Error, Guard, Mutex, Result, TryAcquire};

/// Several mutexes taken as one: all of them or none. The order of the names does not matter, and
/// neither do duplicates. The guard has a token per name, and is lost if any name is.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let guard = locks.multi(["account:7", "account:3"]).lock().await?;
/// let token = guard.token_of("account:7");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct MultiLock(Arc<[Handle]>);

impl Client {
    /// The multi-lock over the mutexes of these names.
    pub fn multi(&self, names: impl IntoIterator<Item: AsRef<str>>) -> MultiLock {
        MultiLock::new(names.into_iter().map(|name| self.mutex(name)))
    }
}

impl MultiLock {
    /// Joins mutexes, which may come from different clients and servers. One name on one server
    /// must not come in under two different URLs, since it would wait for itself.
    pub fn new(mutexes: impl IntoIterator<Item = Mutex>) -> Self {
        let mut handles: Vec<_> = mutexes.into_iter().map(|mutex| mutex.0).collect();
        handles.sort_by(|a, b| {
            let by_deployment = || a.client.deployment().cmp(&b.client.deployment());
            a.lock.key.cmp(&b.lock.key).then_with(by_deployment)
        });
        handles.dedup_by(|a, b| {
            a.lock.key == b.lock.key && a.client.deployment() == b.client.deployment()
        });
        Self(handles.into())
    }

    /// Waits for all the names. While it waits for one, it may hold those that sort before it.
    /// See [`Acquire`] for options and cancel safety.
    pub fn lock(&self) -> Acquire {
        Acquire::new(Subject::Many(self.clone()), Options::weighing(1, 1))
    }

    /// Takes all the names if all are free.
    pub fn try_lock(&self) -> TryAcquire {
        TryAcquire::new(Subject::Many(self.clone()), Options::weighing(1, 1))
    }

    pub(super) fn first(&self) -> Option<&Handle> {
        self.0.first()
    }

    /// Returns the first handle.
    pub(super) fn check(&self, options: &Options) -> Result<&Handle> {
        check("the number of names in a multi-lock", self.0.len(), limits::MULTI_NAMES)?;
        self.0.iter().try_for_each(|handle| handle.check(options))?;
        Ok(&self.0[0])
    }

    pub(super) async fn take(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        let taking = self.take_with_whole_leases(options, wait_until);
        let Some(deadline) = wait_until.filter(|deadline| *deadline != Instant::NEVER) else {
            return taking.await;
        };
        // Its single attempts and its releases have no deadline of their own.
        let limit =
            self.0[0].client.driver().sleep(deadline - self.0[0].client.now() + FIRST_ANSWER_GRACE);
        let silence = || Err(Error::unreachable(Reason::NoAnswer, "no answer within the timeout"));
        until(limit, taking).await.unwrap_or_else(silence)
    }

    /// A fixed lease would run down during a wait, so it is renewed until all names are held.
    async fn take_with_whole_leases(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        if options.fixed_lease.is_none() || wait_until.is_none() {
            return self.gather(options, wait_until).await;
        }
        let renewed = Options { defers_fixing: true, ..options.clone() };
        let mut guard = self.gather(options, None).await?;
        while guard.is_none() {
            let Some(all) = self.gather(&renewed, wait_until).await? else { break };
            match all.fix_leases().await {
                Err(Error::Lost(_)) => {}
                fixed => guard = fixed.map(|()| Some(all))?,
            }
        }
        Ok(guard)
    }

    /// Everyone waits for a name while holding only names before it, so there is no cycle.
    async fn gather(&self, options: &Options, wait_until: WaitUntil) -> Result<Option<Guard>> {
        let handles = &self.0;
        let mut guards: Vec<Option<Guard>> = handles.iter().map(|_| None).collect();
        loop {
            match self.try_missing(options, &mut guards).await {
                // Waiting for the first name that is missing waits out the pause too.
                Err(Error::Paused { .. }) if wait_until.is_some() => {}
                tried => tried?,
            }
            let is_missing = |guard: &Option<Guard>| guard.as_ref().is_none_or(|it| !it.is_held());
            let Some(busy) = guards.iter().position(is_missing) else {
                return Ok(Guard::join(guards.into_iter().flatten()));
            };
            // Equal keys on different servers have no order that all processes agree on.
            let before = handles.partition_point(|it| it.lock.key < handles[busy].lock.key);
            let kept = if wait_until.is_some() { before } else { 0 };
            if let Some(surplus) = Guard::join(guards[kept..].iter_mut().filter_map(Option::take)) {
                // Whether it was lost meanwhile is of no interest.
                let _ = surplus.release().await;
            }
            match wait_until {
                None => return Ok(None),
                Some(deadline) if deadline <= handles[0].client.now() => {
                    return Err(handles[busy].lock.timed_out());
                }
                Some(_) => guards[busy] = handles[busy].take(options, wait_until).await?,
            }
        }
    }

    /// Tries every name that is not held, in one pipeline.
    async fn try_missing(&self, options: &Options, guards: &mut [Option<Guard>]) -> Result<()> {
        let missing = self.0.iter().zip(guards).filter(|(_, guard)| guard.is_none());
        let attempts: Vec<_> =
            missing.map(|(handle, guard)| try_into(handle, options, guard)).collect();
        let mut attempts = pin!(try_join_all(attempts));
        let driver = self.0[0].client.driver();
        poll_fn(|context| driver.together(|| attempts.as_mut().poll(context))).await.map(drop)
    }
}

async fn try_into(handle: &Handle, options: &Options, guard: &mut Option<Guard>) -> Result<()> {
    *guard = handle.take(options, None).await?;
    Ok(())
}

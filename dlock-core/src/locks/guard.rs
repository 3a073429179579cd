//! The guard, which ends a hold when it is dropped.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::join_all;
use smallvec::smallvec;

use super::held::Part;
use super::owner::Left;
use super::{Held, Owner};
use crate::limits::check;
use crate::machine::Receipt;
use crate::protocol::{Kind, WRITE_WEIGHT};
use crate::{Error, Result, telemetry};

/// A hold on a lock, released when this is dropped. The methods of [`Held`] work on it too.
///
/// Dropping it never blocks or panics, on any thread and outside any runtime, and the lock is
/// freed even if `main` returns next.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
/// let guard = stock.lock().await?;
/// assert!(guard.is_held());
/// guard.release().await?;
/// # Ok(()) }
/// ```
///
/// It cannot be cloned. To keep the lock in another task, move it there.
///
/// ```compile_fail,E0277
/// # fn example(guard: dlock_core::Guard) {
/// let copy = guard.clone();
/// # }
/// ```
#[derive(Debug)]
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct Guard {
    pub(super) held: Held,
    pub(super) owner: Option<Owner>,
}

impl Guard {
    pub(super) fn new(part: Part) -> Self {
        Self { held: Held { parts: smallvec![part] }, owner: None }
    }

    /// Makes one guard of several that have the same owner.
    pub(super) fn join(guards: impl IntoIterator<Item = Self>) -> Option<Self> {
        guards.into_iter().reduce(|mut all, mut next| {
            all.held.parts.append(&mut next.held.parts);
            all
        })
    }

    /// An owned view of this hold.
    pub fn held(&self) -> Held {
        self.held.clone()
    }

    /// How many guards of this guard's [`Owner`] share the hold; 1 if it has no owner.
    pub fn hold_count(&self) -> usize {
        let counts = self
            .owner
            .iter()
            .flat_map(|owner| self.held.parts.iter().map(|part| owner.count(part)));
        counts.max().unwrap_or(1)
    }

    /// Releases the lock, and returns once the next taker can have it.
    ///
    /// Fails with [`Error::Lost`] if the hold had already ended, so the work may not have been
    /// alone. After [`Error::Unreachable`] the release goes on in the background.
    ///
    /// # Cancel safety
    ///
    /// The release is finished in the background, whenever this is dropped.
    pub async fn release(mut self) -> Result<()> {
        let was_held = self.held.check();
        let mut receipts = Vec::new();
        let downgraded = self.let_go(|| {
            let (sender, receiver) = oneshot::channel();
            receipts.push(receiver);
            Some(sender)
        });
        was_held?;
        await_receipts(receipts).await?;
        if let Some(reading) = downgraded {
            // It may well have ended meanwhile, with its owner's last read guard.
            return reading
                .renew()
                .await
                .or_else(|error| if reading.is_held() { Err(error) } else { Ok(()) });
        }
        Ok(())
    }

    /// Turns a write guard into a read guard with no gap in which a writer could enter, and lets in
    /// the readers that wait first in line.
    ///
    /// Any other guard is an error, from which it can be [taken back](Error::take_guard).
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(prices: dlock::RwLock) -> dlock::Result<()> {
    /// let writing = prices.write().await?;
    /// let reading = writing.downgrade().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping it releases the lock.
    pub async fn downgrade(mut self) -> Result<Self> {
        if !matches!(&self.held.parts[..], [part] if part.claim.lock.kind == Kind::RwLock) {
            let text = "only the guard of a read-write lock can be downgraded";
            return Err(Error::bad_input(text).keeping(self));
        }
        self.held.check()?;
        let part = &mut self.held.parts[0];
        if std::mem::replace(&mut part.weight, 1) == WRITE_WEIGHT
            && self.owner.as_ref().is_none_or(|owner| owner.stop_writing(part))
        {
            self.lighten(1).await?;
        }
        Ok(self)
    }

    /// Returns some of a semaphore's permits, and keeps the rest. To return all, release the guard.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(exports: dlock::Semaphore) -> dlock::Result<()> {
    /// let mut permits = exports.acquire_many(4).await?;
    /// permits.give_back(3).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Once polled, the permits are no longer this guard's, and return in the background.
    pub async fn give_back(&mut self, permits: u32) -> Result<()> {
        self.held.check()?;
        let part = match &mut self.held.parts[..] {
            [part] if part.claim.lock.kind == Kind::Semaphore => part,
            _ => return Err(Error::bad_input("only a semaphore's guard has permits to give back")),
        };
        check(
            "the number of permits to give back and still hold one",
            permits.into(),
            0..=part.weight - 1,
        )?;
        part.weight -= u64::from(permits);
        self.lighten(self.held.parts[0].weight).await
    }

    async fn lighten(&self, weight: u64) -> Result<()> {
        let Part { client, claim, .. } = &self.held.parts[0];
        client.driver().update(|machine, now| machine.handle_lighten(now, claim, weight));
        // If the server is out of reach, the next renewal tells it.
        self.renew().await.or_else(|_| self.held.check())
    }

    /// Its holds, but for those that its owner had already.
    fn own_parts(&self) -> impl Iterator<Item = &Part> {
        let is_own = |part: &&Part| self.owner.as_ref().is_none_or(|owner| owner.count(part) == 1);
        self.held.parts.iter().filter(is_own)
    }

    /// Renews each hold a last time.
    pub(super) async fn fix_leases(&self) -> Result<()> {
        for Part { client, claim, .. } in self.own_parts() {
            client.driver().update(|machine, now| machine.handle_fix_lease(now, claim));
        }
        self.renew().await
    }

    pub(crate) fn limit_to(&self, most: Duration) {
        for Part { client, claim, .. } in self.own_parts() {
            client.driver().update(|machine, now| machine.handle_limit(now, claim, now + most));
        }
    }

    /// Has each client give up its other holds when one is lost. An owner's may be other guards' too.
    pub(super) fn link_parts(&self) {
        let by_client = self.held.parts.chunk_by(|a, b| a.client.is(&b.client));
        for parts in by_client.filter(|parts| parts.len() > 1 && self.owner.is_none()) {
            let all: Arc<[_]> = parts.iter().map(|part| Arc::downgrade(&part.claim)).collect();
            parts.iter().for_each(|part| _ = part.claim.siblings.set(all.clone()));
        }
    }

    /// Has the hold end within a lease, and returns what undoes that.
    pub(crate) fn park(self) -> impl FnOnce() -> Self + Send + use<> {
        let parts = self.own_parts().filter(|part| !part.client.driver().is_inherited());
        let ends: Vec<_> = parts.map(|part| (part.clone(), part.claim.ends_at())).collect();
        let limit = |Part { client, claim, .. }: &Part, end| {
            client.driver().update(|machine, now| machine.handle_limit(now, claim, end));
        };
        ends.iter()
            .for_each(|(it, end)| limit(it, (it.client.now() + it.client.lease()).min(*end)));
        move || {
            ends.iter().for_each(|(part, end)| limit(part, *end));
            self
        }
    }

    /// Returns the hold if it goes on as its owner's read lock.
    fn let_go(&mut self, mut receipt: impl FnMut() -> Option<Receipt>) -> Option<Held> {
        let (mut parts, mut downgraded) = (std::mem::take(&mut self.held.parts), None);
        parts.retain(|part| {
            !part.client.driver().is_inherited()
                && match self.owner.as_ref().map_or(Left::Nobody, |owner| owner.leave(part)) {
                    Left::Nobody => true,
                    Left::Others => false,
                    Left::OnlyReaders => {
                        let driver = part.client.driver();
                        driver.update(|machine, now| machine.handle_lighten(now, &part.claim, 1));
                        downgraded = Some(Held { parts: smallvec![part.clone()] });
                        false
                    }
                }
        });
        for of_one_client in parts.chunk_by(|a, b| a.client.is(&b.client)) {
            let now = of_one_client[0].client.driver().update(|machine, now| {
                of_one_client
                    .iter()
                    .for_each(|it| machine.handle_release(now, &it.claim, receipt()));
                now
            });
            of_one_client
                .iter()
                .for_each(|it| telemetry::released(&it.claim.lock, now - it.hold.since));
        }
        downgraded
    }
}

/// A loss matters more to the caller than any other error.
pub(super) async fn await_receipts(receipts: Vec<oneshot::Receiver<Result<()>>>) -> Result<()> {
    let results = join_all(receipts).await.into_iter();
    let errors = results.filter_map(|result| result.unwrap_or(Err(Error::ShutDown)).err());
    errors.min_by_key(|error| !matches!(error, Error::Lost(_))).map_or(Ok(()), Err)
}

super::no_clone::forbid_clone!(Guard);

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.held
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.let_go(|| None);
    }
}

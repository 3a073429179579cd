//! The guard, which ends a hold when it is dropped.

use std::ops::Deref;

use futures::channel::oneshot;
use futures::future::join_all;
use smallvec::smallvec;

use super::held::Part;
use super::owner::Left;
use super::{Held, Owner};
use crate::clock::Instant;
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
    pub(super) weight: u64,
    pub(super) owner: Option<Owner>,
}

impl Guard {
    pub(super) fn new(part: Part, weight: u64) -> Self {
        Self { held: Held { parts: smallvec![part] }, weight, owner: None }
    }

    /// Makes one guard of several that have the same weight and owner.
    pub(super) fn join(guards: impl IntoIterator<Item = Self>) -> Option<Self> {
        guards.into_iter().reduce(|mut all, mut next| {
            all.held.parts.append(&mut next.held.parts);
            all
        })
    }

    pub(crate) fn now(&self) -> Instant {
        self.held.parts[0].client.now()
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
        if let Some(reading) = downgraded {
            // It may well have ended meanwhile, with its owner's last read guard.
            return reading
                .renew()
                .await
                .or_else(|error| if reading.is_held() { Err(error) } else { Ok(()) });
        }
        await_receipts(receipts).await
    }

    /// Turns a write guard into a read guard with no gap in which a writer could enter, and lets in
    /// the readers that wait first in line. On an error the lock is released.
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
        let [part] = &self.held.parts[..] else { return Err(not_a_rwlock()) };
        part.client.driver().refuse_if_inherited()?;
        if part.claim.lock.kind != Kind::RwLock {
            return Err(not_a_rwlock());
        }
        if std::mem::replace(&mut self.weight, 1) == WRITE_WEIGHT
            && self.owner.as_ref().is_none_or(|owner| owner.stop_writing(part))
        {
            part.client.driver().update(|machine, now| machine.handle_downgrade(now, &part.claim));
            self.renew().await?;
        }
        self.held.check().map(|()| self)
    }

    /// Renews each hold a last time, but for those that its owner had already.
    pub(super) async fn fix_leases(&self) -> Result<()> {
        self.renew().await?;
        for part in &self.held.parts {
            if self.owner.as_ref().is_none_or(|owner| owner.count(part) == 1) {
                part.client.driver().update(|machine, _| machine.handle_fix_lease(&part.claim));
            }
        }
        Ok(())
    }

    /// Returns the hold if it goes on as its owner's read lock.
    fn let_go(&mut self, mut receipt: impl FnMut() -> Option<Receipt>) -> Option<Held> {
        self.held.parts.retain(|part| !part.client.driver().is_inherited());
        let mut downgraded = None;
        let (owner, weight) = (self.owner.as_ref(), self.weight);
        let mut let_go_of = |part: &Part| {
            let Part { client, claim, hold } = part;
            match owner.map_or(Left::Nobody, |owner| owner.leave(part, weight)) {
                Left::Nobody => client.driver().update(|machine, now| {
                    machine.handle_release(now, claim, receipt());
                    Some(now - hold.since)
                }),
                Left::OnlyReaders => client.driver().update(|machine, now| {
                    machine.handle_downgrade(now, claim);
                    downgraded = Some(Held { parts: smallvec![part.clone()] });
                    None
                }),
                Left::Others => None,
            }
            .inspect(|held| telemetry::released(&claim.lock, *held));
        };
        match &std::mem::take(&mut self.held.parts)[..] {
            [] => {}
            [part] => let_go_of(part),
            parts => parts[0].client.driver().together(|| parts.iter().for_each(let_go_of)),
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

fn not_a_rwlock() -> Error {
    Error::bad_input("only the guard of a read-write lock can be downgraded")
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

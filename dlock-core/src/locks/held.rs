//! A view of a hold: whether it stands, and its tokens.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use futures::future::{select_all, try_join_all};
use smallvec::SmallVec;

use crate::error::Loss;
use crate::limits::{self, check};
use crate::machine::{Claim, Hold};
use crate::runtime::until;
use crate::{Client, Error, Result};

/// The hold on one name.
#[derive(Clone)]
pub(super) struct Part {
    pub(super) client: Client,
    pub(super) claim: Arc<Claim>,
    pub(super) hold: Hold,
    /// As its guard has it. An owner's read guard may share a hold that weighs more.
    pub(super) weight: u64,
}

impl Part {
    pub(super) fn valid_for(&self) -> Duration {
        if self.client.driver().is_inherited() {
            return Duration::ZERO;
        }
        let now = self.client.now();
        self.claim.valid_until(now).map_or(Duration::ZERO, |end| end - now)
    }
}

/// An owned view of a hold, which can be cloned and sent to other tasks. It does not keep the
/// lock: once the last [`Guard`](crate::Guard) of the hold is gone, it reports the hold as over.
/// Re-entry and a downgrade continue the same hold.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(guard: dlock::Guard) {
/// let held = guard.held();
/// std::thread::spawn(move || {
///     while held.is_held() {
///         // one more step of the work
///     }
/// });
/// # }
/// ```
#[derive(Clone)]
pub struct Held {
    pub(super) parts: SmallVec<[Part; 1]>,
}

impl Held {
    /// The name that is held: a [pool](crate::Pool)'s resource, or a multi-lock's first name in
    /// sorted order.
    pub fn name(&self) -> &str {
        self.parts.first().map_or("", |part| part.claim.lock.name())
    }

    /// The fencing token: higher than that of every earlier exclusive hold of this name, and below
    /// 2^53. For a multi-lock it is that of the first name in sorted order; see [`Self::tokens`].
    pub fn token(&self) -> u64 {
        self.parts.first().map_or(0, |part| part.hold.token)
    }

    /// Each name that is held, in sorted order, with its token.
    pub fn tokens(&self) -> impl Iterator<Item = (&str, u64)> {
        self.parts.iter().map(|part| (part.claim.lock.name(), part.hold.token))
    }

    /// The token of one name of a multi-lock.
    pub fn token_of(&self, name: &str) -> Option<u64> {
        self.tokens().find(|(held, _)| *held == name).map(|(_, token)| token)
    }

    /// Whether the hold can still be trusted. Reads the clock and does no I/O. Once false, it
    /// stays false.
    pub fn is_held(&self) -> bool {
        !self.valid_for().is_zero()
    }

    /// How long the hold can be trusted if no renewal succeeds from now on.
    ///
    /// It is never more than the horizon. A hold that was waited for starts with a few seconds, and
    /// so does any on a server with replicas, until they have confirmed it about a second later.
    pub fn valid_for(&self) -> Duration {
        self.parts.iter().map(Part::valid_for).min().unwrap_or_default()
    }

    /// Is ready once the hold can no longer be trusted, which is before the server could grant the
    /// lock to another. It needs no reply from the server.
    ///
    /// # Cancel safety
    ///
    /// It only watches, and can be dropped at any point.
    pub async fn lost(&self) {
        let ends: Vec<_> = self.parts.iter().map(|part| part.claim.on_end.listen()).collect();
        if self.is_held() {
            select_all(ends).await;
        }
    }

    /// Renews the lease now, and so also checks with the server that the hold stands. The watchdog
    /// does this by itself; a fixed lease is checked but not extended.
    ///
    /// # Cancel safety
    ///
    /// It can be dropped at any point, with no effect on the hold.
    pub async fn renew(&self) -> Result<()> {
        let renewals = try_join_all(self.parts.iter().map(|Part { client, claim, .. }| async {
            let driver = client.driver();
            driver.refuse_if_inherited()?;
            let op = driver
                .read(|machine, now| machine.renewal(now, claim))
                .ok_or_else(|| claim.lost())?;
            let answer = driver.run_op(&op).await?;
            driver.update(|machine, now| machine.handle_answer(now, &op, answer));
            // A server that has lost the hold is being given it back.
            while driver.read(|machine, _| machine.is_reclaiming(claim)) {
                driver.sleep(Duration::from_millis(2)).await;
            }
            Ok(())
        }));
        let renewed: Result<_> = renewals.await;
        self.check().and(renewed.map(drop))
    }

    /// Moves the end of a fixed lease or of a `max_hold` to `duration` from now, unless that is
    /// later already. A hold with neither has no end, and is only renewed.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # use std::time::Duration;
    /// # async fn import(file: &str) {}
    /// # async fn example(imports: dlock::Mutex, files: Vec<String>) -> dlock::Result<()> {
    /// let minute = Duration::from_secs(60);
    /// let guard = imports.lock().max_hold(minute).await?;
    /// for file in files {
    ///     import(&file).await;
    ///     guard.extend(minute).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If it is dropped or fails, a fixed lease may or may not have moved. [`Self::valid_for`] is
    /// right either way.
    pub async fn extend(&self, duration: Duration) -> Result<()> {
        check("an extension", duration, limits::LEASE)?;
        self.check()?;
        for Part { client, claim, .. } in &self.parts {
            client.driver().update(|machine, now| machine.handle_extend(now, claim, duration));
        }
        self.renew().await
    }

    /// Keeps others out while this holder stops. If the hold is unlocked by force or reaches its
    /// `max_hold`, the holder is told at once as always, but the lock passes on only when the guard is
    /// dropped, or when its lease runs out. `run` does this by itself.
    pub fn wind_down_on_loss(&self) {
        self.parts.iter().for_each(|part| part.claim.winds_down.store(true, SeqCst));
    }

    /// Why the hold has ended, if it has.
    pub fn loss(&self) -> Option<Loss> {
        let ended = self.parts.iter().filter(|part| part.valid_for().is_zero());
        ended.min_by_key(|part| part.claim.ends_quietly.load(SeqCst)).map(|part| part.claim.loss())
    }

    /// The error that the last renewal met, unless one has succeeded since.
    pub fn trouble(&self) -> Option<Error> {
        self.parts.iter().find_map(|part| part.claim.trouble())
    }

    /// Runs `work` until it ends or the hold does. It is never polled once the hold is over.
    pub(crate) async fn while_held<F: Future>(
        &self,
        work: impl FnOnce(Held) -> F,
    ) -> Result<F::Output> {
        self.wind_down_on_loss();
        let mut work = std::pin::pin!(work(self.clone()));
        let checked = std::future::poll_fn(|context| match self.check() {
            Ok(()) => work.as_mut().poll(context).map(Ok),
            Err(lost) => Poll::Ready(Err(lost)),
        });
        until(self.lost(), checked).await.unwrap_or_else(|| Err(self.lost_error()))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.is_held() { Ok(()) } else { Err(self.lost_error()) }
    }

    pub(super) fn lost_error(&self) -> Error {
        self.loss().map_or(Error::ShutDown, Error::Lost)
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens: Vec<_> = self.tokens().collect();
        f.debug_struct("Held")
            .field("tokens", &tokens)
            .field("valid_for", &self.valid_for())
            .finish()
    }
}

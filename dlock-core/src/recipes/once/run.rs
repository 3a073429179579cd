//! One run of the work, from its start to its record.

use std::ops::Deref;
use std::time::Duration;

use futures::FutureExt;

use super::Once;
use super::record::Contents;
use super::schedule::Tick;
use crate::clock::Instant;
use crate::protocol::{Action, HoldSpec, Op, RunRecord};
use crate::{Error, Guard, Held, Result};

/// The right to run the work. Dropping it lets another try. The methods of [`Held`] work on it.
#[derive(Debug)]
#[must_use = "dropping this lets another caller run the work"]
pub struct OnceRun {
    guard: Guard,
    once: Once,
    pub(super) contents: Contents,
    tick: Option<Tick>,
    exit_code: Option<i32>,
}

impl OnceRun {
    /// `None` if the tick for which the caller has waited since `waited_since` has run meanwhile.
    pub(super) async fn begin(
        once: &Once,
        guard: Guard,
        waited_since: Option<Instant>,
    ) -> Result<Option<Self>> {
        let tick =
            if once.is_scheduled { Some(Tick::begin(once, waited_since).await?) } else { None };
        // A's run ends after half a period and so leaves no record, and B has waited behind it.
        if waited_since.is_some() && tick.as_ref().is_some_and(Tick::has_run) {
            return Ok(None);
        }
        let mut contents = Contents::default();
        contents.fingerprint = once.fingerprint;
        let run = Self { guard, once: once.clone(), contents, tick, exit_code: None };
        if !once.is_retried {
            run.note(None).await?;
            if let Some(record) = run.record(true) {
                once.client().driver().run_op(&record).await?;
            }
        }
        run.guard.check().map(|()| Some(run))
    }

    /// Gives a scheduled run the exit code that its [`LastRun`](super::LastRun) shows.
    pub fn exit_code(self, code: i32) -> Self {
        Self { exit_code: Some(code), ..self }
    }

    /// Records that the work has succeeded. If the hold has been lost, it still does so unless another
    /// has taken over, and fails with [`Error::Lost`].
    ///
    /// # Cancel safety
    ///
    /// Once polled, the record is finished in the background.
    pub async fn finish(self) -> Result<()> {
        let (client, record) = (self.once.client().clone(), self.record(false));
        let (note, driver) = (self.note(Some(true)), client.driver().clone());
        let recording = async move {
            // First, for those who wait. Without it, the next tick only starts the schedule afresh.
            let _ = note.await;
            let Some(record) = record else { return self.guard.release().await };
            let valid_until = driver.now() + self.guard.valid_for();
            match self.guard.leave_standing(Some(record.action.clone())).await {
                // The record is held up until the hold has run out, and B runs meanwhile.
                Ok(()) if driver.now() > valid_until => Err(record.lock.lost()),
                Err(lost @ Error::Lost(_)) => {
                    let _ = driver.run_op(&record).await;
                    Err(lost)
                }
                recorded => recorded,
            }
        };
        client.finish_anyway(recording.boxed()).await
    }

    /// Records nothing, and returns once another caller can try.
    pub async fn give_up(self) -> Result<()> {
        let _ = self.note(Some(false)).await;
        self.guard.release().await
    }

    /// What is written at the start has a lower token, so that a late copy cannot replace what follows.
    fn token_at(&self, is_start: bool) -> u64 {
        self.guard.token() - u64::from(is_start)
    }

    /// `None` if the next run is due already.
    fn record(&self, keeps_hold: bool) -> Option<Op> {
        let Once { mutex, period, .. } = &self.once;
        let lease = self.tick.as_ref().map_or(*period, Tick::time_until_next);
        let result = self.contents.encode();
        let action =
            record_action(&self.once, lease, self.token_at(keeps_hold), result, keeps_hold);
        (!lease.is_zero()).then(|| Op {
            lock: mutex.0.lock.clone(),
            entry: self.guard.entry(),
            action,
        })
    }

    fn note(&self, succeeded: Option<bool>) -> impl Future<Output = Result<()>> + Send + use<> {
        let note = self
            .tick
            .as_ref()
            .map(|it| it.note(self.token_at(succeeded.is_none()), succeeded, self.exit_code));
        async { futures::future::OptionFuture::from(note).await.unwrap_or(Ok(())) }
    }
}

pub(super) fn record_action(
    once: &Once,
    lease: Duration,
    token: u64,
    result: Vec<u8>,
    keeps_hold: bool,
) -> Action {
    let label = Some(once.label.as_str().into());
    let spec = HoldSpec { weight: 1, limit: 1, lease, is_fixed: true, label };
    Action::Record(Box::new(RunRecord { spec, token, result: result.into(), keeps_hold }))
}

crate::locks::no_clone::forbid_clone!(OnceRun);

impl Deref for OnceRun {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.guard
    }
}

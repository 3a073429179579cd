//! Waiting for things to happen, on any runtime.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::{Either, poll_fn, select};

/// The limit on any wait for something that must happen. Only a failing test reaches it.
pub const PATIENCE: Duration = Duration::from_secs(40);
/// What a busy machine may add to a promised bound.
pub const SLACK: Duration = Duration::from_secs(2);
/// How long something that must not happen is given to do so.
pub const A_WHILE: Duration = Duration::from_millis(300);

/// The most that dead waiters may cost the living.
pub const DEAD_WAITERS_COST: Duration = Duration::from_secs(5);
/// The most that a lost wake-up may cost.
pub const LOST_WAKE_UP_COST: Duration = Duration::from_secs(2);

macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)? $(,)?) => {
        match &$value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}

pub async fn sleep(duration: Duration) {
    async_io::Timer::after(duration).await;
}

pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        context.waker().wake_by_ref();
        if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// `None` if `future` is not ready within `limit`.
pub async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    match select(pin!(future), pin!(sleep(limit))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Awaits something that must happen without a long lease running out.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> Result<T> {
    within(PATIENCE, future).await.with_context(|| format!("gave up waiting until {what}"))
}

pub async fn stays_pending(future: &mut (impl Future + Unpin)) -> bool {
    within(A_WHILE, future).await.is_none()
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_so().await? {
        ensure!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), A_WHILE)).await;
    }
    Ok(())
}

/// Waits until the server's queue for `name` has this many waiters.
pub async fn wait_for_waiters(locks: &dlock::Client, name: &str, count: usize) -> Result<()> {
    let is_so = async || Ok(locks.status(name).await?.waiters.len() == count);
    eventually(&format!("{count} wait for {name:?}"), is_so).await
}

pub async fn wait_until_fired(rule: &dlock_testkit::Rule) -> Result<()> {
    eventually("the fault strikes", async || Ok(rule.fired())).await
}

#[track_caller]
pub fn assert_within(promised: Duration, since: Instant) {
    let took = since.elapsed();
    assert!(took <= promised + SLACK, "it took {took:?}, and {promised:?} is promised");
}

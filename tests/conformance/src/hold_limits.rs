//! A lease for one lock, `max_hold` and `extend`.

use dlock::error::{LossReason, Reason};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [
            a_lease_of_its_own_is_renewed,
            a_hung_holder_is_told_at_its_max_hold_and_the_lock_passes_on,
            an_extension_moves_a_max_hold_and_a_fixed_lease,
        ],
        SINGLE => [
            a_max_hold_counts_from_when_all_names_are_held,
            a_bad_duration_costs_no_lock,
            a_max_hold_also_ends_the_hold_of_a_task_that_is_never_polled,
        ],
    ]
}

const BRIEF: Duration = Duration::from_millis(1500);

async fn a_lease_of_its_own_is_renewed(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let guard = locks.mutex("a").lock().lease(SHORT_LEASE).await?;
    sleep(SHORT_LEASE + A_WHILE).await;
    assert!(guard.is_held());
    assert!(locks.status("a").await?.holders[0].lease_left <= SHORT_LEASE);
    Ok(())
}

async fn a_hung_holder_is_told_at_its_max_hold_and_the_lock_passes_on(cx: Context) -> Result<()> {
    let ((ours, theirs), asked) = (cx.pair().await?, Instant::now());
    let hung = ours.mutex("a").lock().max_hold(BRIEF).await?;
    let had = Instant::now();
    assert!(hung.valid_for() <= BRIEF);
    soon("it passes on", theirs.mutex("a").lock()).await??.release().await?;
    assert!(asked.elapsed() >= BRIEF);
    assert_within(BRIEF, had);
    assert_matches!(hung.release().await, Err(Error::Lost(loss)) if loss.reason() == LossReason::MaxHold);
    Ok(())
}

async fn an_extension_moves_a_max_hold_and_a_fixed_lease(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let limited = ours.mutex("a").lock().max_hold(SHORT_LEASE).await?;
    let fixed = ours.mutex("b").lock().fixed_lease(SHORT_LEASE).await?;
    let (longer, extended) = (2 * SHORT_LEASE, Instant::now());
    futures::future::try_join(limited.extend(longer), fixed.extend(longer)).await?;
    // An earlier end changes nothing.
    futures::future::try_join(limited.extend(A_WHILE), fixed.extend(A_WHILE)).await?;

    sleep(SHORT_LEASE + A_WHILE).await;
    assert!(limited.is_held() && fixed.is_held());
    let next = soon("both pass on", theirs.multi(["a", "b"]).lock()).await??;
    assert!(!limited.is_held() && !fixed.is_held() && next.is_held());
    assert!(extended.elapsed() >= longer);
    Ok(())
}

async fn a_max_hold_counts_from_when_all_names_are_held(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let _in_the_way = theirs.mutex("b").lock().max_hold(SHORT_LEASE).await?;
    let both = ours.multi(["a", "b"]).lock().max_hold(BRIEF).await?;
    assert!((BRIEF / 4..=BRIEF).contains(&both.valid_for()));
    soon("it ends", both.lost()).await
}

async fn a_bad_duration_costs_no_lock(cx: Context) -> Result<()> {
    let mutex = cx.connect().await?.mutex("a");
    for bad in [mutex.lock().lease(Duration::ZERO), mutex.lock().max_hold(Duration::MAX)] {
        assert_matches!(bad.await, Err(error) if error.reason() == Some(Reason::Limit));
    }
    let guard = mutex.lock().await?;
    assert_matches!(guard.extend(Duration::MAX).await, Err(Error::BadInput(_)));
    Ok(guard.release().await?)
}

async fn a_max_hold_also_ends_the_hold_of_a_task_that_is_never_polled(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let first = theirs.mutex("a").lock().await?;
    let mut hung = ours.mutex("a").lock().max_hold(A_WHILE);
    assert!(stays_pending(&mut hung).await);
    wait_for_waiters(&ours, "a", 1).await?;
    first.release().await?;
    Ok(soon("it passes on", theirs.mutex("a").lock()).await??.release().await?)
}

//! The countdown latch.

use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            zero_frees_every_waiter_early_or_late,
            a_participant_counts_once,
            an_unset_latch_is_waited_for_and_cannot_be_counted_down,
            expiry_while_waiting_is_an_error,
            a_wait_times_out,
            a_deleted_latch_fails_its_waiters_and_can_be_set_again,
        ],
        SINGLE => [
            a_repeated_request_counts_once,
            a_waiter_survives_a_lost_wake_up_and_an_outage,
            a_cancelled_wait_leaves_no_subscription,
            shutdown_ends_a_wait,
        ],
    ]
}

async fn zero_frees_every_waiter_early_or_late(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let (a, b) = (a.latch("a"), b.latch("a"));
    assert_eq!((a.try_set_count(2).await?, b.try_set_count(9).await?), (true, false));
    let mut waiters = try_join_all((0..5).flat_map(|_| [cx.spawn(a.wait()), cx.spawn(b.wait())]));
    assert_eq!(a.count_down().await?, 1);
    assert!(stays_pending(&mut waiters).await);
    assert_eq!(b.count_down().await?, 0);
    soon("all return", waiters).await??;

    let late = cx.connect().await?.latch("a");
    late.wait().timeout(Duration::ZERO).await?;
    assert_eq!((late.count_down().await?, late.count().await?), (0, Some(0)));
    assert!(!late.try_set_count(1).await?);
    Ok(())
}

async fn a_participant_counts_once(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    a.latch("a").try_set_count(3).await?;
    assert_eq!(a.latch("a").count_down_as("shard 1").await?, 2);
    assert_eq!(b.latch("a").count_down_as("shard 1").await?, 2);
    assert_eq!(b.latch("a").count_down_as("shard 2").await?, 1);
    let status = b.status("a").await?;
    assert_eq!((status.kind, status.count), (Some(dlock::Kind::Latch), Some(1)));
    Ok(())
}

async fn an_unset_latch_is_waited_for_and_cannot_be_counted_down(cx: Context) -> Result<()> {
    let latch = cx.connect().await?.latch("a");
    assert_eq!(latch.count().await?, None);
    assert_eq!(latch.count_down().await, Err(Error::NoLatch("a".into())));
    let mut waiter = cx.spawn(latch.wait().timeout(Duration::MAX));
    assert!(stays_pending(&mut waiter).await);
    assert_eq!(cx.keys()?, [""; 0]);
    latch.try_set_count(1).await?;
    latch.count_down().await?;
    Ok(soon("the early waiter returns", waiter).await??)
}

async fn expiry_while_waiting_is_an_error(cx: Context) -> Result<()> {
    let latch = cx.connect().await?.latch("a").lifetime(SHORT_LEASE);
    latch.try_set_count(1).await?;
    assert_eq!(soon("it expires", latch.wait()).await?, Err(Error::NoLatch("a".into())));
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_wait_times_out(cx: Context) -> Result<()> {
    let latch = cx.connect().await?.latch("a");
    latch.try_set_count(1).await?;
    for timeout in [Duration::ZERO, A_WHILE] {
        let started = Instant::now();
        assert_eq!(latch.wait().timeout(timeout).await, Err(Error::TimedOut("a".into())));
        assert!(started.elapsed() >= timeout);
    }
    Ok(())
}

async fn a_repeated_request_counts_once(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let latch = cx.connect().await?.latch("a");
    latch.count().await?;
    cx.proxy().on_next_script(Fault::DropReply(Then::Close));
    assert!(latch.try_set_count(9).await?, "its own first try set it");
    for (fault, left) in [(Fault::DropReply(Then::Close), 8), (Fault::Resend, 7)] {
        let rule = cx.proxy().on_next_script(fault);
        assert_eq!(latch.count_down().await?, left);
        rule.deliver()?;
        assert_eq!(latch.count().await?, Some(left));
    }
    Ok(())
}

async fn a_waiter_survives_a_lost_wake_up_and_an_outage(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let theirs = cx.direct().connect().await?.latch("a");
    theirs.try_set_count(1).await?;
    let mut waiter = cx.spawn(cx.connect().await?.latch("a").wait());
    cx.wait_until_subscribed().await?;
    cx.proxy().refuse();
    assert_matches!(within(LOST_WAKE_UP_COST, &mut waiter).await, None);
    cx.proxy().heal();
    cx.proxy().drop_pushes(true);
    cx.wait_until_subscribed().await?;

    theirs.count_down().await?;
    let opened = Instant::now();
    soon("the waiter returns", waiter).await??;
    assert_within(LOST_WAKE_UP_COST, opened);
    Ok(())
}

async fn a_cancelled_wait_leaves_no_subscription(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let waiter = cx.spawn(locks.latch("a").wait());
    cx.wait_until_subscribed().await?;
    drop(waiter);
    eventually("no subscription is left", async || Ok(cx.channels()?.is_empty())).await
}

async fn shutdown_ends_a_wait(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let waiter = cx.spawn(locks.latch("a").wait());
    cx.wait_until_subscribed().await?;
    locks.shutdown().await;
    assert_eq!(soon("the wait ends", waiter).await?, Err(Error::ShutDown));
    Ok(())
}

async fn a_deleted_latch_fails_its_waiters_and_can_be_set_again(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let latch = ours.latch("a");
    latch.try_set_count(2).await?;
    latch.count_down_as("shard").await?;
    let waiter = cx.spawn(theirs.latch("a").wait());
    cx.wait_until_subscribed().await?;
    assert_eq!((latch.delete().await?, latch.delete().await?), (true, false));
    assert!(latch.try_set_count(1).await?);
    assert_eq!(latch.count_down_as("shard").await?, 0);
    assert_matches!(soon("the waiter is told", waiter).await?, Err(Error::NoLatch(_)));
    Ok(())
}

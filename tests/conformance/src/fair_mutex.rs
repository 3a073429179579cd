//! Strict order of arrival.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![QUEUED => [
        waiters_keep_their_order_however_long_they_wait,
        the_living_keep_their_order_behind_fifty_killed_waiters,
        try_lock_never_jumps_the_queue,
        a_waiter_that_times_out_gives_way,
    ]]
}

type Waiter = futures::future::RemoteHandle<dlock::Result<u64>>;

/// Queues one waiter for each client, one after another. Each gives its token.
async fn line_up(cx: &Context, clients: &[&Client], ahead: usize) -> Result<Vec<Waiter>> {
    let mut waiters = Vec::new();
    for locks in clients {
        let token_of = |held: dlock::Held| async move { held.token() };
        waiters.push(cx.spawn(locks.fair_mutex("a").lock().run(token_of)));
        wait_for_waiters(locks, "a", ahead + waiters.len()).await?;
    }
    Ok(waiters)
}

async fn assert_served_in_order(waiters: Vec<Waiter>) -> Result<()> {
    let tokens = soon("all are served", futures::future::try_join_all(waiters)).await??;
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    Ok(())
}

async fn waiters_keep_their_order_however_long_they_wait(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let blocker = a.fair_mutex("a").lock().await?;
    let waiters = line_up(&cx, &[&a, &b, &a, &a, &b], 0).await?;
    sleep(DEAD_WAITERS_COST).await;
    let queue = a.status("a").await?.waiters;
    assert!(queue.iter().all(|waiter| waiter.age >= DEAD_WAITERS_COST - A_WHILE), "{queue:?}");
    drop(blocker);
    assert_served_in_order(waiters).await
}

async fn the_living_keep_their_order_behind_fifty_killed_waiters(cx: Context) -> Result<()> {
    let ((a, b), doomed) = (cx.pair().await?, cx.worker()?);
    let blocker = a.fair_mutex("a").lock().await?;
    doomed.tell(Order::Queue(Primitive::Fair, "a".into(), 50))?;
    wait_for_waiters(&a, "a", 50).await?;
    let living = line_up(&cx, &[&b, &a, &b], 50).await?;

    doomed.kill()?;
    let killed = Instant::now();
    drop(blocker);
    assert_served_in_order(living).await?;
    assert_within(DEAD_WAITERS_COST, killed);
    Ok(())
}

async fn try_lock_never_jumps_the_queue(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let blocker = ours.fair_mutex("a").lock().await?;
    let waiter = cx.spawn(theirs.fair_mutex("a").lock());
    wait_for_waiters(&ours, "a", 1).await?;
    drop(blocker);
    assert_matches!(ours.fair_mutex("a").try_lock().await, Ok(None));
    assert_matches!(ours.mutex("a").try_lock().await, Ok(None));
    assert!(waiter.await?.is_held());
    Ok(())
}

async fn a_waiter_that_times_out_gives_way(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let blocker = a.fair_mutex("a").lock().await?;
    let mut patient = line_up(&cx, &[&a], 0).await?;
    assert_matches!(b.fair_mutex("a").lock().timeout(SLACK).await, Err(Error::TimedOut(_)));
    wait_for_waiters(&a, "a", 1).await?;
    patient.extend(line_up(&cx, &[&b], 1).await?);
    drop(blocker);
    assert_served_in_order(patient).await
}

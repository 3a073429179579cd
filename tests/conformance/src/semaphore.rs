//! The semaphore.

use dlock::Access;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
    SINGLE => [
            a_long_ticket_that_has_gone_does_not_keep_the_key,
            a_request_above_a_stored_limit_fails_and_holds_up_nobody,
        ],QUEUED => [
        permits_are_counted_by_weight,
        a_heavy_waiter_is_not_overtaken,
        a_new_limit_frees_only_the_difference,
        a_lower_limit_waits_for_the_surplus_to_return,
        only_a_killed_holders_permits_return,
        a_stored_limit_overrides_the_handles_and_wakes_waiters,
        part_of_a_batch_can_be_given_back,
    ]]
}

async fn permits_are_counted_by_weight(cx: Context) -> Result<()> {
    let seats = cx.connect().await?.semaphore("a", 5);
    assert_eq!(seats.available().await?, 5);
    assert_eq!(cx.keys()?, [""; 0]);
    let (three, _one) = (seats.acquire_many(3).await?, seats.acquire().await?);
    assert_eq!(seats.available().await?, 1);
    let access: Vec<_> = seats.status().await?.holders.iter().map(|it| it.access).collect();
    assert_eq!(access, [Access::Permits(3), Access::Permits(1)]);
    assert_matches!(seats.try_acquire_many(2).await, Ok(None));
    three.release().await?;
    assert_eq!(seats.available().await?, 4);
    assert_matches!(seats.try_acquire_many(4).await, Ok(Some(_)));
    Ok(())
}

async fn a_heavy_waiter_is_not_overtaken(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let seats = locks.semaphore("a", 3);
    let blocker = seats.acquire().await?;
    let heavy = cx.spawn(seats.acquire_many(3));
    wait_for_waiters(&locks, "a", 1).await?;
    assert_matches!(seats.try_acquire().await, Ok(None));
    let mut light = cx.spawn(seats.acquire());
    wait_for_waiters(&locks, "a", 2).await?;

    drop(blocker);
    let heavy = soon("the heavy waiter is served", heavy).await??;
    assert!(stays_pending(&mut light).await);
    drop(heavy);
    assert!(soon("the light waiter is served", light).await??.is_held());
    Ok(())
}

async fn a_new_limit_frees_only_the_difference(cx: Context) -> Result<()> {
    let old = cx.connect().await?.semaphore("a", 10);
    let _all = futures::future::try_join_all((0..10).map(|_| old.acquire())).await?;
    let newcomer = cx.connect().await?;
    assert_eq!(newcomer.semaphore("a", 10).available().await?, 0);
    assert_matches!(newcomer.semaphore("a", 10).try_acquire().await, Ok(None));

    let raised = newcomer.semaphore("a", 12);
    assert_eq!(raised.available().await?, 2);
    let tries = futures::future::try_join_all((0..3).map(|_| raised.try_acquire())).await?;
    assert_eq!(tries.iter().flatten().count(), 2);
    assert_eq!(old.available().await?, 0);
    Ok(())
}

async fn a_lower_limit_waits_for_the_surplus_to_return(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let old = locks.semaphore("a", 4);
    let (first, second) = (old.acquire().await?, old.acquire_many(2).await?);
    let mut waiter = cx.spawn(locks.semaphore("a", 2).acquire());
    first.release().await?;
    assert!(stays_pending(&mut waiter).await);
    drop(second);
    assert!(soon("the waiter is served", waiter).await??.is_held());
    Ok(())
}

async fn only_a_killed_holders_permits_return(cx: Context) -> Result<()> {
    let seats = cx.connect().await?.semaphore("a", 3);
    let (ours, holder) = (seats.acquire().await?, cx.with_lease(SHORT_LEASE).worker()?);
    holder.acquire(Primitive::Semaphore, "a")?;
    assert_eq!(seats.available().await?, 0);
    holder.kill()?;
    let killed = Instant::now();
    eventually("its permits return", async || Ok(seats.available().await? == 2)).await?;
    assert_within(SHORT_LEASE, killed);
    Ok(ours.release().await?)
}

async fn a_stored_limit_overrides_the_handles_and_wakes_waiters(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (calls, admin) = (ours.semaphore("a", 2), theirs.semaphore("a", 1));
    admin.set_limit(0).await?;
    assert_matches!(calls.try_acquire().await, Ok(None));
    let waiters: Vec<_> = (0..3).map(|_| cx.spawn(calls.acquire())).collect();
    wait_for_waiters(&ours, "a", 3).await?;
    assert_eq!((admin.status().await?.limit, admin.status().await?.holders), (Some(0), vec![]));

    admin.set_limit(4).await?;
    let permits = soon("all are woken", futures::future::try_join_all(waiters)).await??;
    assert_eq!(calls.available().await?, 1);
    futures::future::try_join_all(permits.into_iter().map(|it| it.release())).await?;
    assert_eq!(calls.available().await?, 4);
    admin.clear_limit().await?;
    assert_eq!(calls.available().await?, 2);
    cx.wait_until_no_keys().await
}

async fn part_of_a_batch_can_be_given_back(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let mut batch = ours.semaphore("a", 4).acquire_many(4).await?;
    let waiter = cx.spawn(theirs.semaphore("a", 4).acquire_many(3));
    wait_for_waiters(&ours, "a", 1).await?;
    assert_matches!(batch.give_back(4).await, Err(Error::BadInput(_)));
    batch.give_back(3).await?;
    let _three = soon("the waiter is served", waiter).await??;
    assert_eq!(ours.semaphore("a", 4).available().await?, 0);
    batch.release().await?;
    assert_eq!(ours.semaphore("a", 4).available().await?, 1);
    Ok(())
}

async fn a_long_ticket_that_has_gone_does_not_keep_the_key(cx: Context) -> Result<()> {
    let (locks, crashes) = (cx.connect().await?, cx.with_lease(SHORT_LEASE).worker()?);
    crashes.acquire(Primitive::Semaphore, "a")?;
    let month = Duration::from_secs(29 * 24 * 3600);
    let ticket = locks.semaphore("a", 3).acquire().await?.detach_for(month).await?;
    cx.with_lease(SHORT_LEASE).connect().await?.resume(ticket).await?.release().await?;
    crashes.kill()?;
    cx.wait_until_no_keys().await
}

async fn a_request_above_a_stored_limit_fails_and_holds_up_nobody(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let calls = locks.semaphore("a", 10);
    calls.set_limit(0).await?;
    let queued = cx.spawn(calls.acquire_many(4));
    wait_for_waiters(&locks, "a", 1).await?;
    calls.set_limit(2).await?;
    for refused in [soon("it is told", queued).await?, calls.acquire_many(3).await] {
        assert_matches!(refused, Err(error) if error.reason() == Some(dlock::Reason::Limit));
    }
    calls.acquire().await?.detach_for(A_WHILE).await?;
    calls.clear_limit().await?;
    cx.wait_until_no_keys().await
}

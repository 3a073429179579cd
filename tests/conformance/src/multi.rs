//! The multi-lock.

use dlock::MultiLock;
use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            reads_writes_and_permits_are_taken_as_one,
        ],
            ALL => [
                it_takes_all_names_or_none,
                it_has_a_token_for_each_distinct_name,
                opposite_orders_both_finish,
                it_is_lost_if_any_name_is,
                a_wait_that_times_out_keeps_no_name,
                an_owner_may_include_a_name_that_it_holds,
    a_fixed_lease_starts_once_the_wait_is_over,
            ],
            SINGLE => [
                it_joins_locks_on_different_servers,
                a_silent_server_does_not_outlast_the_timeout,
                an_owners_attempts_at_once_share_the_hold,
            a_name_that_was_reentered_during_the_wait_is_a_plain_mutex_afterwards,
            ],
        ]
}

async fn it_takes_all_names_or_none(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (blocker, all) = (theirs.mutex("b").lock().await?, ours.multi(["a", "b", "c"]));
    assert_matches!(all.try_lock().await, Ok(None));
    assert!(!theirs.status("a").await?.is_locked() && !theirs.status("c").await?.is_locked());

    let mut waiter = cx.spawn(all.lock());
    assert!(stays_pending(&mut waiter).await);
    drop(blocker);
    let guard = soon("it has all", waiter).await??;
    for name in ["a", "b", "c"] {
        assert_matches!(theirs.mutex(name).try_lock().await, Ok(None));
    }
    guard.release().await?;
    cx.wait_until_no_keys().await
}

async fn it_has_a_token_for_each_distinct_name(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let earlier = Primitive::Mutex.on(&locks, "b").warm_up().await?;
    let guard = soon("it has all", locks.multi(["b", "a", "b"]).lock()).await??;
    assert_eq!(guard.tokens().map(|(name, _)| name).collect::<Vec<_>>(), ["a", "b"]);
    assert!(guard.token_of("b") > Some(earlier));
    assert_eq!((guard.token_of("a"), guard.token_of("c")), (Some(guard.token()), None));
    Ok(())
}

/// Each takes its lock several times, all at once.
async fn race(cx: &Context, locks: impl IntoIterator<Item = MultiLock>) -> Result<()> {
    let racers = locks.into_iter().map(|lock| {
        cx.spawn(async move {
            for _ in 0..5 {
                lock.lock().run(|_| yield_now()).await?;
            }
            anyhow::Ok(())
        })
    });
    soon("all finish", try_join_all(racers)).await?.map(drop)
}

async fn opposite_orders_both_finish(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let ring = [a.multi(["a", "b"]), b.multi(["b", "a"]), a.multi(["b", "c"]), b.multi(["c", "a"])];
    race(&cx, ring).await?;
    cx.wait_until_no_keys().await
}

async fn it_is_lost_if_any_name_is(cx: Context) -> Result<()> {
    let locks = cx.with_lease(2 * SHORT_LEASE).connect().await?;
    let guard = locks.multi(["a", "b"]).lock().await?;
    assert!(locks.force_unlock("b").await?);
    soon("the loss is noticed", guard.lost()).await?;
    assert!(!guard.is_held());
    assert_eq!(guard.release().await, Err(Error::Lost("b".into())));
    cx.wait_until_no_keys().await
}

async fn a_wait_that_times_out_keeps_no_name(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let _blocker = theirs.mutex("b").lock().await?;
    let wait = ours.multi(["a", "b", "c"]).lock().timeout(SLACK).await;
    assert_eq!(wait.err(), Some(Error::TimedOut("b".into())));
    eventually("only the blocker is left", async || Ok(cx.keys()? == [cx.lock_key("b")])).await
}

async fn an_owner_may_include_a_name_that_it_holds(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let me = locks.owner();
    let outer = locks.mutex("b").lock().owner(&me).await?;
    let both = soon("it has both", locks.multi(["a", "b"]).lock().owner(&me)).await??;
    assert_eq!(both.token_of("b"), Some(outer.token()));
    both.release().await?;
    assert!(!locks.status("a").await?.is_locked());
    Ok(outer.release().await?)
}

async fn it_joins_locks_on_different_servers(cx: Context) -> Result<()> {
    let elsewhere = cx.with_own_servers(&Options::default())?;
    let (here, there) = (cx.connect().await?, elsewhere.connect().await?);
    let (near, far) = (here.mutex("a"), there.mutex("a"));
    let guard = MultiLock::new([near.clone(), far.clone()]).lock().await?;
    assert!(near.status().await?.is_locked() && far.status().await?.is_locked());
    drop(guard);
    race(&cx, [MultiLock::new([near.clone(), far.clone()]), MultiLock::new([far, near])]).await
}

/// If it gave back the first name to wait for the second, two busy names would starve it.
async fn a_fixed_lease_starts_once_the_wait_is_over(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let blocker = theirs.mutex("b").lock().await?;
    let waiter = cx.spawn(ours.multi(["a", "b"]).lock().fixed_lease(SHORT_LEASE));
    sleep(SHORT_LEASE + A_WHILE).await;
    eventually("it keeps the first name", async || Ok(theirs.status("a").await?.is_locked()))
        .await?;

    let released = Instant::now();
    drop(blocker);
    let guard = soon("it has both", waiter).await??;
    let granted = Instant::now();
    soon("the lease ends", guard.lost()).await?;
    assert!(released.elapsed() > SHORT_LEASE - A_WHILE);
    assert_within(SHORT_LEASE, granted);
    cx.wait_until_no_keys().await
}

async fn a_silent_server_does_not_outlast_the_timeout(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.builder().response_timeout(PATIENCE * 3).connect().await?;
    cx.proxy().blackhole();
    let wait = soon("it gives up", locks.multi(["a", "b"]).lock().timeout(A_WHILE)).await?;
    assert_matches!(wait, Err(Error::Unreachable(_)));
    // Nor does it keep a process from ending for as long as the response timeout.
    let asked = Instant::now();
    locks.shutdown().await;
    assert_within(Duration::from_secs(10), asked);
    Ok(())
}

async fn an_owners_attempts_at_once_share_the_hold(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let me = locks.owner();
    let attempts = [["a", "b"], ["b", "c"]].map(|names| locks.multi(names).try_lock().owner(&me));
    assert_matches!(try_join_all(attempts).await?[..], [Some(_), Some(_)]);
    Ok(())
}

async fn a_name_that_was_reentered_during_the_wait_is_a_plain_mutex_afterwards(
    cx: Context,
) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (me, blocker) = (ours.owner(), theirs.mutex("b").lock().await?);
    let outer = ours.mutex("a").lock().owner(&me).await?;
    let waiter = cx.spawn(ours.multi(["a", "b"]).lock().owner(&me).fixed_lease(LONG_LEASE));
    wait_for_waiters(&theirs, "b", 1).await?;
    drop((outer, blocker));
    soon("it has both", waiter).await??.release().await?;

    let mut guards = Vec::new();
    for name in ["c", "d", "e", "a"] {
        guards.push(soon("a free name is taken", ours.mutex(name).lock()).await??);
    }
    assert!(theirs.status("a").await?.is_locked());
    Ok(())
}

async fn reads_writes_and_permits_are_taken_as_one(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (prices, stock, calls) = (ours.rwlock("a"), ours.rwlock("b"), ours.semaphore("c", 5));
    let all = dlock::MultiLock::of([
        prices.read(),
        stock.read(),
        stock.write(),
        calls.acquire_many(2),
        calls.acquire(),
    ]);
    let reader = theirs.rwlock("b").read().await?;
    assert_matches!(all.try_lock().await, Ok(None));
    assert_eq!(calls.available().await?, 5);
    let waiting = cx.spawn(all.lock());
    wait_for_waiters(&ours, "b", 1).await?;
    drop(reader);
    let ticket = soon("it has all", waiting).await??.detach().await?;
    assert_matches!(theirs.rwlock("a").try_read().await, Ok(Some(_)));
    assert_matches!(theirs.rwlock("b").try_read().await, Ok(None));
    let resumed = theirs.resume(ticket).await?;
    assert_eq!(calls.available().await?, 2);
    resumed.release().await?;

    for bad in
        [[calls.acquire_many(3), calls.acquire_many(3)], [prices.read(), stock.read().label("x")]]
    {
        assert_matches!(dlock::MultiLock::of(bad).lock().await, Err(Error::BadInput(_)));
    }
    cx.wait_until_no_keys().await
}

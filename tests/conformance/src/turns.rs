//! Holds that stay within one client for a turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dlock::{Acquire, Write};
use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [readers_share_one_hold_and_end_one_by_one, a_shared_reader_can_write_and_be_detached],
        QUEUED, each_primitive => [tasks_that_keep_asking_starve_nobody],
        SINGLE => [
            a_task_that_asks_again_carries_its_turn_on,
            a_dropped_guard_is_not_in_the_way_of_an_attempt,
            a_reader_that_comes_after_the_turn_waits_behind_a_writer,
        ],
    ]
}

async fn readers_share_one_hold_and_end_one_by_one(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let blocker = theirs.rwlock("a").write().await?;
    let readers = cx.spawn(try_join_all((0..50).map(|_| ours.rwlock("a").read())));
    wait_for_waiters(&theirs, "a", 1).await?;
    sleep(A_WHILE).await;
    drop(blocker);
    let mut readers = readers.await?;
    assert_eq!(theirs.status("a").await?.holders.len(), 1);

    let (last, first) = (readers.swap_remove(20), readers[0].held());
    try_join_all(readers.into_iter().map(|it| it.release())).await?;
    assert!(last.is_held() && !first.is_held());
    assert_matches!(theirs.rwlock("a").try_write().await, Ok(None));
    last.release().await?;
    assert_matches!(theirs.rwlock("a").try_write().await, Ok(Some(_)));
    Ok(())
}

async fn a_shared_reader_can_write_and_be_detached(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let mut readers = try_join_all((0..20).map(|_| ours.rwlock("a").read())).await?;
    let write =
        |held: dlock::Held| cx.spawn(async move { held.fenced(Write::script("return 1")).await });
    try_join_all(readers.iter().map(|it| write(it.held()))).await?;

    let ticket = readers.remove(0).detach().await?;
    try_join_all(readers.iter().map(|it| it.renew())).await?;
    try_join_all(readers.into_iter().map(|it| it.release())).await?;
    assert_matches!(theirs.rwlock("a").try_write().await, Ok(None));
    theirs.resume(ticket).await?.release().await?;
    cx.wait_until_no_keys().await
}

async fn tasks_that_keep_asking_starve_nobody(cx: Context, primitive: Primitive) -> Result<()> {
    let ((ours, theirs), name, stop) =
        (cx.pair().await?, cx.unique("a"), Arc::new(AtomicBool::new(false)));
    let keep_asking = |_| {
        let (subject, stop) = (primitive.on(&ours, &name), stop.clone());
        cx.spawn(async move {
            while !stop.load(SeqCst) {
                let _hold = subject.acquire().await?;
                sleep(Duration::from_millis(1)).await;
            }
            anyhow::Ok(())
        })
    };
    let tasks: Vec<_> = (0..4).map(keep_asking).collect();
    for _ in 0..3 {
        sleep(A_WHILE / 10).await;
        soon("another client is served", primitive.on(&theirs, &name).exclusive())
            .await??
            .release()
            .await?;
    }
    stop.store(true, SeqCst);
    try_join_all(tasks).await?;
    cx.wait_until_no_keys().await
}

async fn a_task_that_asks_again_carries_its_turn_on(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let ways: [fn(&Client) -> Acquire; 4] = [
        |locks| locks.mutex("a").lock(),
        |locks| locks.rwlock("b").read(),
        |locks| locks.rwlock("c").write(),
        |locks| locks.semaphore("d", 2).acquire(),
    ];
    for ask in ways {
        cx.proxy().reset_counts();
        let locks = locks.clone();
        let again_and_again = async move {
            for _ in 0..1000 {
                drop(ask(&locks).await?);
            }
            anyhow::Ok(())
        };
        cx.spawn(again_and_again).await?;
        assert!(cx.proxy().lock_calls() < 900, "{} calls", cx.proxy().lock_calls());
    }
    cx.wait_until_no_keys().await
}

async fn a_dropped_guard_is_not_in_the_way_of_an_attempt(cx: Context) -> Result<()> {
    let mutex = cx.connect().await?.mutex("a");
    for _ in 0..50 {
        drop(mutex.lock().await?);
        drop(mutex.lock().await?);
        drop(mutex.try_lock().await?.context("its own turn is in the way")?);
    }
    Ok(())
}

async fn a_reader_that_comes_after_the_turn_waits_behind_a_writer(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let first = ours.rwlock("a").read().await?;
    let writer = cx.spawn(theirs.rwlock("a").write());
    wait_for_waiters(&ours, "a", 1).await?;
    sleep(A_WHILE).await;
    let mut second = ours.rwlock("a").read();
    assert!(stays_pending(&mut second).await);
    drop(first);
    soon("the writer is served", writer).await??.release().await?;
    Ok(soon("the reader is served", second).await??.release().await?)
}

//! The read-write lock.

use dlock::Access;
use futures::future::try_join;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    let on_one_server = tests![SINGLE => [readers_can_enter_once_an_owner_has_released_its_write]];
    let general = tests![QUEUED => [
        readers_share_and_a_writer_is_alone,
        both_sides_are_served_in_order_and_adjacent_readers_together,
        a_short_read_lease_does_not_cut_a_longer_one,
        a_long_read_lease_does_not_keep_a_shorter_one,
        readers_enter_when_the_writer_before_them_gives_up,
        an_owner_reads_again_behind_a_waiting_writer,
        an_owner_that_writes_may_read,
        an_upgrade_is_an_error,
        a_downgrade_admits_readers_and_no_writer,
        neighbours_in_a_mutexs_line_can_share_it,
    ]];
    [general, on_one_server].concat()
}

async fn readers_share_and_a_writer_is_alone(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (ours, theirs) = (ours.rwlock("a"), theirs.rwlock("a"));
    let (first, second) = (ours.read().await?, theirs.try_read().await?.context("shared")?);
    let holders = ours.status().await?.holders;
    assert_eq!(holders.iter().map(|it| it.access).collect::<Vec<_>>(), [Access::Shared; 2]);
    first.release().await?;
    assert_matches!(ours.try_write().await, Ok(None));
    second.release().await?;

    let _writing = ours.try_write().await?.context("it is free")?;
    assert_matches!(theirs.try_read().await, Ok(None));
    assert_matches!(theirs.try_write().await, Ok(None));
    Ok(())
}

async fn both_sides_are_served_in_order_and_adjacent_readers_together(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let reading = a.rwlock("a").read().await?;
    let (lock_a, lock_b, mut queue) = (a.rwlock("a"), b.rwlock("a"), Vec::new());
    for request in [lock_b.write(), lock_a.read(), lock_b.read(), lock_a.write(), lock_b.read()] {
        // Only tasks with the same label share a turn.
        queue.push(cx.spawn(request.label(queue.len().to_string())));
        wait_for_waiters(&a, "a", queue.len()).await?;
    }
    assert_matches!(lock_a.try_read().await, Ok(None));

    let mut holders = vec![reading];
    for entering in [1, 2, 1, 1] {
        holders.clear();
        let served = futures::future::try_join_all(queue.drain(..entering));
        holders = soon("the next in line enter", served).await??;
        let status = a.status("a").await?;
        assert_eq!((status.holders.len(), status.waiters.len()), (entering, queue.len()));
    }
    Ok(())
}

async fn a_short_read_lease_does_not_cut_a_longer_one(cx: Context) -> Result<()> {
    let lock = cx.connect().await?.rwlock("a");
    let long = lock.read().fixed_lease(LONG_LEASE).await?;
    let _short = lock.read().fixed_lease(SHORT_LEASE).await?;
    sleep(SHORT_LEASE + A_WHILE).await;
    assert_matches!(lock.try_write().await, Ok(None));
    Ok(long.release().await?)
}

async fn a_long_read_lease_does_not_keep_a_shorter_one(cx: Context) -> Result<()> {
    let lock = cx.connect().await?.rwlock("a");
    let long = lock.read().await?;
    lock.read().await?.detach_for(Duration::from_secs(1)).await?;
    long.release().await?;
    assert!(soon("the abandoned read runs out", lock.write()).await??.is_held());
    Ok(())
}

async fn readers_enter_when_the_writer_before_them_gives_up(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let _reading = locks.rwlock("a").read().await?;
    let writer = cx.spawn(locks.rwlock("a").write());
    wait_for_waiters(&locks, "a", 1).await?;
    let reader = cx.spawn(locks.rwlock("a").read().label("apart"));
    wait_for_waiters(&locks, "a", 2).await?;
    drop(writer);
    assert!(soon("the reader enters", reader).await??.is_held());
    Ok(())
}

async fn an_owner_reads_again_behind_a_waiting_writer(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (lock, me) = (locks.rwlock("a"), locks.owner());
    let outer = lock.read().owner(&me).await?;
    let mut writer = cx.spawn(lock.write());
    wait_for_waiters(&locks, "a", 1).await?;
    let inner = soon("the owner reads again", lock.read().owner(&me)).await??;
    outer.release().await?;
    assert!(stays_pending(&mut writer).await);
    drop(inner);
    assert!(soon("the writer enters", writer).await??.is_held());
    Ok(())
}

async fn an_owner_that_writes_may_read(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (lock, me) = (locks.rwlock("a"), locks.owner());
    let writing = lock.write().owner(&me).await?;
    lock.read().owner(&me).await?.release().await?;
    assert_matches!(lock.try_read().await, Ok(None));

    let reading = lock.read().owner(&me).await?;
    writing.release().await?;
    soon("other readers enter", lock.read()).await??.release().await?;
    assert_matches!(lock.try_write().await, Ok(None));
    reading.release().await?;
    assert_matches!(lock.try_write().await, Ok(Some(_)));
    Ok(())
}

async fn an_upgrade_is_an_error(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (lock, me) = (locks.rwlock("a"), locks.owner());
    let reading = lock.read().owner(&me).await?;
    let upgrade = soon("it is refused", lock.write().owner(&me)).await?;
    assert_matches!(upgrade, Err(Error::BadInput(cause)) if cause.contains("upgrade"));
    Ok(reading.release().await?)
}

async fn a_downgrade_admits_readers_and_no_writer(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let writing = ours.rwlock("a").write().await?;
    let reader = cx.spawn(theirs.rwlock("a").read());
    wait_for_waiters(&ours, "a", 1).await?;
    let mut writer = cx.spawn(theirs.rwlock("a").write());
    wait_for_waiters(&ours, "a", 2).await?;

    let token = writing.token();
    let (reading, other) = soon("both read", try_join(writing.downgrade(), reader)).await??;
    assert_eq!(reading.token(), token);
    other.release().await?;
    assert!(stays_pending(&mut writer).await);
    drop(reading);
    assert!(soon("the writer enters", writer).await??.token() > token);

    assert_matches!(ours.mutex("b").lock().await?.downgrade().await, Err(Error::BadInput(_)));
    Ok(())
}

async fn readers_can_enter_once_an_owner_has_released_its_write(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (locks, theirs) = (cx.connect().await?, cx.direct().connect().await?.rwlock("a"));
    let (ours, me) = (locks.rwlock("a"), locks.owner());
    let (writing, _reading) = (ours.write().owner(&me).await?, ours.read().owner(&me).await?);
    cx.proxy().on_next_script(Fault::DelayRequest(A_WHILE / 2));
    writing.release().await?;
    assert_matches!(theirs.try_read().await, Ok(Some(_)));
    Ok(())
}

async fn neighbours_in_a_mutexs_line_can_share_it(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let mutex = ours.fair_mutex("a");
    drop(mutex.lock_shared().await?);
    let (first, mut line) = (theirs.mutex("a").lock().await?, Vec::new());
    for request in [mutex.lock_shared(), mutex.lock_shared(), mutex.lock(), mutex.lock_shared()] {
        line.push(cx.spawn(request));
        wait_for_waiters(&ours, "a", line.len()).await?;
    }
    let Ok([one, other, mut alone, mut last]) = <[_; 4]>::try_from(line) else { unreachable!() };
    first.release().await?;
    let (one, other) = soon("two share it", try_join(one, other)).await??;
    assert!(mutex.status().await?.holders.iter().all(|it| it.access == Access::Shared));
    one.release().await?;
    assert!(stays_pending(&mut alone).await);
    other.release().await?;
    let alone = soon("the next is served", alone).await??;
    assert!(stays_pending(&mut last).await);
    alone.release().await?;
    let _last = soon("the last is served", last).await??;
    let _newcomer = soon("one more joins it", mutex.lock_shared()).await??;
    assert_matches!(theirs.mutex("a").try_lock().await, Ok(None));
    assert_matches!(mutex.lock_shared().owner(&ours.owner()).await, Err(Error::BadInput(_)));
    Ok(())
}

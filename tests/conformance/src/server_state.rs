//! A server that is full, has lost its scripts, or holds what dlock did not write.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
            SINGLE, each_primitive => [a_full_server_still_renews_and_releases],
            SINGLE => [
                a_full_server_releases_a_lock_that_another_task_waits_for,
                a_flushed_script_cache_goes_unnoticed,
                a_newer_format_is_a_clear_error,
                a_key_of_another_type_fails_alone,
    a_waiter_gets_nothing_from_a_server_that_has_become_unsafe,
            ],
        ]
}

fn fill(cx: &Context) -> Result<()> {
    Ok(cx.server().query(&["CONFIG", "SET", "maxmemory", "1"])?)
}

async fn a_full_server_still_renews_and_releases(cx: Context, primitive: Primitive) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let hold = primitive.on(&locks, &cx.unique("a")).acquire().await?;
    hold.renew().await?;
    fill(&cx)?;

    let refused = primitive.on(&locks, &cx.unique("b")).acquire().await;
    assert_matches!(refused, Err(Error::Refused(cause)) if cause.contains("OOM"));
    hold.renew().await?;
    hold.release().await?;
    cx.wait_until_no_keys().await
}

/// The release and the next task's acquire then share a call.
async fn a_full_server_releases_a_lock_that_another_task_waits_for(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let mutex = cx.connect().await?.mutex("a");
    let (guard, mut next) = (mutex.lock().await?, mutex.lock());
    assert!(stays_pending(&mut next).await);
    fill(&cx)?;
    guard.release().await?;
    drop(next);
    cx.wait_until_no_keys().await
}

async fn a_flushed_script_cache_goes_unnoticed(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_lease(SHORT_LEASE);
    let (locks, flush) = (cx.connect().await?, || cx.server().query::<()>(&["SCRIPT", "FLUSH"]));
    let guard = locks.mutex("a").lock().await?;
    for round in 1..=2 {
        flush()?;
        assert_matches!(locks.mutex("a").try_lock().await, Ok(None));
        assert!(locks.status("a").await?.is_locked());
        assert_eq!(locks.latch("b").try_set_count(1).await?, round == 1);
        let written = guard.fenced(dlock::Write::command("INCR").key("counter")).await?;
        assert_eq!(written.as_int(), Some(round));
        flush()?;
        sleep(SHORT_LEASE / 2).await;
    }
    flush()?;
    Ok(guard.release().await?)
}

async fn a_newer_format_is_a_clear_error(cx: Context) -> Result<()> {
    let (locks, key) = (cx.connect().await?, cx.lock_key("a"));
    cx.server().query::<()>(&["HSET", &key, "dlock", "2M and more"])?;
    let errors = [
        locks.mutex("a").try_lock().await.err(),
        soon("it fails", locks.rwlock("a").read()).await?.err(),
        locks.latch("a").try_set_count(1).await.err(),
        locks.status("a").await.err(),
        locks.force_unlock("a").await.err(),
    ];
    for error in errors {
        assert_matches!(error, Some(Error::Refused(cause)) if cause.contains("newer version"));
    }
    assert_eq!(cx.server().query::<Vec<String>>(&["HGETALL", &key])?, ["dlock", "2M and more"]);
    Ok(())
}

async fn a_key_of_another_type_fails_alone(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    cx.server().query::<()>(&["SET", &cx.lock_key("7"), "not a lock"])?;
    let attempts = (0..20).map(|number| locks.mutex(number.to_string()).lock());
    let mut results = soon("all are answered", futures::future::join_all(attempts)).await?;
    assert_matches!(results.remove(7), Err(Error::Refused(cause)) if cause.contains("WRONGTYPE"));
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(locks.list("*").await?.len(), 19);
    Ok(())
}

async fn a_waiter_gets_nothing_from_a_server_that_has_become_unsafe(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (holder, waiter) = cx.pair().await?;
    let (_guard, waiting) = (holder.mutex("a").lock().await?, cx.spawn(waiter.mutex("a").lock()));
    wait_for_waiters(&holder, "a", 1).await?;
    cx.server().set_config("maxmemory-policy", "allkeys-lru")?;
    cx.server().set_config("maxmemory", "1gb")?;
    assert_matches!(soon("the waiter is told", waiting).await?, Err(Error::UnsafeServer(_)));
    Ok(())
}

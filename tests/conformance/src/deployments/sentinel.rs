//! Failover by Sentinel.

use dlock_testkit::Sentinel;

use super::{FAILURE_TIMEOUT, SERVED_AFTER_PROMOTION, is_taken, renews};
use crate::harness::prelude::*;
use crate::terms::{wait_until_confirmed, wait_until_in_step};

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Sentinel] => [
        a_forced_failover_keeps_holders_and_serves_waiters,
        a_crash_keeps_holders_and_serves_waiters,
        a_frozen_primary_keeps_holders_and_serves_waiters,
        a_client_whose_sentinel_falls_silent_leaves_the_deposed_primary,
        locks_go_on_once_a_dead_replica_is_marked_down,
        a_wrong_service_or_scheme_is_named,
    ]]
}

fn own(cx: &Context) -> Result<Context> {
    cx.with_own_servers(&Options::default().replicas(1).failure_timeout(FAILURE_TIMEOUT))
}

fn sentinel(cx: &Context) -> &Sentinel {
    cx.deployment().as_sentinel().expect("the topology is Sentinel")
}

async fn rides_out(
    cx: Context,
    fail_over: fn(&Sentinel) -> dlock_testkit::Result<&Server>,
) -> Result<()> {
    let cx = own(&cx)?;
    let (holder, waiter) = cx.pair().await?;
    let (kept, passed) = (holder.mutex("kept").lock().await?, holder.mutex("passed").lock().await?);
    let (waiting, token) = (cx.spawn(waiter.mutex("passed").lock()), passed.token());
    wait_for_waiters(&holder, "passed", 1).await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &kept).await?;

    fail_over(sentinel(&cx))?;
    let promoted_at = Instant::now();
    // The client may not know of the failover yet, and release on the old primary.
    drop(passed);
    assert!(soon("the waiter is served", waiting).await??.token() > token);
    assert_within(SERVED_AFTER_PROMOTION, promoted_at);
    renews(&kept).await?;
    assert!(is_taken(&waiter, "kept").await?);
    Ok(())
}

async fn a_forced_failover_keeps_holders_and_serves_waiters(cx: Context) -> Result<()> {
    rides_out(cx, Sentinel::failover).await
}

async fn a_crash_keeps_holders_and_serves_waiters(cx: Context) -> Result<()> {
    rides_out(cx, Sentinel::crash_failover).await
}

async fn a_frozen_primary_keeps_holders_and_serves_waiters(cx: Context) -> Result<()> {
    rides_out(cx, |sentinel| {
        let old = sentinel.primary()?;
        old.pause()?;
        sentinel.wait_for_successor(old)
    })
    .await
}

async fn a_client_whose_sentinel_falls_silent_leaves_the_deposed_primary(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx)?;
    // The one Sentinel in this client's URL never tells it of the failover.
    let behind = &sentinel(&cx).sentinels()[2];
    let proxy = dlock_testkit::Proxy::start(behind.port())?;
    let url = format!(
        "redis-sentinel://127.0.0.1:{}?sentinelServiceName={}",
        proxy.port(),
        Sentinel::SERVICE
    );
    let stale = cx.builder_for(url).response_timeout(Duration::from_secs(3)).connect().await?;
    let _in_use = stale.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    proxy.blackhole();

    sentinel(&cx).failover()?;
    let _guard = soon("the pause ends", cx.connect().await?.mutex("stock").lock()).await??;
    assert!(is_taken(&stale, "stock").await?);
    Ok(())
}

async fn locks_go_on_once_a_dead_replica_is_marked_down(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("kept").lock().await?;
    sentinel(&cx).replicas()?[0].kill()?;
    renews(&guard).await?;
    assert!(!is_taken(&locks, "new").await?);
    Ok(())
}

async fn a_wrong_service_or_scheme_is_named(cx: Context) -> Result<()> {
    let port = sentinel(&cx).sentinels()[0].port();
    let unknown =
        cx.builder_for(format!("redis-sentinel://127.0.0.1:{port}?sentinelServiceName=typo"));
    assert_matches!(unknown.connect().await, Err(Error::BadInput(cause)) if cause.contains("typo"));
    let plain = cx.builder_for(format!("redis://127.0.0.1:{port}"));
    assert_matches!(plain.connect().await, Err(Error::BadInput(cause)) if cause.contains("redis-sentinel://"));
    Ok(())
}

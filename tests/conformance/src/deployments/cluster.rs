//! Resharding and failover in Cluster.

use dlock::Write;
use dlock_testkit::Cluster;
use futures::future::try_join_all;

use super::{FAILURE_TIMEOUT, SERVED_AFTER_PROMOTION, is_taken, renews};
use crate::harness::prelude::*;
use crate::terms::{wait_until_confirmed, wait_until_in_step};

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Cluster] => [
        holders_renew_and_release_at_every_step_of_a_migration,
        holders_and_waiters_outlive_a_graceful_failover,
        a_plain_url_to_any_node_works,
        a_multi_lock_spans_all_nodes,
        a_prefix_may_have_a_hash_tag,
        wake_ups_are_sharded_where_the_server_can,
        a_fenced_write_outside_the_slot_says_how_to_fix_it,
    ], &[Topology::Cluster], slow => [holders_and_waiters_outlive_a_crash]]
}

fn cluster(cx: &Context) -> &Cluster {
    cx.deployment().as_cluster().expect("the topology is Cluster")
}

async fn holders_renew_and_release_at_every_step_of_a_migration(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().replicas(0).failure_timeout(PATIENCE))?;
    let (cluster, (holder, waiter)) = (cluster(&cx), cx.pair().await?);
    let names = ["{slot}moved", "{slot}stays", "{slot}released", "{slot}released too"];
    let mut guards = try_join_all(names.map(|name| holder.mutex(name).lock())).await?;
    let waiting = cx.spawn(waiter.mutex(names[2]).lock());
    wait_for_waiters(&holder, names[2], 1).await?;

    let slot = cluster.slot_of("slot");
    let source = cluster.primary_of(slot)?;
    let target =
        cluster.primaries()?.into_iter().find(|node| *node != source).context("one node")?;
    let migration = cluster.begin_migration(slot, target)?;
    try_join_all(guards.iter().map(|guard| guard.renew())).await?;
    migration.move_key(cx.lock_key(names[0]))?;
    migration.move_key(cx.lock_key(names[3]))?;
    try_join_all(guards.iter().map(|guard| guard.renew())).await?;
    let token = guards[2].token();
    try_join_all(guards.drain(2..).map(|guard| guard.release())).await?;
    assert!(!holder.status(names[3]).await?.is_locked());
    migration.finish()?;

    assert!(soon("the waiter is served", waiting).await??.token() > token);
    try_join_all(guards.iter().map(|guard| guard.renew())).await?;
    assert!(is_taken(&waiter, names[0]).await? && is_taken(&waiter, names[1]).await?);
    Ok(())
}

async fn rides_out(
    cx: Context,
    fail_over: fn(&Cluster, u16) -> dlock_testkit::Result<&Server>,
) -> Result<()> {
    let cx =
        cx.with_own_servers(&Options::default().replicas(1).failure_timeout(FAILURE_TIMEOUT))?;
    let (cluster, (holder, waiter)) = (cluster(&cx), cx.pair().await?);
    let kept = holder.mutex("{slot}kept").lock().await?;
    let passed = holder.mutex("{slot}passed").lock().await?;
    let (waiting, token) = (cx.spawn(waiter.mutex("{slot}passed").lock()), passed.token());
    wait_for_waiters(&holder, "{slot}passed", 1).await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &kept).await?;

    fail_over(cluster, cluster.slot_of("slot"))?;
    let promoted_at = Instant::now();
    drop(passed);
    assert!(soon("the waiter is served", waiting).await??.token() > token);
    assert_within(SERVED_AFTER_PROMOTION, promoted_at);
    renews(&kept).await?;
    assert!(is_taken(&waiter, "{slot}kept").await?);
    Ok(())
}

async fn holders_and_waiters_outlive_a_graceful_failover(cx: Context) -> Result<()> {
    rides_out(cx, Cluster::failover).await
}

async fn holders_and_waiters_outlive_a_crash(cx: Context) -> Result<()> {
    rides_out(cx, Cluster::crash_failover).await
}

async fn a_plain_url_to_any_node_works(cx: Context) -> Result<()> {
    let names = || (0..20).map(|number| format!("name {number}"));
    let _guard = cx.connect().await?.multi(names()).lock().await?;
    for node in cluster(&cx).servers() {
        let locks = cx.builder_for(node.url()).connect().await?;
        let attempts = try_join_all(names().map(|name| locks.mutex(name).try_lock())).await?;
        assert!(attempts.iter().all(Option::is_none));
    }
    Ok(())
}

async fn a_multi_lock_spans_all_nodes(cx: Context) -> Result<()> {
    let guard = cx.connect().await?.multi((0..60).map(|number| number.to_string())).lock().await?;
    for node in cluster(&cx).primaries()? {
        assert!(!node.keys(&cx.lock_key("*"))?.is_empty());
    }
    guard.release().await?;
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_prefix_may_have_a_hash_tag(cx: Context) -> Result<()> {
    let connect = || cx.builder().prefix(format!("{{{}}}", cx.prefix)).connect();
    let (holder, other) = (connect().await?, connect().await?);
    let _guard = holder.mutex("stock").lock().await?;
    assert!(other.mutex("stock").try_lock().await?.is_none());
    assert!(other.servers().await.iter().all(|node| node.grants.is_ok()));
    Ok(())
}

async fn wake_ups_are_sharded_where_the_server_can(cx: Context) -> Result<()> {
    let (holder, waiter) = cx.pair().await?;
    let _guard = holder.mutex("stock").lock().await?;
    let _waiting = cx.spawn(waiter.mutex("stock").lock());
    let node = cluster(&cx).primary_of(cluster(&cx).slot_of(cx.lock_key("stock")))?;
    let listing = if node.version().major >= 7 { "SHARDCHANNELS" } else { "CHANNELS" };
    let channels = || node.query::<Vec<String>>(&["PUBSUB", listing, &cx.unique("*")]);
    eventually("the waiter listens on the lock's node", async || Ok(channels()?.len() == 1)).await
}

async fn a_fenced_write_outside_the_slot_says_how_to_fix_it(cx: Context) -> Result<()> {
    let guard = cx.connect().await?.mutex("{item}").lock().await?;
    let elsewhere = guard.fenced(Write::command("INCR").key(cx.unique("{other}"))).await;
    assert_matches!(elsewhere, Err(Error::BadInput(cause)) if cause.contains("hash tag"));
    assert_eq!(
        guard.fenced(Write::command("INCR").key(cx.unique("{item}"))).await?.as_int(),
        Some(1)
    );
    Ok(())
}

//! Failover behind a plain URL, where only a new connection shows which server is in charge.

use dlock_testkit::{Proxy, Replicated};

use super::{TRUST, wait_until_confirmed, wait_until_in_step};
use crate::deployments::renews;
use crate::eviction::evict_all_at_once;
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Replicated] => [
        a_successor_is_in_step_by_its_own_address,
        a_successor_behind_nat_is_in_step_by_its_receipts,
    ], &[Topology::Replicated], slow => [
        a_primary_is_refused_once_its_replica_is_promoted_and_in_use,
        an_old_primary_that_returns_empty_as_a_replica_is_not_believed,
        a_planned_failover_does_not_wait_for_the_address,
        a_client_that_only_reads_follows_the_address,
        a_successor_that_evicts_the_old_primarys_locks_pauses,
        a_latch_does_not_open_on_a_zero_that_is_not_confirmed,
    ]]
}

fn replicated(cx: &Context) -> &Replicated {
    cx.deployment().as_replicated().expect("the topology has replicas")
}

async fn a_primary_is_refused_once_its_replica_is_promoted_and_in_use(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().replicas(2))?;
    let early = cx.connect().await?;
    let _in_use = early.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;

    // The other replica stays, and goes on confirming.
    let promoted = replicated(&cx).replicas()[0];
    promoted.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    let there = cx.builder_for(promoted.url()).connect().await?;
    let guard = soon("the pause ends", there.mutex("stock").lock()).await??;
    let late = cx.builder().connect_timeout(SLACK).connect().await?;
    for locks in [late, early] {
        let refused = locks.mutex("stock").try_lock().await;
        assert_matches!(refused, Err(Error::Unreachable(cause)) if cause.contains("was promoted"));
    }
    assert!(guard.is_held());
    Ok(())
}

async fn an_old_primary_that_returns_empty_as_a_replica_is_not_believed(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (old, new) = (replicated(&cx).primary(), replicated(&cx).replicas()[0]);
    let (address, no_link) = (Proxy::start(old.port())?, Proxy::start(new.port())?);
    let locks = cx.builder_for(address.url()).connect().await?;
    let guard = locks.mutex("stock").lock().await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &guard).await?;

    address.refuse();
    no_link.refuse();
    replicated(&cx).promote(new)?;
    old.restart()?;
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &no_link.port().to_string()])?;
    address.heal();
    assert_matches!(within(SLACK, guard.renew()).await, None | Some(Err(Error::Unreachable(_))));
    address.redirect_new(new.port());

    renews(&guard).await?;
    guard.release().await?;
    assert_eq!(new.keys(&cx.lock_key("stock"))?, [""; 0]);
    Ok(())
}

async fn a_planned_failover_does_not_wait_for_the_address(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (old, new) = (replicated(&cx).primary(), replicated(&cx).replicas()[0]);
    let in_use = cx.connect().await?.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    in_use.release().await?;
    old.query::<()>(&["FAILOVER"])?;
    eventually("the old primary follows", async || Ok(new.info("connected_slaves")? == "1"))
        .await?;

    // It has never seen the old primary.
    let locks = cx.builder_for(new.url()).connect().await?;
    let pause = locks.servers().await.remove(0).grants;
    assert_matches!(pause, Err(Error::Paused { remaining, .. }) if *remaining < TRUST + SLACK);
    Ok(())
}

/// Promotes the replica, and connects to it at an address that its primary has never listed.
async fn assert_successor_is_in_step(cx: &Context) -> Result<()> {
    let (old, new) = (replicated(cx).primary(), replicated(cx).replicas()[0]);
    old.kill()?;
    new.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    let address = Proxy::start(new.port())?;
    let locks = cx.builder_for(address.url()).connect().await?;
    let term = async || locks.servers().await.remove(0).term;
    eventually("a term begins", async || Ok(term().await.is_some())).await?;
    let record: String = new.query(&["HGET", &cx.unique("term"), "state"])?;
    assert!(record.contains(r#""cause":"failover""#), "{record}");
    Ok(())
}

async fn a_successor_is_in_step_by_its_own_address(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    // Then it keeps no idle times.
    replicated(&cx).replicas()[0].set_config("maxmemory-policy", "volatile-lfu")?;
    let _in_use = cx.connect().await?.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    assert_successor_is_in_step(&cx).await
}

async fn a_successor_behind_nat_is_in_step_by_its_receipts(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (old, new) = (replicated(&cx).primary(), replicated(&cx).replicas()[0]);
    new.set_config("replica-announce-ip", "127.0.0.2")?;
    old.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    wait_until_in_step(&cx).await?;
    let _in_use = cx.connect().await?.mutex("other").lock().await?;
    let has_both = async || Ok(new.keys(&cx.unique("term:receipt*"))?.len() == 2);
    eventually("the replica has both receipts", has_both).await?;
    assert_successor_is_in_step(&cx).await
}

async fn a_client_that_only_reads_follows_the_address(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (old, new) = (replicated(&cx).primary(), replicated(&cx).replicas()[0]);
    let address = Proxy::start(old.port())?;
    let connect = || cx.builder_for(address.url()).connect();
    let (writer, waiter, observer) = (connect().await?, connect().await?, connect().await?);
    let _in_use = writer.mutex("other").lock().await?;
    writer.latch("ready").try_set_count(1).await?;
    let waiting = cx.spawn(waiter.latch("ready").wait());
    assert!(observer.election("chief").leader().await?.is_none());
    wait_until_in_step(&cx).await?;

    address.redirect_new(new.port());
    replicated(&cx).promote(new)?;
    let newcomer = connect().await?;
    let _leadership = soon("the pause ends", newcomer.election("chief").campaign("me")).await??;
    assert_eq!(newcomer.latch("ready").count_down().await?, 0);
    soon("the latch opens", waiting).await??;
    let sees_it = async || Ok(matches!(observer.election("chief").leader().await, Ok(Some(_))));
    eventually("the observer sees the leader", sees_it).await
}

async fn a_latch_does_not_open_on_a_zero_that_is_not_confirmed(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let connect = || cx.builder().replicas(1).connect();
    let (writer, waiter) = (connect().await?, connect().await?);
    writer.latch("ready").try_set_count(1).await?;
    let mut waiting = cx.spawn(waiter.latch("ready").wait());
    cx.wait_until_subscribed().await?;

    let replica = replicated(&cx).replicas()[0];
    replica.pause()?;
    let _counting = cx.spawn(async move { writer.latch("ready").count_down().await });
    assert_matches!(within(LOST_WAKE_UP_COST + SLACK, &mut waiting).await, None);
    replica.resume()?;
    Ok(soon("the latch opens", waiting).await??)
}

async fn a_successor_that_evicts_the_old_primarys_locks_pauses(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (old, new) = (replicated(&cx).primary(), replicated(&cx).replicas()[0]);
    new.set_config("maxmemory", "100mb")?;
    let address = Proxy::start(old.port())?;
    let guard = cx.builder_for(address.url()).connect().await?.mutex("stock").lock().await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &guard).await?;

    address.blackhole();
    old.kill()?;
    replicated(&cx).promote(new)?;
    let locks = cx.builder_for(new.url()).connect().await?;
    drop(soon("the pause ends", locks.mutex("other").lock()).await??);
    evict_all_at_once(new)?;
    let is_paused =
        async || Ok(matches!(locks.mutex("other").try_lock().await, Err(Error::Paused { .. })));
    eventually("the cut-off holder gets time to stop", is_paused).await
}

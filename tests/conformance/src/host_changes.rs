//! Hosted servers whose role, memory or sharding changes while clients use them.

use dlock_testkit::Proxy;
use futures::future::{join_all, try_join_all};

use crate::eviction::evict_all_at_once;
use crate::harness::prelude::*;
use crate::terms::{TRUST, wait_until_confirmed, wait_until_in_step};

const REPLICAS: [&str; 2] = ["connected_slaves", "slave0"];
const REPLICATION: [&str; 4] = ["connected_slaves", "slave0", "master_replid", "master_replid2"];

pub fn tests() -> Vec<Test> {
    tests![
        &[Topology::Replicated], slow => [
            a_failover_there_and_back_gives_one_holder,
            a_failover_there_and_back_gives_one_holder_with_hidden_replicas,
            a_holder_outlasts_a_failover_there_and_back_with_hidden_history,
        ],
        SINGLE, slow => [
            a_key_that_loses_its_ttl_on_a_full_server_is_cleared,
            a_key_that_is_made_on_a_full_server_is_cleared,
            a_policy_that_follows_the_limit_as_advised_pauses_no_idle_client,
            a_client_follows_a_proxy_that_starts_to_shard,
        ],
    ]
}

/// The primary follows a replica that lacks a hold, and is promoted again.
async fn fail_over_and_back(cx: Context, hidden: &[&str], is_holder_cut_off: bool) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let replicated = cx.deployment().as_replicated().context("it has replicas")?;
    let (primary, replica) = (replicated.primary(), replicated.replicas()[0]);
    let [holders, others] = [Proxy::start(primary.port())?, Proxy::start(primary.port())?];
    [&holders, &others].into_iter().for_each(|it| it.hide_info_fields(hidden));
    let locks = cx.builder_for(holders.url()).connect().await?;
    let in_use = locks.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &in_use).await?;

    replica.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    let guard = locks.mutex("stock").lock().await?;
    if !hidden.is_empty() {
        wait_until_confirmed(&cx, &guard).await?;
    }
    if is_holder_cut_off {
        holders.blackhole();
    }
    primary.query::<()>(&["REPLICAOF", "127.0.0.1", &replica.port().to_string()])?;
    eventually("it follows", async || Ok(primary.info("master_link_status")? == "up")).await?;
    sleep(TRUST + A_WHILE).await;
    primary.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    if !is_holder_cut_off {
        sleep(SLACK * 2).await;
        assert!(guard.is_held(), "the holder has lost its lock");
    }
    let next = cx.builder_for(others.url()).connect().await?.mutex("stock").try_lock().await;
    assert!(!(matches!(next, Ok(Some(_))) && guard.is_held()), "two holders");
    Ok(())
}

async fn a_failover_there_and_back_gives_one_holder(cx: Context) -> Result<()> {
    fail_over_and_back(cx, &[], true).await
}

async fn a_failover_there_and_back_gives_one_holder_with_hidden_replicas(
    cx: Context,
) -> Result<()> {
    fail_over_and_back(cx, &REPLICAS, true).await
}

async fn a_holder_outlasts_a_failover_there_and_back_with_hidden_history(
    cx: Context,
) -> Result<()> {
    fail_over_and_back(cx, &REPLICATION, false).await
}

async fn a_key_that_loses_its_ttl_on_a_full_server_is_cleared(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (_survivor, worker) = (cx.connect().await?, cx.with_lease(SHORT_LEASE).worker()?);
    worker.acquire(Primitive::Mutex, "left")?;
    cx.server().set_config("maxmemory", "1")?;
    let is_bare = async || Ok(cx.server().query::<i64>(&["PTTL", &cx.lock_key("left")])? == -1);
    eventually("it loses its TTL", is_bare).await?;
    worker.kill()?;
    sleep(A_WHILE).await;
    cx.server().set_config("maxmemory", "100mb")?;
    cx.wait_until_no_keys().await
}

/// A script that has released one lock may write another, however full the server is.
async fn a_key_that_is_made_on_a_full_server_is_cleared(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?.with_lease(SHORT_LEASE);
    cx.server().set_config("maxmemory", "100mb")?;
    let (_survivor, locks) = (cx.direct().connect().await?, cx.connect().await?);
    let take = async |name: String| locks.mutex(name).try_lock().await;
    let old = try_join_all((0..50).map(|it| take(format!("old{it}")))).await?;
    cx.server().set_config("maxmemory", "1")?;
    cx.proxy().set_latency(A_WHILE / 6);
    let swap = async |(number, guard): (usize, dlock::Guard)| {
        sleep(Duration::from_millis(number as u64)).await;
        futures::join!(guard.release(), take(format!("new{number}"))).1
    };
    let new = join_all(old.into_iter().flatten().enumerate().map(swap)).await;
    cx.proxy().refuse();
    sleep(A_WHILE).await;
    cx.server().set_config("maxmemory", "100mb")?;
    assert!(new.iter().any(|it| matches!(it, Ok(Some(_)))), "none was granted");
    cx.wait_until_no_keys().await
}

async fn a_policy_that_follows_the_limit_as_advised_pauses_no_idle_client(
    cx: Context,
) -> Result<()> {
    const ADVISED: Duration = Duration::from_secs(45);
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    locks.mutex("stock").lock().await?.release().await?;
    let stamp = || cx.server().query::<u64>(&["HGET", &cx.unique("term"), "stamp"]);
    let is_idle = async || {
        let before = stamp()?;
        sleep(SLACK).await;
        Ok(stamp()? == before)
    };
    eventually("the client is idle", is_idle).await?;
    cx.server().set_config("maxmemory", "100mb")?;
    sleep(ADVISED + A_WHILE).await;
    evict_all_at_once(cx.server())?;
    assert_matches!(locks.mutex("stock").try_lock().await, Ok(Some(_)));
    Ok(())
}

async fn a_client_follows_a_proxy_that_starts_to_shard(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let kept = locks.mutex("kept").lock().await?;
    cx.proxy().refuse_cross_slot();
    cx.proxy().cut();
    let is_served = async || {
        let attempt = locks.mutex("stock").try_lock().await;
        Ok(matches!(attempt, Ok(Some(_)) | Err(Error::Paused { .. })))
    };
    let served = eventually("it is served, or told of a pause", is_served).await;
    served.context(format!("{:?}", locks.mutex("stock").try_lock().await))?;
    eventually("its hold is renewed", async || Ok(kept.renew().await.is_ok())).await?;
    Ok(kept.release().await?)
}

//! Proxies that shard and look like one server.

use dlock::{PauseCause, Write};
use dlock_testkit::Proxy;
use futures::future::try_join_all;

use crate::harness::prelude::*;
use crate::terms::wait_until_confirmed;

pub fn tests() -> Vec<Test> {
    tests![
        SINGLE => [
            every_primitive_works_with_no_special_prefix,
            a_fenced_write_needs_the_slot_of_its_lock,
            a_shard_that_is_emptied_pauses_new_locks,
            a_shard_that_goes_back_to_a_snapshot_pauses_new_locks,
            shards_that_forget_their_scripts_pause_nothing,
        ],
        SINGLE, slow => [a_holder_outlasts_the_start_of_sharding],
        &[Topology::Replicated], slow => [
            no_command_has_over_3999_arguments,
            a_shard_that_is_promoted_with_no_record_pauses_new_locks,
            a_holder_leaves_a_shards_old_primary_that_its_connections_still_reach,
        ],
    ]
}

fn sharded(cx: &Context) -> Result<Context> {
    let cx = cx.with_proxy()?;
    cx.proxy().refuse_cross_slot();
    Ok(cx)
}

async fn every_primitive_works_with_no_special_prefix(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    // The second one's first request is made before it knows of the proxy.
    let (first, second) = (cx.connect().await?, cx.builder().connect_lazy()?);
    try_join_all(Primitive::ALL.map(async |primitive| {
        let hold = primitive.on(&second, &primitive.name()).acquire().await?;
        let mut waiting = cx.spawn(primitive.on(&first, &primitive.name()).exclusive());
        assert!(stays_pending(&mut waiting).await);
        let token = hold.token();
        hold.release().await?;
        let next = soon("the waiter is served", waiting).await??;
        assert!(next.token() > token);
        anyhow::Ok(next.release().await?)
    }))
    .await?;
    assert!(first.latch("ready").try_set_count(1).await?);
    assert_eq!(second.latch("ready").count_down().await?, 0);
    Ok(())
}

async fn a_fenced_write_needs_the_slot_of_its_lock(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    let guard = cx.connect().await?.mutex("{order}").lock().await?;
    assert_eq!(guard.fenced(Write::command("INCR").key("{order}:count")).await?.as_int(), Some(1));
    let elsewhere = guard.fenced(Write::command("INCR").key("count")).await;
    assert_matches!(elsewhere, Err(Error::BadInput(cause)) if cause.contains("hash tag"));
    Ok(())
}

/// Neither a client that has used the lock's slot nor a new one gets it, and its holder keeps it.
async fn assert_is_claimed_back(guard: &dlock::Guard, contenders: [&Client; 2]) -> Result<()> {
    for locks in contenders {
        let attempt = locks.mutex("stock").try_lock().await;
        assert_matches!(attempt, Err(Error::Paused { cause: PauseCause::DataLoss, .. }));
    }
    let is_back = async || {
        let holders = contenders[0].mutex("stock").status().await?.holders;
        Ok(holders.iter().map(|it| it.token).eq([Some(guard.token())]))
    };
    eventually("the server has the hold again", is_back).await?;
    assert!(guard.is_held());
    Ok(())
}

async fn a_shard_that_is_emptied_pauses_new_locks(cx: Context) -> Result<()> {
    for is_newcomer_first in [true, false] {
        let cx = sharded(&cx)?;
        let ((holder, regular), newcomer) = (cx.pair().await?, cx.connect().await?);
        let of_other_shard = cx.server().keys("*")?;
        let guard = holder.mutex("stock").lock().await?;
        wait_until_confirmed(&cx, &guard).await?;
        assert!(regular.mutex("stock").try_lock().await?.is_none());

        let mut emptying = dlock_testkit::redis::cmd("DEL");
        emptying.arg(Vec::from_iter(
            cx.server().keys("*")?.into_iter().filter(|it| !of_other_shard.contains(it)),
        ));
        emptying.exec(&mut cx.server().connection()?)?;
        let order = if is_newcomer_first { [&newcomer, &regular] } else { [&regular, &newcomer] };
        assert_is_claimed_back(&guard, order).await?;
    }
    Ok(())
}

async fn a_shard_that_goes_back_to_a_snapshot_pauses_new_locks(cx: Context) -> Result<()> {
    for (was_slot_in_use, tag) in [(true, ""), (false, ""), (false, "{shop}")] {
        let mut cx = sharded(&cx)?;
        cx.prefix += tag;
        // The proxy's own `INFO` says nothing of a shard's restart.
        cx.proxy().hide_info_fields(&["run_id"]);
        let connect = || cx.builder().replicas(0).connect();
        let (holder, regular) = (connect().await?, connect().await?);
        if was_slot_in_use {
            regular.mutex("stock").lock().await?.release().await?;
        }
        cx.server().query::<()>(&["SAVE"])?;
        let guard = holder.mutex("stock").lock().await?;
        wait_until_confirmed(&cx, &guard).await?;

        cx.server().restart()?;
        assert_is_claimed_back(&guard, [&connect().await?, &regular]).await?;
    }
    Ok(())
}

/// Only a script can see the promotion, and the replica has left before the first term.
async fn a_shard_that_is_promoted_with_no_record_pauses_new_locks(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let replicated = cx.deployment().as_replicated().context("it has replicas")?;
    let (primary, replica) = (replicated.primary(), replicated.replicas()[0]);
    let [old, new] = [Proxy::start(primary.port())?, Proxy::start(replica.port())?];
    for proxy in [&old, &new] {
        proxy.refuse_cross_slot();
        proxy.hide_info_fields(&["master_replid", "master_replid2"]);
    }
    replicated.link(replica)?.blackhole();
    let _guard = cx.builder_for(old.url()).connect().await?.mutex("stock").lock().await?;
    primary.kill()?;
    replicated.promote(replica)?;
    let attempt = cx.builder_for(new.url()).connect().await?.mutex("stock").try_lock().await;
    assert_matches!(attempt, Err(Error::Paused { cause: PauseCause::DataLoss, .. }));
    Ok(())
}

async fn a_holder_leaves_a_shards_old_primary_that_its_connections_still_reach(
    cx: Context,
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let replicated = cx.deployment().as_replicated().context("it has replicas")?;
    let (primary, replica) = (replicated.primary(), replicated.replicas()[0]);
    let proxy = Proxy::start(primary.port())?;
    proxy.refuse_cross_slot();
    // The proxy's `INFO` is the same before and after.
    proxy.hide_info_fields(&["run_id", "master_replid", "master_replid2"]);
    let locks = cx.builder_for(proxy.url()).replicas(0).connect().await?;
    replicated.link(replica)?.blackhole();
    let guard = locks.mutex("stock").lock().await?;
    wait_until_confirmed(&cx, &guard).await?;

    replica.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    proxy.redirect_new(replica.port());
    let is_safe = async || Ok(!guard.is_held() || !replica.keys(&cx.lock_key("stock"))?.is_empty());
    eventually("the holder has claimed its lock there, or has lost it", is_safe).await
}

/// Its lease is too short to outlast an old primary, and a lone server has none.
async fn a_holder_outlasts_the_start_of_sharding(cx: Context) -> Result<()> {
    let cx =
        cx.with_lease(Duration::from_secs(15)).with_own_servers(&Options::default().proxied())?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("stock").lock().await?;
    cx.proxy().refuse_cross_slot();
    let is_paused = async || {
        Ok(matches!(cx.connect().await?.mutex("new").try_lock().await, Err(Error::Paused { .. })))
    };
    eventually("a new term has begun", is_paused).await?;
    sleep(Duration::from_secs(16)).await;
    assert!(guard.is_held());
    Ok(())
}

async fn shards_that_forget_their_scripts_pause_nothing(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    let stock = cx.connect().await?.mutex("stock");
    stock.lock().await?.release().await?;
    cx.server().query::<()>(&["SCRIPT", "FLUSH"])?;
    let guard = stock.try_lock().await?.context("it is busy")?;
    cx.server().query::<()>(&["SCRIPT", "FLUSH"])?;
    Ok(guard.release().await?)
}

async fn no_command_has_over_3999_arguments(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let proxy = Proxy::start(cx.deployment().servers()[0].port())?;
    proxy.refuse_cross_slot();
    proxy.limit_arguments(3999);
    // Calls are largest behind a `WAIT`, and with requests that cannot share their arguments.
    let locks = cx.builder_for(proxy.url()).replicas(1).connect().await?;
    proxy.set_latency(A_WHILE);
    let take =
        |number: u32| locks.mutex(format!("{{slot}}{number}")).lock().label(number.to_string());
    let guards = try_join_all((0..3000).map(take)).await?;
    try_join_all(guards.into_iter().map(dlock::Guard::release)).await?;
    cx.wait_until_no_keys().await
}

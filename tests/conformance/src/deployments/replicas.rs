//! A primary with replicas, behind a plain URL.

use dlock_testkit::Replicated;

use super::renews;
use crate::harness::prelude::*;
use crate::terms::{TRUST, wait_until_confirmed, wait_until_in_step};

pub fn tests() -> Vec<Test> {
    tests![
        &[Topology::Replicated] => [
            a_lock_is_not_granted_with_fewer_replicas_than_asked_for,
            a_confirmed_hold_survives_a_promotion,
            a_push_from_a_deposed_primary_grants_nothing,
            a_slow_replica_that_is_asked_for_stops_grants_and_not_releases,
            a_pushed_grant_waits_for_the_replicas_that_are_asked_for,
            a_holder_whose_renewals_lack_the_replicas_asked_for_loses_the_lock,
        ],
        &[Topology::Replicated], slow => [
            a_hold_that_a_promoted_replica_lacks_ends_before_that_one_grants,
            a_connection_to_a_primary_whose_address_has_moved_is_given_up,
            a_holder_follows_the_address_away_from_a_primary_that_lives_on,
        ],
        SINGLE => [a_server_with_no_replica_never_waits, a_replica_that_joins_later_is_noticed],
    ]
}

fn own(cx: &Context) -> Result<Context> {
    cx.with_own_servers(&Options::default().replicas(1))
}

fn servers(cx: &Context) -> (&Replicated, &Server) {
    let replicated = cx.deployment().as_replicated().expect("the topology has replicas");
    (replicated, replicated.replicas()[0])
}

/// Gives up after one failure, and waits a second for its replica.
async fn impatient(cx: &Context) -> Result<Client> {
    let builder = cx.builder().replicas(1).response_timeout(Duration::from_secs(4));
    Ok(builder
        .connect_timeout(Duration::from_secs(3))
        .outage_tolerance(Duration::ZERO)
        .connect()
        .await?)
}

async fn cut_replication(cx: &Context) -> Result<()> {
    let (replicated, replica) = servers(cx);
    replicated.link(replica)?.refuse();
    let is_alone = async || Ok(replicated.primary().info("connected_slaves")? == "0");
    eventually("the primary has lost its replica", is_alone).await
}

async fn a_lock_is_not_granted_with_fewer_replicas_than_asked_for(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let early = impatient(&cx).await?;
    cut_replication(&cx).await?;
    for locks in [early, impatient(&cx).await?] {
        let refused = locks.mutex("stock").lock().await;
        assert_matches!(refused, Err(Error::Unconfirmed(cause)) if cause.contains(".replicas(n)"));
    }
    cx.wait_until_no_keys().await
}

async fn a_hold_that_a_promoted_replica_lacks_ends_before_that_one_grants(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx)?;
    let (replicated, replica) = servers(&cx);
    let address = dlock_testkit::Proxy::start(replicated.primary().port())?;
    // Asking for no replica does not turn terms off.
    let connect = || cx.builder_for(address.url()).replicas(0).connect();
    let locks = connect().await?;
    let _in_use = locks.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    cut_replication(&cx).await?;
    let first = locks.mutex("stock").lock().await?;

    replicated.promote(replica)?;
    address.redirect_new(replica.port());
    let second = soon("the pause ends", connect().await?.mutex("stock").lock()).await??;
    assert!(!first.is_held() && second.token() > first.token());
    Ok(())
}

async fn a_confirmed_hold_survives_a_promotion(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let (replicated, replica) = servers(&cx);
    let guard = cx.connect().await?.mutex("stock").lock().await?;
    wait_until_confirmed(&cx, &guard).await?;
    replicated.primary().kill()?;
    replicated.promote(replica)?;
    let there = cx.builder_for(replica.url()).connect().await?;
    assert_eq!(there.status("stock").await?.holders[0].token, Some(guard.token()));
    Ok(())
}

async fn a_connection_to_a_primary_whose_address_has_moved_is_given_up(cx: Context) -> Result<()> {
    let cx = own(&cx.with_lease(SHORT_LEASE))?;
    let (replicated, replica) = servers(&cx);
    let address = dlock_testkit::Proxy::start(replicated.primary().port())?;
    let locks = cx.builder_for(address.url()).connect().await?;
    let kept = locks.mutex("kept").lock().await?;
    wait_until_in_step(&cx).await?;
    address.redirect_new(replica.port());
    replicated.promote(replica)?;

    let has_moved = async || {
        let guard = locks.mutex("stock").lock().await;
        Ok(guard.is_ok() && !replica.keys(&cx.lock_key("stock"))?.is_empty())
    };
    eventually("locks are taken on the new primary", has_moved).await?;
    drop(kept);
    Ok(())
}

async fn a_slow_replica_that_is_asked_for_stops_grants_and_not_releases(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    // Replicas get a quarter of this, so a release that waited for them would fail the test.
    let patient = cx.builder().replicas(1).response_timeout(PATIENCE * 8).connect().await?;
    let (awaited, dropped) = (patient.mutex("a").lock().await?, patient.mutex("b").lock().await?);
    let other = impatient(&cx).await?;
    servers(&cx).1.pause()?;

    let mut stuck = patient.mutex("c").lock();
    assert!(stays_pending(&mut stuck).await);
    soon("the release is done", awaited.release()).await??;
    drop(dropped);
    eventually("the dropped guard is released", async || Ok(!other.status("b").await?.is_locked()))
        .await?;
    assert_matches!(other.mutex("d").try_lock().await, Err(Error::Unconfirmed(_)));

    servers(&cx).1.resume()?;
    assert!(soon("the grant is confirmed", stuck).await??.is_held());
    // Its attempts were all answered, so none can still arrive.
    let asked = Instant::now();
    patient.shutdown().await;
    assert_within(Duration::ZERO, asked);
    Ok(())
}

async fn a_pushed_grant_waits_for_the_replicas_that_are_asked_for(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let (holder, waiter) = (cx.connect().await?, cx.builder().replicas(1).connect().await?);
    let guard = holder.mutex("stock").lock().await?;
    let mut waiting = cx.spawn(waiter.mutex("stock").lock());
    wait_for_waiters(&holder, "stock", 1).await?;
    assert!(stays_pending(&mut waiting).await);

    servers(&cx).1.pause()?;
    guard.release().await?;
    assert!(stays_pending(&mut waiting).await);
    servers(&cx).1.resume()?;
    assert!(soon("the waiter is served", waiting).await??.is_held());
    Ok(())
}

async fn a_holder_whose_renewals_lack_the_replicas_asked_for_loses_the_lock(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx.with_lease(SHORT_LEASE))?;
    let guard = cx.builder().replicas(1).connect().await?.mutex("stock").lock().await?;
    renews(&guard).await?;
    cut_replication(&cx).await?;
    let cut_at = Instant::now();
    soon("the holder is told", guard.lost()).await?;
    assert_within(SHORT_LEASE, cut_at);
    Ok(())
}

async fn a_server_with_no_replica_never_waits(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let stock = cx.connect().await?.mutex("stock");
    let waits_for_replicas = |request: &dlock_testkit::Request| {
        request.name().eq_ignore_ascii_case("WAIT") && !request.arguments().any(|it| it == b"0")
    };
    let rule = cx.proxy().on_next(waits_for_replicas, Fault::Observe);
    for _ in 0..20 {
        stock.lock().await?.release().await?;
    }
    assert!(!rule.fired());
    Ok(())
}

async fn a_replica_that_joins_later_is_noticed(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let stock = cx.connect().await?.mutex("stock");
    let guard = stock.lock().await?;
    assert!(guard.valid_for() > TRUST);
    guard.release().await?;

    cx.server().set_config("repl-diskless-sync-delay", 0)?;
    let replica = Server::start()?;
    replica.query::<()>(&["REPLICAOF", "127.0.0.1", &cx.server().port().to_string()])?;
    eventually("the replica is in sync", async || Ok(replica.info("master_link_status")? == "up"))
        .await?;
    replica.pause()?;
    let is_noticed = async || Ok(stock.lock().await?.valid_for() <= TRUST);
    eventually("a grant is trusted only briefly", is_noticed).await
}

async fn a_holder_follows_the_address_away_from_a_primary_that_lives_on(cx: Context) -> Result<()> {
    for is_demoted in [false, true] {
        let cx = own(&cx)?;
        let (replicated, replica) = servers(&cx);
        let old = replicated.primary();
        let address = dlock_testkit::Proxy::start(old.port())?;
        let guard = cx.builder_for(address.url()).connect().await?.mutex("stock").lock().await?;
        wait_until_in_step(&cx).await?;
        wait_until_confirmed(&cx, &guard).await?;
        address.redirect_new(replica.port());
        replicated.promote(replica)?;
        if is_demoted {
            old.query::<()>(&["REPLICAOF", "127.0.0.1", &replica.port().to_string()])?;
        }
        let has_begun = async || {
            let state: String = replica.query(&["HGET", &cx.unique("term"), "state"])?;
            Ok(state.contains(&replica.info("run_id")?))
        };
        eventually("the holder has begun a term on the new primary", has_begun).await?;
        renews(&guard).await?;
        guard.release().await?;
        assert_eq!(replica.keys(&cx.lock_key("stock"))?, [""; 0]);
    }
    Ok(())
}

async fn a_push_from_a_deposed_primary_grants_nothing(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let (replicated, replica) = servers(&cx);
    let address = dlock_testkit::Proxy::start(replicated.primary().port())?;
    let (holder, waiter) = (cx.connect().await?, cx.builder_for(address.url()).connect().await?);
    let guard = holder.mutex("stock").lock().await?;
    let mut waiting = cx.spawn(waiter.mutex("stock").lock());
    cx.wait_until_subscribed().await?;
    assert!(stays_pending(&mut waiting).await);

    address.redirect_new(replica.port());
    replicated.promote(replica)?;
    let has_moved =
        async || Ok(matches!(waiter.servers().await[0].grants, Err(Error::Paused { .. })));
    eventually("the waiter has found the new primary", has_moved).await?;
    // The old one still has the waiter in its queue, and hands the lock to it.
    drop(guard);
    assert!(stays_pending(&mut waiting).await);
    Ok(())
}

//! A server that is flushed, restarts or is replaced, while locks are held.

use dlock::PauseCause;
use dlock_testkit::Proxy;
use dlock_testkit::Topology::{Cluster, Quorum, Sentinel, Single};

use super::wait_until_confirmed;
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        &[Sentinel, Cluster], slow => [a_holder_claims_back_from_a_primary_that_restarted_with_no_reset],
        ALL, slow => [every_primitive_is_claimed_back_after_a_flush],
        &[Single, Quorum], slow => [every_primitive_is_claimed_back_after_a_restart],
        SINGLE, slow => [a_claim_displaces_the_holder_in_an_old_snapshot],
        SINGLE => [
            a_server_that_syncs_every_write_needs_no_pause_if_vouched_for,
            resumed_readers_are_claimed_back_side_by_side,
            a_commit_claims_its_hold_back,
            a_claim_that_outlasts_its_turn_holds_up_no_later_renewal,
        ],
    ]
}

async fn is_claimed_back(subject: &Subject, token: u64) -> Result<()> {
    let has_it = async || {
        let holders = subject.status().await.map(|status| status.holders).unwrap_or_default();
        Ok(holders.iter().map(|holder| holder.token).eq([Some(token)]))
    };
    eventually("the server has the hold again", has_it).await
}

async fn every_primitive_outlives(
    cx: Context,
    lose_data: fn(&Server) -> dlock_testkit::Result<()>,
) -> Result<()> {
    // With replicas, a hold must outlast whatever a deposed primary could still grant.
    let is_lone = matches!(cx.topology, Single | Quorum);
    let cx = if is_lone { cx.with_horizon(SHORT_HORIZON) } else { cx };
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE))?;
    let (holder, other) = cx.pair().await?;
    let mut holds = Vec::new();
    for primitive in Primitive::ALL {
        if cx.topology != Quorum || primitive.is_offered_by_quorum() {
            holds.push((primitive, primitive.on(&holder, &primitive.name()).acquire().await?));
        }
    }
    for (_, hold) in &holds {
        wait_until_confirmed(&cx, hold).await?;
    }

    let lost_at = Instant::now();
    cx.deployment().primaries()?.into_iter().try_for_each(lose_data)?;
    drop(other.mutex("new").lock().timeout(cx.horizon + PATIENCE).await?);
    assert!(lost_at.elapsed() >= cx.horizon, "a grant came before earlier holds had run out");
    for (primitive, hold) in holds {
        let (subject, token) = (primitive.on(&other, &primitive.name()), hold.token());
        assert!(hold.is_held(), "the {primitive:?} was lost");
        // Another node of a Cluster may open a little later.
        let contender = async || Ok(subject.is_taken().await.is_ok_and(|is_taken| is_taken));
        eventually(&format!("the {primitive:?} is busy"), contender).await?;
        hold.release().await?;
        assert!(soon("it is free", subject.acquire()).await??.token() > token);
    }
    Ok(())
}

async fn every_primitive_is_claimed_back_after_a_flush(cx: Context) -> Result<()> {
    every_primitive_outlives(cx, |server| server.query(&["FLUSHALL"])).await
}

async fn every_primitive_is_claimed_back_after_a_restart(cx: Context) -> Result<()> {
    every_primitive_outlives(cx, Server::restart).await
}

async fn a_claim_displaces_the_holder_in_an_old_snapshot(cx: Context) -> Result<()> {
    let cx = cx.with_horizon(SHORT_HORIZON).with_own_servers(&Options::default())?;
    let (earlier, holder) = cx.pair().await?;
    let stock = Primitive::Mutex.on(&earlier, "stock");
    let stale = stock.acquire().await?;
    cx.server().query::<()>(&["SAVE"])?;
    stale.release().await?;
    let guard = holder.mutex("stock").lock().await?;

    cx.server().restart()?;
    is_claimed_back(&stock, guard.token()).await?;
    drop(soon("the pause ends", earlier.mutex("new").lock()).await??);
    assert!(guard.is_held() && stock.is_taken().await?);
    guard.release().await?;
    assert!(!stock.is_taken().await?);
    Ok(())
}

async fn a_holder_claims_back_from_a_primary_that_restarted_with_no_reset(
    cx: Context,
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE).proxied())?;
    let primary = match cx.deployment().as_cluster() {
        Some(cluster) => cluster.primary_of(cluster.slot_of(cx.lock_key("stock")))?,
        None => cx.deployment().primaries()?[0],
    };
    // Only the holder's connections take this detour, which will swallow their end.
    let (address, detour) =
        (cx.deployment().proxy_of(primary).context("no proxy")?, Proxy::start(primary.port())?);
    address.redirect_new(detour.port());
    let guard = cx.connect().await?.mutex("stock").lock().await?;
    wait_until_confirmed(&cx, &guard).await?;

    detour.blackhole();
    address.redirect_new(primary.port());
    primary.restart()?;
    let other = cx.connect().await?;
    let contender = cx.spawn(other.mutex("stock").lock());
    is_claimed_back(&Primitive::Mutex.on(&other, "stock"), guard.token()).await?;
    drop(other.mutex("stock, too").lock().timeout(cx.horizon + PATIENCE).await?);
    let is_open = async || Ok(other.servers().await.iter().all(|server| server.grants.is_ok()));
    eventually("the pause is over", is_open).await?;

    let (token, mut contender) = (guard.token(), contender);
    assert!(stays_pending(&mut contender).await);
    guard.release().await?;
    assert!(soon("the contender is served", contender).await??.token() > token);
    Ok(())
}

async fn a_server_that_syncs_every_write_needs_no_pause_if_vouched_for(cx: Context) -> Result<()> {
    for is_vouched_for in [true, false] {
        let cx = cx.with_own_servers(&Options::default().server(Server::builder().persistent()))?;
        let builder =
            if is_vouched_for { cx.builder().assume_fsync_always() } else { cx.builder() };
        let locks = builder.connect().await?;
        let guard = locks.mutex("kept").lock().await?;
        cx.server().restart()?;

        let attempt = locks.mutex("new").try_lock().await;
        if is_vouched_for {
            assert_matches!(attempt, Ok(Some(new)) if new.token() > guard.token());
            assert!(locks.mutex("kept").try_lock().await?.is_none());
        } else {
            assert_matches!(attempt, Err(Error::Paused { cause: PauseCause::DataLoss, .. }));
        }
        guard.renew().await?;
    }
    Ok(())
}

async fn resumed_readers_are_claimed_back_side_by_side(cx: Context) -> Result<()> {
    let (cx, mut guards) = (cx.with_own_servers(&Options::default())?, Vec::new());
    let locks = cx.connect().await?;
    for _ in 0..2 {
        for request in [locks.rwlock("report").read(), locks.mutex("build").lock_shared()] {
            guards.push(locks.resume(request.await?.detach().await?).await?);
        }
    }
    cx.server().query::<()>(&["FLUSHALL"])?;
    for name in ["report", "build"] {
        let has_both = async || Ok(locks.status(name).await?.holders.len() == 2);
        eventually("the server has both again", has_both).await?;
    }
    for guard in guards {
        guard.renew().await?;
    }
    Ok(())
}

async fn a_commit_claims_its_hold_back(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("stock").lock().await?;
    cx.server().query::<()>(&["FLUSHALL"])?;
    guard.commit(dlock::Write::command("INCR").key("sold")).await?;
    assert_eq!(cx.server().query::<i64>(&["GET", "sold"])?, 1);
    assert!(!locks.status("stock").await?.is_locked());
    Ok(())
}

async fn a_claim_that_outlasts_its_turn_holds_up_no_later_renewal(cx: Context) -> Result<()> {
    let cx = cx.with_horizon(SHORT_HORIZON).with_own_servers(&Options::default())?.with_proxy()?;
    let mutex = cx.connect().await?.mutex("stock");
    let first = mutex.lock().await?;
    let next = cx.spawn(mutex.lock());
    sleep(Duration::from_millis(200)).await;
    cx.proxy().set_latency(Duration::from_millis(100));
    cx.server().query::<()>(&["FLUSHALL"])?;
    let is_back = || Ok(!cx.server().keys(&cx.lock_key("stock"))?.is_empty());
    dlock_testkit::wait_until("the hold is claimed back", PATIENCE, is_back)?;
    drop(first);
    let next = soon("the pause ends", next).await??;
    Ok(soon("the renewal is answered", next.renew()).await??)
}

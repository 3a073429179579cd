//! A server that is down, slow, restarted or out of reach.

use futures::{FutureExt, TryFutureExt};

use crate::deployments::renews;
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE => [
        a_dead_server_is_an_error_and_never_busy,
        a_frozen_server_is_an_error_and_never_a_hang,
        a_wait_that_ends_in_an_outage_is_not_a_timeout,
        the_first_call_after_a_restart_is_answered,
        a_waiter_rides_out_a_restart,
        a_waiter_gives_up_after_its_outage_tolerance,
        a_holder_rides_out_a_restart_that_keeps_the_data,
        a_deleted_lock_is_noticed_at_once_after_a_reconnect,
        a_silent_connection_is_replaced,
        releasing_an_expired_hold_is_lost_with_no_server,
        a_slow_release_still_reports_a_loss,
        a_grant_that_outlasts_its_lease_on_the_way_is_no_guard,
        a_release_before_the_subscription_still_wakes_the_waiter,
        a_release_during_a_reconnect_still_wakes_the_waiter,
        shutdown_does_not_hang_on_a_frozen_server,
    ]]
}

const BRIEF: Duration = Duration::from_secs(2);

fn impatient(cx: &Context) -> dlock::Builder {
    cx.builder().connect_timeout(BRIEF).response_timeout(BRIEF)
}

async fn a_dead_server_is_an_error_and_never_busy(cx: Context) -> Result<()> {
    every_call_fails_after(Server::kill, cx).await
}

async fn a_frozen_server_is_an_error_and_never_a_hang(cx: Context) -> Result<()> {
    every_call_fails_after(Server::pause, cx).await
}

async fn every_call_fails_after(
    fault: fn(&Server) -> dlock_testkit::Result<()>,
    cx: Context,
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = impatient(&cx).connect().await?;
    let (guard, mutex, latch) =
        (locks.mutex("a").lock().await?, locks.mutex("b"), locks.latch("c"));
    fault(cx.server())?;

    let started = Instant::now();
    let calls = [
        impatient(&cx).connect().map_ok(drop).boxed(),
        mutex.try_lock().map_ok(drop).boxed(),
        mutex.lock().map_ok(drop).boxed(),
        locks.multi(["d", "e"]).lock().map_ok(drop).boxed(),
        mutex.status().map_ok(drop).boxed(),
        latch.wait().boxed(),
        guard.release().boxed(),
    ];
    for result in soon("all fail", futures::future::join_all(calls)).await? {
        assert_matches!(result, Err(Error::Unreachable(_)));
    }
    // No reply, the time for retries, and the connection of the last retry.
    assert_within(3 * BRIEF, started);
    Ok(())
}

async fn a_wait_that_ends_in_an_outage_is_not_a_timeout(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    cx.server().pause()?;
    let started = Instant::now();
    assert_matches!(locks.mutex("a").lock().timeout(A_WHILE).await, Err(Error::Unreachable(_)));
    assert_within(A_WHILE + Duration::from_millis(500), started);
    cx.server().resume()?;
    locks.status("a").await?;
    cx.wait_until_no_keys().await
}

async fn the_first_call_after_a_restart_is_answered(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    locks.mutex("a").lock().await?.release().await?;
    cx.server().restart()?;
    assert_matches!(locks.mutex("b").try_lock().await, Err(Error::Paused { .. }));
    cx.server().restart()?;
    assert!(!locks.status("a").await?.is_locked());
    Ok(())
}

async fn a_waiter_rides_out_a_restart(cx: Context) -> Result<()> {
    let cx = cx.with_horizon(SHORT_HORIZON).with_own_servers(&Options::default())?;
    let (ours, theirs) = (impatient(&cx).connect().await?, cx.connect().await?);
    let blocker = theirs.mutex("a").lock().await?;
    let mut waiter = cx.spawn(ours.mutex("a").lock());
    cx.wait_until_subscribed().await?;
    cx.server().kill()?;
    assert_matches!(within(2 * BRIEF, &mut waiter).await, None);
    cx.server().restart()?;
    renews(&blocker).await?;
    let token = blocker.token();
    blocker.release().await?;
    assert!(soon("the waiter is served", waiter).await??.token() > token);
    Ok(())
}

async fn a_waiter_gives_up_after_its_outage_tolerance(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.builder().outage_tolerance(BRIEF).connect().await?;
    let _blocker = locks.fair_mutex("a").lock().await?;
    let waiter = cx.spawn(locks.mutex("a").lock());
    cx.wait_until_subscribed().await?;
    cx.server().kill()?;
    let killed = Instant::now();
    assert_matches!(soon("it gives up", waiter).await?, Err(Error::Unreachable(_)));
    assert_within(BRIEF, killed);
    Ok(())
}

async fn a_holder_rides_out_a_restart_that_keeps_the_data(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().server(Server::builder().persistent()))?;
    let guard = cx.connect().await?.mutex("a").lock().await?;
    cx.server().restart()?;
    guard.renew().await?;
    let other = cx.connect().await?;
    // Nothing shows that it has kept its last writes too.
    assert_matches!(other.mutex("a").try_lock().await, Err(Error::Paused { .. }));
    assert_eq!(other.status("a").await?.holders[0].token, Some(guard.token()));
    Ok(guard.release().await?)
}

async fn a_deleted_lock_is_noticed_at_once_after_a_reconnect(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let (deleted, kept) = (locks.mutex("a").lock().await?, locks.mutex("b").lock().await?);
    cx.server().query::<()>(&["DEL", &cx.lock_key("a")])?;
    cx.proxy().cut();
    soon("the loss is noticed", deleted.lost()).await?;
    Ok(kept.release().await?)
}

async fn a_silent_connection_is_replaced(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.builder().response_timeout(BRIEF).connect().await?;
    let mutex = Primitive::Mutex.on(&locks, "a");
    mutex.warm_up().await?;
    let rule = cx.proxy().on_next_script(Fault::DropReply(Then::Silence));
    soon("it is granted", mutex.warm_up()).await??;
    assert!(rule.fired());
    cx.wait_until_no_keys().await
}

async fn releasing_an_expired_hold_is_lost_with_no_server(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let guard = cx.with_lease(SHORT_LEASE).connect().await?.mutex("a").lock().await?;
    cx.server().pause()?;
    soon("the lease ends", guard.lost()).await?;
    assert_eq!(guard.release().now_or_never(), Some(Err(Error::Lost("a".into()))));
    Ok(())
}

async fn a_slow_release_still_reports_a_loss(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("a").lock().await?;
    cx.server().query::<()>(&["DEL", &cx.lock_key("a")])?;
    cx.proxy().set_latency(Duration::from_millis(600));
    assert_eq!(guard.release().await, Err(Error::Lost("a".into())));
    Ok(())
}

async fn a_grant_that_outlasts_its_lease_on_the_way_is_no_guard(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?.with_lease(SHORT_LEASE);
    let ours = cx.connect().await?;
    let theirs = cx.direct().with_lease(LONG_LEASE).connect().await?;
    Primitive::Mutex.on(&ours, "a").warm_up().await?;
    cx.proxy().on_next_script(Fault::DelayReply(SHORT_LEASE + SLACK));
    let late = cx.spawn(ours.mutex("a").try_lock());
    eventually("the server has granted it", async || Ok(!cx.keys()?.is_empty())).await?;

    let _next = soon("the lease ends", theirs.mutex("a").lock()).await??;
    assert_matches!(soon("the reply arrives", late).await?, Ok(None));
    Ok(())
}

async fn a_release_before_the_subscription_still_wakes_the_waiter(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let blocker = cx.direct().connect().await?.mutex("a").lock().await?;
    let subscribing = cx.proxy().on_next(|it| it.name() == "SUBSCRIBE", Fault::DelayRequest(BRIEF));
    let waiter = cx.spawn(cx.connect().await?.mutex("a").lock());
    wait_until_fired(&subscribing).await?;
    blocker.release().await?;
    let released = Instant::now();
    assert!(soon("the waiter is served", waiter).await??.is_held());
    assert_within(LOST_WAKE_UP_COST, released);
    Ok(())
}

async fn a_release_during_a_reconnect_still_wakes_the_waiter(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let blocker = cx.direct().connect().await?.mutex("a").lock().await?;
    let waiter = cx.spawn(cx.connect().await?.mutex("a").lock());
    cx.wait_until_subscribed().await?;
    cx.proxy().refuse();
    blocker.release().await?;
    cx.proxy().heal();
    let healed = Instant::now();
    assert!(soon("the waiter is served", waiter).await??.is_held());
    assert_within(LOST_WAKE_UP_COST, healed);
    Ok(())
}

async fn shutdown_does_not_hang_on_a_frozen_server(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = impatient(&cx).connect().await?;
    let guard = locks.mutex("a").lock().await?;
    cx.server().pause()?;
    let started = Instant::now();
    soon("it returns", locks.shutdown()).await?;
    assert_within(BRIEF, started);
    assert!(!guard.is_held());
    cx.server().resume()?;
    cx.wait_until_no_keys().await
}

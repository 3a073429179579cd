//! Holders and waiters whose processes are killed, are paused, or end.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL, each_primitive => [
            a_killed_holder_frees_the_lock_within_its_lease,
            a_paused_holder_is_told_that_it_lost,
        ],
        QUEUED, each_primitive => [killed_waiters_cost_one_short_delay],
        SINGLE, each_primitive => [a_paused_waiter_is_served_once_it_goes_on],
        ALL => [
            a_guard_dropped_as_main_returns_is_released,
            a_guard_dropped_just_before_exit_is_released,
        ],
        SINGLE => [killed_waiters_leave_no_key],
    ]
}

async fn a_killed_holder_frees_the_lock_within_its_lease(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let (cx, name) = (cx.with_lease(SHORT_LEASE), cx.unique("a"));
    let ours = primitive.on(&cx.connect().await?, &name);
    let holder = cx.worker()?;
    let token = holder.acquire(primitive, &name)?;
    assert!(ours.is_taken().await?);

    holder.kill()?;
    let killed = Instant::now();
    let guard = soon("the lease ends", ours.exclusive()).await??;
    assert_within(SHORT_LEASE, killed);
    assert!(guard.token() > token);
    drop(guard);
    cx.wait_until_no_keys().await
}

async fn a_paused_holder_is_told_that_it_lost(cx: Context, primitive: Primitive) -> Result<()> {
    let (cx, name) = (cx.with_lease(SHORT_LEASE), cx.unique("a"));
    let ours = primitive.on(&cx.connect().await?, &name);
    let holder = cx.worker()?;
    let token = holder.acquire(primitive, &name)?;

    holder.pause()?;
    let guard = soon("the lease ends", ours.exclusive()).await??;
    assert!(guard.token() > token);
    guard.release().await?;
    cx.wait_until_no_keys().await?;

    // Asked before it wakes, so that its watchdog has no head start.
    holder.tell(Order::IsHeld)?;
    holder.resume()?;
    assert_eq!(holder.reply()?, Reply::Lost);
    sleep(A_WHILE).await;
    assert_eq!(cx.keys()?, [""; 0]);
    assert_eq!(holder.ask(Order::Release)?, Reply::Lost);
    Ok(())
}

async fn killed_waiters_cost_one_short_delay(cx: Context, primitive: Primitive) -> Result<()> {
    let name = cx.unique("a");
    let ours = primitive.on(&cx.connect().await?, &name);
    let (blocker, doomed) = (ours.exclusive().await?, cx.worker()?);
    assert_eq!(doomed.ask(Order::Queue(primitive, name, 5))?, Reply::Done);
    eventually("they wait", async || Ok(!ours.status().await?.waiters.is_empty())).await?;
    sleep(A_WHILE).await;

    doomed.kill()?;
    let killed = Instant::now();
    blocker.release().await?;
    soon("the living waiter is served", ours.exclusive()).await??.release().await?;
    assert_within(DEAD_WAITERS_COST, killed);
    Ok(())
}

async fn killed_waiters_leave_no_key(cx: Context) -> Result<()> {
    let (locks, doomed) = (cx.connect().await?, cx.worker()?);
    let blocker = locks.mutex("a").lock().await?;
    doomed.tell(Order::Queue(Primitive::Fair, "a".into(), 3))?;
    wait_for_waiters(&locks, "a", 3).await?;
    doomed.kill()?;
    blocker.release().await?;
    cx.wait_until_no_keys().await
}

async fn a_paused_waiter_is_served_once_it_goes_on(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let (cx, name) = (cx.with_lease(SHORT_LEASE), cx.unique("a"));
    let ours = primitive.on(&cx.connect().await?, &name);
    let (blocker, waiter) = (ours.exclusive().await?, cx.worker()?);
    waiter.tell(Order::Acquire(primitive, name))?;
    ours.wait_for_waiters(1).await?;
    cx.wait_until_subscribed().await?;

    // The grant that it is sent now has run out by the time it reads it.
    waiter.pause()?;
    blocker.release().await?;
    let overtaker = soon("the paused waiter is passed", ours.exclusive()).await??;
    waiter.resume()?;
    assert!(waiter.read_line(A_WHILE).is_err(), "a stale grant became a guard");
    let token = overtaker.token();
    overtaker.release().await?;
    assert_matches!(waiter.reply()?, Reply::Number(later) if *later > token);
    Ok(())
}

async fn a_guard_dropped_as_main_returns_is_released(cx: Context) -> Result<()> {
    is_released_by(Order::Return, cx).await
}

async fn a_guard_dropped_just_before_exit_is_released(cx: Context) -> Result<()> {
    is_released_by(Order::Exit, cx).await
}

async fn is_released_by(ending: Order, cx: Context) -> Result<()> {
    let holder = cx.worker()?;
    holder.acquire(Primitive::Mutex, "a")?;
    holder.tell(ending)?;
    assert!(holder.wait(PATIENCE)?.success());
    assert!(!cx.connect().await?.status("a").await?.is_locked());
    Ok(())
}

//! The mutex, and the options that all locks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dlock::{Access, Kind};

use crate::harness::prelude::*;
use crate::terms::wait_until_confirmed;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [
            try_lock_tells_busy_from_free,
            a_wait_times_out_and_leaves_nothing,
            tasks_on_one_thread_exclude_each_other,
            a_fixed_lease_is_not_renewed,
            run_gives_the_output_and_releases,
            run_drops_its_work_when_the_lock_is_lost,
            an_owner_reenters_with_the_same_token,
            an_owner_cannot_reenter_a_lost_hold,
            status_names_the_holder,
            list_finds_the_names_in_use,
            shutdown_ends_holds_and_waits,
        ],
        QUEUED => [
            status_names_the_waiters_in_order,
            a_fixed_lease_that_was_waited_for_starts_at_its_grant,
            busy_tasks_do_not_starve_another_client,
        ],
        SINGLE => [
            nothing_happens_before_the_first_poll,
            tasks_of_one_owner_share_one_wait,
            a_view_does_not_keep_the_lock,
            a_guard_outlives_its_client_handle,
        ],
    ]
}

async fn try_lock_tells_busy_from_free(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let guard = ours.mutex("a").try_lock().await?.context("it is free")?;
    assert!(guard.is_held());
    assert_matches!(ours.mutex("a").try_lock().await, Ok(None));
    assert_matches!(theirs.mutex("a").try_lock().await, Ok(None));
    assert_matches!(theirs.mutex("b").try_lock().await, Ok(Some(_)));
    guard.release().await?;
    assert_matches!(theirs.mutex("a").try_lock().await, Ok(Some(_)));
    Ok(())
}

async fn a_wait_times_out_and_leaves_nothing(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let guard = theirs.mutex("a").lock().await?;
    let started = Instant::now();
    assert_eq!(
        ours.mutex("a").lock().timeout(SLACK).await.err(),
        Some(Error::TimedOut("a".into()))
    );
    assert!(started.elapsed() >= SLACK);
    guard.release().await?;
    cx.wait_until_no_keys().await
}

async fn tasks_on_one_thread_exclude_each_other(cx: Context) -> Result<()> {
    let mutex = cx.connect().await?.mutex("a");
    let (first, mut second) = (mutex.lock().await?, mutex.lock());
    assert!(stays_pending(&mut second).await);
    let token = first.token();
    let release_elsewhere = std::thread::spawn(|| futures::executor::block_on(first.release()));
    assert!(soon("the second task has it", second).await??.token() > token);
    Ok(release_elsewhere.join().expect("it does not panic")?)
}

async fn a_fixed_lease_is_not_renewed(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let asked = Instant::now();
    let guard = ours.mutex("a").lock().fixed_lease(SHORT_LEASE).await?;
    let granted = Instant::now();
    guard.renew().await?;
    let _next = soon("the lease ends", theirs.mutex("a").lock()).await??;
    assert!(!guard.is_held());
    assert!(asked.elapsed() >= SHORT_LEASE - Duration::from_millis(5));
    assert_within(SHORT_LEASE, granted);
    assert_matches!(guard.release().await, Err(Error::Lost(_)));
    Ok(())
}

async fn a_fixed_lease_that_was_waited_for_starts_at_its_grant(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (first, lease) = (theirs.mutex("a").lock().await?, Duration::from_secs(60));
    let waiter = cx.spawn(ours.mutex("a").lock().fixed_lease(lease));
    wait_for_waiters(&theirs, "a", 1).await?;
    sleep(A_WHILE).await;
    let released = Instant::now();
    first.release().await?;
    let guard = waiter.await?;
    guard.renew().await?;
    let holder = ours.status("a").await?.holders.remove(0);
    assert_eq!(holder.age + holder.lease_left, lease);
    assert!(holder.age <= released.elapsed() + Duration::from_millis(2));
    wait_until_confirmed(&cx, &guard).await?;
    assert!(guard.valid_for() < cx.horizon);
    Ok(())
}

async fn run_gives_the_output_and_releases(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let rival = theirs.mutex("a");
    let work = move |held: dlock::Held| async move {
        (held, rival.try_lock().run(|_| async { "ran beside the holder" }).await)
    };
    let (held, rivals_run) = cx.spawn(ours.mutex("a").lock().run(work)).await?;
    assert_eq!(rivals_run, Ok(None));
    assert!(!held.is_held());
    assert!(!theirs.status("a").await?.is_locked());
    assert_eq!(ours.mutex("b").try_lock().run(|_| async { 7 }).await, Ok(Some(7)));
    Ok(())
}

async fn run_drops_its_work_when_the_lock_is_lost(cx: Context) -> Result<()> {
    let (locks, in_work) = (cx.with_lease(SHORT_LEASE).connect().await?, Arc::new(()));
    let (operator, witness) = (locks.clone(), in_work.clone());
    let run = locks.mutex("a").lock().run(|_| async move {
        let _alive = witness;
        assert_eq!(operator.force_unlock("a").await, Ok(true));
        std::future::pending::<()>().await;
    });
    assert_eq!(soon("the loss is noticed", run).await?, Err(Error::Lost("a".into())));
    assert_eq!(Arc::strong_count(&in_work), 1);
    Ok(())
}

async fn an_owner_reenters_with_the_same_token(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (mutex, me) = (locks.mutex("a"), locks.owner());
    let outer = mutex.lock().owner(&me).await?;
    let inner = mutex.try_lock().owner(&me.clone()).await?.context("it is mine")?;
    assert_eq!((inner.token(), inner.hold_count()), (outer.token(), 2));
    assert_matches!(mutex.try_lock().owner(&locks.owner()).await, Ok(None));

    outer.release().await?;
    assert_eq!((inner.is_held(), inner.hold_count()), (true, 1));
    assert_matches!(mutex.try_lock().await, Ok(None));
    let token = inner.token();
    inner.release().await?;
    assert!(mutex.lock().owner(&me).await?.token() > token);
    Ok(())
}

async fn an_owner_cannot_reenter_a_lost_hold(cx: Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let (mutex, me) = (locks.mutex("a"), locks.owner());
    let outer = mutex.lock().owner(&me).await?;
    mutex.force_unlock().await?;
    soon("the loss is noticed", outer.lost()).await?;
    assert_matches!(mutex.lock().owner(&me).await, Err(Error::Lost(_)));
    drop(outer);
    assert!(mutex.lock().owner(&me).await?.is_held());
    Ok(())
}

async fn tasks_of_one_owner_share_one_wait(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (mutex, me) = (locks.mutex("a"), locks.owner());
    let blocker = mutex.lock().await?;
    let [mut cancelled, mut first, mut second] = [(); 3].map(|()| mutex.lock().owner(&me));
    for wait in [&mut cancelled, &mut first, &mut second] {
        assert!(futures::poll!(wait).is_pending());
    }
    drop((cancelled, blocker));
    let (first, second) = soon("both have it", futures::future::try_join(first, second)).await??;
    assert_eq!((first.token(), first.hold_count()), (second.token(), 2));
    Ok(())
}

async fn status_names_the_holder(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let free = theirs.mutex("a").status().await?;
    assert_eq!((free.is_locked(), free.kind), (false, None));

    let asked = Instant::now();
    let guard = ours.mutex("a").lock().label("order 17, é").await?;
    sleep(A_WHILE).await;
    let status = theirs.mutex("a").status().await?;
    assert_eq!((&*status.name, status.kind), ("a", Some(Kind::Mutex)));
    let ([holder], []) = (&status.holders[..], &status.waiters[..]) else { panic!("{status:?}") };
    assert_eq!((holder.pid, &*holder.label), (Some(std::process::id()), "order 17, é"));
    assert_eq!((holder.token, holder.access), (Some(guard.token()), Access::Exclusive));
    assert!(!holder.host.is_empty() && !holder.is_detached);
    assert!((A_WHILE / 2..asked.elapsed() + A_WHILE).contains(&holder.age), "{holder:?}");
    assert!((LONG_LEASE - PATIENCE..LONG_LEASE).contains(&holder.lease_left), "{holder:?}");
    Ok(())
}

async fn status_names_the_waiters_in_order(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (_guard, mut waiters) = (locks.mutex("a").lock().await?, Vec::new());
    let labels = ["first", "second", "third"];
    for label in labels {
        waiters.push(cx.spawn(locks.mutex("a").lock().label(label)));
        wait_for_waiters(&locks, "a", waiters.len()).await?;
    }
    let status = locks.status("a").await?;
    assert_eq!(status.waiters.iter().map(|it| &it.label).collect::<Vec<_>>(), labels);
    assert!(status.waiters.iter().all(|waiter| waiter.token.is_none()));
    Ok(())
}

async fn list_finds_the_names_in_use(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let _guard = locks.multi(["stock:2", "stock:1", "order:1"]).lock().await?;
    let names = async |pattern| -> Result<Vec<String>> {
        Ok(locks.list(pattern).await?.into_iter().map(|status| status.name).collect())
    };
    assert_eq!(names("stock:*").await?, ["stock:1", "stock:2"]);
    assert_eq!(names("*").await?, ["order:1", "stock:1", "stock:2"]);
    Ok(())
}

async fn shutdown_ends_holds_and_waits(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (guard, blocker) = (ours.mutex("a").lock().await?, theirs.mutex("b").lock().await?);
    let waiter = cx.spawn(ours.mutex("b").lock());
    Primitive::Mutex.on(&theirs, "b").wait_for_waiters(1).await?;

    ours.shutdown().await;
    assert!(!guard.is_held());
    assert!(!theirs.status("a").await?.is_locked());
    assert_eq!(theirs.status("b").await?.waiters, []);
    soon("the guard is told", guard.lost()).await?;
    assert_matches!(waiter.await, Err(Error::ShutDown));
    assert_matches!(ours.mutex("c").try_lock().await, Err(Error::ShutDown));
    assert_matches!(ours.status("c").await, Err(Error::ShutDown));
    assert_matches!(guard.release().await, Err(Error::Lost(_)));
    drop(blocker);
    cx.wait_until_no_keys().await
}

/// The other client queues while a turn is running, and has the lock when that turn ends.
async fn busy_tasks_do_not_starve_another_client(cx: Context) -> Result<()> {
    let ((busy, other), was_served) = (cx.pair().await?, Arc::new(AtomicBool::new(false)));
    let blocker = other.mutex("a").lock().await?;
    let (mut first, mut second) = (busy.mutex("a").lock(), busy.mutex("a").lock());
    assert!(stays_pending(&mut first).await && stays_pending(&mut second).await);
    let hog = |_| {
        let (mutex, was_served) = (busy.mutex("a"), was_served.clone());
        cx.spawn(async move {
            let mut holds_before = 0;
            while !mutex.lock().run(|_| async { was_served.load(SeqCst) }).await? {
                holds_before += 1;
            }
            Ok::<_, Error>(holds_before)
        })
    };
    let hogs: Vec<_> = (0..4).map(hog).collect();
    blocker.release().await?;
    // The first task asked alone, for one token. Only the second begins a turn with many.
    drop(first.await?);
    let in_turn = second.await?;

    let mark = move |_| async move { was_served.store(true, SeqCst) };
    let waiter = cx.spawn(other.mutex("a").lock().run(mark));
    wait_for_waiters(&other, "a", 1).await?;
    // Far longer than a turn lasts, which a busy machine can only add to.
    sleep(A_WHILE).await;
    drop(in_turn);
    soon("the other client is served", waiter).await??;
    let holds: u32 = futures::future::try_join_all(hogs).await?.into_iter().sum();
    assert_eq!(holds, 0, "the turn went on past its time");
    Ok(())
}

async fn nothing_happens_before_the_first_poll(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let _unpolled = (locks.mutex("a").lock(), locks.mutex("a").try_lock());
    sleep(A_WHILE).await;
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_view_does_not_keep_the_lock(cx: Context) -> Result<()> {
    let guard = cx.connect().await?.mutex("a").lock().await?;
    let view = guard.held();
    let mut lost = std::pin::pin!(view.lost());
    assert!(stays_pending(&mut lost).await);
    drop(guard);
    soon("the view is told", lost).await?;
    assert_matches!(view.renew().await, Err(Error::Lost(_)));
    cx.wait_until_no_keys().await
}

async fn a_guard_outlives_its_client_handle(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let guard = cx.connect().await?.mutex("a").lock().await?;
    guard.renew().await?;
    drop(guard);
    cx.wait_until_no_keys().await?;
    eventually("its connections close", async || Ok(cx.proxy().open_connections() == 0)).await
}

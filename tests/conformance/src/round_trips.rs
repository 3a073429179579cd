//! The fast paths, shown by counting requests.

use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE => [
        a_free_lock_costs_one_call,
        a_zero_timeout_is_one_attempt,
        reentry_costs_no_call,
        what_is_ready_together_travels_together,
        renewals_travel_together,
        tasks_of_one_client_hand_the_lock_on_themselves,
        a_waiter_is_handed_the_lock_without_asking,
        readers_of_one_client_are_handed_the_lock_together,
        a_hundred_waiting_tasks_cost_few_requests,
    ]]
}

/// A client whose calls are counted from here on.
async fn counted(cx: &Context) -> Result<(Context, Client)> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    // Loads the scripts with no release, which is sent again if it is slow.
    locks.semaphore("warm", 1).available().await?;
    locks.status("warm").await?;
    cx.proxy().reset_counts();
    Ok((cx, locks))
}

async fn a_free_lock_costs_one_call(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let _one = locks.mutex("a").lock().await?;
    assert_eq!(cx.proxy().lock_calls(), 1);
    let _many = locks.multi((0..20).map(|number| number.to_string())).lock().await?;
    assert_eq!(cx.proxy().lock_calls(), 2);
    assert_eq!((cx.channels()?, cx.proxy().count("WAIT")), (vec![], 0));
    Ok(())
}

async fn a_zero_timeout_is_one_attempt(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let _guard = locks.mutex("a").lock().timeout(Duration::ZERO).await?;
    assert_matches!(locks.mutex("a").lock().timeout(Duration::ZERO).await, Err(Error::TimedOut(_)));
    sleep(A_WHILE * 5).await;
    // The third reads who has the lock, for the error.
    assert_eq!((cx.proxy().lock_calls(), cx.channels()?), (3, vec![]));
    Ok(())
}

async fn reentry_costs_no_call(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let me = locks.owner();
    let _outer = locks.mutex("a").lock().owner(&me).await?;
    locks.mutex("a").lock().owner(&me).await?.release().await?;
    assert_eq!(cx.proxy().lock_calls(), 1);
    Ok(())
}

async fn lock_many(locks: &Client, count: u32) -> Result<Vec<dlock::Guard>> {
    Ok(try_join_all((0..count).map(|number| locks.mutex(number.to_string()).lock())).await?)
}

async fn what_is_ready_together_travels_together(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    cx.proxy().set_latency(Duration::from_millis(100));
    drop(lock_many(&locks, 200).await?);
    cx.wait_until_no_keys().await?;
    let calls = cx.proxy().lock_calls();
    assert!(calls <= 40, "400 operations took {calls} calls");
    Ok(())
}

async fn renewals_travel_together(cx: Context) -> Result<()> {
    let lease = 2 * SHORT_LEASE;
    let (cx, locks) = counted(&cx.with_lease(lease)).await?;
    let guards = lock_many(&locks, 200).await?;
    cx.proxy().reset_counts();
    sleep(lease).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    let calls = cx.proxy().lock_calls();
    assert!(calls <= 40, "some 600 renewals took {calls} calls");
    Ok(())
}

async fn tasks_of_one_client_hand_the_lock_on_themselves(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let hold = |_| async { locks.mutex("a").lock().await.map(drop) };
    try_join_all((0..500).map(hold)).await?;
    let calls = cx.proxy().lock_calls();
    assert!(calls <= 250, "500 holds took {calls} calls");
    Ok(())
}

async fn a_waiter_is_handed_the_lock_without_asking(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let blocker = cx.direct().connect().await?.mutex("a").lock().await?;
    let waiter = cx.spawn(locks.mutex("a").lock());
    cx.wait_until_subscribed().await?;
    silence_scripts(&cx);
    blocker.release().await?;
    let guard = soon("the waiter is served", waiter).await??;
    assert_eq!(
        cx.direct().connect().await?.status("a").await?.holders[0].token,
        Some(guard.token())
    );
    Ok(())
}

async fn readers_of_one_client_are_handed_the_lock_together(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let theirs = cx.direct().connect().await?;
    let writing = theirs.rwlock("a").write().await?;
    // With one label, they would share one entry.
    let readers =
        cx.spawn(try_join_all((0..5).map(|it| locks.rwlock("a").read().label(it.to_string()))));
    wait_for_waiters(&theirs, "a", 5).await?;
    cx.wait_until_subscribed().await?;
    // With no reply to a script, only the one message can tell them.
    sleep(A_WHILE).await;
    silence_scripts(&cx);

    writing.release().await?;
    assert_eq!(soon("all read", readers).await??.len(), 5);
    assert!(cx.server().info("cmdstat_publish")?.starts_with("calls=1,"));
    Ok(())
}

fn silence_scripts(cx: &Context) {
    for _ in 0..100 {
        cx.proxy().on_next_script(Fault::DropRequest(Then::Silence));
    }
}

async fn a_hundred_waiting_tasks_cost_few_requests(cx: Context) -> Result<()> {
    let (cx, locks) = counted(&cx).await?;
    let (_blocker, waiters) = (locks.mutex("a").lock().await?, cx.worker()?);
    assert_eq!(waiters.ask(Order::Queue(Primitive::Mutex, "a".into(), 100))?, Reply::Done);
    cx.wait_until_subscribed().await?;

    let started = Instant::now();
    cx.proxy().reset_counts();
    sleep(Duration::from_secs(5)).await;
    let requests = cx.proxy().requests();
    assert!(requests.values().sum::<u64>() < 10 * started.elapsed().as_secs(), "{requests:?}");
    Ok(())
}

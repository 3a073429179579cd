//! Many locks. Each test has a process of its own, so as not to crowd a shared executor.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, own_process => [
        one_failing_key_leaves_ten_thousand_others_held,
        a_hundred_thousand_names_leave_two_keys,
        a_multi_lock_gives_up_names_in_proportion_to_their_number,
        a_large_semaphore_is_read_and_swept_in_pages,
        dead_waiters_leave_the_hash_of_a_lock_that_stays_held,
    ]]
}

async fn one_failing_key_leaves_ten_thousand_others_held(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_lease(5 * SHORT_LEASE);
    let (locks, mut guards) = (cx.connect().await?, Vec::new());
    for hundreds in 0..100 {
        let names = (0..100).map(|number| (100 * hundreds + number).to_string());
        guards.push(locks.multi(names).lock().await?);
    }
    let spoiled = locks.mutex("spoiled").lock().await?;
    cx.server().query::<()>(&["SET", &cx.lock_key("spoiled"), "not a lock"])?;

    soon("the spoiled lock is lost", spoiled.lost()).await?;
    sleep(A_WHILE).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(cx.keys()?.len(), 10_001);
    Ok(())
}

async fn a_hundred_thousand_names_leave_two_keys(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let first = Primitive::Mutex.on(&locks, "0").warm_up().await?;
    for thousands in 0..100 {
        let names = (0..1000).map(|number| (1000 * thousands + number).to_string());
        drop(locks.multi(names).lock().await?);
    }
    cx.wait_until_no_keys().await?;
    assert_eq!(cx.server().keys("*")?, [cx.unique("term"), cx.unique("token")]);
    assert!(locks.mutex("0").lock().await?.token() > first);
    Ok(())
}

fn calls_of(cx: &Context, command: &str) -> Result<u64> {
    let stats = cx.server().query::<String>(&["INFO", "commandstats"])?;
    let calls = stats
        .split_once(&format!("cmdstat_{command}:calls="))
        .and_then(|it| it.1.split(',').next());
    Ok(calls.unwrap_or("0").parse()?)
}

async fn a_multi_lock_gives_up_names_in_proportion_to_their_number(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let ((ours, theirs), name) = (cx.pair().await?, |number: u32| format!("{number:04}"));
    let busy = (0..40).map(|number| theirs.mutex(name(50 * number)).lock());
    let busy = futures::future::try_join_all(busy).await?;
    let all = cx.spawn(ours.multi((0..2000).map(name)).lock());
    for guard in busy {
        wait_for_waiters(&theirs, guard.name(), 1).await?;
    }
    let _all = soon("it has all", all).await??;
    assert!(calls_of(&cx, "del")? < 3 * 2000);
    Ok(())
}

async fn a_large_semaphore_is_read_and_swept_in_pages(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let seats = locks.semaphore("a", 2000);
    let _kept = futures::future::try_join_all((0..1000).map(|_| seats.acquire())).await?;
    let ticket = async || seats.acquire().await?.detach_for(2 * SHORT_LEASE).await;
    futures::future::try_join_all((0..1000).map(|_| ticket())).await?;
    assert_eq!(seats.status().await?.holders.len(), 2000);
    let _freed = soon("the tickets run out", seats.acquire_many(1000)).await??;
    assert_eq!(seats.status().await?.holders.len(), 1001);
    assert_eq!(calls_of(&cx, "hgetall")?, 0);
    Ok(())
}

async fn dead_waiters_leave_the_hash_of_a_lock_that_stays_held(cx: Context) -> Result<()> {
    let (locks, crashes) = (cx.connect().await?, cx.worker()?);
    let _leader = locks.fair_mutex("a").lock().await?;
    crashes.ask(Order::Queue(Primitive::Fair, "a".into(), 100))?;
    wait_for_waiters(&locks, "a", 100).await?;
    let _alive = cx.spawn(locks.fair_mutex("a").lock());
    wait_for_waiters(&locks, "a", 101).await?;
    crashes.ask(Order::Queue(Primitive::Fair, "a".into(), 100))?;
    wait_for_waiters(&locks, "a", 201).await?;
    crashes.kill()?;
    let fields = || cx.server().query::<u32>(&["HLEN", &cx.lock_key("a")]);
    eventually("only the living are left", async || Ok(fields()? <= 4)).await
}

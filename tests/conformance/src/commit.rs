//! A read that travels with its grant, and a write with its release.

use dlock::{Mutex, Value, Write};
use futures::future::{join_all, try_join_all};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [a_contended_sale_is_exact, every_kind_of_lock_reads_and_commits],
        SINGLE => [
            an_order_costs_two_round_trips,
            a_commit_and_the_next_read_share_a_round_trip,
            no_task_acts_on_a_read_that_a_failed_commit_has_overtaken,
            a_bad_read_or_commit_costs_no_lock,
            a_read_that_runs_before_the_commit_is_made_again,
        ],
    ]
}

const NAME: &str = "{item}";
const LATENCY: Duration = Duration::from_millis(250);

fn on_sold(cx: &Context, command: &str) -> Write {
    Write::command(command).key(format!("{NAME}:{}sold", cx.prefix))
}

/// Returns the number that it has written.
async fn sell(cx: Context, mutex: Mutex) -> dlock::Result<i64> {
    let (guard, sold) = mutex.lock().reading(on_sold(&cx, "GET")).await?;
    let sold = sold.as_int().unwrap_or(0) + 1;
    guard.commit(on_sold(&cx, "SET").arg(sold)).await.map(|_| sold)
}

async fn a_contended_sale_is_exact(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let buyers =
        [&a, &b].repeat(100).into_iter().map(|it| cx.spawn(sell(cx.clone(), it.mutex(NAME))));
    let mut sold = try_join_all(buyers).await?;
    sold.sort_unstable();
    assert_eq!(sold, (1..=200).collect::<Vec<_>>());
    cx.wait_until_no_keys().await
}

async fn every_kind_of_lock_reads_and_commits(cx: Context) -> Result<()> {
    let (locks, foreign) = (cx.connect().await?, format!("{NAME}{}", cx.unique("plain")));
    let requests = [
        locks.fair_mutex(NAME).lock(),
        locks.mutex(NAME).lock().owner(&locks.owner()),
        locks.rwlock(NAME).write(),
        locks.rwlock(NAME).read(),
        locks.semaphore(NAME, 2).acquire(),
        locks.multi([NAME, "{item} too"]).lock(),
        locks.pool(NAME, ["a"]).acquire(),
        locks.plain_lock(foreign).lock(),
    ];
    for (request, sold) in requests.into_iter().zip(0..) {
        let (guard, read) = request.reading(on_sold(&cx, "GET")).await?;
        let held = guard.held();
        assert_eq!(read.as_int().unwrap_or(0), sold);
        assert_eq!(guard.commit(on_sold(&cx, "INCR")).await?, Value::Int(sold + 1));
        assert!(!held.is_held() && !locks.status(NAME).await?.is_locked());
    }
    Ok(())
}

async fn an_order_costs_two_round_trips(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let mutex = cx.connect().await?.mutex(NAME);
    sell(cx.clone(), mutex.clone()).await?;
    cx.proxy().reset_counts();
    assert_eq!(sell(cx.clone(), mutex).await?, 2);
    // The acquire and the read, and the commit. A read that had to be made again would be a fourth.
    assert_eq!((cx.proxy().lock_calls(), cx.keys()?), (3, vec![]));
    Ok(())
}

async fn a_commit_and_the_next_read_share_a_round_trip(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let mutex = cx.connect().await?.mutex(NAME);
    let is_read =
        |request: &dlock_testkit::Request| request.contains("GET") && request.contains("sold");
    // A busy machine can end a turn before its second task.
    eventually("a read goes ahead of its grant", async || {
        let mut ahead = false;
        let commit_slowly = async {
            let guard = mutex.lock().await?;
            let mut next = Box::pin(mutex.lock().reading(on_sold(&cx, "GET")));
            assert!(futures::poll!(&mut next).is_pending());
            let is_write = |request: &dlock_testkit::Request| request.contains("INCR");
            cx.proxy().on_next(is_write, Fault::DelayReply(LATENCY));
            let read = cx.proxy().on_next(is_read, Fault::Observe);
            let mut commit = Box::pin(guard.commit(on_sold(&cx, "INCR")));
            assert!(within(LATENCY / 2, &mut commit).await.is_none());
            ahead = read.fired();
            let (written, (_, read)) = futures::try_join!(commit, next)?;
            assert_eq!(written.as_int(), read.as_int());
            anyhow::Ok(())
        };
        // Only a client that has just released asks for a whole turn.
        drop(mutex.lock().await?);
        commit_slowly.await?;
        Ok(ahead)
    })
    .await
}

async fn no_task_acts_on_a_read_that_a_failed_commit_has_overtaken(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let mutex = cx.connect().await?.mutex(NAME);
    let mut acknowledged = vec![sell(cx.clone(), mutex.clone()).await?];
    let faults = [Fault::DropRequest(Then::Close), Fault::DropReply(Then::Close), Fault::Resend];
    for fault in faults.repeat(3) {
        let seen = std::sync::atomic::AtomicU32::new(0);
        let is_third_commit = move |request: &dlock_testkit::Request| {
            request.contains("SET")
                && request.contains("sold")
                && seen.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 2
        };
        let rule = cx.proxy().on_next(is_third_commit, fault);
        let buyers = join_all((0..8).map(|_| sell(cx.clone(), mutex.clone())));
        acknowledged.extend(buyers.await.into_iter().flatten());
        rule.deliver()?;
    }
    let sales = acknowledged.len();
    acknowledged.sort_unstable();
    acknowledged.dedup();
    assert!(sales > 9 * 6 && acknowledged.len() == sales, "{sales}: {acknowledged:?}");
    assert!(sell(cx.clone(), mutex).await? > acknowledged[sales - 1]);
    Ok(())
}

async fn a_bad_read_or_commit_costs_no_lock(cx: Context) -> Result<()> {
    let mutex = cx.connect().await?.mutex(NAME);
    let refused = mutex.lock().reading(Write::script("error('no')")).await;
    assert_matches!(refused, Err(Error::Refused(_)));
    let too_long = (0..8000).fold(Write::command("MGET"), Write::arg);
    let kept = mutex.lock().await?.commit(too_long).await.err().and_then(|it| it.take_guard());
    assert_matches!(
        kept.context("it has the guard")?.commit(Write::script("error('no')")).await,
        Err(Error::Refused(_))
    );
    assert!(!mutex.status().await?.is_locked());
    Ok(())
}

/// The server lacks the commit's script, so that is sent again after the read.
async fn a_read_that_runs_before_the_commit_is_made_again(cx: Context) -> Result<()> {
    let mutex = cx.connect().await?.mutex(NAME);
    sell(cx.clone(), mutex.clone()).await?;
    let sell_by_new_script = async |number| {
        let (guard, sold) = mutex.lock().reading(on_sold(&cx, "GET")).await?;
        let (source, sold) = (
            format!("redis.call('SET', KEYS[1], ARGV[1]) -- {} {number}", cx.unique("a")),
            sold.as_int().unwrap_or(0) + 1,
        );
        guard
            .commit(Write::script(&source).key(format!("{NAME}:{}sold", cx.prefix)).arg(sold))
            .await
            .map(|_| sold)
    };
    assert_eq!(try_join_all((0..20).map(sell_by_new_script)).await?, (2..22).collect::<Vec<_>>());
    Ok(())
}

//! Running work once per key and period.

use dlock::OnceOutcome::{DoneBefore, Ran, RunningElsewhere};
use dlock::{Once, OnceOutcome};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            of_many_callers_one_runs_the_work,
            a_caller_learns_whether_it_is_running_or_done,
            failure_lets_another_try,
            a_crash_lets_another_try,
            it_runs_again_once_the_period_is_over,
        ],
        SINGLE => [cancellation_lets_another_try, a_schedule_counts_from_the_start_and_ends_early],
    ]
}

async fn attempt(once: Once) -> Result<OnceOutcome<()>> {
    once.run(|_| async { Ok(()) }).await
}

async fn of_many_callers_one_runs_the_work(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let callers = [&a, &b].repeat(4).into_iter().map(|locks| locks.once("a", LONG_LEASE));
    let outcomes = futures::future::try_join_all(callers.map(|it| cx.spawn(attempt(it)))).await?;
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == Ran(())).count(), 1);
    Ok(())
}

async fn a_caller_learns_whether_it_is_running_or_done(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let meanwhile = |_| attempt(theirs.once("a", LONG_LEASE));
    assert_eq!(ours.once("a", LONG_LEASE).run(meanwhile).await?, Ran(RunningElsewhere));
    ours.shutdown().await;
    assert_eq!(attempt(theirs.once("a", LONG_LEASE)).await?, DoneBefore);
    assert_eq!(attempt(theirs.once("b", LONG_LEASE)).await?, Ran(()));
    Ok(())
}

async fn failure_lets_another_try(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let failing = |_| async { Err::<(), _>(anyhow::anyhow!("the card was declined")) };
    let failed = ours.once("a", LONG_LEASE).run(failing).await;
    assert_matches!(failed, Err(error) if error.to_string() == "the card was declined");
    assert_eq!(attempt(theirs.once("a", LONG_LEASE)).await?, Ran(()));
    Ok(())
}

async fn cancellation_lets_another_try(cx: Context) -> Result<()> {
    let once = cx.connect().await?.once("a", LONG_LEASE);
    let endless = once.run(|_| std::future::pending::<Result<()>>());
    assert!(within(A_WHILE, endless).await.is_none());
    eventually("another runs it", async || Ok(attempt(once.clone()).await? == Ran(()))).await
}

async fn a_crash_lets_another_try(cx: Context) -> Result<()> {
    let once = cx.connect().await?.once("a", LONG_LEASE);
    let runner = cx.with_lease(SHORT_LEASE).worker()?;
    assert_eq!(runner.ask(Order::StartOnce("a".into()))?, Reply::Done);
    assert_eq!(attempt(once.clone()).await?, RunningElsewhere);
    runner.kill()?;
    eventually("another runs it", async || Ok(attempt(once.clone()).await? == Ran(()))).await
}

async fn it_runs_again_once_the_period_is_over(cx: Context) -> Result<()> {
    let period = Duration::from_secs(1);
    let (once, started) = (cx.connect().await?.once("a", period), Instant::now());
    assert_eq!(attempt(once.clone()).await?, Ran(()));
    eventually("it runs again", async || Ok(attempt(once.clone()).await? == Ran(()))).await?;
    assert!(started.elapsed() >= period - Duration::from_millis(5));
    cx.wait_until_no_keys().await
}

async fn work_for(duration: Duration) -> Result<()> {
    sleep(duration).await;
    Ok(())
}

async fn a_schedule_counts_from_the_start_and_ends_early(cx: Context) -> Result<()> {
    let (locks, period, work) = (cx.connect().await?, Duration::from_secs(100), SHORT_LEASE);
    let tick = locks.once("a", period).scheduled();
    assert_eq!(tick.run(|_| work_for(work)).await?, Ran(()));
    assert_eq!(attempt(tick).await?, DoneBefore);
    let remembered_for = locks.status("a").await?.holders[0].lease_left;
    assert!(
        (period / 2..period * 3 / 4 - work / 2).contains(&remembered_for),
        "{remembered_for:?}"
    );

    let overrunning = locks.once("b", A_WHILE).scheduled();
    overrunning.run(|_| work_for(A_WHILE)).await?;
    assert_eq!(attempt(overrunning).await?, Ran(()));
    Ok(())
}

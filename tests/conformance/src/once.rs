//! Running work once per key and period.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use dlock::OnceOutcome::{DoneBefore, Ran, RunningElsewhere};
use dlock::error::Reason;
use dlock::{Kind, Once, OnceOutcome, OnceStart};
use futures::channel::oneshot;
use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            of_many_callers_one_runs_the_work,
            a_caller_learns_whether_it_is_running_or_done,
            failure_lets_another_try,
            a_crash_lets_another_try,
            it_runs_again_once_the_period_is_over,
            work_that_has_begun_is_finished_and_recorded_when_its_caller_is_dropped,
            waiting_callers_share_one_result_and_one_takes_over_from_a_failure,
            a_schedule_allows_its_next_run_half_a_period_before_it_is_due,
        ],
        SINGLE => [
            a_record_and_a_ticket_are_not_mistaken_for_each_other,
            a_repeat_that_cannot_have_the_result_is_told_why,
            work_that_ends_just_after_its_hold_is_still_recorded,
            a_schedule_knows_its_last_run,
            a_run_that_is_not_to_be_retried_counts_from_its_start,
            a_standby_does_not_repeat_a_tick_that_took_most_of_its_period,
            a_shutdown_lets_work_that_has_begun_finish,
            work_that_hangs_is_dropped_at_its_max_hold,
        ],
    ]
}

async fn attempt(once: Once) -> Result<OnceOutcome<()>> {
    once.run(|_| async { Ok(()) }).await
}

async fn of_many_callers_one_runs_the_work(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let callers = [&a, &b].repeat(4).into_iter().map(|locks| locks.once("a", LONG_LEASE));
    let outcomes = try_join_all(callers.map(|it| cx.spawn(attempt(it)))).await?;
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

async fn begin(once: &Once) -> Result<dlock::OnceRun> {
    match once.start().await? {
        OnceStart::Yours(run) => Ok(run),
        other => anyhow::bail!("{other:?}"),
    }
}

async fn work_that_has_begun_is_finished_and_recorded_when_its_caller_is_dropped(
    cx: Context,
) -> Result<()> {
    let once = cx.connect().await?.once("a", LONG_LEASE);
    let ((begun, has_begun), (pay, payment)) = (oneshot::channel(), oneshot::channel::<u32>());
    let charge = once.get_or_run(|_| async {
        let _ = begun.send(());
        anyhow::Ok(payment.await?)
    });
    drop(futures::future::select(Box::pin(charge), has_begun).await);
    assert_eq!(attempt(once.clone()).await?, RunningElsewhere);

    pay.send(17).ok().context("the work goes on")?;
    let retry = once.wait(PATIENCE);
    assert_eq!(retry.get_or_run(|_| async { anyhow::Ok(0) }).await?, 17);
    Ok(())
}

async fn a_record_and_a_ticket_are_not_mistaken_for_each_other(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    locks.mutex("ticket").lock().await?.detach().await?;
    let clash = locks.once("ticket", LONG_LEASE).start().await;
    assert_matches!(clash, Err(Error::WrongKind { found: Kind::Mutex, asked: Kind::Once, .. }));

    assert_eq!(attempt(locks.once("a", LONG_LEASE)).await?, Ran(()));
    assert_eq!(locks.status("a").await?.kind, Some(Kind::Once));
    let clash = soon("it is refused", locks.mutex("a").lock()).await?;
    assert_matches!(clash, Err(Error::WrongKind { found: Kind::Once, asked: Kind::Mutex, .. }));
    assert_eq!(locks.force_unlock("a").await, Ok(true));
    assert_eq!(attempt(locks.once("a", LONG_LEASE)).await?, Ran(()));
    Ok(())
}

async fn waiting_callers_share_one_result_and_one_takes_over_from_a_failure(
    cx: Context,
) -> Result<()> {
    let ((a, b), runs) = (cx.pair().await?, Arc::new(AtomicU32::new(0)));
    let call = |locks: &Client| {
        let (once, runs) = (locks.once("a", LONG_LEASE).wait(PATIENCE), runs.clone());
        let work = async move {
            sleep(A_WHILE).await;
            let run = runs.fetch_add(1, SeqCst);
            anyhow::ensure!(run > 0, "the first try fails");
            Ok(format!("run {run}"))
        };
        cx.spawn(async move { once.get_or_run(|_| work).await })
    };
    let results = futures::future::join_all([&a, &b].repeat(25).into_iter().map(call)).await;
    assert_eq!(results.into_iter().flatten().collect::<Vec<_>>(), ["run 1"; 49]);
    assert_eq!(runs.load(SeqCst), 2);
    Ok(())
}

async fn a_repeat_that_cannot_have_the_result_is_told_why(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let once = |key| locks.once(key, LONG_LEASE);
    let get =
        async |once: Once, text: String| once.get_or_run(|_| async { Ok::<_, Error>(text) }).await;
    let reason =
        async |once: Once| get(once, "again".into()).await.err().and_then(|it| it.reason());

    assert_eq!(get(once("a").fingerprint("one"), "\0é".into()).await?, "\0é");
    assert_eq!(get(once("a").fingerprint("one"), "again".into()).await?, "\0é");
    assert_eq!(reason(once("a").fingerprint("two")).await, Some(Reason::Fingerprint));
    assert_matches!(once("a").fingerprint("two").start().await, Err(Error::BadInput(_)));

    let largest = "x".repeat(dlock::limits::RESULT_BYTES.end() - 2);
    get(once("largest"), largest.clone()).await?;
    assert!(get(once("largest"), "again".into()).await? == largest);
    assert_eq!(get(once("larger"), largest.clone() + "x").await?.len(), largest.len() + 1);
    assert_eq!(reason(once("larger")).await, Some(Reason::NoResult));
    assert_eq!(attempt(once("none")).await?, Ran(()));
    assert_eq!(reason(once("none")).await, Some(Reason::NoResult));

    let _running = begin(&once("running")).await?;
    let timed_out = get(once("running").wait(A_WHILE), "again".into()).await;
    assert_matches!(timed_out, Err(Error::TimedOut(it)) if it.holders().len() == 1);
    Ok(())
}

async fn work_that_ends_just_after_its_hold_is_still_recorded(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let run = begin(&locks.once("a", LONG_LEASE)).await?;
    locks.force_unlock("a").await?;
    assert_matches!(run.finish().await, Err(Error::Lost(_)));
    assert_eq!(attempt(locks.once("a", LONG_LEASE)).await?, DoneBefore);
    Ok(())
}

async fn a_schedule_allows_its_next_run_half_a_period_before_it_is_due(cx: Context) -> Result<()> {
    let (locks, period) = (cx.connect().await?, Duration::from_secs(6));
    let (tick, started) = (locks.once("a", period).scheduled(), Instant::now());
    assert_eq!(attempt(tick.clone()).await?, Ran(()));
    let runs_again = async || Ok(attempt(tick.clone()).await? == Ran(()));
    eventually("it runs again", runs_again).await?;
    assert!(started.elapsed() >= period / 2);
    // That run was early, which brings the schedule forward by a quarter of a period at most.
    let left = locks.status("a").await?.holders[0].lease_left;
    assert!(
        started.elapsed() + left >= period * 5 / 4 - A_WHILE && left <= period + A_WHILE,
        "{left:?}"
    );
    Ok(())
}

async fn a_schedule_knows_its_last_run(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let tick = locks.once("a", LONG_LEASE).scheduled().label("backup");
    assert_eq!(locks.last_run("a").await?, None);
    begin(&tick).await?.exit_code(3).give_up().await?;
    let failed = locks.last_run("a").await?.context("it has run")?;
    assert_eq!(
        (failed.succeeded, failed.exit_code, failed.label.as_str()),
        (Some(false), Some(3), "backup")
    );
    assert_eq!(attempt(tick).await?, Ran(()));
    let last = locks.last_run("a").await?.context("it has run")?;
    assert!(last.succeeded == Some(true) && last.started >= failed.started);
    Ok(())
}

async fn a_run_that_is_not_to_be_retried_counts_from_its_start(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let once = locks.once("a", LONG_LEASE).scheduled().no_retry();
    let run = begin(&once).await?;
    assert_eq!(attempt(once.clone()).await?, RunningElsewhere);
    let standby = cx.spawn(attempt(once.wait(PATIENCE)));
    wait_for_waiters(&locks, "a", 1).await?;
    drop(run);
    assert_eq!(soon("the standby is told", standby).await??, DoneBefore);
    assert_eq!(locks.last_run("a").await?.map(|it| it.succeeded), Some(None));
    Ok(())
}

async fn a_standby_does_not_repeat_a_tick_that_took_most_of_its_period(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let tick = |locks: &Client| locks.once("a", SHORT_LEASE).scheduled().wait(PATIENCE);
    let run = begin(&tick(&a)).await?;
    let standby = cx.spawn(attempt(tick(&b)));
    sleep(SHORT_LEASE * 2 / 3).await;
    run.finish().await?;
    assert_eq!(soon("the standby is told", standby).await??, DoneBefore);
    Ok(())
}

async fn a_shutdown_lets_work_that_has_begun_finish(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (once, (begun, has_begun)) = (ours.once("a", LONG_LEASE), oneshot::channel());
    let charge = once.get_or_run(|_| async {
        let _ = begun.send(());
        sleep(A_WHILE).await;
        anyhow::Ok(4020.1888999999996)
    });
    drop(futures::future::select(Box::pin(charge), has_begun).await);
    ours.shutdown().await;
    let repeat = theirs.once("a", LONG_LEASE).get_or_run(|_| async { anyhow::Ok(0.0) }).await?;
    assert_eq!(repeat, 4020.1888999999996);
    Ok(())
}

async fn work_that_hangs_is_dropped_at_its_max_hold(cx: Context) -> Result<()> {
    let once = cx.connect().await?.once("a", LONG_LEASE).max_hold(A_WHILE);
    let hung = once.run(|_| std::future::pending::<dlock::Result<()>>());
    assert_matches!(soon("it ends", hung).await?, Err(Error::Lost(_)));
    assert_eq!(attempt(once.max_hold(PATIENCE).wait(PATIENCE)).await?, Ran(()));
    Ok(())
}

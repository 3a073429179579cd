//! A server, a runtime or a log that stands still for a while.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use dlock::Write;
use dlock::blocking::Block;
use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    let on_tokio = tests![SINGLE => [a_client_whose_runtime_is_idle_works_elsewhere]]
        .into_iter()
        .map(|test| Test { runs_in: |cell| cell.runtime == dlock::Runtime::Tokio, ..test });
    let general = tests![
        SINGLE, slow => [
            a_queue_keeps_its_order_through_a_stall,
            a_leader_campaigns_again_after_an_outage,
        ],
        SINGLE, own_process => [a_subscriber_that_stalls_has_no_effect_on_a_lock],
        SINGLE => [
            a_hold_that_was_handed_over_gets_its_full_lease_at_once,
            a_frozen_server_does_not_stretch_a_timeout,
            a_shutdown_outlasts_an_acquire_that_is_in_doubt,
        ],
    ];
    general.into_iter().chain(on_tokio).collect()
}

async fn a_queue_keeps_its_order_through_a_stall(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let connect = || cx.builder().response_timeout(Duration::from_secs(2)).connect();
    let (first, served) = (connect().await?, Arc::new(Mutex::new(Vec::new())));
    let (guard, mut waiters) = (first.fair_mutex("a").lock().await?, Vec::new());
    for place in 0..8 {
        let (wait, served) = (connect().await?.fair_mutex("a").lock(), served.clone());
        waiters
            .push(cx.spawn(wait.run(move |_| async move { served.lock().unwrap().push(place) })));
        wait_for_waiters(&first, "a", place + 1).await?;
    }
    cx.server().pause()?;
    sleep(Duration::from_secs(9)).await;
    drop(guard);
    cx.server().resume()?;
    soon("all are served", try_join_all(waiters)).await??;
    assert_eq!(*served.lock().unwrap(), (0..8).collect::<Vec<_>>());
    Ok(())
}

async fn a_hold_that_was_handed_over_gets_its_full_lease_at_once(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let guard = theirs.mutex("a").lock().await?;
    let waiter = cx.spawn(ours.mutex("a").lock());
    wait_for_waiters(&ours, "a", 1).await?;
    drop(guard);
    let _guard = waiter.await?;
    // The first may share a pipeline with the extension, and reads go first in one.
    ours.status("a").await?;
    assert!(ours.status("a").await?.holders[0].lease_left > LONG_LEASE / 2);
    Ok(())
}

async fn a_frozen_server_does_not_stretch_a_timeout(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let _guard = locks.mutex("held").lock().await?;
    cx.server().pause()?;
    let (timeout, started) = (A_WHILE, Instant::now());
    let once = locks.once("once", LONG_LEASE).wait(timeout);
    let errors = futures::join!(
        locks.latch("latch").wait().timeout(timeout),
        locks.pool("pool", ["a"]).acquire().timeout(timeout),
        locks.plain_lock("plain").lock().timeout(timeout),
        locks.force_unlock("held").timeout(timeout),
        once.start(),
    );
    assert_within(timeout + Duration::from_millis(500), started);
    let errors = [errors.0.err(), errors.1.err(), errors.2.err(), errors.3.err(), errors.4.err()];
    assert!(errors.iter().all(|it| matches!(it, Some(Error::Unreachable(_)))), "{errors:?}");
    Ok(())
}

async fn a_leader_campaigns_again_after_an_outage(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?.with_lease(SHORT_LEASE);
    let locks = cx.builder().connect_timeout(Duration::from_secs(1)).connect().await?;
    let (election, mut terms) = (locks.election("a"), Vec::new());
    let lead = election.run("ann", |held| {
        terms.push(held.token());
        let is_first = terms.len() == 1;
        if is_first {
            cx.proxy().refuse();
        }
        futures::future::OptionFuture::from(is_first.then(std::future::pending::<()>))
    });
    let outage = async {
        sleep(Duration::from_secs(8)).await;
        cx.proxy().heal();
    };
    let (led, ()) = soon("it leads again", futures::future::join(lead, outage)).await?;
    assert_eq!(led, Ok(None));
    assert_matches!(terms[..], [first, second] if first < second);
    cx.wait_until_no_keys().await
}

async fn a_shutdown_outlasts_an_acquire_that_is_in_doubt(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.builder().response_timeout(SHORT_LEASE).connect().await?;
    Primitive::Mutex.on(&locks, "a").warm_up().await?;
    let delayed = cx.proxy().on_next_script(Fault::DropRequest(Then::Close));
    let _gave_up = locks.mutex("a").try_lock().await;
    let late = async {
        sleep(A_WHILE).await;
        delayed.deliver()
    };
    let shut_down = async {
        locks.shutdown().await;
        // As if the process had ended.
        cx.proxy().refuse();
    };
    futures::future::join(late, shut_down).await.0?;
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_client_whose_runtime_is_idle_works_elsewhere(cx: Context) -> Result<()> {
    let theirs = cx.connect().await?;
    let use_elsewhere = || {
        let idle = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let locks = idle.block_on(cx.connect())?;
        idle.block_on(Primitive::Mutex.on(&locks, "a").warm_up())?;
        let started = Instant::now();
        let all = async {
            let guard = locks.mutex("a").lock().await?;
            guard.fenced(Write::script("return 1")).await?;
            guard.renew().await?;
            let ran = locks.once("b", LONG_LEASE).run(|_| async { anyhow::Ok(()) }).await?;
            assert_eq!(ran, dlock::OnceOutcome::Ran(()));
            locks.latch("c").try_set_count(1).await?;
            futures::try_join!(locks.latch("c").wait(), async {
                sleep(A_WHILE).await;
                theirs.latch("c").count_down().await
            })?;
            anyhow::Ok(())
        };
        soon("all are answered", all).block()??;
        assert_within(A_WHILE, started);
        anyhow::Ok(())
    };
    std::thread::scope(|scope| scope.spawn(use_elsewhere).join()).expect("it does not panic")
}

async fn a_subscriber_that_stalls_has_no_effect_on_a_lock(cx: Context) -> Result<()> {
    static STALLS: AtomicBool = AtomicBool::new(true);
    let stalled_sink = || {
        while STALLS.load(SeqCst) {
            std::thread::sleep(A_WHILE);
        }
        std::io::sink()
    };
    let warnings =
        tracing_subscriber::filter::Targets::new().with_target("dlock", tracing::Level::WARN);
    let layer = tracing_subscriber::fmt::layer().with_writer(stalled_sink);
    use tracing_subscriber::prelude::*;
    tracing_subscriber::registry().with(layer.with_filter(warnings)).init();

    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let kept = locks.mutex("kept").lock().await?;
    for name in ["a", "b"] {
        let lost = locks.mutex(name).lock().max_hold(A_WHILE).await?;
        soon("it ends", locks.mutex(name).lock()).await??.release().await?;
        drop(lost);
    }
    sleep(SHORT_LEASE).await;
    kept.release().await?;
    STALLS.store(false, SeqCst);
    Ok(())
}

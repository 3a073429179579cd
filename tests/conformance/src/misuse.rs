//! Mistakes and bad luck in the calling program, which must cost no lock.

use std::error::Error as _;

use dlock::error::Reason;
use futures::future::join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [
            a_mistaken_call_on_a_guard_keeps_the_lock,
            a_timeout_says_who_held_the_lock,
            once_a_timeout_has_returned_the_waiter_is_in_nobodys_way,
        ],
        QUEUED => [of_many_attempts_at_one_free_multi_lock_exactly_one_wins],
        SINGLE => [
            a_guard_that_is_left_in_an_error_ends_after_a_lease,
            a_timeout_waits_for_its_slow_withdrawal,
            an_error_has_its_reason_and_its_source,
            a_server_that_cannot_save_is_a_passing_state,
            a_shutdown_keeps_others_out_until_running_work_has_stopped,
        ],
    ]
}

async fn a_mistaken_call_on_a_guard_keeps_the_lock(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let back =
        |error: Option<Error>| error.and_then(|it| it.take_guard()).context("it has the guard");
    let mut guard = back(ours.mutex("a").lock().await?.downgrade().await.err())?;
    guard = back(guard.detach_for(Duration::ZERO).await.err())?;
    if ours.is_quorum() {
        guard = back(guard.detach().await.err())?;
    }
    assert_matches!(guard.give_back(1).await, Err(Error::BadInput(_)));
    assert_matches!(theirs.mutex("a").try_lock().await, Ok(None));
    Ok(guard.release().await?)
}

async fn a_guard_that_is_left_in_an_error_ends_after_a_lease(cx: Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let _logged = locks.mutex("a").lock().await?.downgrade().await;
    let taken_back = locks.mutex("b").lock().await?.downgrade().await.err();
    let taken_back = taken_back.and_then(|it| it.take_guard()).context("it has the guard")?;
    soon("it ends", locks.mutex("a").lock()).await??.release().await?;
    sleep(A_WHILE).await;
    Ok(taken_back.release().await?)
}

async fn a_timeout_says_who_held_the_lock(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let guard = theirs.mutex("b").lock().label("order 17").await?;
    for wait in [ours.mutex("b").lock(), ours.multi(["a", "b"]).lock()] {
        let error = wait.timeout(SHORT_LEASE / 3).await.err().context("it is taken")?;
        assert!(error.is_transient() && error.to_string().contains("as \"order 17\""), "{error}");
        assert_matches!(error, Error::TimedOut(it) if it == "b" && it.holders()[0].token == Some(guard.token()));
    }
    Ok(())
}

async fn once_a_timeout_has_returned_the_waiter_is_in_nobodys_way(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let mut guard = a.mutex("a").lock().await?;
    for _ in 0..30 {
        let waiting = cx.spawn(b.mutex("a").lock().timeout(Duration::from_millis(5)));
        if let Err(Error::TimedOut(_)) = waiting.await {
            guard.release().await?;
            guard = a.mutex("a").try_lock().await?.context("B is in the way")?;
        }
    }
    Ok(())
}

async fn a_timeout_waits_for_its_slow_withdrawal(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (a, b) = (cx.direct().connect().await?, cx.connect().await?);
    let _guard = a.mutex("a").lock().await?;
    b.status("a").await?;
    let waiting = cx.spawn(b.mutex("a").lock().timeout(SHORT_LEASE / 2));
    wait_for_waiters(&a, "a", 1).await?;
    cx.proxy().set_latency(A_WHILE / 3);
    assert_matches!(waiting.await, Err(Error::TimedOut(_)));
    assert_eq!(a.status("a").await?.waiters, []);
    Ok(())
}

async fn of_many_attempts_at_one_free_multi_lock_exactly_one_wins(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    for round in 0..40 {
        let names = ["x", "y", "z"].map(|name| format!("{name}{round}"));
        let tasks = [&a, &a, &b].repeat(if round == 0 { 50 } else { 4 }).into_iter();
        let attempts = join_all(tasks.map(|locks| cx.spawn(locks.multi(&names).try_lock()))).await;
        let winners: Vec<_> = attempts.into_iter().filter_map(Result::transpose).collect();
        assert_matches!(winners[..], [Ok(_)]);
    }
    Ok(())
}

async fn an_error_has_its_reason_and_its_source(cx: Context) -> Result<()> {
    let cx =
        cx.with_own_servers(&Options::default().server(Server::builder().password("right")))?;
    let wrong = cx.builder().password("wrong").connect().await.err().context("it is refused")?;
    assert_eq!(wrong.reason(), Some(Reason::Password));

    cx.server().kill()?;
    let down = cx.builder().connect_timeout(A_WHILE).connect().await.err().context("it is down")?;
    assert_eq!(down.reason(), Some(Reason::Connection));
    assert!(down.source().is_some_and(|source| down.to_string().contains(&source.to_string())));
    Ok(())
}

async fn a_server_that_cannot_save_is_a_passing_state(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (locks, server) = (cx.connect().await?, cx.server());
    locks.mutex("a").lock().await?.release().await?;
    // A snapshot cannot take the place of a folder.
    let setting = |name| {
        Ok::<_, anyhow::Error>(server.query::<(String, String)>(&["CONFIG", "GET", name])?.1)
    };
    let snapshot = std::path::Path::new(&setting("dir")?).join(setting("dbfilename")?);
    let _ = std::fs::remove_file(&snapshot);
    std::fs::create_dir(&snapshot)?;
    server.set_config("save", "3600 1")?;
    server.query::<()>(&["BGSAVE"])?;
    eventually("it fails", async || Ok(server.info("rdb_last_bgsave_status")? == "err")).await?;
    let refused = locks.mutex("a").lock().timeout(A_WHILE).await;
    assert_matches!(refused, Err(error) if error.is_transient() && error.reason() == Some(Reason::Persistence));

    let waiting = cx.spawn(locks.mutex("a").lock());
    server.set_config("save", "")?;
    Ok(soon("it is granted", waiting).await??.release().await?)
}

async fn a_shutdown_keeps_others_out_until_running_work_has_stopped(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let at_work = ours.mutex("a").lock().await?;
    at_work.wind_down_on_loss();
    let _closing = cx.spawn(async move { ours.shutdown().await });
    soon("it is told", at_work.lost()).await?;
    let mut next = theirs.mutex("a").lock();
    assert!(stays_pending(&mut next).await);
    drop(at_work);
    Ok(soon("it passes on", next).await??.release().await?)
}

//! What is particular to `memory://`. The conformance suite shows that its locks work.

use std::time::Duration;

use dlock::blocking::Block;
use dlock::memory::Server;
use dlock::{Backend, Client, Error, Result, Runtime, Value, Write};

/// No renewal is due within a test, so none can be what notices a loss.
const LONG_LEASE: Duration = Duration::from_secs(3600);
const PATIENCE: Duration = Duration::from_secs(40);

async fn connect(server: &Server) -> Result<Client> {
    dlock::builder(server).lease(LONG_LEASE).connect().await
}

async fn is_free(url: &str) -> Result<bool> {
    Ok(!dlock::connect(url).await?.status("a").await?.is_locked())
}

#[tokio::test]
async fn only_a_named_server_is_shared() -> Result<()> {
    let builder = dlock::builder("memory://");
    let _private = builder.clone().connect().await?.mutex("a").lock().await?;
    assert!(builder.connect().await?.mutex("a").try_lock().await?.is_some());

    let _shared = connect(&Server::named("one")).await?.mutex("a").lock().await?;
    assert!(!is_free("memory://one").await? && !is_free(" MEMORY://one\n").await?);
    assert!(is_free("memory://two").await? && is_free("memory://").await?);
    Ok(())
}

#[tokio::test]
async fn a_revoked_lock_is_lost_at_once_and_alone() -> Result<()> {
    let server = Server::new();
    let locks = dlock::builder(&server).prefix("shop:").lease(LONG_LEASE).connect().await?;
    let bystander = locks.mutex("block:0").lock().await?;
    let mut guards = Vec::new();
    for name in 0..50 {
        guards.push(locks.mutex(name.to_string()).lock().await?);
    }
    // Each of these meets the renewals that the one before it has set off.
    assert!((0..50).all(|name| server.revoke(&name.to_string())));
    assert!(!server.revoke("0"));
    for guard in guards {
        tokio::time::timeout(PATIENCE, guard.lost()).await.expect("the holder is told");
    }
    bystander.release().await
}

#[tokio::test]
async fn a_revoked_lock_goes_to_its_waiter_and_takes_no_more_writes() -> Result<()> {
    let server = Server::new();
    let (ours, theirs) = (connect(&server).await?, connect(&server).await?);
    let (guard, waiter) = (ours.mutex("a").lock().await?, tokio::spawn(theirs.mutex("a").lock()));
    while ours.status("a").await?.waiters.is_empty() {}
    server.command(&["SET", "left", "2"])?;
    guard.fenced(Write::command("DECR").key("left")).await?;

    server.revoke("a");
    assert!(waiter.await.unwrap()?.token() > guard.token());
    let late = guard.fenced(Write::command("DECR").key("left")).await;
    assert_eq!(late, Err(Error::Lost("a".into())));
    assert_eq!(server.command(&["GET", "left"])?, Value::Bytes("1".into()));
    assert!(matches!(server.command(&["LPUSH", "list", "1"]), Err(Error::Refused(_))));
    Ok(())
}

#[tokio::test]
async fn a_hold_outlasts_a_stop_that_is_shorter_than_its_lease() -> Result<()> {
    let server = Server::new();
    let locks = connect(&server).await?;
    let guard = locks.mutex("a").lock().await?;
    server.stop();
    let (refused, newcomer) = tokio::join!(locks.mutex("b").try_lock(), connect(&server));
    assert!(matches!(refused, Err(Error::Unreachable(cause)) if cause.contains("stopped")));
    assert!(matches!(newcomer, Err(Error::Unreachable(_))));

    server.start();
    assert!(connect(&server).await?.mutex("a").try_lock().await?.is_none());
    guard.renew().await?;
    guard.release().await
}

#[tokio::test(start_paused = true)]
async fn a_paused_clock_times_nothing_out_and_ends_no_lease() -> Result<()> {
    let server = Server::new();
    let (ours, theirs) = (connect(&server).await?, connect(&server).await?);
    let (guard, waiter) = (ours.mutex("a").lock().await?, tokio::spawn(theirs.mutex("a").lock()));
    tokio::time::sleep(2 * LONG_LEASE).await;
    assert!(guard.is_held() && !waiter.is_finished());
    guard.release().await?;

    let guard = waiter.await.unwrap()?;
    let timed_out = ours.mutex("a").lock().timeout(Duration::from_millis(50)).await;
    assert!(matches!(timed_out, Err(Error::TimedOut(_))), "{timed_out:?}");
    server.revoke("a");
    guard.lost().await;
    Ok(())
}

#[test]
fn it_blocks_on_any_runtime_whichever_client_is_chosen() -> Result<()> {
    for &runtime in Runtime::ALL {
        let server = Server::new();
        let builder = dlock::builder(&server).runtime(runtime).lease(LONG_LEASE);
        let chosen = Backend::ALL.iter().map(|&backend| builder.clone().backend(backend));
        for builder in chosen.chain([builder.clone()]) {
            let guard = builder.connect_blocking()?.mutex("a").lock().block()?;
            assert!(server.revoke("a"));
            guard.lost().block();
        }
    }
    Ok(())
}

#[tokio::test]
async fn what_it_cannot_be_is_a_clear_error() {
    let memory = || dlock::builder("memory://");
    for (builder, word) in [
        (dlock::quorum(["memory://a", "memory://b", "memory://c"]), "quorum"),
        (memory().database(1), "database"),
        (memory().tls_root_ca("BEGIN CERTIFICATE"), "certificates"),
        (memory().custom_backend(dlock_memory::Server::new()), "custom"),
    ] {
        let error = builder.connect().await.err();
        assert!(
            matches!(&error, Some(Error::BadInput(cause)) if cause.contains(word)),
            "{error:?}"
        );
    }
}

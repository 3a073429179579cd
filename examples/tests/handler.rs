//! An axum handler, tested with no Redis.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use dlock::memory::Server;
use dlock::{Client, Error};
use tower::ServiceExt;

/// Stands for work that takes far longer than a test.
async fn rebuild(State(locks): State<Client>) -> StatusCode {
    let work = |_| tokio::time::sleep(Duration::from_secs(60));
    match locks.mutex("index").lock().timeout(Duration::ZERO).run(work).await {
        Ok(()) => StatusCode::OK,
        Err(Error::TimedOut(_)) => StatusCode::CONFLICT,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn post_rebuild(locks: Client) -> StatusCode {
    let app = Router::new().route("/rebuild", post(rebuild)).with_state(locks);
    app.oneshot(Request::post("/rebuild").body(Body::empty()).unwrap()).await.unwrap().status()
}

#[tokio::test(start_paused = true)]
async fn one_rebuild_runs_at_a_time() -> dlock::Result<()> {
    let locks = dlock::connect("memory://").await?;
    let running = locks.mutex("index").lock().await?;
    assert_eq!(post_rebuild(locks.clone()).await, StatusCode::CONFLICT);
    running.release().await?;
    assert_eq!(post_rebuild(locks).await, StatusCode::OK);
    Ok(())
}

#[tokio::test]
async fn a_rebuild_stops_when_its_lock_is_lost() -> dlock::Result<()> {
    let server = Server::new();
    let locks = dlock::connect(&server).await?;
    let response = tokio::spawn(post_rebuild(locks.clone()));
    while !locks.status("index").await?.is_locked() {}
    server.revoke("index");
    assert_eq!(response.await.unwrap(), StatusCode::SERVICE_UNAVAILABLE);
    Ok(())
}

#[tokio::test]
async fn no_rebuild_starts_while_the_server_is_down() -> dlock::Result<()> {
    let server = Server::new();
    let locks = dlock::connect(&server).await?;
    server.stop();
    assert_eq!(post_rebuild(locks).await, StatusCode::SERVICE_UNAVAILABLE);
    Ok(())
}

//! A flash sale as a web service. Run several against one `DLOCK_URL`, and `POST /buy` to each.
//!
//! On SIGTERM or Ctrl-C it stops accepting, gives open requests a moment, and frees its locks.

use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use dlock::{Client, Error, Write};
use dlock_examples::Redis;
use futures::FutureExt;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::signal::unix::{SignalKind, signal};

const STOCK_KEY: &str = "dlock-example:{sale}:stock";
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Shop {
    locks: Client,
    store: MultiplexedConnection,
}

/// The stock that is left after this order, or `None` if it is sold out.
async fn sell_one(Shop { locks, mut store }: Shop) -> anyhow::Result<Option<u32>> {
    let guard = locks.mutex("{sale}").lock().timeout(Duration::from_secs(10)).await?;
    let stock: u32 = store.get(STOCK_KEY).await?;
    let Some(left) = stock.checked_sub(1) else { return Ok(None) };
    guard.fenced(Write::command("SET").key(STOCK_KEY).arg(left)).await?;
    Ok(Some(left))
}

async fn buy(State(shop): State<Shop>) -> (StatusCode, String) {
    match sell_one(shop).await {
        Ok(Some(left)) => (StatusCode::OK, format!("sold, {left} left\n")),
        Ok(None) => (StatusCode::GONE, "sold out\n".into()),
        Err(error) => match error.downcast_ref() {
            Some(Error::TimedOut(_) | Error::Lost(_) | Error::ShutDown) => {
                (StatusCode::SERVICE_UNAVAILABLE, "nothing was sold; try again\n".into())
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let mut store = redis::Client::open(&*redis.url)?.get_multiplexed_async_connection().await?;
    store.set_nx::<_, _, ()>(STOCK_KEY, 100).await?;

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stopping = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let stopping = stopping.shared();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}/buy", listener.local_addr()?);
    let app =
        Router::new().route("/buy", post(buy)).with_state(Shop { locks: locks.clone(), store });
    let mut server = tokio::spawn(
        axum::serve(listener, app).with_graceful_shutdown(stopping.clone()).into_future(),
    );

    stopping.await;
    let drained = tokio::time::timeout(GRACE, &mut server).await;
    // Requests that still wait for the lock now fail with `ShutDown`, and so get their reply.
    locks.shutdown().await;
    match drained {
        Ok(served) => Ok(served??),
        Err(_) => Ok(server.await??),
    }
}

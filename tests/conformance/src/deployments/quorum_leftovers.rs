//! RedLock: a hold that was given up stays on no server that is within reach.

use dlock::{Guard, Runtime};
use dlock_testkit::{Proxy, Request};
use futures::FutureExt;

use super::quorum::{has_lock, reaches};
use crate::harness::prelude::*;

const DELAY: Duration = Duration::from_secs(1);

pub fn tests() -> Vec<Test> {
    let on_tokio = tests![QUORUM => [an_attempt_is_undone_before_its_caller_can_exit]]
        .into_iter()
        .map(|test| Test { runs_in: |cell| cell.runtime == Runtime::Tokio, ..test });
    let general = tests![QUORUM => [
        a_release_that_overtakes_a_slow_grant_is_repeated,
        an_undo_that_overtakes_the_loading_of_the_script_is_repeated,
        a_release_that_is_lost_with_its_connection_is_repeated,
        an_undo_that_is_lost_with_its_connection_is_repeated,
    ]];
    general.into_iter().chain(on_tokio).collect()
}

fn is_for_stock(request: &Request) -> bool {
    request.contains("stock")
}

fn first_server(cx: &Context) -> (&Server, &Proxy) {
    (&cx.deployment().servers()[0], &cx.deployment().proxies()[0])
}

/// Opens a client's connections and loads the script.
async fn warm_client(cx: &Context) -> Result<Client> {
    let locks = cx.connect().await?;
    let guard = locks.mutex("warm").lock().await?;
    reaches(cx, first_server(cx).0).await?;
    guard.release().await?;
    cx.wait_until_no_keys().await?;
    sleep(A_WHILE).await;
    Ok(locks)
}

/// Holds the stock on all servers but the first, which so grants it to any attempt.
async fn hold_on_the_others(cx: &Context) -> Result<(Guard, Proxy)> {
    let (cut_off, mut urls) = (Proxy::start(first_server(cx).0.port())?, cx.urls());
    cut_off.refuse();
    urls[0] = cut_off.url();
    Ok((cx.with_urls(urls).connect().await?.mutex("stock").lock().await?, cut_off))
}

async fn leaves_the_first_server(cx: &Context) -> Result<()> {
    sleep(A_WHILE).await;
    eventually("the grant is undone", async || Ok(!has_lock(cx, first_server(cx).0)?)).await
}

/// The acquire travels on the caller's connection, and its clean-up on the watchdog's.
async fn a_release_that_overtakes_a_slow_grant_is_repeated(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = warm_client(&cx).await?;
    let delayed = first_server(&cx).1.on_next(is_for_stock, Fault::DelayRequest(DELAY));

    drop(locks.mutex("stock").lock().now_or_never());
    wait_until_fired(&delayed).await?;
    sleep(DELAY + A_WHILE).await;
    cx.wait_until_no_keys().await
}

/// The attempt finds no script and is sent again. Its undo finds the script that another loaded.
async fn an_undo_that_overtakes_the_loading_of_the_script_is_repeated(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let ((server, proxy), (locks, loader)) = (first_server(&cx), cx.pair().await?);
    let _holder = hold_on_the_others(&cx).await?;
    server.query::<()>(&["SCRIPT", "FLUSH"])?;
    proxy.on_next(is_for_stock, Fault::DelayReply(DELAY * 2));
    proxy.on_next(is_for_stock, Fault::DelayRequest(DELAY));

    assert!(locks.mutex("stock").try_lock().await?.is_none());
    sleep(A_WHILE).await;
    loader.mutex("orders").lock().await?.release().await?;
    sleep(DELAY * 2).await;
    leaves_the_first_server(&cx).await
}

async fn a_release_that_is_lost_with_its_connection_is_repeated(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (server, proxy) = first_server(&cx);
    let guard = warm_client(&cx).await?.mutex("stock").lock().await?;
    reaches(&cx, server).await?;
    sleep(A_WHILE).await;
    let lost = proxy.on_next(is_for_stock, Fault::DropRequest(Then::Close));

    guard.release().await?;
    wait_until_fired(&lost).await?;
    leaves_the_first_server(&cx).await
}

async fn an_undo_that_is_lost_with_its_connection_is_repeated(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (locks, proxy) = (warm_client(&cx).await?, first_server(&cx).1);
    let _holder = hold_on_the_others(&cx).await?;
    // So that the attempt has left before its undo is made, and they do not share a call.
    cx.deployment().proxies()[1..].iter().for_each(|other| other.set_latency(DELAY));
    proxy.on_next(is_for_stock, Fault::Observe);
    let lost = proxy.on_next(is_for_stock, Fault::DropRequest(Then::Close));

    assert!(locks.mutex("stock").try_lock().await?.is_none());
    wait_until_fired(&lost).await?;
    leaves_the_first_server(&cx).await
}

/// A caller may exit next, or, as here, block the only thread.
async fn an_attempt_is_undone_before_its_caller_can_exit(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let program = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (locks, _holder) = (warm_client(&cx).await?, hold_on_the_others(&cx).await?);
            let caller = async move {
                assert!(locks.mutex("stock").try_lock().await?.is_none());
                futures::executor::block_on(leaves_the_first_server(&cx))
            };
            tokio::spawn(caller).await?
        })
    });
    program.join().expect("it does not panic")
}

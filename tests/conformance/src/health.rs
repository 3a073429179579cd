//! Starting while the server is down, and saying what is wrong.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [a_lazy_client_works_at_once_and_its_health_leaves_nothing],
        SINGLE => [
            a_lazy_client_starts_while_its_server_is_down,
            health_gives_the_reason_that_no_lock_could_be_granted,
            health_answers_in_time_when_the_server_does_not,
            a_loss_has_its_cause,
        ],
        &[Topology::Cluster] => [a_lazy_client_finds_a_cluster_behind_a_plain_url],
    ]
}

async fn a_lazy_client_works_at_once_and_its_health_leaves_nothing(cx: Context) -> Result<()> {
    cx.builder().connect_lazy()?.mutex("a").lock().await?.release().await?;
    cx.builder().connect_lazy()?.health().await?;
    cx.wait_until_no_keys().await
}

async fn a_lazy_client_finds_a_cluster_behind_a_plain_url(cx: Context) -> Result<()> {
    let builder = cx.builder_for(cx.deployment().servers()[0].url());
    let lazy = builder.connect_timeout(PATIENCE).connect_lazy()?;
    let names = || (0..20).map(|number| number.to_string());
    let _guards =
        futures::future::try_join_all(names().map(|name| lazy.mutex(name).lock())).await?;
    let other = cx.connect().await?;
    for name in names() {
        assert_matches!(other.mutex(name).try_lock().await, Ok(None));
    }
    Ok(())
}

async fn a_lazy_client_starts_while_its_server_is_down(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    cx.proxy().refuse();
    assert_matches!(cx.builder().lease(Duration::ZERO).connect_lazy(), Err(Error::BadInput(_)));
    let locks = cx.builder().connect_timeout(SLACK).connect_lazy()?;
    assert_matches!(locks.health().await, Err(Error::Unreachable(_)));
    assert_matches!(locks.mutex("a").try_lock().await, Err(Error::Unreachable(_)));
    cx.proxy().heal();
    eventually("it is healthy", async || Ok(locks.health().await.is_ok())).await?;
    Ok(locks.mutex("a").lock().await?.release().await?)
}

async fn health_gives_the_reason_that_no_lock_could_be_granted(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    locks.health().await?;
    cx.server().query::<()>(&["CONFIG", "SET", "maxmemory", "1"])?;
    assert_matches!(locks.health().await, Err(Error::Refused(cause)) if cause.contains("OOM"));

    cx.server().set_config("maxmemory", "1gb")?;
    cx.server().set_config("maxmemory-policy", "allkeys-lru")?;
    let is_unsafe = async || Ok(matches!(locks.health().await, Err(Error::UnsafeServer(_))));
    eventually("it is unsafe", is_unsafe).await?;
    assert!(!locks.status("a").await?.is_locked());

    cx.server().set_config("maxmemory-policy", "noeviction")?;
    eventually("it is healthy", async || Ok(locks.health().await.is_ok())).await?;
    cx.server().query::<()>(&["FLUSHALL"])?;
    let is_paused = async || Ok(matches!(locks.health().await, Err(Error::Paused { .. })));
    eventually("it is paused", is_paused).await
}

async fn health_answers_in_time_when_the_server_does_not(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    cx.proxy().blackhole();
    let locks = cx.builder().connect_timeout(PATIENCE).response_timeout(SLACK).connect_lazy()?;
    let asked_at = Instant::now();
    assert_matches!(locks.health().await, Err(Error::Unreachable(_)));
    assert_within(SLACK, asked_at);
    Ok(())
}

async fn a_loss_has_its_cause(cx: Context) -> Result<()> {
    let server = Server::builder().password("old");
    let cx = cx.with_own_servers(&Options::default().server(server).proxied())?;
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let (forced, locked_out) = (locks.mutex("a").lock().await?, locks.mutex("b").lock().await?);
    cx.connect().await?.force_unlock("a").await?;
    soon("it is lost", forced.lost()).await?;
    assert_matches!(forced.release().await, Err(Error::Lost(loss)) if loss.reason() == dlock::error::LossReason::Revoked);

    cx.server().query::<()>(&["CONFIG", "SET", "requirepass", "new"])?;
    cx.proxy().cut();
    soon("it is lost", locked_out.lost()).await?;
    assert_matches!(locked_out.release().await, Err(error @ Error::Lost(_)) if error.to_string().contains("WRONGPASS"));
    Ok(())
}

//! RedLock: majorities, frozen servers and restarts.

use dlock::PauseCause;
use dlock_testkit::Proxy;

use super::{is_taken, renews};
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![QUORUM => [
        a_frozen_server_delays_nothing_and_keeps_no_late_grant,
        a_long_hold_outlives_a_restart_of_every_server,
        a_distant_server_decides_while_a_near_one_has_just_restarted,
        a_restarted_server_does_not_vote_for_a_second_holder,
        a_restart_from_an_old_snapshot_counts_as_a_restart,
        a_flushed_server_does_not_vote_for_a_second_holder,
        tokens_rise_across_different_majorities,
        no_majority_is_an_error_and_leaves_nothing,
        the_same_server_twice_is_an_error,
    ], QUORUM, slow => [
        a_spare_that_has_long_been_up_does_not_vote_for_a_second_holder,
        restarted_servers_vote_again_after_the_horizon_whatever_the_lease,
    ]]
}

fn own(cx: &Context) -> Result<Context> {
    cx.with_own_servers(&Options::default())
}

pub(super) fn has_lock(cx: &Context, server: &Server) -> Result<bool> {
    Ok(!server.keys(&cx.lock_key("*"))?.is_empty())
}

pub(super) async fn reaches(cx: &Context, server: &Server) -> Result<()> {
    eventually("the server has the hold", async || has_lock(cx, server)).await
}

async fn a_frozen_server_delays_nothing_and_keeps_no_late_grant(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    // Anything that waited for the frozen server would outlast the test's patience.
    let patient =
        || cx.builder().connect_timeout(PATIENCE * 3).response_timeout(PATIENCE * 3).connect();
    let before = patient().await?;
    before.mutex("stock").lock().await?.release().await?;
    let frozen = &cx.deployment().servers()[0];
    // A request that has to be sent again with its script can be overtaken by its release.
    frozen.query::<()>(&["SCRIPT", "FLUSH"])?;
    frozen.pause()?;

    let work = async {
        let after = patient().await?;
        for (holder, other) in [(&before, &after), (&after, &before)] {
            let guard = holder.mutex("stock").lock().await?;
            assert!(other.mutex("stock").try_lock().await?.is_none());
            guard.release().await?;
        }
        anyhow::Ok(after)
    };
    let after = soon("the majority has served", work).await??;
    frozen.resume()?;
    sleep(A_WHILE).await;
    cx.wait_until_no_keys().await?;
    futures::join!(before.shutdown(), after.shutdown());
    Ok(())
}

async fn a_long_hold_outlives_a_restart_of_every_server(cx: Context) -> Result<()> {
    let cx = own(&cx.with_lease(SHORT_LEASE))?;
    let guard = cx.connect().await?.mutex("stock").lock().await?;
    for server in cx.deployment().servers() {
        server.restart()?;
        sleep(SHORT_LEASE).await;
        reaches(&cx, server).await?;
    }
    renews(&guard).await?;
    assert!(is_taken(&cx.connect().await?, "stock").await?);
    Ok(())
}

async fn a_distant_server_decides_while_a_near_one_has_just_restarted(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (locks, servers) = (cx.connect().await?, cx.deployment().servers());
    let guard = locks.mutex("stock").lock().await?;
    for server in servers {
        reaches(&cx, server).await?;
    }
    cx.deployment().proxies()[1].set_latency(A_WHILE);
    servers[2].restart()?;

    let is_repaired = async || renews(&guard).await.and_then(|()| has_lock(&cx, &servers[2]));
    eventually("the restarted server has the hold", is_repaired).await?;
    assert!(!is_taken(&cx.connect().await?, "orders").await?);
    Ok(())
}

/// A holder's majority was servers 0 and 1. Then 0 is out of reach, and 1 loses its data.
async fn loses_its_majority(
    cx: &Context,
    lose_data: impl FnOnce(&Server) -> dlock_testkit::Result<()>,
) -> Result<()> {
    let [gone, forgetful, outside] = cx.deployment().servers() else { anyhow::bail!("not three") };
    let early = cx.connect().await?;
    // The holder never reaches server 2, and cannot claim back on server 1.
    let (cut_later, cut_off) = (Proxy::start(forgetful.port())?, Proxy::start(outside.port())?);
    cut_off.refuse();
    let holder = cx.with_urls(vec![gone.url(), cut_later.url(), cut_off.url()]).connect().await?;
    // A name for each contender, or the second could meet what the first has yet to undo.
    let names = ["stock", "orders"];
    let guard = holder.multi(names).lock().await?;
    gone.kill()?;
    cut_later.refuse();
    lose_data(forgetful)?;
    assert!(!has_lock(cx, outside)?);

    for (locks, name) in [early, cx.connect().await?].into_iter().zip(names) {
        let refused = locks.mutex(name).try_lock().await;
        assert!(guard.is_held(), "the first holder is gone");
        assert!(!matches!(refused, Ok(Some(_))), "{name} has two holders");
        assert_matches!(refused, Err(Error::Paused { cause: PauseCause::DataLoss, .. }));
    }
    Ok(())
}

async fn a_restarted_server_does_not_vote_for_a_second_holder(cx: Context) -> Result<()> {
    loses_its_majority(&own(&cx)?, Server::restart).await
}

async fn a_flushed_server_does_not_vote_for_a_second_holder(cx: Context) -> Result<()> {
    loses_its_majority(&own(&cx)?, |server| server.query(&["FLUSHALL"])).await
}

async fn a_spare_that_has_long_been_up_does_not_vote_for_a_second_holder(
    cx: Context,
) -> Result<()> {
    let (cx, spare) = (cx.with_proxy()?, Server::start()?);
    // Only its first run is known to have had no locks.
    spare.restart()?;
    let _founder = cx.connect().await?;
    // Longer than members may take to start together.
    sleep(Duration::from_secs(3) + SLACK).await;
    loses_its_majority(&cx, |_| {
        cx.deployment().proxies()[1].redirect(spare.port());
        Ok(())
    })
    .await
}

async fn a_restart_from_an_old_snapshot_counts_as_a_restart(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let snapshot = &cx.deployment().servers()[1];
    cx.connect().await?;
    eventually("it has a term", async || Ok(!snapshot.keys(&cx.unique("term"))?.is_empty()))
        .await?;
    snapshot.query::<()>(&["SAVE"])?;
    loses_its_majority(&cx, Server::restart).await
}

async fn restarted_servers_vote_again_after_the_horizon_whatever_the_lease(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx.with_horizon(SHORT_HORIZON).with_lease(Duration::from_secs(86_400)))?;
    let (locks, servers) = (cx.connect().await?, cx.deployment().servers());
    locks.mutex("stock").lock().await?.release().await?;
    let restarted_at = Instant::now();
    servers[..2].iter().try_for_each(Server::restart)?;
    let is_reported = async || {
        let is_paused = |it: &dlock::ServerReport| matches!(it.grants, Err(Error::Paused { .. }));
        Ok(locks.servers().await.into_iter().filter(is_paused).count() == 2)
    };
    eventually("both are reported as paused", is_reported).await?;
    drop(soon("the pause ends", locks.mutex("stock").lock()).await??);
    assert!(restarted_at.elapsed() >= SHORT_HORIZON);
    Ok(())
}

async fn tokens_rise_across_different_majorities(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let (stock, servers) = (cx.connect().await?.mutex("stock"), cx.deployment().servers());
    // As if this server's clock were years ahead.
    let far_ahead = 4_000_000_000_000_000_u64;
    servers[0].query::<()>(&["SET", &cx.unique("token"), &far_ahead.to_string()])?;
    servers[2].pause()?;
    let first = stock.lock().await?.token();
    servers[2].resume()?;
    servers[0].kill()?;
    assert!(first > far_ahead && stock.lock().await?.token() > first);
    Ok(())
}

async fn no_majority_is_an_error_and_leaves_nothing(cx: Context) -> Result<()> {
    let cx = own(&cx)?;
    let locks = cx.builder().connect_timeout(Duration::from_secs(3)).connect().await?;
    let servers = cx.deployment().servers();
    servers[1..].iter().try_for_each(Server::kill)?;
    let refused = locks.mutex("stock").try_lock().await;
    assert_matches!(refused, Err(Error::Unreachable(cause)) if cause.contains("no majority"));
    eventually("the lone grant is undone", async || Ok(!has_lock(&cx, &servers[0])?)).await
}

async fn the_same_server_twice_is_an_error(cx: Context) -> Result<()> {
    let urls = cx.urls();
    for again in [urls[0].clone(), urls[0].replace("127.0.0.1", "localhost")] {
        let twice = cx
            .configure(dlock::quorum([&urls[0], &again, &urls[1]]))
            .prefix(cx.unique(&again.len().to_string()));
        assert_matches!(twice.connect().await, Err(Error::BadInput(cause)) if cause.contains("same server"));
    }
    Ok(())
}

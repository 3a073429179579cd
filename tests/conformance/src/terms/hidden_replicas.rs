//! Hosted servers that say little about their replicas, or do not wait for them.

use dlock_testkit::Proxy;

use super::{TRUST, wait_until_confirmed, wait_until_in_step};
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Replicated], slow => [
        a_server_that_hides_its_run_id_is_refused_unless_its_replicas_are_counted,
        a_replica_that_is_counted_and_not_listed_still_has_to_confirm,
        hidden_replicas_give_one_holder_through_a_failover,
        a_hidden_wait_gives_one_holder_through_a_failover,
    ]]
}

fn hide(fields: &[&str], server: &Server) -> Result<Proxy> {
    let proxy = Proxy::start(server.port())?;
    proxy.hide_info_fields(fields);
    Ok(proxy)
}

async fn a_server_that_hides_its_run_id_is_refused_unless_its_replicas_are_counted(
    cx: Context,
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let [primary, replica] = cx.deployment().servers() else { anyhow::bail!("not two") };
    let address = hide(&["run_id"], primary)?;
    let builder = cx.builder_for(address.url());
    let refused = builder.clone().connect().await;
    assert_matches!(refused, Err(Error::UnsafeServer(cause)) if cause.contains(".replicas(n)"));

    let locks = builder.replicas(1).connect().await?;
    drop(locks.mutex("confirmed").lock().await?);
    replica.pause()?;
    assert_matches!(locks.mutex("unconfirmed").try_lock().await, Err(Error::Unconfirmed(_)));
    Ok(())
}

async fn a_replica_that_is_counted_and_not_listed_still_has_to_confirm(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let [primary, replica] = cx.deployment().servers() else { anyhow::bail!("not two") };
    let address = hide(&["slave0"], primary)?;
    let locks = cx.builder_for(address.url()).connect().await?;
    replica.pause()?;
    let guard = locks.mutex("stock").lock().await?;
    sleep(SLACK).await;
    assert!(guard.valid_for() <= TRUST);
    replica.resume()?;
    wait_until_confirmed(&cx, &guard).await
}

async fn hidden_replicas_give_one_holder_through_a_failover(cx: Context) -> Result<()> {
    let fields = [
        "connected_slaves",
        "slave0",
        "master_replid",
        "master_replid2",
        "master_repl_offset",
        "second_repl_offset",
    ];
    fail_over_to_a_replica_that_lacks_a_lock(cx, |address| address.hide_info_fields(&fields)).await
}

async fn a_hidden_wait_gives_one_holder_through_a_failover(cx: Context) -> Result<()> {
    fail_over_to_a_replica_that_lacks_a_lock(cx, |address| address.hide_command("WAIT")).await
}

async fn fail_over_to_a_replica_that_lacks_a_lock(
    cx: Context,
    disguise: impl Fn(&Proxy),
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_horizon(SHORT_HORIZON);
    let replicated = cx.deployment().as_replicated().context("it has replicas")?;
    let (primary, replica) = (replicated.primary(), replicated.replicas()[0]);
    let [old, new] = [Proxy::start(primary.port())?, Proxy::start(replica.port())?];
    [&old, &new].into_iter().for_each(disguise);
    let locks = cx.builder_for(old.url()).connect().await?;
    let in_use = locks.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    wait_until_confirmed(&cx, &in_use).await?;

    replicated.link(replica)?.blackhole();
    let guard = locks.mutex("stock").lock().await?;
    wait_until_confirmed(&cx, &guard).await?;
    primary.kill()?;
    replicated.promote(replica)?;
    let there = cx.builder_for(new.url()).connect().await?;
    let next = soon("the pause ends", there.mutex("stock").lock()).await??;
    assert!(!guard.is_held());
    assert!(next.token() > guard.token());
    Ok(())
}

//! Slots that move while a Cluster node has a pause.

use anyhow::ensure;
use dlock_testkit::{Cluster, redis};

use super::wait_until_in_step;
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Cluster], slow => [
        a_pause_outlasts_the_draining_of_its_node,
        the_slots_of_a_dead_node_are_paused_on_the_node_that_is_given_them,
        a_node_that_is_reset_after_its_draining_causes_no_pause,
        a_node_in_a_pause_does_not_cut_short_that_of_a_slot_it_gains,
        a_failover_pauses_a_slot_that_is_half_moved,
        a_node_that_restarts_empty_is_paused_by_a_client_that_never_knew_it,
    ]]
}

fn cluster(cx: &Context) -> &Cluster {
    cx.deployment().as_cluster().expect("the topology is a Cluster")
}

/// The slot of `stock`, its node, and another node.
fn source_and_target(cx: &Context) -> Result<(u16, &Server, &Server)> {
    let slot = cluster(cx).slot_of(cx.lock_key("stock"));
    let source = cluster(cx).primary_of(slot)?;
    let target = cluster(cx).primaries()?.into_iter().find(|it| *it != source);
    Ok((slot, source, target.context("there is one node")?))
}

/// Flushes the node, as if the holder of `stock` were stalled, and waits until its pause is seen.
async fn flush(locks: &Client, node: &Server) -> Result<Instant> {
    let flushed_at = Instant::now();
    node.query::<()>(&["FLUSHALL"])?;
    let has_term = async || {
        locks.servers().await;
        Ok(!node.keys("*term*")?.is_empty())
    };
    eventually("the node has a new term", has_term).await?;
    Ok(flushed_at)
}

async fn is_granted_after_the_horizon(
    cx: &Context,
    locks: &Client,
    lost_at: Instant,
) -> Result<()> {
    drop(locks.mutex("stock").lock().timeout(cx.horizon + PATIENCE).await?);
    assert!(lost_at.elapsed() >= cx.horizon, "a grant came before earlier holds had run out");
    Ok(())
}

/// Gives the slots of `source` to `target` with none of their keys, once `remove` has run on it.
fn give_all_slots(
    cx: &Context,
    (source, target): (&Server, &Server),
    remove: fn(&Server) -> dlock_testkit::Result<()>,
) -> Result<()> {
    let nodes: String = source.query(&["CLUSTER", "NODES"])?;
    let own = nodes.lines().find(|it| it.contains("myself")).and_then(|it| it.rsplit(' ').next());
    let (first, last) = own.and_then(|it| it.split_once('-')).context("it has no slots")?;
    let heir: String = target.query(&["CLUSTER", "MYID"])?;
    let mut drain = redis::pipe();
    for slot in first.parse::<u16>()?..=last.parse()? {
        drain.cmd("CLUSTER").arg("SETSLOT").arg(slot).arg("NODE").arg(&heir);
    }
    remove(source)?;
    let others = cluster(cx).servers().iter().filter(|it| *it != source);
    others.into_iter().try_for_each(|node| anyhow::Ok(drain.exec(&mut node.connection()?)?))?;
    Ok(())
}

fn short_lived(cx: Context) -> Result<Context> {
    cx.with_horizon(SHORT_HORIZON).with_own_servers(&Options::default().replicas(0))
}

async fn a_pause_outlasts_the_draining_of_its_node(cx: Context) -> Result<()> {
    let cx = short_lived(cx)?;
    let locks = cx.connect().await?;
    let (_, source, target) = source_and_target(&cx)?;
    // Long enough for the client's memory of the flushed term to be no news to the target.
    let in_use = locks.mutex("other").lock().await?;
    sleep(cx.horizon).await;
    drop(in_use);
    let lost_at = flush(&locks, source).await?;
    sleep(SLACK).await;

    give_all_slots(&cx, (source, target), Server::kill)?;
    is_granted_after_the_horizon(&cx, &cx.connect().await?, lost_at).await
}

async fn a_node_in_a_pause_does_not_cut_short_that_of_a_slot_it_gains(cx: Context) -> Result<()> {
    let cx = short_lived(cx)?;
    let locks = cx.connect().await?;
    let (slot, source, target) = source_and_target(&cx)?;
    flush(&locks, target).await?;
    sleep(cx.horizon / 2).await;
    let lost_at = flush(&locks, source).await?;
    cluster(&cx).migrate(slot, target)?;
    is_granted_after_the_horizon(&cx, &locks, lost_at).await
}

async fn the_slots_of_a_dead_node_are_paused_on_the_node_that_is_given_them(
    cx: Context,
) -> Result<()> {
    let cx = short_lived(cx)?;
    let locks = cx.connect().await?;
    let (_, source, target) = source_and_target(&cx)?;
    // Long enough for the end of the other term to be no news to the target.
    let _in_use = locks.mutex("other").lock().await?;
    sleep(cx.horizon).await;
    let lost_at = Instant::now();
    give_all_slots(&cx, (source, target), Server::kill)?;
    let is_paused =
        async || Ok(matches!(locks.mutex("stock").try_lock().await, Err(Error::Paused { .. })));
    eventually("the slot is paused", is_paused).await?;
    is_granted_after_the_horizon(&cx, &locks, lost_at).await
}

async fn a_node_that_is_reset_after_its_draining_causes_no_pause(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().replicas(0))?;
    let locks = cx.connect().await?;
    let (_, source, target) = source_and_target(&cx)?;
    let _in_use = locks.mutex("other").lock().await?;
    drop(locks.mutex("stock").lock().await?);
    // In one step, as a client sees it that has not looked since the first slot left.
    let reset = |node: &Server| {
        let mut steps = redis::pipe();
        steps.atomic().cmd("FLUSHALL").cmd("CLUSTER").arg("RESET").arg("SOFT");
        Ok(steps.exec(&mut node.connection()?)?)
    };
    give_all_slots(&cx, (source, target), reset)?;
    let is_granted = async || match locks.mutex("stock").try_lock().await {
        Err(paused @ Error::Paused { .. }) => Err(paused.into()),
        attempt => Ok(matches!(attempt, Ok(Some(_)))),
    };
    eventually("the slot is open", is_granted).await
}

async fn a_failover_pauses_a_slot_that_is_half_moved(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().replicas(1))?;
    let locks = cx.connect().await?;
    let _in_use = locks.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    let (slot, _, target) = source_and_target(&cx)?;
    let _half_moved = cluster(&cx).begin_migration(slot, target)?;
    let heir = cluster(&cx).replicas_of(slot)?[0];
    // The nodes never agree after this, since the target ignores claims to a slot that it imports.
    heir.query::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"])?;

    let is_paused = async || {
        let attempt = locks.mutex("stock").try_lock().await;
        ensure!(!matches!(attempt, Ok(Some(_))), "it was granted");
        Ok(matches!(attempt, Err(Error::Paused { .. })))
    };
    eventually("it has taken over", async || Ok(heir.info("role")? == "master")).await?;
    sleep(super::TRUST + SLACK).await;
    eventually("the slot is paused", is_paused).await
}

/// It looks just like a new node that restarted as it imported its first slot.
async fn a_node_that_restarts_empty_is_paused_by_a_client_that_never_knew_it(
    cx: Context,
) -> Result<()> {
    let cx = short_lived(cx)?;
    let earlier = cx.connect().await?;
    let has_terms = async || Ok(super::terms_of(&earlier).await.iter().all(Option::is_some));
    eventually("every node has a term", has_terms).await?;
    earlier.shutdown().await;
    sleep(super::TRUST + SLACK).await;

    let (_, node, _) = source_and_target(&cx)?;
    let has_met = node.query::<String>(&["CLUSTER", "INFO"])?.contains("_meet_");
    assert!(has_met, "a node that has just joined would be paused too");
    let lost_at = Instant::now();
    node.restart_empty()?;
    is_granted_after_the_horizon(&cx, &cx.connect().await?, lost_at).await
}

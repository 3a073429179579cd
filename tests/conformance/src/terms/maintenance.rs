//! Backups, and replicas that come and go. None of it is a reason to stop locking.

use dlock_testkit::Topology::{Cluster, Quorum, Replicated, Sentinel, Single};
use dlock_testkit::redis;

use super::Bystander;
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL, slow => [locks_go_on_through_a_backup],
        &[Replicated, Sentinel, Cluster], slow => [locks_go_on_when_a_replica_dies],
        &[Replicated], slow => [
            locks_go_on_when_one_of_two_replicas_hangs,
            locks_go_on_while_a_replica_is_replaced,
        ],
        &[Single] => [a_backup_does_not_lengthen_the_pause_after_a_flush],
        &[Single], slow => [
            locks_go_on_while_a_new_replica_loads,
            clients_agree_on_backups_after_the_statistics_are_reset,
        ],
        &[Single, Replicated], slow => [a_holder_needs_no_new_connection_to_keep_its_lock],
        &[Cluster], slow => [nodes_that_list_themselves_at_an_old_address_serve],
        &[Quorum] => [a_member_that_is_out_of_memory_counts_as_one_that_is_down],
    ]
}

/// As long as Sentinel's own, so that no test waits until a server is marked as down.
fn own(cx: &Context, replicas: usize) -> Result<Context> {
    let options = Options::default().replicas(replicas).failure_timeout(Duration::from_secs(30));
    cx.with_horizon(SHORT_HORIZON).with_own_servers(&options)
}

fn replica_of(primary: &Server) -> dlock_testkit::ServerBuilder {
    Server::builder().config("replicaof", format!("127.0.0.1 {}", primary.port()))
}

/// Does what `redis-cli --rdb` does.
async fn back_up(server: &Server) -> Result<()> {
    let sent = || Ok::<u64, anyhow::Error>(server.info("sync_full")?.parse()?);
    let (before, mut connection) = (sent()?, server.connection()?);
    connection.send_packed_command(&redis::cmd("SYNC").get_packed_command())?;
    let is_done = async || Ok(sent()? > before && server.info("rdb_bgsave_in_progress")? == "0");
    eventually("the snapshot is made", is_done).await
}

async fn locks_go_on_through_a_backup(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let bystander = Bystander::start(&cx).await?;
    for primary in cx.deployment().primaries()? {
        back_up(primary).await?;
    }
    bystander.is_undisturbed(&cx).await
}

async fn a_backup_does_not_lengthen_the_pause_after_a_flush(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    back_up(cx.server()).await?;
    let Bystander { locks, .. } = Bystander::start(&cx).await?;
    cx.server().query::<()>(&["FLUSHALL"])?;
    let attempt = locks.mutex("stock").try_lock().await;
    assert_matches!(attempt, Err(Error::Paused { remaining, .. }) if *remaining < cx.horizon + SLACK);
    Ok(())
}

async fn locks_go_on_when_a_replica_dies(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let bystander = Bystander::start(&cx).await?;
    let primaries = cx.deployment().primaries()?;
    let replicas = cx.deployment().servers().iter().filter(|it| !primaries.contains(it));
    replicas.into_iter().try_for_each(Server::kill)?;
    bystander.is_undisturbed(&cx).await
}

/// As pods do that have restarted at new addresses.
async fn nodes_that_list_themselves_at_an_old_address_serve(cx: Context) -> Result<()> {
    let cx = own(&cx, 0)?;
    for node in cx.deployment().servers() {
        let (_, directory): (String, String) = node.query(&["CONFIG", "GET", "dir"])?;
        let (id, file): (String, _) =
            (node.query(&["CLUSTER", "MYID"])?, format!("{directory}/nodes.conf"));
        node.kill()?;
        let [now, before] = [1, 2].map(|host| format!("{id} 127.0.0.{host}:"));
        let nodes = std::fs::read_to_string(&file)?;
        assert!(nodes.contains(&now), "{nodes}");
        std::fs::write(&file, nodes.replace(&now, &before))?;
        node.restart()?;
    }
    cx.deployment().wait_until_settled()?;
    Bystander::start(&cx).await?.is_undisturbed(&cx).await
}

async fn locks_go_on_when_one_of_two_replicas_hangs(cx: Context) -> Result<()> {
    let cx = own(&cx, 2)?;
    let bystander = Bystander::start(&cx).await?;
    cx.deployment().servers()[2].pause()?;
    bystander.is_undisturbed(&cx).await
}

async fn locks_go_on_while_a_replica_is_replaced(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let bystander = Bystander::start(&cx).await?;
    let [primary, old] = cx.deployment().servers() else { anyhow::bail!("not two") };
    let new = replica_of(primary).start()?;
    eventually("it is in sync", async || Ok(new.info("master_link_status")? == "up")).await?;
    bystander.is_undisturbed(&cx).await?;
    old.kill()?;
    bystander.is_undisturbed(&cx).await
}

async fn locks_go_on_while_a_new_replica_loads(cx: Context) -> Result<()> {
    let cx = own(&cx, 0)?;
    let bystander = Bystander::start(&cx).await?;
    cx.server().query::<()>(&["DEBUG", "POPULATE", "2000"])?;
    let replica = Server::builder()
        .config("repl-diskless-load", "disabled")
        .config("key-load-delay", 100_000)
        .start()?;
    replica.query::<()>(&["REPLICAOF", "127.0.0.1", &cx.server().port().to_string()])?;
    let link = || cx.server().info("slave0").unwrap_or_default();
    eventually("it has its copy", async || Ok(link().contains("state=online"))).await?;
    bystander.is_undisturbed(&cx).await?;
    assert!(link().contains("offset=0,"), "it has finished loading");
    Ok(())
}

async fn a_holder_needs_no_new_connection_to_keep_its_lock(cx: Context) -> Result<()> {
    let cx = own(&cx.with_lease(SHORT_LEASE), 1)?;
    let guard = cx.connect().await?.mutex("stock").lock().await?;
    let primary = cx.deployment().primaries()?[0];
    primary.query::<()>(&["CONFIG", "SET", "maxclients", "1"])?;
    assert!(primary.query::<()>(&["PING"]).is_err());
    assert_eq!(within(cx.horizon + SLACK, guard.lost()).await, None);
    Ok(guard.release().await?)
}

async fn a_member_that_is_out_of_memory_counts_as_one_that_is_down(cx: Context) -> Result<()> {
    let cx = own(&cx, 0)?;
    cx.deployment().servers()[0].query::<()>(&["CONFIG", "SET", "maxmemory", "1"])?;
    let (holder, other) = cx.pair().await?;
    let guard = holder.mutex("stock").lock().await?;
    assert!(other.mutex("stock").try_lock().await?.is_none());
    guard.renew().await?;
    guard.release().await?;
    assert!(other.mutex("stock").try_lock().await?.is_some());
    Ok(())
}

async fn clients_agree_on_backups_after_the_statistics_are_reset(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let _early = Bystander::start(&cx).await?;
    let heartbeats = Duration::from_millis(2500);
    back_up(cx.server()).await?;
    sleep(heartbeats).await;
    cx.server().query::<()>(&["CONFIG", "RESETSTAT"])?;
    sleep(heartbeats).await;
    back_up(cx.server()).await?;
    sleep(heartbeats).await;
    let late = cx.connect().await?;
    let _in_use = late.mutex("late").lock().await?;
    let is_settled = async || {
        let record = || cx.server().query::<String>(&["HGET", &cx.unique("term"), "state"]);
        let before = record()?;
        sleep(heartbeats).await;
        Ok(record()? == before)
    };
    eventually("nobody revises the record", is_settled).await
}

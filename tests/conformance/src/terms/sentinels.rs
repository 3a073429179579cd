//! Sentinels that are out of reach, mistaken or replaced.

use std::collections::HashMap;

use dlock::PauseCause;
use dlock_testkit::{Proxy, Sentinel};

use super::{Bystander, TRUST, wait_until_confirmed, wait_until_in_step};
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Sentinel], slow => [
        a_failover_is_seen_after_every_sentinel_in_the_url_was_replaced,
        a_successor_that_is_known_by_a_host_name_is_in_step,
        locks_go_on_while_dead_sentinels_are_remembered,
        locks_go_on_while_all_sentinels_are_away,
        locks_go_on_when_a_replica_is_cut_off_from_its_primary,
        locks_go_on_when_a_replica_is_listed_twice,
        a_hidden_replica_does_not_confirm_in_place_of_a_promoted_one,
        a_hold_that_no_replica_has_ends_when_the_sentinels_are_lost,
        a_replica_that_returns_does_not_confirm_in_place_of_a_promoted_one,
        a_replica_that_is_promoted_before_it_has_synced_waits_for_earlier_holds,
    ]]
}

fn own(cx: &Context, replicas: usize) -> Result<Context> {
    cx.with_own_servers(&Options::default().replicas(replicas).failure_timeout(PATIENCE))
}

fn deployment(cx: &Context) -> &Sentinel {
    cx.deployment().as_sentinel().expect("the topology is Sentinel")
}

/// `list` is `REPLICAS` or `SENTINELS`.
async fn wait_until_listed(sentinel: &Server, list: &str, count: usize) -> Result<()> {
    let listed =
        || sentinel.query::<Vec<HashMap<String, String>>>(&["SENTINEL", list, Sentinel::SERVICE]);
    eventually(&format!("{count} {list} are listed"), async || Ok(listed()?.len() >= count)).await
}

/// Starts one more Sentinel, and returns it once a client has found it.
async fn add_sentinel(cx: &Context) -> Result<Server> {
    let added = deployment(cx).start_sentinel()?;
    let is_client = |line: &str| !line.contains("name=sentinel-") && !line.contains(".sock");
    let is_found = async || Ok(added.query::<String>(&["CLIENT", "LIST"])?.lines().any(is_client));
    eventually("the client has found the new Sentinel", is_found).await?;
    Ok(added)
}

async fn a_failover_is_seen_after_every_sentinel_in_the_url_was_replaced(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx, 2)?;
    let [_, heir, spare] = deployment(&cx).servers() else { anyhow::bail!("not three") };
    let locks = cx.connect().await?;
    let _in_use = locks.mutex("other").lock().await?;
    // In doubt, the client asks the Sentinels every second, and so finds new ones sooner.
    spare.kill()?;
    let (old, mut new) = (deployment(&cx).sentinels(), Vec::new());
    for (index, retired) in old.iter().enumerate() {
        new.push(add_sentinel(&cx).await?);
        retired.kill()?;
        for sentinel in old[index + 1..].iter().chain(&new) {
            sentinel.query::<()>(&["SENTINEL", "RESET", Sentinel::SERVICE])?;
            wait_until_listed(sentinel, "SENTINELS", 2).await?;
        }
    }

    let fail_over = ["SENTINEL", "FAILOVER", Sentinel::SERVICE];
    eventually("a failover begins", async || Ok(new[0].query::<()>(&fail_over).is_ok())).await?;
    let has_moved = async || {
        let guard = locks.mutex("stock").try_lock().await;
        let is_on_heir = locks.servers().await[0].address.ends_with(&format!(":{}", heir.port()));
        Ok(is_on_heir && guard.is_ok() && !heir.keys(&cx.lock_key("stock"))?.is_empty())
    };
    eventually("locks are taken on the new primary", has_moved).await
}

async fn a_successor_that_is_known_by_a_host_name_is_in_step(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let [old, heir] = deployment(&cx).servers() else { anyhow::bail!("not two") };
    let locks = cx.connect().await?;
    let in_use = locks.mutex("other").lock().await?;
    wait_until_in_step(&cx).await?;
    heir.set_config("replica-announce-ip", "localhost")?;
    old.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    let record = async || heir.query::<String>(&["HGET", &cx.unique("term"), "state"]);
    eventually("it is listed by name", async || Ok(record().await?.contains("localhost"))).await?;
    for sentinel in deployment(&cx).sentinels() {
        for setting in ["resolve-hostnames", "announce-hostnames"] {
            sentinel.query::<()>(&["SENTINEL", "CONFIG", "SET", setting, "yes"])?;
        }
        sentinel.query::<()>(&["SENTINEL", "RESET", Sentinel::SERVICE])?;
        wait_until_listed(sentinel, "REPLICAS", 1).await?;
    }

    deployment(&cx).failover()?;
    let has_begun =
        async || Ok(record().await?.contains(&format!(r#""run":"{}""#, heir.info("run_id")?)));
    eventually("its term has begun", has_begun).await?;
    assert!(record().await?.contains(r#""cause":"failover""#), "{}", record().await?);
    assert!(locks.servers().await[0].address.starts_with("localhost:"));
    drop(in_use);
    Ok(())
}

async fn locks_go_on_while_dead_sentinels_are_remembered(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let bystander = Bystander::start(&cx).await?;
    let new = (0..3).map(|_| deployment(&cx).start_sentinel()).collect::<Result<Vec<_>, _>>()?;
    for sentinel in &new {
        wait_until_listed(sentinel, "SENTINELS", 5).await?;
    }
    deployment(&cx).sentinels().iter().try_for_each(Server::kill)?;
    let (port, service) = (new[0].port(), Sentinel::SERVICE);
    let url = format!("redis-sentinel://127.0.0.1:{port}?sentinelServiceName={service}");
    bystander.is_undisturbed(&cx.with_urls(vec![url])).await
}

async fn locks_go_on_while_all_sentinels_are_away(cx: Context) -> Result<()> {
    let cx = own(&cx.with_horizon(SHORT_HORIZON), 1)?;
    let Bystander { locks, guard, .. } = Bystander::start(&cx).await?;
    deployment(&cx).sentinels().iter().try_for_each(Server::kill)?;
    assert_eq!(within(cx.horizon + SLACK, guard.lost()).await, None);
    assert!(locks.mutex("new").try_lock().await?.is_some());
    Ok(())
}

async fn locks_go_on_when_a_replica_is_cut_off_from_its_primary(cx: Context) -> Result<()> {
    let cx = own(&cx.with_horizon(SHORT_HORIZON), 1)?;
    let bystander = Bystander::start(&cx).await?;
    let [primary, replica] = deployment(&cx).servers() else { anyhow::bail!("not two") };
    // It cannot link again, and the Sentinels still find it healthy.
    replica.query::<()>(&["CONFIG", "SET", "masterauth", "mistyped"])?;
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    bystander.is_undisturbed(&cx).await?;
    assert_eq!(replica.info("master_link_status")?, "down");
    Ok(())
}

async fn locks_go_on_when_a_replica_is_listed_twice(cx: Context) -> Result<()> {
    let cx = own(&cx.with_horizon(SHORT_HORIZON), 1)?;
    let bystander = Bystander::start(&cx).await?;
    let [primary, replica] = deployment(&cx).servers() else { anyhow::bail!("not two") };
    let second_address = Proxy::start(replica.port())?;
    replica.set_config("replica-announce-port", second_address.port())?;
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    for sentinel in deployment(&cx).sentinels() {
        wait_until_listed(sentinel, "REPLICAS", 2).await?;
    }
    bystander.is_undisturbed(&cx).await
}

async fn assert_grants_nothing(locks: &Client) {
    let refused = locks.mutex("new").try_lock().await;
    assert_matches!(refused, Err(Error::Unreachable(cause)) if cause.contains("Sentinels"));
}

/// To the client, two frozen Sentinels are on the far side of a partition.
async fn a_hidden_replica_does_not_confirm_in_place_of_a_promoted_one(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let [primary, promoted] = deployment(&cx).servers() else { anyhow::bail!("not two") };
    let hidden = Server::builder().config("replica-announced", "no");
    let hidden = hidden.config("replicaof", format!("127.0.0.1 {}", primary.port())).start()?;
    eventually("it is in sync", async || Ok(hidden.info("master_link_status")? == "up")).await?;
    let Bystander { locks, .. } = Bystander::start(&cx).await?;

    deployment(&cx).sentinels()[1..].iter().try_for_each(Server::pause)?;
    promoted.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    let promoted_at = Instant::now();
    let doomed = locks.mutex("stock").try_lock().await;
    // The promoted replica may grant from then on.
    sleep(TRUST.saturating_sub(promoted_at.elapsed())).await;
    assert!(!matches!(&doomed, Ok(Some(guard)) if guard.is_held()));
    assert_grants_nothing(&locks).await;
    Ok(())
}

async fn a_hold_that_no_replica_has_ends_when_the_sentinels_are_lost(cx: Context) -> Result<()> {
    let cx = own(&cx, 1)?;
    let locks = cx.connect().await?;
    deployment(&cx).servers()[1].kill()?;
    let guard = locks.mutex("stock").lock().await?;
    assert_eq!(within(TRUST + SLACK, guard.lost()).await, None);

    deployment(&cx).sentinels().iter().try_for_each(Server::pause)?;
    sleep(TRUST).await;
    assert!(!guard.is_held());
    assert_grants_nothing(&locks).await;
    Ok(())
}

async fn a_replica_that_returns_does_not_confirm_in_place_of_a_promoted_one(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx, 2)?;
    let [_, replica, promoted] = deployment(&cx).servers() else { anyhow::bail!("not three") };
    let Bystander { locks, .. } = Bystander::start(&cx).await?;
    replica.kill()?;
    deployment(&cx).sentinels().iter().try_for_each(Server::pause)?;
    promoted.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    sleep(TRUST).await;
    replica.restart()?;
    eventually("it is in sync", async || Ok(replica.info("master_link_status")? == "up")).await?;
    assert_grants_nothing(&locks).await;
    Ok(())
}

async fn a_replica_that_is_promoted_before_it_has_synced_waits_for_earlier_holds(
    cx: Context,
) -> Result<()> {
    let cx = own(&cx, 1)?;
    let [primary, replica] = deployment(&cx).servers() else { anyhow::bail!("not two") };
    // The holder cannot reach it, and so cannot say that there was an earlier term.
    let nowhere = Proxy::start(replica.port())?;
    nowhere.refuse();
    let [known, dialled] = [replica.port(), nowhere.port()].map(|it| format!("127.0.0.1:{it}"));
    let holder = cx.builder().map_address(known, dialled).connect().await?;
    let guard = holder.mutex("stock").lock().await?;
    wait_until_confirmed(&cx, &guard).await?;

    primary.set_config("repl-diskless-sync", "yes")?;
    primary.set_config("repl-diskless-sync-delay", 600)?;
    replica.restart_empty()?;
    let is_syncing = async || Ok(primary.info("slave0").is_ok_and(|it| it.contains("wait_bgsave")));
    eventually("the replica waits for its copy", is_syncing).await?;
    let sentinels = deployment(&cx).sentinels();
    let fail_over = ["SENTINEL", "FAILOVER", Sentinel::SERVICE];
    eventually("a failover begins", async || Ok(sentinels[0].query::<()>(&fail_over).is_ok()))
        .await?;
    for sentinel in sentinels {
        let question = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Sentinel::SERVICE];
        let names_it = async || Ok(sentinel.query::<(String, u16)>(&question)?.1 == replica.port());
        eventually("the replica is named", names_it).await?;
    }

    assert_eq!(replica.keys(&cx.lock_key("stock"))?, [""; 0]);
    let attempt = cx.connect().await?.mutex("stock").try_lock().await;
    assert_matches!(
        attempt,
        Err(Error::Paused { cause: PauseCause::DataLoss, remaining })
            if guard.is_held() && *remaining > guard.valid_for()
    );
    Ok(())
}

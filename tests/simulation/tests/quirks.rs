//! Holds real servers to each behaviour of the simulated ones that safety rests on.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use dlock_testkit::redis::{self, Connection};
use dlock_testkit::{Replicated, Result, Sentinel, Server, wait_until};

/// Only a failure ever reaches it.
const PATIENCE: Duration = Duration::from_secs(60);
const NO_ID: &str = "0000000000000000000000000000000000000000";

/// A Sentinel's description of one server.
type Report = HashMap<String, String>;

fn wait_for_field(server: &Server, field: &str, value: &str) -> Result<()> {
    wait_until(&format!("{field} to be {value}"), PATIENCE, || Ok(server.info(field)? == value))
}

fn follow(replica: &Server, upstream: &Server) -> Result<()> {
    replica.query(&["REPLICAOF", "127.0.0.1", &upstream.port().to_string()])
}

fn add_replica(upstream: &Server) -> Result<Server> {
    let replica = Server::start()?;
    follow(&replica, upstream)?;
    wait_for_field(&replica, "master_link_status", "up")?;
    Ok(replica)
}

/// Does what `redis-cli --rdb` does. The server holds the copy back, so that the link stays.
fn start_backup(primary: &Server) -> Result<Connection> {
    primary.set_config("repl-diskless-sync-delay", 600)?;
    let links = count(primary, "connected_slaves")?;
    let mut backup = primary.connection()?;
    redis::cmd("REPLCONF").arg(&["capa", "eof", "rdb-only", "1"]).exec(&mut backup)?;
    backup.send_packed_command(&redis::cmd("SYNC").get_packed_command())?;
    wait_for_field(primary, "connected_slaves", &(links + 1).to_string())?;
    Ok(backup)
}

fn count(server: &Server, field: &str) -> Result<u64> {
    Ok(server.info(field)?.parse().expect("the field is a count"))
}

/// A busy machine can make `WAIT` count too few for a while, but never too many.
fn assert_wait_counts(primary: &Server, replicas: u64) -> Result<()> {
    wait_until(&format!("{replicas} replicas to confirm"), PATIENCE, || {
        let mut pipeline = redis::pipe();
        pipeline.incr("writes", 1).ignore().cmd("WAIT").arg(9).arg(300);
        let (confirmed,): (u64,) = pipeline.query(&mut primary.connection()?)?;
        assert!(confirmed <= replicas, "WAIT counted {confirmed}, not {replicas}");
        Ok(confirmed == replicas)
    })
}

fn links_that_went(primary: &Server) -> Result<u64> {
    let syncs = count(primary, "sync_full")? + count(primary, "sync_partial_ok")?;
    Ok(syncs - count(primary, "connected_slaves")?)
}

fn list(sentinel: &Server, what: &str) -> Result<Vec<Report>> {
    sentinel.query(&["SENTINEL", what, Sentinel::SERVICE])
}

fn primary_report(sentinel: &Server) -> Result<Report> {
    sentinel.query(&["SENTINEL", "MASTER", Sentinel::SERVICE])
}

#[test]
fn wait_counts_direct_replicas_announced_or_not() -> Result<()> {
    let primary = Server::start()?;
    let hidden = Server::builder().config("replica-announced", "no").start()?;
    follow(&hidden, &primary)?;
    let _announced = add_replica(&primary)?;
    assert_wait_counts(&primary, 2)
}

#[test]
fn wait_counts_no_chained_replica() -> Result<()> {
    let primary = Server::start()?;
    let middle = add_replica(&primary)?;
    let last = add_replica(&middle)?;
    primary.query::<()>(&["SET", "key", "1"])?;
    wait_until("the chain to carry a write", PATIENCE, || last.query(&["EXISTS", "key"]))?;
    assert_wait_counts(&primary, 1)
}

#[test]
fn wait_counts_no_backup() -> Result<()> {
    let primary = Server::start()?;
    let _replica = add_replica(&primary)?;
    let _backup = start_backup(&primary)?;
    assert_wait_counts(&primary, 1)?;
    assert_eq!(count(&primary, "connected_slaves")?, 2);
    Ok(())
}

#[test]
fn a_loading_replica_shows_online_at_offset_zero_and_confirms_nothing() -> Result<()> {
    let primary = Server::builder().config("rdbcompression", "no").start()?;
    let fill = "for key = 1, 200 do redis.call('SET', key, string.rep('x', 2^17)) end";
    primary.query::<()>(&["EVAL", fill, "0"])?;
    // It needs most of a minute to load, and answers only after every 2 MB.
    let replica = Server::builder()
        .config("repl-diskless-load", "disabled")
        .config("key-load-delay", 200_000)
        .start()?;
    follow(&replica, &primary)?;
    wait_for_field(&replica, "loading", "1")?;
    wait_until("the replica to show as online", PATIENCE, || {
        Ok(primary.info("slave0")?.contains("state=online"))
    })?;

    assert_wait_counts(&primary, 0)?;
    let link = primary.info("slave0")?;
    assert!(link.contains("state=online,offset=0,"), "{link}");
    assert_eq!(replica.info("loading")?, "1");
    Ok(())
}

#[test]
fn a_link_that_came_and_went_shows_in_the_sync_counters() -> Result<()> {
    let primary = Server::start()?;
    assert_eq!(links_that_went(&primary)?, 0);
    let replica = add_replica(&primary)?;
    assert_wait_counts(&primary, 1)?;
    assert_eq!(links_that_went(&primary)?, 0);

    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    assert_wait_counts(&primary, 1)?;
    assert_eq!((count(&primary, "sync_partial_ok")?, links_that_went(&primary)?), (1, 1));

    replica.kill()?;
    wait_for_field(&primary, "connected_slaves", "0")?;
    assert_eq!(links_that_went(&primary)?, 2);

    drop(start_backup(&primary)?);
    wait_for_field(&primary, "connected_slaves", "0")?;
    assert_eq!(links_that_went(&primary)?, 3);
    Ok(())
}

#[test]
fn a_first_sync_changes_the_replication_id_and_leaves_no_earlier_one() -> Result<()> {
    let syncs: [fn(&Server) -> Result<()>; 2] =
        [|it| add_replica(it).map(drop), |it| start_backup(it).map(drop)];
    for sync in syncs {
        let primary = Server::start()?;
        let before = primary.info("master_replid")?;
        sync(&primary)?;
        assert_ne!(primary.info("master_replid")?, before);
        assert_eq!(primary.info("master_replid2")?, NO_ID);
    }
    Ok(())
}

#[test]
fn a_promotion_keeps_the_run_id_and_names_the_earlier_history() -> Result<()> {
    let primary = Server::start()?;
    let replica = add_replica(&primary)?;
    let (history, run) = (primary.info("master_replid")?, replica.info("run_id")?);
    replica.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    assert_ne!(replica.info("master_replid")?, history);
    assert_eq!(replica.info("master_replid2")?, history);
    assert_eq!(replica.info("run_id")?, run);
    Ok(())
}

#[test]
fn a_failover_there_and_back_shows_only_in_the_replication_ids() -> Result<()> {
    let fail_over = |old: &Server, new: &Server| {
        assert_wait_counts(old, 1)?;
        old.query::<()>(&["FAILOVER"])?;
        wait_for_field(new, "role", "master")?;
        wait_for_field(old, "master_link_status", "up")?;
        wait_for_field(old, "master_failover_state", "no-failover")
    };
    let first = Server::start()?;
    let second = add_replica(&first)?;
    let (run, history) = (first.info("run_id")?, first.info("master_replid")?);
    assert_eq!(first.info("master_replid2")?, NO_ID);

    fail_over(&first, &second)?;
    let between = second.info("master_replid")?;
    fail_over(&second, &first)?;
    assert_ne!(between, history);
    assert_eq!(first.info("master_replid2")?, between);
    assert_eq!(first.info("run_id")?, run);
    Ok(())
}

#[test]
fn a_restart_changes_the_run_id_and_zeroes_the_sync_counters() -> Result<()> {
    let primary = Server::builder().persistent().start()?;
    let replica = add_replica(&primary)?;
    assert_wait_counts(&primary, 1)?;
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    wait_for_field(&primary, "sync_partial_ok", "1")?;
    replica.kill()?;

    let run = primary.info("run_id")?;
    primary.restart()?;
    assert_ne!(primary.info("run_id")?, run);
    assert_eq!((count(&primary, "sync_full")?, count(&primary, "sync_partial_ok")?), (0, 0));
    Ok(())
}

#[test]
fn a_restart_from_a_snapshot_names_the_earlier_history_as_a_promotion_does() -> Result<()> {
    let primary = Server::start()?;
    let replica = add_replica(&primary)?;
    assert_wait_counts(&primary, 1)?;
    replica.kill()?;
    wait_until("a snapshot", PATIENCE, || primary.query(&["SAVE"]).map(|()| true))?;

    let history = primary.info("master_replid")?;
    primary.restart()?;
    let earlier = if primary.version().major >= 7 { &history } else { NO_ID };
    assert_eq!(primary.info("master_replid2")?, earlier);
    assert_ne!(primary.info("master_replid")?, history);
    Ok(())
}

#[test]
fn a_backup_asks_with_sync_and_a_replica_with_psync() -> Result<()> {
    let primary = Server::start()?;
    let statistics = || primary.query::<String>(&["INFO", "commandstats"]);
    drop(start_backup(&primary)?);
    assert!(statistics()?.contains("cmdstat_sync:calls=1,") && !statistics()?.contains("_psync"));
    primary.set_config("repl-diskless-sync-delay", 0)?;
    let _replica = add_replica(&primary)?;
    assert!(statistics()?.contains("cmdstat_psync:"));
    Ok(())
}

#[test]
fn a_sentinel_times_the_role_of_a_primary_from_its_failover() -> Result<()> {
    let deployment = Sentinel::start()?;
    let began = std::time::Instant::now();
    let port = deployment.failover()?.port().to_string();
    for sentinel in deployment.sentinels() {
        let describes_it = || Ok(primary_report(sentinel)?["port"] == port);
        wait_until("the new primary to be described", PATIENCE, describes_it)?;
        let timed =
            primary_report(sentinel)?["role-reported-time"].parse().expect("it is a number");
        assert!(Duration::from_millis(timed) <= began.elapsed());
    }
    Ok(())
}

#[test]
fn a_primary_that_restarts_empty_wipes_its_replica() -> Result<()> {
    let deployment = Replicated::start(1)?;
    let (primary, replica) = (deployment.primary(), deployment.replicas()[0]);
    assert_wait_counts(primary, 1)?;
    assert_eq!(replica.keys("*")?, ["writes"]);
    primary.restart()?;
    wait_until("the replica to be wiped", PATIENCE, || Ok(replica.keys("*")?.is_empty()))
}

#[test]
fn a_sentinels_id_is_the_run_id_that_its_peers_list() -> Result<()> {
    let deployment = Sentinel::start()?;
    let (asked, peers) = deployment.sentinels().split_first().expect("there are Sentinels");
    let listed = list(asked, "SENTINELS")?.into_iter().map(|peer| peer["runid"].clone());
    let own = peers.iter().map(|peer| peer.query(&["SENTINEL", "MYID"]));
    assert_eq!(listed.collect::<BTreeSet<_>>(), own.collect::<Result<_>>()?);
    Ok(())
}

#[test]
fn a_sentinel_counts_an_unannounced_replica_that_it_does_not_list() -> Result<()> {
    let deployment = Sentinel::start()?;
    let sentinel = &deployment.sentinels()[0];
    assert_eq!(list(sentinel, "REPLICAS")?.len(), 1);
    deployment.servers().iter().try_for_each(|it| it.set_config("replica-announced", "no"))?;
    wait_until(
        "the replica to be hidden",
        PATIENCE,
        || Ok(list(sentinel, "REPLICAS")?.is_empty()),
    )?;
    assert_eq!(primary_report(sentinel)?["num-slaves"], "1");
    Ok(())
}

#[test]
fn a_sentinel_remembers_a_dead_peer_even_across_a_restart() -> Result<()> {
    let deployment = Sentinel::start()?;
    let (asked, dead) = (&deployment.sentinels()[0], &deployment.sentinels()[1]);
    let id: String = dead.query(&["SENTINEL", "MYID"])?;
    let is_dead = |peer: &Report| peer["runid"] == id && peer["flags"].contains("s_down");
    let assert_remembered = || {
        wait_until("the peer to be marked down", PATIENCE, || {
            Ok(list(asked, "SENTINELS")?.iter().any(is_dead))
        })?;
        assert_eq!(primary_report(asked)?["num-other-sentinels"], "2");
        Ok(())
    };
    dead.kill()?;
    assert_remembered()?;
    asked.restart()?;
    assert_remembered()
}

#[test]
fn a_replica_accepts_clients_at_the_address_that_its_primary_lists() -> Result<()> {
    let primary = Server::start()?;
    let replica = add_replica(&primary)?;
    let (port, mut over_tcp) = (replica.port(), redis::Client::open(replica.url())?);
    let client: String = redis::cmd("CLIENT").arg("INFO").query(&mut over_tcp)?;
    assert!(client.contains(&format!(" laddr=127.0.0.1:{port} ")), "{client}");
    assert!(primary.info("slave0")?.starts_with(&format!("ip=127.0.0.1,port={port},")));
    Ok(())
}

#[test]
fn a_key_is_idle_on_a_replica_from_when_it_arrived_there() -> Result<()> {
    let primary = Server::start()?;
    let replica = add_replica(&primary)?;
    assert_wait_counts(&primary, 1)?;
    let idle = |server: &Server| server.query::<Option<u64>>(&["OBJECT", "IDLETIME", "key"]);
    replica.set_config("masterauth", "wrong")?;
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
    primary.query::<()>(&["SET", "key", "receipt"])?;
    wait_until("the key to be old", PATIENCE, || Ok(idle(&primary)? >= Some(4)))?;
    assert_eq!(idle(&replica)?, None);

    replica.set_config("masterauth", "")?;
    wait_until("the key to arrive", PATIENCE, || Ok(idle(&replica)?.is_some()))?;
    assert_eq!(count(&primary, "sync_partial_ok")?, 1);
    replica.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
    assert!(idle(&replica)?.map(|it| it + 2) <= idle(&primary)?);
    Ok(())
}

//! Each topology starts ready, and fails over.

use dlock_testkit::{
    Cluster, Deployment, Options, Replicated, Result, Server, Topology,
    redis::{self, Commands},
};

fn start_guarded(topology: Topology) -> Result<Deployment> {
    let options = Options::default().proxied().server(Server::builder().password("secret"));
    Deployment::start_with(topology, &options)
}

/// Writes `key`, and returns how many replicas confirmed it.
fn write_confirmed(primary: &Server, key: &str, replicas: usize) -> Result<usize> {
    let mut connection = primary.connection()?;
    connection.set::<_, _, ()>(key, 1)?;
    Ok(redis::cmd("WAIT").arg(replicas).arg(5_000).query(&mut connection)?)
}

fn refusal(server: &Server, key: &str) -> String {
    server.query::<()>(&["GET", key]).unwrap_err().to_string()
}

#[test]
fn topologies_parse_from_their_names() {
    for topology in Topology::ALL {
        assert_eq!(topology.to_string().parse::<Topology>().unwrap(), topology);
    }
    assert!("ring".parse::<Topology>().unwrap_err().to_string().contains("sentinel"));
}

#[test]
fn a_quorum_has_independent_servers_behind_its_proxies() -> Result<()> {
    let deployment = start_guarded(Topology::Quorum)?;
    for (index, url) in deployment.urls().into_iter().enumerate() {
        redis::Client::open(url)?.set::<_, _, ()>(index, 1)?;
        assert_eq!(deployment.servers()[index].keys("*")?, [index.to_string()]);
        assert_eq!(deployment.proxies()[index].count("SET"), 1);
    }
    assert_eq!(deployment.keys("*")?, ["0", "1", "2"]);
    Ok(())
}

#[test]
fn a_promoted_replica_has_only_what_crossed_its_link() -> Result<()> {
    let deployment = Replicated::start(2)?;
    let (old, heir) = (deployment.primary(), deployment.replicas()[0]);
    assert_eq!(write_confirmed(old, "kept", 2)?, 2);
    deployment.link(heir)?.blackhole();
    assert_eq!(write_confirmed(old, "lost", 1)?, 1);

    deployment.promote(heir)?;
    deployment.rejoin(old)?;
    deployment.wait_until_settled()?;
    assert_eq!(write_confirmed(heir, "new", 2)?, 2);
    for server in deployment.servers() {
        assert_eq!(server.keys("*")?, ["kept", "new"]);
    }
    Ok(())
}

#[test]
fn sentinels_fail_over_by_force_and_after_a_crash() -> Result<()> {
    let deployment = start_guarded(Topology::Sentinel)?;
    let sentinel = deployment.as_sentinel().unwrap();
    let first = sentinel.primary()?;
    assert_eq!(write_confirmed(first, "key", 1)?, 1);

    let second = sentinel.failover()?;
    assert_ne!(second, first);
    sentinel.demote_deposed()?;
    sentinel.wait_until_settled()?;

    assert_eq!(sentinel.crash_failover()?, first);
    second.restart()?;
    sentinel.demote_deposed()?;
    sentinel.wait_until_settled()?;
    assert_eq!(second.keys("*")?, ["key"]);
    Ok(())
}

#[test]
fn a_cluster_fails_over_gracefully_and_after_a_crash() -> Result<()> {
    let deployment = start_guarded(Topology::Cluster)?;
    let cluster = deployment.as_cluster().unwrap();
    let slot = cluster.slot_of("key");
    let first = cluster.primary_of(slot)?;
    assert_eq!(write_confirmed(first, "key", 1)?, 1);

    let second = cluster.failover(slot)?;
    let announced = deployment.proxy_of(second).unwrap().port();
    assert!(refusal(first, "key").contains(&format!("127.0.0.1:{announced}")));

    assert_eq!(cluster.crash_failover(slot)?, first);
    second.restart()?;
    cluster.wait_until_settled()?;
    assert_eq!(cluster.replicas_of(slot)?, [second]);
    assert_eq!(second.keys("*")?, ["key"]);
    Ok(())
}

#[test]
fn a_slot_migrates_step_by_step_and_back_at_once() -> Result<()> {
    let cluster = Cluster::start(0)?;
    for key in ["plain", "{tag}a", "{}a", "a{b}{c}", "{{a}}", "}{", ""] {
        let slot: u16 = cluster.servers()[0].query(&["CLUSTER", "KEYSLOT", key])?;
        assert_eq!(cluster.slot_of(key), slot, "{key}");
    }
    let slot = cluster.slot_of("tag");
    let source = cluster.primary_of(slot)?;
    let target = cluster.servers().iter().find(|server| *server != source).unwrap();
    source.query::<()>(&["MSET", "{tag}a", "1", "{tag}b", "2", "{tag}c", "3"])?;

    let migration = cluster.begin_migration(slot, target)?;
    migration.move_key("{tag}a")?;
    assert!(refusal(source, "{tag}a").to_uppercase().contains("ASK"));
    assert_eq!(migration.move_keys(1)?, 1);
    assert_eq!(source.keys("*")?.len(), 1);
    migration.finish()?;
    assert_eq!((cluster.primary_of(slot)?, target.keys("*")?.len()), (target, 3));

    cluster.migrate(slot, source)?;
    assert_eq!((cluster.primary_of(slot)?, source.keys("*")?.len()), (source, 3));
    Ok(())
}

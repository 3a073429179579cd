//! TLS, unix sockets, ACL users, and servers that hide commands.

use dlock::Builder;
use dlock_testkit::Certificates;

use crate::harness::prelude::*;

const MANUAL: &str = include_str!("../../../../docs/deployment.md");

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [tls_with_a_private_ca_and_a_password_works, the_documented_acl_is_enough],
        SINGLE => [
            an_untrusted_or_plain_server_is_refused_under_tls,
            a_client_certificate_is_presented,
            a_unix_socket_works,
            a_hidden_info_is_named_and_can_be_vouched_for,
            a_hidden_wait_is_refused_only_if_replicas_are_asked_for,
        ],
        &[Topology::Replicated] => [a_wait_that_is_allowed_again_is_noticed],
    ]
}

/// One client waits for another, is woken, and releases. Returns that one.
async fn hand_over(cx: &Context, builder: Builder) -> Result<Client> {
    let (holder, waiter) = (builder.clone().connect().await?, builder.connect().await?);
    let guard = holder.mutex("stock").lock().await?;
    let mut waiting = cx.spawn(waiter.mutex("stock").lock());
    assert!(stays_pending(&mut waiting).await);
    guard.renew().await?;
    guard.release().await?;
    soon("the waiter is served", waiting).await??.release().await?;
    Ok(waiter)
}

fn patient() -> Options {
    Options::default().failure_timeout(PATIENCE)
}

async fn tls_with_a_private_ca_and_a_password_works(cx: Context) -> Result<()> {
    let certificates = Certificates::generate()?;
    let cx = cx.with_own_servers(
        &patient().server(Server::builder().tls(&certificates).password("p@ss/word")),
    )?;
    assert!(cx.urls()[0].starts_with("rediss"));
    hand_over(&cx, cx.builder().tls_root_ca(certificates.ca.bytes())).await.map(drop)
}

async fn an_untrusted_or_plain_server_is_refused_under_tls(cx: Context) -> Result<()> {
    let (own, other) = (Certificates::generate()?, Certificates::generate()?);
    let server = Server::builder().tls(&own).start()?;
    let builder = cx.builder_for(server.url());
    for untrusting in [builder.clone(), builder.clone().tls_root_ca(other.ca.bytes())] {
        assert_matches!(untrusting.connect().await, Err(Error::Refused(cause)) if cause.contains("TLS failed"));
    }
    assert_matches!(builder.tls_root_ca("not PEM").connect().await, Err(Error::BadInput(_)));

    let plain = cx.builder_for(cx.urls()[0].replace("redis:", "rediss:"));
    assert!(plain.connect_timeout(Duration::from_secs(1)).connect().await.is_err());
    assert_matches!(
        cx.builder().tls_root_ca(own.ca.bytes()).connect().await,
        Err(Error::BadInput(_))
    );
    Ok(())
}

async fn a_client_certificate_is_presented(cx: Context) -> Result<()> {
    let certificates = Certificates::generate()?;
    let server = Server::builder().mutual_tls(&certificates).start()?;
    let anonymous = cx.builder_for(server.url()).tls_root_ca(certificates.ca.bytes());
    assert!(anonymous.clone().connect().await.is_err());
    let Certificates { client_cert, client_key, .. } = &certificates;
    hand_over(&cx, anonymous.tls_identity(client_cert.bytes(), client_key.bytes())).await.map(drop)
}

async fn a_unix_socket_works(cx: Context) -> Result<()> {
    let server = Server::builder().unix_socket().start()?;
    assert!(server.url().contains("unix:"));
    hand_over(&cx, cx.builder_for(server.url())).await.map(drop)
}

/// The additions in the manual's table whose purpose starts with `purpose`.
fn documented_additions(purpose: &str) -> String {
    let row = MANUAL.lines().find(|line| line.contains(&format!("` | {purpose}")));
    row.and_then(|row| row.split('`').nth(1)).expect("the manual has the row").replace('\\', "")
}

async fn the_documented_acl_is_enough(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&patient())?;
    let servers = cx.deployment().servers();
    let line = MANUAL.lines().find(|line| line.starts_with("ACL SETUSER")).context("no ACL")?;
    let mut acl = line.replace("dlock:", &cx.prefix);
    if cx.topology == Topology::Cluster {
        acl += &format!(" {}", documented_additions("Cluster |"));
        if servers[0].version().major >= 7 {
            acl += &format!(" {}", documented_additions("Cluster on Redis 7"));
        }
    }
    for server in servers {
        server.query::<()>(&acl.split(' ').collect::<Vec<_>>())?;
        server.query::<()>(&["CONFIG", "RESETSTAT"])?;
    }

    let locks = hand_over(&cx, cx.builder().username("app").password("PASSWORD")).await?;
    if !locks.is_quorum() {
        let in_turn = |_| locks.fair_mutex("queue").lock().run(|_| sleep(A_WHILE / 10));
        futures::future::try_join_all((0..5).map(in_turn)).await?;
        let ticket = locks.semaphore("seats", 2).acquire().await?.detach().await?;
        locks.resume(ticket).await?.release().await?;
        assert!(locks.latch("ready").try_set_count(1).await?);
        assert_eq!(locks.latch("ready").count_down().await?, 0);
        assert!(locks.latch("ready").delete().await?);
        let crowd = locks.semaphore("crowd", 300);
        let _permits = futures::future::try_join_all((0..300).map(|_| crowd.acquire())).await?;
        assert!(crowd.force_unlock().await?);
    }
    assert!(!locks.status("stock").await?.is_locked());
    if cx.topology == Topology::Single {
        cx.server().query::<()>(&["CONFIG", "SET", "maxmemory", "1"])?;
        assert_matches!(locks.mutex("full").lock().await, Err(Error::Refused(it)) if it.contains("OOM"));
        cx.server().set_config("maxmemory", "1gb")?;
        cx.server().set_config("maxmemory-policy", "volatile-lru")?;
        let has_used_all = async || {
            let guard = locks.mutex("no ttl").lock().await?;
            guard.renew().await?;
            guard.release().await?;
            let used: String = cx.server().query(&["INFO", "commandstats"])?;
            let mut allowed = acl.split(' ').filter_map(|rule| rule.strip_prefix('+'));
            Ok(allowed.all(|command| used.contains(&format!("cmdstat_{command}:"))))
        };
        eventually("every command in the ACL has been needed", has_used_all).await?;
    }

    for server in servers {
        let denials: Vec<std::collections::HashMap<String, dlock_testkit::redis::Value>> =
            server.query(&["ACL", "LOG"])?;
        let mut denied = denials.iter().map(|denial| format!("{:?}", denial.get("object")));
        // fred asks for its client id, and does without.
        assert_eq!(denied.find(|object| !object.contains("client")), None);
    }
    Ok(())
}

async fn a_hidden_info_is_named_and_can_be_vouched_for(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    cx.server()
        .query::<()>(&["ACL", "SETUSER", "app", "on", ">pw", "~*", "&*", "+@all", "-info"])?;
    let builder = cx.builder().username("app").password("pw");
    let ways_out = ["INFO", ".assume_no_eviction()", ".replicas(n)"];
    for not_enough in
        [builder.clone(), builder.clone().assume_no_eviction(), builder.clone().replicas(0)]
    {
        let refused = not_enough.connect().await;
        assert_matches!(refused, Err(Error::UnsafeServer(cause)) if ways_out.iter().all(|it| cause.contains(it)));
    }
    hand_over(&cx, builder.assume_no_eviction().replicas(0)).await.map(drop)
}

async fn a_hidden_wait_is_refused_only_if_replicas_are_asked_for(cx: Context) -> Result<()> {
    let server = Server::builder().config("rename-command", "WAIT hidden-wait").start()?;
    let refused = cx.builder_for(server.url()).replicas(1).connect().await;
    assert_matches!(refused, Err(Error::UnsafeServer(cause)) if cause.contains("WAIT") && cause.contains(".replicas(0)"));
    hand_over(&cx, cx.builder_for(server.url())).await.map(drop)
}

async fn a_wait_that_is_allowed_again_is_noticed(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let primary = &cx.deployment().servers()[0];
    primary.query::<()>(&["ACL", "SETUSER", "default", "-wait"])?;
    let stock = cx.builder().replicas(1).connect_lazy()?.mutex("stock");
    assert_matches!(stock.lock().await, Err(Error::UnsafeServer(_)));
    primary.query::<()>(&["ACL", "SETUSER", "default", "+wait"])?;
    eventually("locks are granted", async || Ok(stock.lock().await.is_ok())).await
}

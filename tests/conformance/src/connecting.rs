//! The builder, and the servers that it refuses.

use dlock::{Backend, Source};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [a_server_that_may_evict_is_refused],
        SINGLE => [
            the_defaults_are_a_thirty_second_lease_and_the_dlock_prefix,
            prefixes_keep_locks_apart,
            credentials_and_database_come_from_the_url_or_the_builder,
            the_applications_own_configuration_serves_as_a_url,
            a_password_may_be_any_text,
            a_wrong_password_is_refused_and_not_retried,
            a_user_with_no_password_is_told_why_it_is_refused,
            a_server_that_starts_to_evict_grants_nothing_more,
            an_eviction_policy_is_allowed_if_idle_or_accepted,
            tls_never_falls_back_to_plain_text,
            a_cancelled_connect_closes_what_it_opened,
        ],
        &[Topology::Sentinel, Topology::Cluster] => [a_short_lease_does_not_cut_the_connect_timeout],
    ]
}

const PASSWORD: &str = "open-sesame";

fn with_server(cx: &Context, server: dlock_testkit::ServerBuilder) -> Result<Context> {
    cx.with_own_servers(&Options::default().server(server).proxied())
}

fn evicting() -> dlock_testkit::ServerBuilder {
    Server::builder().config("maxmemory", "100mb").config("maxmemory-policy", "allkeys-lru")
}

fn keys_in_database(cx: &Context, database: u32) -> Result<Vec<String>> {
    let mut commands = redis::pipe();
    commands.cmd("SELECT").arg(database).ignore().keys(cx.lock_key("*"));
    Ok(commands.query::<(_,)>(&mut cx.server().connection()?)?.0)
}

async fn the_defaults_are_a_thirty_second_lease_and_the_dlock_prefix(cx: Context) -> Result<()> {
    let (locks, name) = (dlock::connect(cx.server().url()).await?, cx.unique("a"));
    let _guard = locks.mutex(&name).lock().await?;
    let ttl: u64 = cx.server().query(&["TTL", &format!("dlock:lock:{name}")])?;
    assert_eq!(locks.lease(), Duration::from_secs(30));
    assert!((15..=30).contains(&ttl), "{ttl}");
    Ok(())
}

async fn prefixes_keep_locks_apart(cx: Context) -> Result<()> {
    let other = cx.builder().prefix(cx.unique("[*]")).connect().await?;
    let _ours = cx.connect().await?.mutex("a").lock().await?;
    assert_eq!(other.list("*").await?, []);
    let _theirs = other.mutex("a").try_lock().await?.context("it is another lock")?;
    assert_eq!(other.list("*").await?.len(), 1);
    Ok(())
}

async fn credentials_and_database_come_from_the_url_or_the_builder(cx: Context) -> Result<()> {
    let cx = with_server(&cx, Server::builder().password(PASSWORD))?;
    cx.server().query::<()>(&["ACL", "SETUSER", "ann", "on", ">p@ss/:%", "~*", "&*", "+@all"])?;
    let address = format!("127.0.0.1:{}", cx.server().port());
    let by_url = cx.builder_for(format!("valkey://ann:p%40ss%2F%3A%25@{address}/3"));
    let by_builder = cx.builder_for(format!("redis://:wrong@{address}/1"));
    let by_builder = by_builder.username("ann").password("p@ss/:%").database(3);

    let _guard = by_url.connect().await?.mutex("a").lock().await?;
    assert_matches!(by_builder.connect().await?.mutex("a").try_lock().await, Ok(None));
    assert_eq!((keys_in_database(&cx, 3)?, cx.keys()?), (vec![cx.lock_key("a")], vec![]));
    assert_matches!(cx.builder().database(99).connect().await, Err(Error::Refused(_)));
    Ok(())
}

async fn the_applications_own_configuration_serves_as_a_url(cx: Context) -> Result<()> {
    let cx = with_server(&cx, Server::builder().password(PASSWORD))?;
    let url = format!("{}/2", cx.server().url());
    let redis_rs = Source::from(redis::Client::open(&*url)?);
    let fred = Source::from(fred::types::config::Config::from_url(&url)?);
    let (own, other) = match cx.cell.backend {
        Backend::Fred => (fred, redis_rs),
        _ => (redis_rs, fred),
    };
    let _guard = cx.builder_for(own).connect().await?.mutex("a").lock().await?;
    assert_eq!(keys_in_database(&cx, 2)?, [cx.lock_key("a")]);
    assert_matches!(cx.builder_for(other).connect().await, Err(Error::BadInput(_)));
    Ok(())
}

async fn a_password_may_be_any_text(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    for password in ["two words", "it's \"quoted\"", "é\\n", "two\r\nlines"] {
        cx.server().query::<()>(&[
            "ACL",
            "SETUSER",
            "ann",
            "on",
            &format!(">{password}"),
            "+@all",
        ])?;
        let connected = cx.builder().username("ann").password(password).connect().await;
        assert_matches!((password, connected), (_, Ok(_)));
    }
    Ok(())
}

async fn a_wrong_password_is_refused_and_not_retried(cx: Context) -> Result<()> {
    let cx = with_server(&cx, Server::builder().password(PASSWORD))?;
    let locks = cx.connect().await?;
    for builder in [cx.builder().password("wrong"), cx.builder_for(cx.proxy().url())] {
        cx.proxy().reset_counts();
        assert_matches!(builder.connect().await, Err(Error::Refused(_)));
        assert_eq!(cx.proxy().count("HELLO"), 1);
    }
    cx.server().query::<()>(&["CONFIG", "SET", "requirepass", "rotated"])?;
    cx.proxy().cut();
    assert_matches!(locks.mutex("a").lock().await, Err(Error::Refused(_)));
    Ok(())
}

async fn a_user_with_no_password_is_told_why_it_is_refused(cx: Context) -> Result<()> {
    let refused = cx.builder_for(cx.server().url()).username("nobody").connect().await;
    assert_matches!(refused, Err(Error::Refused(cause)) if cause.contains("WRONGPASS"));
    Ok(())
}

async fn a_server_that_may_evict_is_refused(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().server(evicting()))?;
    assert_matches!(
        cx.builder().connect().await,
        Err(Error::UnsafeServer(cause))
            if ["allkeys-lru", "volatile-lru", "noeviction", ".accept_eviction()"].iter().all(|it| cause.contains(it))
    );
    Ok(())
}

async fn a_server_that_starts_to_evict_grants_nothing_more(cx: Context) -> Result<()> {
    let cx = with_server(&cx, evicting().config("maxmemory-policy", "noeviction"))?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("a").lock().await?;
    cx.server().set_config("maxmemory-policy", "allkeys-lru")?;
    let is_refused =
        async || Ok(matches!(locks.mutex("b").lock().await, Err(Error::UnsafeServer(_))));
    eventually("it is refused", is_refused).await?;
    guard.release().await?;
    cx.wait_until_no_keys().await
}

async fn an_eviction_policy_is_allowed_if_idle_or_accepted(cx: Context) -> Result<()> {
    let cx = with_server(&cx, evicting())?;
    assert_matches!(cx.builder().assume_no_eviction().connect().await, Err(Error::UnsafeServer(_)));
    let accepting = cx.builder().accept_eviction().connect().await?;
    assert_matches!(accepting.mutex("a").try_lock().await, Ok(Some(_)));
    cx.server().set_config("maxmemory", 0)?;
    assert_matches!(cx.connect().await?.mutex("b").try_lock().await, Ok(Some(_)));
    Ok(())
}

async fn tls_never_falls_back_to_plain_text(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let builder = cx.builder_for(cx.proxy().url().replace("redis", "rediss"));
    assert_matches!(builder.connect_timeout(Duration::from_secs(1)).connect().await, Err(_));
    assert_eq!((cx.proxy().count("HELLO"), cx.proxy().count("INFO")), (0, 0));
    Ok(())
}

async fn a_cancelled_connect_closes_what_it_opened(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    for command in ["HELLO", "TIME"] {
        let stall = cx.proxy().on_next(move |it| it.name() == command, Fault::DelayReply(SLACK));
        let connecting = cx.spawn(cx.builder().connect());
        wait_until_fired(&stall).await?;
        drop(connecting);
        eventually("it closes", async || Ok(cx.proxy().open_connections() == 0)).await?;
    }
    Ok(())
}

async fn a_short_lease_does_not_cut_the_connect_timeout(cx: Context) -> Result<()> {
    let first_contact = cx.urls()[0].split(['/', '?']).nth(2).context("a host")?.to_owned();
    let slow = dlock_testkit::Proxy::start(first_contact.rsplit(':').next().unwrap().parse()?)?;
    slow.set_latency(Duration::from_millis(400));
    let url = cx.urls()[0].replacen(&first_contact, &format!("127.0.0.1:{}", slow.port()), 1);
    let only_seed = url.split(['?', '&']).filter(|part| !part.starts_with("node="));
    let builder = cx.builder_for(only_seed.collect::<Vec<_>>().join("?"));
    assert_matches!(builder.lease(Duration::from_millis(600)).connect().await, Ok(_));
    Ok(())
}

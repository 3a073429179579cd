//! Credentials that change, and logins that fail.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use dlock::{Backend, Credentials};
use dlock_testkit::redis;
use fred::types::config::{Config, CredentialProvider};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [a_holder_survives_a_rotation_that_closes_its_connections],
        SINGLE => [
            a_holder_survives_a_rotation_on_its_open_connections,
            a_provider_that_fails_is_named_and_its_last_answer_serves,
            a_provider_that_blocks_does_not_stop_renewals,
            a_slow_provider_is_waited_for_if_its_last_answer_is_refused,
            freds_own_provider_is_let_go_with_the_client,
            freds_own_provider_does_not_stop_renewals_if_it_blocks,
            freds_own_provider_can_give_each_member_of_a_quorum_its_own_password,
            pasted_strings_work_or_show_the_url_to_use,
            a_server_with_no_hello_is_told_to_need_resp3,
        ],
        &[Topology::Sentinel] => [sentinels_get_a_password_that_is_not_in_the_url],
    ]
}

fn set_password(cx: &Context, password: &str) -> Result<()> {
    let rules = format!("ACL SETUSER app on resetpass >{password} ~* &* +@all");
    let rules: Vec<_> = rules.split(' ').collect();
    Ok(cx.deployment().servers().iter().try_for_each(|server| server.query(&rules))?)
}

fn close_connections(cx: &Context) -> Result<u64> {
    let close = |server: &Server| server.query::<u64>(&["CLIENT", "KILL", "USER", "app"]);
    Ok(cx.deployment().servers().iter().map(close).sum::<Result<_, _>>()?)
}

async fn a_holder_survives_a_rotation_that_closes_its_connections(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE))?;
    set_password(&cx, "old")?;
    let password = Arc::new(Mutex::new("old"));
    let current = password.clone();
    let builder = cx.builder().username("app").credentials(move || {
        let password = *current.lock().unwrap();
        async move { Ok(Credentials::password(password)) }
    });
    let guard = builder.connect().await?.mutex("stock").lock().await?;

    set_password(&cx, "new")?;
    *password.lock().unwrap() = "new";
    assert!(close_connections(&cx)? > 0);
    eventually("a renewal gets through", async || Ok(guard.renew().await.is_ok())).await?;
    assert_matches!(cx.connect().await?.mutex("stock").try_lock().await, Ok(None));
    Ok(guard.release().await?)
}

async fn a_holder_survives_a_rotation_on_its_open_connections(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_lease(SHORT_LEASE);
    set_password(&cx, "old")?;
    let locks = cx.builder().username("app").password("old").connect().await?;
    let guard = locks.mutex("stock").lock().await?;
    set_password(&cx, "new")?;
    assert!(within(SHORT_LEASE * 2, guard.lost()).await.is_none());
    Ok(guard.release().await?)
}

async fn a_provider_that_fails_is_named_and_its_last_answer_serves(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    set_password(&cx, "old")?;
    let is_sealed = Arc::new(AtomicBool::new(false));
    let flag = is_sealed.clone();
    let builder = cx.builder().credentials(move || {
        let is_sealed = flag.load(SeqCst);
        async move {
            if is_sealed {
                Err("the vault is sealed".into())
            } else {
                Ok(Credentials::new("app", "old"))
            }
        }
    });
    let guard = builder.clone().connect().await?.mutex("stock").lock().await?;
    is_sealed.store(true, SeqCst);
    assert!(close_connections(&cx)? > 0);
    eventually("a renewal gets through", async || Ok(guard.renew().await.is_ok())).await?;
    let fresh = builder.connect_timeout(Duration::from_secs(2)).connect().await;
    assert_matches!(fresh, Err(Error::Unreachable(cause)) if cause.contains("the vault is sealed"));
    Ok(())
}

async fn a_provider_that_blocks_does_not_stop_renewals(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_lease(SHORT_LEASE);
    set_password(&cx, "old")?;
    let gate = Arc::new(Mutex::new(()));
    let provider_gate = gate.clone();
    let builder = cx.builder().connect_timeout(Duration::from_secs(1)).credentials(move || {
        drop(provider_gate.lock());
        async { Ok(Credentials::new("app", "old")) }
    });
    // On a thread of its own, so that the provider blocks no other test's executor.
    let _guard = builder.connect_blocking()?.mutex("stock").lock().await?;
    let _shut = gate.lock().unwrap();
    assert!(close_connections(&cx)? > 0);
    std::thread::sleep(SHORT_LEASE * 2);
    assert_eq!(cx.keys()?, [cx.lock_key("stock")]);
    Ok(())
}

async fn a_slow_provider_is_waited_for_if_its_last_answer_is_refused(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    set_password(&cx, "old")?;
    let password = Arc::new(Mutex::new("old"));
    let current = password.clone();
    let builder = cx.builder().username("app").credentials(move || {
        let password = *current.lock().unwrap();
        async move {
            sleep(Duration::from_millis(300)).await;
            Ok(Credentials::password(password))
        }
    });
    let locks = builder.connect().await?;
    *password.lock().unwrap() = "new";
    set_password(&cx, "new")?;
    // The first request opens a connection, and a refused login would not be tried again.
    Ok(locks.mutex("stock").lock().await?.release().await?)
}

/// Gives each server its port as the password, unless `gate` is locked.
#[derive(Debug, Default)]
struct Refreshing {
    gate: Mutex<()>,
}

type Login = Result<(Option<String>, Option<String>), fred::error::Error>;

impl CredentialProvider for Refreshing {
    fn fetch<'a: 'c, 'b: 'c, 'c>(
        &'a self,
        server: Option<&'b fred::types::config::Server>,
    ) -> Pin<Box<dyn Future<Output = Login> + Send + 'c>> {
        drop(self.gate.lock());
        Box::pin(async move { Ok((None, server.map(|it| it.port.to_string()))) })
    }

    fn refresh_interval(&self) -> Option<Duration> {
        Some(Duration::from_secs(3600))
    }
}

impl Refreshing {
    fn config_for(self: &Arc<Self>, server: &Server) -> Result<Config> {
        let mut config = Config::from_url(&format!("redis://127.0.0.1:{}", server.port()))?;
        config.credential_provider = Some(self.clone());
        Ok(config)
    }
}

/// The connection stays logged in.
fn require_port_as_password(server: &Server) -> Result<redis::Connection> {
    let mut connection = server.connection()?;
    redis::cmd("CONFIG").arg(("SET", "requirepass", server.port())).exec(&mut connection)?;
    Ok(connection)
}

async fn freds_own_provider_does_not_stop_renewals_if_it_blocks(cx: Context) -> Result<()> {
    let cx = cx.with_lease(SHORT_LEASE);
    let (server, provider) = (Server::start()?, Arc::<Refreshing>::default());
    let mut admin = require_port_as_password(&server)?;
    let builder = cx.builder_for(provider.config_for(&server)?).backend(Backend::Fred);
    // On a thread of its own, so that the provider blocks no other test's executor.
    let guard = builder.connect_blocking()?.mutex("stock").lock().await?;
    let _shut = provider.gate.lock().unwrap();
    redis::cmd("CLIENT").arg(("KILL", "TYPE", "normal")).exec(&mut admin)?;
    std::thread::sleep(SHORT_LEASE * 2);
    assert!(guard.is_held());
    Ok(())
}

async fn freds_own_provider_can_give_each_member_of_a_quorum_its_own_password(
    _: Context,
) -> Result<()> {
    let (provider, mut members, mut configs) = (Arc::<Refreshing>::default(), vec![], vec![]);
    for _ in 0..3 {
        let server = Server::start()?;
        configs.push(provider.config_for(&server)?);
        members.push((require_port_as_password(&server)?, server));
    }
    let locks = dlock::quorum(configs).connect_blocking()?;
    let has_terms = async || Ok(locks.servers().await.iter().all(|it| it.term.is_some()));
    eventually("every member is in use", has_terms).await?;

    // The last answers have to serve now, and no member may be sent another's.
    {
        let _shut = provider.gate.lock().unwrap();
        for (admin, _) in &mut members {
            redis::cmd("CLIENT").arg(("KILL", "TYPE", "normal")).exec(admin)?;
        }
        std::thread::sleep(SLACK);
    }
    for (admin, _) in &mut members {
        let refusals: Vec<redis::Value> = redis::cmd("ACL").arg("LOG").query(admin)?;
        assert_eq!(refusals, []);
    }
    Ok(locks.mutex("stock").lock().await?.release().await?)
}

async fn freds_own_provider_is_let_go_with_the_client(cx: Context) -> Result<()> {
    let (server, provider) = (Server::start()?, Arc::<Refreshing>::default());
    require_port_as_password(&server)?;
    let config = provider.config_for(&server)?;
    let locks = cx.builder_for(config).backend(Backend::Fred).connect().await?;
    locks.mutex("stock").lock().await?.release().await?;
    drop(locks);
    eventually("no task has the provider", async || Ok(Arc::strong_count(&provider) == 1)).await
}

async fn pasted_strings_work_or_show_the_url_to_use(cx: Context) -> Result<()> {
    let server = Server::builder().password("S3c+ret").start()?;
    let address = format!("127.0.0.1:{}", server.port());
    cx.builder_for(format!("{address},password=S3c+ret,abortConnect=False")).connect().await?;
    cx.builder_for(format!("redis://{address}?password=S3c+ret")).connect().await?;

    let slip = cx.builder_for(format!("redis://S3c+ret@{address}"));
    let shown = format!("{slip:?} {:?}", slip.clone().connect().await);
    assert!(shown.contains("redis://:PASSWORD@HOST") && !shown.contains("S3c"), "{shown}");
    Ok(())
}

async fn a_server_with_no_hello_is_told_to_need_resp3(cx: Context) -> Result<()> {
    let server = Server::builder().config("rename-command", "HELLO hidden-hello").start()?;
    let builder = cx.builder_for(server.url());
    for builder in [builder.clone(), builder.password("S3cret")] {
        assert_matches!(
            builder.connect().await,
            Err(Error::Refused(cause)) if cause.contains("RESP3, which dlock needs") && !cause.contains("S3c")
        );
    }
    Ok(())
}

async fn sentinels_get_a_password_that_is_not_in_the_url(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE))?;
    for sentinel in cx.deployment().as_sentinel().context("no Sentinels")?.sentinels() {
        sentinel.query::<()>(&["ACL", "SETUSER", "default", "resetpass", ">watch"])?;
    }
    assert!(cx.connect().await.is_err());
    let provided = || async { Ok(Credentials::password("watch")) };
    for builder in
        [cx.builder().sentinel_password("watch"), cx.builder().sentinel_credentials(provided)]
    {
        builder.connect().await?.mutex("stock").lock().await?.release().await?;
    }
    Ok(())
}

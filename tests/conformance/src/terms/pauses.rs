//! How a pause looks to those who ask for a lock.

use dlock::PauseCause;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        SINGLE => [a_client_that_is_denied_info_pauses_nobody_else],
        &[Topology::Single, Topology::Quorum] => [
            a_long_pause_is_an_error_of_its_own_and_never_busy,
            one_attempt_waits_out_the_pause_of_a_new_server,
        ],
    ]
}

async fn a_long_pause_is_an_error_of_its_own_and_never_busy(cx: Context) -> Result<()> {
    let cx = cx.with_horizon(LONG_LEASE).with_own_servers(&Options::default())?;
    let (holder, locks) = cx.pair().await?;
    let _guard = holder.mutex("held").lock().await?;
    for server in cx.deployment().servers() {
        server.query::<()>(&["FLUSHALL"])?;
    }
    let is_paused = async || Ok(locks.servers().await.iter().all(|it| it.grants.is_err()));
    eventually("the flush is noticed", is_paused).await?;

    let mut errors = vec![locks.mutex("held").try_lock().await.err()];
    for primitive in Primitive::ALL {
        if !locks.is_quorum() || primitive.is_offered_by_quorum() {
            for timeout in [Duration::ZERO, A_WHILE] {
                errors.push(primitive.on(&locks, "free").exclusive().timeout(timeout).await.err());
            }
        }
    }
    if !locks.is_quorum() {
        errors.push(locks.once("job", LONG_LEASE).start().await.err());
    }
    for error in errors {
        assert_matches!(
            error,
            Some(error @ Error::Paused { cause: PauseCause::DataLoss, remaining })
                if error.is_transient() && *remaining > LONG_LEASE / 2
        );
    }
    Ok(())
}

async fn one_attempt_waits_out_the_pause_of_a_new_server(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    // Only its first run is known to have had no locks.
    cx.deployment().servers().iter().try_for_each(Server::restart)?;
    let started = Instant::now();
    let locks = cx.builder().connect_timeout(Duration::from_secs(3)).connect().await?;
    assert!(locks.mutex("stock").try_lock().await?.is_some());
    assert!(started.elapsed() >= Duration::from_secs(3));
    Ok(())
}

async fn a_client_that_is_denied_info_pauses_nobody_else(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let bystander = super::Bystander::start(&cx).await?;
    cx.server()
        .query::<()>(&["ACL", "SETUSER", "app", "on", ">pw", "~*", "&*", "+@all", "-info"])?;
    let blind = cx.builder().username("app").password("pw");
    assert_matches!(blind.clone().connect().await, Err(Error::UnsafeServer(_)));
    let vouching = blind.assume_no_eviction().replicas(0).connect().await;
    assert_matches!(vouching, Err(Error::UnsafeServer(cause)) if cause.contains("other dlock clients"));
    bystander.is_undisturbed(&cx).await
}

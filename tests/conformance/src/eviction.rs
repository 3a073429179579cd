//! Servers that evict keys with a TTL, as hosted ones do.

use dlock::OnceStart;
use futures::future::try_join_all;

use crate::harness::prelude::*;
use crate::{
    election, every_primitive, fair_mutex, fencing, latch, multi, mutex, once, rwlock, semaphore,
    tickets,
};

/// How long after its expiry a dead client's key may stay.
const CLEARED_WITHIN: Duration = Duration::from_secs(15);

pub fn tests() -> Vec<Test> {
    let own = tests![
        &[Topology::Single, Topology::Cluster, Topology::Quorum], slow => [what_dead_clients_leave_is_cleared],
        SINGLE, slow => [
            nothing_of_ours_is_evicted_from_a_full_cache,
            a_holder_follows_a_change_of_the_memory_limit,
            a_limit_and_then_a_policy_evict_nothing_of_ours,
            what_outlives_its_writer_survives_eviction_that_no_client_sees,
            evicted_locks_are_claimed_back,
            a_late_copy_of_an_acquire_leaves_no_key,
            what_runs_out_behind_a_sharding_proxy_is_cleared,
            a_foreign_lock_is_refused_unless_eviction_is_accepted,
        ],
        ALL, slow => [no_key_has_a_ttl],
        SINGLE => [a_name_that_has_run_out_is_free_for_another_kind_before_it_is_cleared],
    ];
    let usual = [
        election::tests(),
        every_primitive::tests(),
        fair_mutex::tests(),
        fencing::tests(),
        latch::tests(),
        multi::tests(),
        mutex::tests(),
        once::tests(),
        rwlock::tests(),
        semaphore::tests(),
        tickets::tests(),
    ];
    let foreign = Primitive::ALL.into_iter().filter(|it| it.is_foreign());
    let is_foreign =
        |test: &Test| foreign.clone().any(|it| test.name.ends_with(&format!("::{}", it.name())));
    let applies = |test: &Test| test.topologies.contains(&Topology::Single) && !is_foreign(test);
    own.into_iter()
        .chain(usual.into_iter().flatten().filter(applies).map(Test::on_full_cache))
        .collect()
}

fn with_policy(cx: &Context, policy: &str) -> Result<Context> {
    let server = Server::builder().config("maxmemory", "100mb").config("maxmemory-policy", policy);
    cx.with_own_servers(&Options::default().server(server).failure_timeout(PATIENCE))
}

fn ttl_of(server: &Server, key: &str) -> Result<i64> {
    Ok(server.query(&["PTTL", key])?)
}

/// Leaves a ticket, a latch and the record of a once, which last for the client's lease.
async fn leave_records(locks: &Client) -> Result<String> {
    locks.latch("latch").lifetime(locks.lease()).try_set_count(2).await?;
    locks.latch("latch").count_down().await?;
    let _ran = locks.once("once", locks.lease()).run(|_| async { Ok::<_, Error>(()) }).await?;
    Ok(locks.mutex("ticket").lock().await?.detach().await?)
}

async fn no_key_has_a_ttl(cx: Context) -> Result<()> {
    let cx = with_policy(&cx, "volatile-lru")?;
    let (first, second) = cx.pair().await?;
    let assert_none = || -> Result<()> {
        for server in cx.deployment().primaries()? {
            for key in server.keys("*")? {
                assert!(ttl_of(server, &key)? < 0, "{key} has a TTL");
            }
        }
        Ok(())
    };
    let is_offered =
        |it: &Primitive| !it.is_foreign() && (!first.is_quorum() || it.is_offered_by_quorum());
    for primitive in Primitive::ALL.into_iter().filter(is_offered) {
        let subject = primitive.on(&first, &primitive.name());
        let hold = subject.acquire().await?;
        assert_ne!(cx.keys()?, [""; 0]);
        assert_none()?;
        let mut waiting = cx.spawn(primitive.on(&second, &primitive.name()).exclusive());
        assert!(stays_pending(&mut waiting).await);
        hold.renew().await?;
        assert_none()?;
        hold.release().await?;
        let next = soon("the waiter is served", waiting).await??;
        assert_none()?;
        next.release().await?;
    }
    if !first.is_quorum() {
        let ticket = leave_records(&first).await?;
        assert_none()?;
        let _resumed = second.resume(ticket).await?;
        first.latch("latch").count_down().await?;
        assert_none()?;
    }
    Ok(())
}

async fn nothing_of_ours_is_evicted_from_a_full_cache(cx: Context) -> Result<()> {
    let cx = cx.on_full_cache()?;
    let (first, second) = cx.pair().await?;
    let (guard, ticket) = (first.mutex("held").lock().await?, leave_records(&first).await?);
    // The policy is approximate, so it takes many that are younger to be sure of ours.
    let canaries: Vec<_> = (0..20).map(|number| cx.unique(&format!("canary{number}"))).collect();
    for canary in &canaries {
        cx.server().query::<()>(&["SET", canary, "", "EX", "3600"])?;
    }
    let are_evicted = async || Ok(cx.server().keys(&cx.unique("canary*"))?.is_empty());
    eventually("younger keys with a TTL are evicted", are_evicted).await?;

    assert_matches!(second.mutex("held").try_lock().await, Ok(None));
    assert_records_stand(&second, ticket).await?;
    Ok(guard.release().await?)
}

async fn what_dead_clients_leave_is_cleared(cx: Context) -> Result<()> {
    let cx = with_policy(&cx, "volatile-lru")?;
    let (brief, survivor) = (cx.with_lease(SHORT_LEASE), cx.connect().await?);
    let kept = survivor.mutex("kept").lock().await?;
    let worker = brief.worker()?;
    worker.acquire(Primitive::Multi, "multi")?;
    if !survivor.is_quorum() {
        worker.ask(Order::Queue(Primitive::Fair, "multi".into(), 2))?;
        wait_for_waiters(&survivor, "multi", 2).await?;
        leave_records(&brief.connect().await?).await?;
    }
    worker.kill()?;
    let died_at = Instant::now();
    assert!(cx.keys()?.len() > 1);
    eventually("only the living hold is left", async || Ok(cx.keys()? == [cx.lock_key("kept")]))
        .await?;
    assert_within(SHORT_LEASE + CLEARED_WITHIN, died_at);
    assert!(cx.deployment().primaries()?.iter().all(|server| server.info("cmdstat_scan").is_err()));
    Ok(kept.release().await?)
}

async fn a_holder_follows_a_change_of_the_memory_limit(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (survivor, worker) = (cx.connect().await?, cx.with_lease(SHORT_LEASE).worker()?);
    let guard = survivor.mutex("kept").lock().await?;
    worker.acquire(Primitive::Mutex, "left")?;
    let ttl = |name| ttl_of(cx.server(), &cx.lock_key(name));
    assert!(ttl("kept")? > 0);

    cx.server().set_config("maxmemory", "100mb")?;
    eventually("both lose their TTL", async || Ok((ttl("kept")?, ttl("left")?) == (-1, -1)))
        .await?;
    worker.kill()?;
    eventually("the dead one's is cleared", async || Ok(ttl("left")? == -2)).await?;

    cx.server().set_config("maxmemory", "0")?;
    let has_ttl = async || survivor.mutex("new").lock().run(async |_| Ok(ttl("new")? > 0)).await?;
    eventually("a new lock has a TTL again", has_ttl).await?;
    Ok(guard.release().await?)
}

/// Has the server evict every key with a TTL, between two commands of any client.
pub fn evict_all_at_once(server: &Server) -> Result<()> {
    server.query::<()>(&["SET", "canary", "", "EX", "3600"])?;
    let limit: Vec<String> = server.query(&["CONFIG", "GET", "maxmemory"])?;
    server.set_config("maxmemory-policy", "volatile-lru")?;
    server.set_config("maxmemory", "1")?;
    dlock_testkit::wait_until("all are evicted", PATIENCE, || {
        Ok(server.query::<i64>(&["PTTL", "canary"])? == -2)
    })?;
    Ok(server.set_config("maxmemory", &limit[1])?)
}

async fn assert_records_stand(locks: &Client, ticket: String) -> Result<()> {
    assert_matches!(locks.once("once", LONG_LEASE).start().await, Ok(OnceStart::DoneBefore));
    assert_eq!(locks.latch("latch").count().await?, Some(1));
    Ok(locks.resume(ticket).await?.release().await?)
}

async fn a_limit_and_then_a_policy_evict_nothing_of_ours(cx: Context) -> Result<()> {
    let cx = with_policy(&cx, "noeviction")?;
    let (first, second) = cx.pair().await?;
    let guard = first.mutex("held").lock().await?;
    // A limit is no reason to refuse a lock that has to have a TTL.
    first.redisson_lock("java").lock().await?.release().await?;
    evict_all_at_once(cx.server())?;
    assert_matches!(second.mutex("held").try_lock().await, Ok(None));
    Ok(guard.release().await?)
}

async fn what_outlives_its_writer_survives_eviction_that_no_client_sees(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_horizon(SHORT_HORIZON);
    let writer = cx.connect().await?;
    let ticket = leave_records(&writer).await?;
    let seat = writer.semaphore("seats", 2).acquire().await?.detach_for(LONG_LEASE / 2).await?;
    // It moves the key's end, and must not give it a TTL.
    writer.semaphore("seats", 2).acquire().await?.release().await?;
    writer.shutdown().await;
    evict_all_at_once(cx.server())?;

    let locks = cx.connect().await?;
    drop(soon("the pause ends", locks.mutex("other").lock()).await??);
    locks.resume(seat).await?.release().await?;
    assert_records_stand(&locks, ticket).await
}

async fn evicted_locks_are_claimed_back(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let (first, second) = cx.pair().await?;
    let guard = first.mutex("held").lock().await?;
    evict_all_at_once(cx.server())?;
    eventually("it is back", async || Ok(second.status("held").await?.is_locked())).await?;
    guard.renew().await?;
    let is_paused =
        async || Ok(matches!(second.mutex("other").try_lock().await, Err(Error::Paused { .. })));
    eventually("other holders get time for the same", is_paused).await
}

async fn a_late_copy_of_an_acquire_leaves_no_key(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?.with_lease(SHORT_LEASE);
    cx.server().set_config("maxmemory", "100mb")?;
    let mutex = cx.connect().await?.mutex("twice");
    mutex.lock().await?.release().await?;
    let acquire = cx.proxy().on_next(|it| it.is_script() && it.contains("twice"), Fault::Observe);
    mutex.lock().await?.release().await?;
    acquire.deliver()?;
    assert_eq!(ttl_of(cx.server(), &cx.lock_key("twice"))?, -1);
    cx.wait_until_no_keys().await
}

async fn what_runs_out_behind_a_sharding_proxy_is_cleared(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?.with_lease(SHORT_LEASE);
    cx.server().set_config("maxmemory", "100mb")?;
    cx.proxy().refuse_cross_slot();
    cx.proxy().limit_arguments(3999);
    let locks = cx.connect().await?;
    leave_records(&locks).await?;
    // More than one step of a sweep, in one slot and in many.
    let names = (0..1000).flat_map(|number| [format!("{{slot}}{number}"), number.to_string()]);
    try_join_all(names.map(async |name| locks.mutex(name).lock().await?.detach().await)).await?;
    cx.wait_until_no_keys().await?;
    let is_unlisted = async || Ok(ttl_of(cx.server(), &cx.unique("expiries"))? == -2);
    eventually("the list is empty too", is_unlisted).await
}

async fn a_name_that_has_run_out_is_free_for_another_kind_before_it_is_cleared(
    cx: Context,
) -> Result<()> {
    let (locks, brief) = (cx.connect().await?, Duration::from_millis(100));
    locks.latch("latch").lifetime(brief).try_set_count(1).await?;
    locks.mutex("ticket").lock().await?.detach_for(brief).await?;
    sleep(brief + Duration::from_millis(1100)).await;
    assert_matches!(locks.mutex("latch").try_lock().await, Ok(Some(_)));
    assert!(locks.latch("ticket").try_set_count(1).await?);
    Ok(())
}

async fn a_foreign_lock_is_refused_unless_eviction_is_accepted(cx: Context) -> Result<()> {
    let cx = with_policy(&cx, "volatile-lru")?;
    let (careful, accepting) =
        (cx.connect().await?, cx.builder().accept_eviction().connect().await?);
    for primitive in Primitive::ALL.into_iter().filter(|it| it.is_foreign()) {
        let refused = soon("it fails", primitive.on(&careful, "theirs").acquire()).await?;
        assert_matches!(refused, Err(Error::UnsafeServer(cause)) if cause.contains(".accept_eviction()"));
        let hold = primitive.on(&accepting, "theirs").acquire().await?;
        assert!(ttl_of(cx.server(), "theirs")? > 0);
        hold.release().await?;
    }
    Ok(())
}

//! What terms cost while nothing goes wrong.

use dlock::Write;
use dlock_testkit::Topology::{Cluster, Quorum, Replicated, Sentinel, Single};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        &[Single, Replicated, Cluster, Quorum], slow => [an_idle_client_sends_under_two_commands_a_second],
        &[Replicated, Sentinel, Cluster], slow => [only_what_outlives_its_writer_waits_for_replicas],
    ]
}

async fn an_idle_client_sends_under_two_commands_a_second(cx: Context) -> Result<()> {
    // Those of a Cluster would talk through the same proxies.
    let replicas = usize::from(cx.topology == Replicated);
    let options = Options::default().replicas(replicas).failure_timeout(PATIENCE);
    let cx = cx.with_own_servers(&options.proxied())?;
    let locks = cx.connect().await?;
    locks.mutex("stock").lock().await?.release().await?;
    // A client counts as busy for 10 s more.
    sleep(Duration::from_secs(11)).await;

    let (proxies, started) = (cx.deployment().proxies(), Instant::now());
    proxies.iter().for_each(dlock_testkit::Proxy::reset_counts);
    sleep(Duration::from_secs(15)).await;
    for requests in proxies.iter().map(dlock_testkit::Proxy::requests) {
        assert!(requests.values().sum::<u64>() < 2 * started.elapsed().as_secs(), "{requests:?}");
    }
    assert!(proxies[0].script_calls() > 0, "an idle client still has a heartbeat");
    assert!(locks.mutex("stock").try_lock().await?.is_some());
    Ok(())
}

async fn only_what_outlives_its_writer_waits_for_replicas(cx: Context) -> Result<()> {
    const ROUNDS: u64 = 200;
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE))?;
    let stock = cx.connect().await?.mutex("{item}");
    let primaries = cx.deployment().primaries()?;
    let waits_on = |server: &&Server| -> Result<u64> {
        let stats = server.info("cmdstat_wait")?;
        Ok(stats.split(['=', ',']).nth(1).context("no count")?.parse()?)
    };
    let waits = || primaries.iter().map(waits_on).sum::<Result<u64>>();

    let (before, started) = (waits()?, Instant::now());
    for _ in 0..ROUNDS {
        stock.lock().await?.release().await?;
    }
    // Each heartbeat sends one, and so does each new connection.
    let of_heartbeats = (2 * started.elapsed().as_secs() + 8) * primaries.len() as u64;
    let sent = waits()? - before;
    assert!(sent <= of_heartbeats, "{sent} WAITs in {ROUNDS} rounds");

    let (guard, before) = (stock.lock().await?, waits()?);
    for _ in 0..ROUNDS {
        guard.fenced(Write::command("INCR").key(cx.unique("{item}"))).await?;
    }
    assert!(waits()? - before >= ROUNDS);
    Ok(())
}

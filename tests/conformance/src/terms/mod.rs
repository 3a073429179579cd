//! Terms: one holder, and no long outage, through loss of data, failover and maintenance.

mod costs;
mod data_loss;
mod failover;
mod hidden_replicas;
mod maintenance;
mod pauses;
mod resharding;
mod sentinels;

use dlock::{Guard, Held};

use crate::harness::prelude::*;

/// For how long a hold is trusted while no replica confirms it and no arbiter names its server.
pub const TRUST: Duration = Duration::from_secs(4);

pub fn tests() -> Vec<Test> {
    [
        sentinels::tests(),
        costs::tests(),
        data_loss::tests(),
        failover::tests(),
        maintenance::tests(),
        hidden_replicas::tests(),
        pauses::tests(),
        resharding::tests(),
    ]
    .concat()
}

/// Waits until a hold with a long lease is trusted for most of the horizon.
pub async fn wait_until_confirmed(cx: &Context, held: &Held) -> Result<()> {
    eventually("the hold is confirmed", async || Ok(held.valid_for() > cx.horizon * 5 / 6)).await
}

/// Waits until any replica could take over with only a short pause. Some client must hold a lock.
pub async fn wait_until_in_step(cx: &Context) -> Result<()> {
    // A replica has to be clearly older than the last stamp that it got.
    for server in cx.deployment().servers() {
        let is_old = async || Ok(server.info("uptime_in_seconds")?.parse::<u64>()? >= 5);
        eventually("the servers have been up for a while", is_old).await?;
    }
    Ok(cx.deployment().wait_until_settled()?)
}

async fn terms_of(locks: &Client) -> Vec<Option<u64>> {
    locks.servers().await.into_iter().map(|server| Some(server.term?.id)).collect()
}

/// A client with a confirmed hold, which some maintenance is to leave in peace.
struct Bystander {
    locks: Client,
    guard: Guard,
    terms: Vec<Option<u64>>,
}

impl Bystander {
    async fn start(cx: &Context) -> Result<Self> {
        let locks = cx.connect().await?;
        let guard = locks.mutex("{slot}kept").lock().await?;
        wait_until_confirmed(cx, &guard).await?;
        Ok(Self { terms: terms_of(&locks).await, locks, guard })
    }

    /// Locks go on for it and for a new client, in the same term, and outlast an unconfirmed hold.
    async fn is_undisturbed(&self, cx: &Context) -> Result<()> {
        let newcomer = cx.connect().await?;
        let later = self.locks.mutex("{slot}later").try_lock().await?.context("it is busy")?;
        let started = Instant::now();
        while started.elapsed() < TRUST + SLACK {
            assert!(newcomer.mutex("{slot}kept").try_lock().await?.is_none());
            newcomer.mutex("{slot}new").try_lock().await?.context("it is busy")?.release().await?;
            sleep(A_WHILE).await;
        }
        self.guard.renew().await?;
        later.release().await?;
        assert_eq!(terms_of(&self.locks).await, self.terms);
        Ok(())
    }
}

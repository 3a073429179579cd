//! What each kind of deployment adds: failover, resharding, majorities, TLS and ACLs.

mod access;
mod addresses;
mod cluster;
mod credentials;
mod quorum;
mod quorum_leftovers;
mod replicas;
mod sentinel;

use std::pin::pin;

use dlock::Guard;
use futures::future::{Either, select};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    [
        access::tests(),
        addresses::tests(),
        cluster::tests(),
        credentials::tests(),
        quorum::tests(),
        quorum_leftovers::tests(),
        replicas::tests(),
        sentinel::tests(),
    ]
    .concat()
}

/// Long enough that a busy machine does not pass for a dead server.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(4);
/// The pause that dlock adds to a failover by Sentinel or Cluster.
const SERVED_AFTER_PROMOTION: Duration = Duration::from_secs(5);

/// Makes one attempt that gets an answer, since a deployment may be between primaries.
async fn is_taken(locks: &Client, name: &str) -> Result<bool> {
    let attempts = async {
        loop {
            match locks.mutex(name).try_lock().await {
                Err(error) if error.is_transient() => {}
                answer => return answer.map(|guard| guard.is_none()),
            }
        }
    };
    Ok(soon("an attempt is answered", attempts).await??)
}

/// Waits for a confirmed renewal, and fails if the hold is lost first.
pub async fn renews(guard: &Guard) -> Result<()> {
    let renewed = eventually("a renewal is confirmed", async || Ok(guard.renew().await.is_ok()));
    match select(pin!(guard.lost()), pin!(renewed)).await {
        Either::Left(_) => anyhow::bail!("the hold was lost"),
        Either::Right((renewed, _)) => renewed,
    }
}

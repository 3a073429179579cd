//! rslock, which polls, and releases only when that is awaited.

use std::time::Duration;

use anyhow::Result;
use redis::cluster::ClusterClient;
use rslock::{LockGuard, LockManager};

use super::{Locks, store};
use crate::executor::Executor;
use crate::protocol::{Connect, Target, Topology};

/// rslock has no default, so this is dlock's.
const LEASE: Duration = Duration::from_secs(30);
const DEFAULT_TRIES: u32 = 3;

#[derive(Clone)]
pub struct Rslock {
    manager: LockManager,
    lease: Duration,
}

impl Locks for Rslock {
    type Guard = LockGuard;

    async fn connect(request: &Connect, _: Executor) -> Result<Self> {
        let addresses = request.endpoints.addresses.iter().copied();
        let mut manager = match request.endpoints.topology {
            Topology::Cluster => {
                let nodes = addresses.map(store::connection_info).collect::<Result<Vec<_>>>()?;
                let cluster = ClusterClient::builder(nodes).tcp_settings(store::no_delay());
                LockManager::from_cluster_client(cluster.build()?)
            }
            topology => {
                let voters = if topology == Topology::Quorum { addresses.len() } else { 1 };
                let clients = addresses.take(voters).map(store::client).collect::<Result<_>>()?;
                LockManager::from_clients(clients)
            }
        };
        if let Some(mean) = request.retry_ms {
            // It sleeps a random whole number of milliseconds below the delay.
            manager.set_retry(DEFAULT_TRIES, Duration::from_millis(2 * mean + 1));
        }
        Ok(Self { manager, lease: request.lease_ms.map_or(LEASE, Duration::from_millis) })
    }

    async fn acquire(&self, target: &Target, _: bool) -> Result<LockGuard> {
        Ok(self.manager.acquire(target.name.as_str(), self.lease).await?)
    }

    async fn release(&self, guard: LockGuard) -> Result<()> {
        guard.release().await;
        Ok(())
    }
}

//! Changes of primary, and the wait for a deployment to get over a fault.

use std::thread;
use std::time::Duration;

use anyhow::bail;
use dlock_testkit::{Cluster, Proxy, Replicated, Sentinel, Topology};

use super::{Fault, Injector};
use crate::clock::now;
use crate::worker::LEASE;

/// Clients look for new replicas once a second.
const REPLICAS_NOTICED_WITHIN: Duration = Duration::from_millis(1500);
/// A server tells its uptime in whole seconds, so clients may keep it from voting for this much
/// longer than a lease.
const UPTIME_ROUNDING: Duration = Duration::from_millis(1500);

impl Injector<'_> {
    /// Keeps a fault from adding up with the one before to more than dlock withstands.
    pub(super) fn wait_for_turn_of(&self, fault: Fault) {
        use {Fault::*, Topology as On};
        let rest = match (fault, self.stage.deployment.topology()) {
            (CrashFailover | ForcedFailover, _)
            | (PauseServer | RefuseLinks | BlackholeLinks, On::Sentinel)
            | (PauseServer, On::Cluster) => REPLICAS_NOTICED_WITHIN,
            (RestartServer | PauseServer, On::Quorum) => LEASE + UPTIME_ROUNDING,
            _ => Duration::ZERO,
        };
        thread::sleep((self.settled_at + rest) - now());
    }

    pub(super) fn settle(&self) -> dlock_testkit::Result<()> {
        let deployment = &self.stage.deployment;
        deployment.as_sentinel().map_or_else(|| deployment.wait_until_settled(), Sentinel::restore)
    }

    pub(super) fn fail_over(&mut self, how: Fault) -> anyhow::Result<()> {
        let deployment = &self.stage.deployment;
        match (deployment.as_replicated(), deployment.as_sentinel(), deployment.as_cluster()) {
            (Some(replicated), ..) => self.promote_by_hand(replicated, how),
            (_, Some(sentinel), _) => self.fail_over_sentinel(sentinel, how),
            (.., Some(cluster)) => self.fail_over_cluster(cluster, how),
            _ => bail!("a {} deployment has no replica", deployment.topology()),
        }
    }

    /// The workers' addresses are moved to the new primary one by one, as a DNS name is.
    fn promote_by_hand(&mut self, replicated: &Replicated, how: Fault) -> anyhow::Result<()> {
        let (old, replicas) = (replicated.primary(), replicated.replicas());
        let heir = replicas[self.random.usize(..replicas.len())];
        let links = self.stage.replication_links();
        links.iter().copied().for_each(Proxy::blackhole);
        self.linger(50..400);
        if how == Fault::CrashFailover {
            old.kill()?;
        }
        replicated.promote(heir)?;
        links.into_iter().for_each(Proxy::heal);
        for doors in &self.stage.doors {
            doors.iter().for_each(|door| door.redirect(heir.port()));
            self.linger(if how == Fault::CrashFailover { 0..100 } else { 400..700 });
        }
        if !old.is_running() {
            old.restart()?;
        }
        Ok(replicated.rejoin(old)?)
    }

    fn fail_over_sentinel(&mut self, sentinel: &Sentinel, how: Fault) -> anyhow::Result<()> {
        if how == Fault::CrashFailover {
            let old = sentinel.primary()?;
            self.let_replica_fall_behind(old);
            sentinel.crash_failover()?;
            old.restart()?;
        } else {
            sentinel.failover()?;
        }
        // The old primary takes writes for this long.
        self.linger(0..2000);
        Ok(())
    }

    fn fail_over_cluster(&mut self, cluster: &Cluster, how: Fault) -> anyhow::Result<()> {
        let slot = self.busy_slot(cluster)?;
        let old = cluster.primary_of(slot)?;
        match how {
            Fault::GracefulFailover => drop(cluster.failover(slot)?),
            Fault::ForcedFailover => {
                self.let_replica_fall_behind(old);
                cluster.force_failover(slot)?;
            }
            _ => {
                self.let_replica_fall_behind(old);
                cluster.crash_failover(slot)?;
                old.restart()?;
            }
        }
        Ok(())
    }

    /// Cuts the replica off for a moment, so that it lacks the primary's last writes.
    fn let_replica_fall_behind(&mut self, primary: &dlock_testkit::Server) {
        // A replica tries again once a second.
        let _ = primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
        self.linger(0..200);
    }
}

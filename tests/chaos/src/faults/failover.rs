//! Changes of primary.

use std::time::Duration;

use dlock_testkit::{Proxy, Replicated, Sentinel, Server, Topology};
use dlock_workload::locks::WORKERS;

use super::{Fault, Injector, persist};
use crate::stage::Shard;

/// Enough for a second election, after a split vote.
const FAILOVER_WITHIN: Duration = Duration::from_secs(12);

impl Injector<'_, '_> {
    /// Returns whether the primary has changed.
    pub(super) fn fail_over(&mut self, how: Fault, shard: &Shard) -> anyhow::Result<bool> {
        let old = shard.primary;
        let Some(&heir) = self.random.choice(&shard.replicas) else { return Ok(false) };
        let crashes = matches!(how, Fault::CrashFailover | Fault::StaleFailover);
        if how == Fault::StaleFailover {
            // A replica that another fault keeps from saving comes back with even less.
            shard.replicas.iter().for_each(|replica| drop(replica.query::<()>(&["SAVE"])));
            self.linger(500..2000);
        } else if how != Fault::GracefulFailover {
            self.let_replicas_fall_behind(old);
        }
        if crashes {
            old.kill()?;
        }
        if how == Fault::StaleFailover {
            shard.replicas.iter().try_for_each(|replica| persist(|| replica.restart()))?;
        }
        let has_changed = match self.stage.deployment.as_replicated() {
            Some(replicated) => self.promote_by_hand(replicated, heir, crashes).map(|()| true)?,
            None => {
                (crashes || self.ask_for_failover(how, heir).is_ok())
                    && self.stage.wait_until_deposed(old, FAILOVER_WITHIN).is_ok()
            }
        };
        self.start_late_client()?;
        if crashes {
            persist(|| old.restart_empty())?;
        }
        if let Some(replicated) = self.stage.deployment.as_replicated() {
            persist(|| replicated.rejoin(old))?;
        }
        Ok(has_changed)
    }

    /// The primary is cut off with some workers, and maybe a replica and a Sentinel, for long enough
    /// that the other side mostly replaces it.
    pub(super) fn partition(&mut self, shard: &Shard) -> anyhow::Result<()> {
        let mut servers = vec![shard.primary];
        servers.extend(self.random.choice(&shard.replicas).filter(|_| self.random.bool()));
        servers.extend(self.random.choice(self.stage.sentinels()).filter(|_| self.random.bool()));
        let seats = self.random.choose_multiple(0..WORKERS, WORKERS / 2);
        let _partition = self.stage.isolate(&servers, &seats)?;
        self.linger(3000..6000);
        self.start_late_client()?;
        // The old side has to outlive the new primary's pause to be a danger.
        self.linger(3000..7000);
        Ok(())
    }

    fn ask_for_failover(&self, how: Fault, heir: &Server) -> dlock_testkit::Result<()> {
        persist(|| match (self.topology(), how) {
            (Topology::Sentinel, _) => {
                self.stage.sentinels()[0].query(&["SENTINEL", "FAILOVER", Sentinel::SERVICE])
            }
            (_, Fault::GracefulFailover) => heir.query(&["CLUSTER", "FAILOVER"]),
            _ => heir.query(&["CLUSTER", "FAILOVER", "FORCE"]),
        })
    }

    /// The clients' addresses are moved to the new primary one by one, as a DNS name is.
    fn promote_by_hand(
        &mut self,
        replicated: &Replicated,
        heir: &Server,
        is_old_dead: bool,
    ) -> anyhow::Result<()> {
        let links = self.stage.replication_links();
        persist(|| replicated.promote(heir))?;
        links.into_iter().for_each(Proxy::heal);
        for door in self.stage.doors.iter().flatten() {
            // A connection that stays open goes on to the old primary.
            let move_to = if self.random.bool() { Proxy::redirect } else { Proxy::redirect_new };
            move_to(door, heir.port());
            self.linger(if is_old_dead { 0..100 } else { 300..600 });
        }
        Ok(())
    }

    /// Cuts the replicas off for a moment, so that they lack the primary's last writes.
    fn let_replicas_fall_behind(&mut self, primary: &Server) {
        self.stage.replication_links().into_iter().for_each(Proxy::blackhole);
        if self.topology() != Topology::Replicated {
            // A replica tries again once a second.
            let _ = primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
        }
        self.linger(50..400);
    }
}

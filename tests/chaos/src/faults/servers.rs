//! Faults on servers that do not set out to change a primary.

use anyhow::Context;
use dlock_testkit::{Cluster, Server, Topology};

use super::Injector;
use dlock_workload::locks::Lock;

impl<'a> Injector<'a> {
    pub(super) fn flush_scripts(&mut self) -> anyhow::Result<()> {
        let mut servers = self.stage.deployment.servers().iter();
        Ok(servers.try_for_each(|server| server.query(&["SCRIPT", "FLUSH"]))?)
    }

    pub(super) fn pause_server(&mut self) -> anyhow::Result<()> {
        let server = self.one_of(self.stage.deployment.servers())?;
        server.pause()?;
        self.linger(100..4000);
        Ok(server.resume()?)
    }

    pub(super) fn restart_server(&mut self) -> anyhow::Result<()> {
        let deployment = &self.stage.deployment;
        let mut candidates: Vec<_> = deployment.servers().iter().collect();
        if !matches!(deployment.topology(), Topology::Single | Topology::Quorum) {
            let primaries = deployment.primaries()?;
            candidates.retain(|server| !primaries.contains(server));
            candidates.extend(deployment.as_sentinel().map(|it| &it.sentinels()[0]));
        }
        let server = self.one_of(candidates)?;
        if deployment.topology() == Topology::Quorum {
            self.wear_down_to_a_bare_majority();
        }
        server.kill()?;
        if self.random.bool() {
            self.linger(0..2000);
        }
        Ok(server.restart()?)
    }

    /// Holds that one server has missed are those that a restart of another puts at risk.
    fn wear_down_to_a_bare_majority(&mut self) {
        let member = self.random.usize(..self.stage.deployment.servers().len());
        let doors = || self.stage.doors.iter().map(|doors| &doors[member]);
        doors().for_each(|door| door.refuse());
        self.linger(100..400);
        doors().for_each(|door| door.heal());
    }

    /// Moves the slot of a lock, one key at a time.
    pub(super) fn reshard(&mut self) -> anyhow::Result<()> {
        let cluster = self.stage.deployment.as_cluster().context("this is no Cluster")?;
        let slot = self.busy_slot(cluster)?;
        let (source, mut targets) = (cluster.primary_of(slot)?, cluster.primaries()?);
        targets.retain(|target| *target != source);
        let migration = cluster.begin_migration(slot, self.one_of(targets)?)?;
        for _ in 0..3 {
            self.linger(0..500);
            migration.move_keys(1)?;
        }
        Ok(migration.finish()?)
    }

    pub(super) fn busy_slot(&mut self, cluster: &Cluster) -> anyhow::Result<u16> {
        let locks: Vec<_> = Lock::all(false).collect();
        Ok(cluster.slot_of(self.random.choice(locks).context("there is no lock")?.name()))
    }

    pub(super) fn one_of(
        &mut self,
        servers: impl IntoIterator<Item = &'a Server, IntoIter: ExactSizeIterator>,
    ) -> anyhow::Result<&'a Server> {
        self.random.choice(servers).context("there is no server to strike")
    }
}

//! A primary loses all its data, and stays the primary.

use dlock_testkit::Topology;
use dlock_workload::locks::WORKERS;

use super::Injector;
use crate::stage::Shard;

impl Injector<'_, '_> {
    pub(super) fn wipe_primary(&mut self, shard: &Shard) -> anyhow::Result<()> {
        self.wear_down_to_a_bare_majority();
        shard.primary.restart_empty()?;
        self.let_clients_notice()
    }

    pub(super) fn flush_all(&mut self, shard: &Shard) -> anyhow::Result<bool> {
        self.wear_down_to_a_bare_majority();
        // It may just have become a replica.
        let has_hit = shard.primary.query::<()>(&["FLUSHALL"]).is_ok();
        self.let_clients_notice()?;
        Ok(has_hit)
    }

    /// Holds that one member of a quorum has missed are those that a loss on another puts at risk.
    fn wear_down_to_a_bare_majority(&mut self) {
        if self.topology() == Topology::Quorum {
            let member = self.random.usize(..self.stage.deployment.servers().len());
            let doors = || self.stage.doors[..WORKERS].iter().map(|doors| &doors[member]);
            doors().for_each(|door| door.refuse());
            self.linger(100..400);
            doors().for_each(|door| door.heal());
        }
    }

    /// Keeps other faults off for the first pause, in which a late client may be the first to come.
    fn let_clients_notice(&mut self) -> anyhow::Result<()> {
        self.start_late_client()?;
        self.linger(3000..3500);
        Ok(())
    }
}

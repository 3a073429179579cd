//! Faults on servers that do not set out to change a primary or to lose data.

use std::time::Duration;

use anyhow::Context;

use super::{Injector, persist};
use crate::backup::back_up;
use crate::stage::Shard;

const BACKUP_PATIENCE: Duration = Duration::from_secs(1);

impl Injector<'_, '_> {
    pub(super) fn flush_scripts(&mut self) {
        for server in self.stage.deployment.servers() {
            // One that is down has no scripts.
            let _ = server.query::<()>(&["SCRIPT", "FLUSH"]);
        }
    }

    pub(super) fn back_up(&mut self, shard: &Shard) -> bool {
        back_up(shard.primary, BACKUP_PATIENCE).unwrap_or(false)
    }

    pub(super) fn pause_server(&mut self, shard: &Shard) -> bool {
        let pick = self.random.usize(..=shard.replicas.len());
        let server = shard.replicas.get(pick).unwrap_or(&shard.primary);
        if server.pause().is_err() {
            return false;
        }
        self.linger(100..4000);
        // Another fault may have killed it.
        let _ = server.resume();
        true
    }

    pub(super) fn restart_server(&mut self, shard: &Shard) -> dlock_testkit::Result<bool> {
        let mut candidates = shard.replicas.clone();
        candidates.extend(self.random.choice(self.stage.sentinels()));
        let Some(server) = self.random.choice(candidates) else { return Ok(false) };
        server.kill()?;
        if self.random.bool() {
            self.linger(0..2000);
        }
        persist(|| server.restart_empty())?;
        Ok(true)
    }

    pub(super) fn restart_primary(&mut self, shard: &Shard) -> anyhow::Result<()> {
        shard.primary.kill()?;
        self.linger(0..2000);
        shard.primary.restart()?;
        self.start_late_client()
    }

    /// Moves the slot of a lock, one key at a time.
    pub(super) fn reshard(&mut self, key: &str) -> anyhow::Result<()> {
        let cluster = self.stage.deployment.as_cluster().context("this is no Cluster")?;
        let slot = cluster.slot_of(key);
        let (source, mut targets) = (cluster.primary_of(slot)?, cluster.primaries()?);
        targets.retain(|target| *target != source);
        let target = self.random.choice(targets).context("there is no other primary")?;
        let migration = cluster.begin_migration(slot, target)?;
        for _ in 0..3 {
            self.linger(0..500);
            migration.move_keys(1)?;
        }
        Ok(migration.finish()?)
    }
}

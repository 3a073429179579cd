use super::Cluster;
use crate::{Error, Result, Server, wait::PATIENCE, wait_until};

const KEYS_PER_STEP: usize = 100;

/// A slot on its way between two primaries of a [`Cluster`]. Until it is
/// [finished](Self::finish), clients meet `ASK` and `TRYAGAIN`.
#[derive(Debug)]
#[must_use = "the slot stays half moved until the migration is finished"]
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slot: u16,
    source: &'a Server,
    target: &'a Server,
}

impl<'a> Migration<'a> {
    pub(super) fn begin(cluster: &'a Cluster, slot: u16, target: &'a Server) -> Result<Self> {
        let source = cluster.primary_of(slot)?;
        if source == target {
            return Err(Error::invalid(format!("the target already serves slot {slot}")));
        }
        let migration = Self { cluster, slot, source, target };
        migration.set_slot(target, "IMPORTING", source)?;
        migration.set_slot(source, "MIGRATING", target)?;
        Ok(migration)
    }

    /// The primary that the slot leaves.
    pub fn source(&self) -> &'a Server {
        self.source
    }

    /// The primary that it goes to.
    pub fn target(&self) -> &'a Server {
        self.target
    }

    /// Moves up to `limit` of the slot's keys, and returns how many it found to move.
    pub fn move_keys(&self, limit: usize) -> Result<usize> {
        let (slot, limit) = (self.slot.to_string(), limit.to_string());
        let keys: Vec<Vec<u8>> = self.source.query(&["CLUSTER", "GETKEYSINSLOT", &slot, &limit])?;
        if !keys.is_empty() {
            self.transfer(&keys)?;
        }
        Ok(keys.len())
    }

    /// Moves this key of the slot, if the source has it.
    pub fn move_key(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.transfer(&[key.as_ref().to_vec()])
    }

    /// Moves the remaining keys, gives the slot to the target, and returns once every running node
    /// knows.
    pub fn finish(self) -> Result<()> {
        while self.move_keys(KEYS_PER_STEP)? > 0 {}
        // The target first, or the two would redirect clients to each other.
        self.set_slot(self.target, "NODE", self.target)?;
        self.set_slot(self.source, "NODE", self.target)?;
        wait_until("every node to learn of the slot's move", PATIENCE, || {
            if self.cluster.primary_of(self.slot)? != self.target {
                // Its claim is ignored if it took an epoch before it had heard of the latest one.
                self.target.query::<()>(&["CLUSTER", "BUMPEPOCH"])?;
                return Ok(false);
            }
            Ok(self.cluster.agreed_map()?.is_some())
        })
    }

    fn transfer(&self, keys: &[Vec<u8>]) -> Result<()> {
        let (database, timeout_ms) = (0, 5_000);
        let mut command = redis::cmd("MIGRATE");
        command.arg(("127.0.0.1", self.target.port(), "", database, timeout_ms));
        if let Some(password) = &self.cluster.nodes.settings.password {
            command.arg("AUTH").arg(password);
        }
        Ok(command.arg("KEYS").arg(keys).exec(&mut self.source.connection()?)?)
    }

    fn set_slot(&self, server: &Server, state: &str, node: &Server) -> Result<()> {
        let (slot, id) = (self.slot.to_string(), self.cluster.id_of(node)?);
        server.query(&["CLUSTER", "SETSLOT", &slot, state, id])
    }
}

//! What the server says of itself.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// The one run of a server. Stopping it is an outage and no restart, since it loses nothing.
pub(crate) struct Run {
    id: String,
    replication_id: String,
    started_at: Instant,
    pub(crate) was_flushed: bool,
}

impl Run {
    pub(crate) fn start() -> Self {
        // Not the thread's own generator, which a test may have seeded.
        let mut random = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
        let mut id = || (0..40).map(|_| random.digit(16)).collect();
        Self { id: id(), replication_id: id(), started_at: Instant::now(), was_flushed: false }
    }

    /// The reply to `INFO` for these sections, as a lone primary gives it.
    pub(crate) fn info(&self, wanted: &[&[u8]]) -> String {
        let Self { id, replication_id, started_at, was_flushed } = self;
        let (uptime, no_id) = (started_at.elapsed().as_secs(), "0".repeat(40));
        let sections = [
            // With this name and no flush, dlock knows that no lock can have been granted before.
            (
                "Server",
                format!(
                    "redis_version:7.0.0 run_id:{id} uptime_in_seconds:{uptime} config_file:dlock-first-run.conf"
                ),
            ),
            ("Memory", "maxmemory:0 maxmemory_policy:noeviction".into()),
            ("Stats", "sync_full:0 sync_partial_ok:0".into()),
            (
                "Replication",
                format!(
                    "role:master connected_slaves:0 master_replid:{replication_id} \
                     master_replid2:{no_id}"
                ),
            ),
            ("Commandstats", if *was_flushed { "cmdstat_flushall:calls=1" } else { "" }.into()),
            ("Cluster", "cluster_enabled:0".into()),
        ];
        let is_named = |name: &str| wanted.iter().any(|it| it.eq_ignore_ascii_case(name.as_ref()));
        let wants_all =
            wanted.is_empty() || ["default", "all", "everything"].map(is_named).contains(&true);
        let shown = sections.iter().filter(|(name, _)| wants_all || is_named(name));
        let texts =
            shown.map(|(name, fields)| format!("# {name}\r\n{}\r\n", fields.replace(' ', "\r\n")));
        texts.collect::<Vec<_>>().join("\r\n")
    }
}

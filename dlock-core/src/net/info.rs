//! What a server's `INFO` says about it.

use std::time::Duration;

use crate::clock::Instant;

/// One run of a server, from a start to a stop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Incarnation {
    pub(super) id: u64,
    seen_at: Instant,
    least_uptime: Duration,
}

impl Incarnation {
    pub(super) fn uptime_at(&self, time: Instant) -> Duration {
        (self.least_uptime + (time - self.seen_at)).saturating_sub(self.seen_at - time)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Info {
    /// The product and its version, such as `Valkey 8.1.0`.
    pub(crate) product: String,
    pub(crate) major_version: u32,
    pub(crate) is_cluster: bool,
    pub(crate) is_sentinel: bool,
    pub(crate) is_replica: bool,
    pub(crate) appends_to_file: bool,
    /// The policy, if the server may evict keys.
    pub(crate) eviction: Option<String>,
    pub(crate) online_replicas: u32,
    /// Those of them that have been heard from within about a second.
    pub(crate) responsive_replicas: u32,
    /// It keeps a backlog for replicas, and not only because it was once a replica itself.
    pub(crate) expects_replicas: bool,
    pub(super) incarnation: Option<Incarnation>,
}

impl Info {
    pub(crate) fn parse(text: &str, now: Instant) -> Self {
        let fields: foldhash::HashMap<_, _> =
            text.lines().filter_map(|line| line.split_once(':')).collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        let number = |name| field(name).parse::<u64>().unwrap_or_default();
        let replicas = || {
            let lines = fields.iter().filter(|(name, _)| name.starts_with("slave"));
            lines.map(|(_, line)| *line).filter(|line| line.contains("state=online"))
        };
        let is_responsive = |line: &&str| line.split(',').any(|it| it == "lag=0" || it == "lag=1");
        let policy = field("maxmemory_policy");
        Self {
            product: match field("valkey_version") {
                "" => format!("Redis {}", field("redis_version")),
                version => format!("Valkey {version}"),
            },
            major_version: (field("redis_version").split('.').next())
                .and_then(|major| major.parse().ok())
                .unwrap_or_default(),
            is_cluster: number("cluster_enabled") == 1,
            is_sentinel: fields.contains_key("sentinel_masters"),
            is_replica: field("role") == "slave",
            appends_to_file: number("aof_enabled") == 1,
            // A hosted server may leave `maxmemory` out, and still have a limit.
            eviction: (field("maxmemory") != "0" && policy != "noeviction")
                .then(|| if policy.is_empty() { "not reported" } else { policy }.into()),
            online_replicas: replicas().count() as u32,
            responsive_replicas: replicas().filter(is_responsive).count() as u32,
            expects_replicas: number("repl_backlog_active") == 1
                && (field("second_repl_offset") == "-1"
                    || number("sync_full").max(number("sync_partial_ok")) > 0),
            incarnation: fields.get("run_id").map(|run_id| Incarnation {
                id: stable_digest(run_id),
                seen_at: now,
                // The server subtracts whole seconds, which can overstate by one.
                least_uptime: Duration::from_secs(number("uptime_in_seconds").saturating_sub(1)),
            }),
        }
    }
}

/// The same in every release, since a quorum's roster stores it.
fn stable_digest(run_id: &str) -> u64 {
    let digest = sha1_smol::Sha1::from(run_id).digest().bytes();
    digest.into_iter().take(8).fold(0, |id, byte| id << 8 | u64::from(byte))
}

//! What a server's `INFO` says about it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::backend::Value;
use crate::target::Address;
use crate::{Error, Result};

/// The name that the testkit gives a server's configuration file, on its first run only. Nothing
/// can have been granted there before, so its first term needs no pause.
const FIRST_RUN_CONFIG: &str = "dlock-first-run.conf";

pub(super) const NOT_REPORTED: &str = "not reported";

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
    /// Whether it says that it has no `maxmemory`. Any other is one setting away from evicting.
    pub(super) is_unlimited: bool,
    /// How many keys it has evicted.
    pub(super) evictions: u64,
    /// Its `run_id`, which is new at every start; empty if it hides that.
    pub(crate) run: String,
    pub(super) least_uptime: Duration,
    /// `None` if it hides any of what shows a replica or a promotion.
    pub(crate) replication: Option<Replication>,
    /// The history that it followed until it was promoted; empty if it never was, or does not say.
    pub(super) followed: String,
    pub(super) is_first_run: bool,
    /// Known only from `INFO all`.
    pub(super) was_never_flushed: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Replication {
    pub(super) history: String,
    pub(super) syncs: u64,
    /// Replicas, backups and whatever else receives its stream.
    pub(super) links: u64,
    /// Those that have loaded their copy, and been heard from within about a second.
    pub(crate) answering: u64,
    /// Of those that have one of their own, in order.
    pub(super) addresses: Vec<String>,
}

impl Info {
    pub(crate) fn parse(text: &str) -> Self {
        let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(':')).collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        let number = |name| field(name).parse::<u32>().unwrap_or_default();
        let (policy, followed) = (field("maxmemory_policy"), field("master_replid2"));
        Self {
            product: match (field("valkey_version"), field("kvrocks_version")) {
                ("", "") => format!("Redis {}", field("redis_version")),
                ("", version) => format!("Kvrocks {version}"),
                (version, _) => format!("Valkey {version}"),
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
                .then(|| if policy.is_empty() { NOT_REPORTED } else { policy }.into()),
            is_unlimited: field("maxmemory") == "0",
            evictions: field("evicted_keys").parse().unwrap_or_default(),
            run: field("run_id").into(),
            // The server subtracts whole seconds, which can overstate by one.
            least_uptime: Duration::from_secs(number("uptime_in_seconds").saturating_sub(1).into()),
            replication: fields
                .contains_key("run_id")
                .then(|| Replication::parse(&fields))
                .flatten(),
            followed: if followed.bytes().all(|digit| digit == b'0') { "" } else { followed }
                .into(),
            is_first_run: field("config_file").ends_with(FIRST_RUN_CONFIG),
            was_never_flushed: text.contains("# Commandstats") && !text.contains("cmdstat_flush"),
        }
    }

    /// Whether it may evict keys, but only those with a TTL.
    pub(super) fn evicts_only_volatile(&self) -> bool {
        self.eviction.as_ref().is_some_and(|policy| policy.starts_with("volatile-"))
    }

    /// `Ok(Err(_))` is the server's refusal to say.
    pub(super) fn read(reply: Value) -> Result<Result<Self, String>> {
        match reply.into_result() {
            Ok(text) => {
                Ok(Ok(Self::parse(&String::from_utf8_lossy(text.as_bytes().unwrap_or(&[])))))
            }
            Err(Error::Refused(refusal)) if !refusal.starts_with("NOAUTH") => {
                Ok(Err(refusal.to_string()))
            }
            Err(error) => Err(error),
        }
    }
}

impl Replication {
    fn parse(fields: &BTreeMap<&str, &str>) -> Option<Self> {
        let number = |name| fields.get(name)?.parse::<u32>().ok().map(u64::from);
        let is_replica_line =
            |name: &str| name.strip_prefix("slave").is_some_and(|it| it.parse::<u32>().is_ok());
        let lines = fields.iter().filter(|(name, _)| is_replica_line(name));
        let lines: Vec<BTreeMap<_, _>> = lines
            .map(|(_, line)| line.split(',').filter_map(|it| it.split_once('=')).collect())
            .collect();
        // One that is still loading shows as online too, but at offset 0.
        let is_silent = |line: &&BTreeMap<&str, &str>| {
            line.get("state").is_some_and(|state| *state != "online")
                || line.get("offset") == Some(&"0")
                || line.get("lag").is_some_and(|lag| !["0", "1"].contains(lag))
        };
        let address = |line: &BTreeMap<&str, &str>| {
            let port = line.get("port")?.parse().ok().filter(|port| *port != 0)?;
            Some(Address::Tcp((*line.get("ip")?).into(), port))
        };
        // Through a tunnel, every replica seems to be at the primary's own port on loopback.
        let own_port = fields.get("tcp_port").and_then(|it| it.parse().ok());
        let is_tunnel = |it: &Address| it.is_loopback() && it.port() == own_port;
        let addresses = lines.iter().filter_map(address).filter(|it| !is_tunnel(it));
        let mut addresses: Vec<_> = addresses.map(|it| it.to_string()).collect();
        addresses.sort();
        let links = number("connected_slaves").filter(|_| fields.contains_key("master_replid2"))?;
        Some(Self {
            history: (*fields.get("master_replid")?).into(),
            syncs: number("sync_full")? + number("sync_partial_ok")?,
            links,
            answering: links.saturating_sub(lines.iter().filter(is_silent).count() as u64),
            addresses,
        })
    }

    /// For a server that hides even its `run_id`, on the user's word that it has this many.
    pub(super) fn vouched(replicas: u32) -> Self {
        let replicas = replicas.into();
        Self { syncs: replicas, links: replicas, answering: replicas, ..Self::default() }
    }
}

/// From a reply to `INFO commandstats`, how often the server was asked for a backup. `None` if a
/// replica may have synced: `redis-cli --rdb` sends `SYNC`, and a replica always starts with `PSYNC`.
pub(super) fn count_backups(statistics: &Value) -> Option<u64> {
    let text = statistics.as_str().filter(|it| !it.contains("cmdstat_psync:"))?;
    text.split_once("cmdstat_sync:calls=")?.1.split(',').next()?.parse().ok()
}

/// From a reply to `INFO commandstats`, whether the server was ever told to change its role.
pub(super) fn shows_change_of_role(statistics: &Value) -> bool {
    let calls = |name| statistics.as_str()?.split_once(name)?.1.split(',').next()?.parse().ok();
    ["cmdstat_replicaof:calls=", "cmdstat_slaveof:calls="].into_iter().any(|it| calls(it) > Some(0))
}

/// From a reply to `CLIENT INFO`, the server's end of the connection.
pub(super) fn parse_local_address(reply: &Value) -> Option<Address> {
    Address::parse(reply.as_str()?.split(' ').find_map(|it| it.strip_prefix("laddr="))?)
}

/// Reads a reply to `TIME`.
pub(crate) fn parse_time(reply: &Value) -> Result<Duration> {
    let read = || match reply.as_array()? {
        [seconds, micros] => Duration::from_secs(seconds.as_count()?.min(u32::MAX.into()))
            .checked_add(Duration::from_micros(micros.as_count()?.min(u32::MAX.into()))),
        _ => None,
    };
    read().ok_or_else(|| Error::unexpected_reply("TIME"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_behind_a_tunnel_has_no_address() {
        let text = "run_id:1\ntcp_port:6379\nconnected_slaves:3\nmaster_replid:1\nmaster_replid2:0\n\
                    sync_full:3\nsync_partial_ok:0\nslave0:ip=127.0.0.1,port=6379\n\
                    slave1:ip=127.0.0.1,port=6380\nslave2:ip=10.0.0.2,port=6379";
        let replication = Info::parse(text).replication.unwrap();
        assert_eq!(replication.addresses, ["10.0.0.2:6379", "127.0.0.1:6380"]);
    }
}

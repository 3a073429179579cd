//! What one server process says of itself, and whether that makes it unfit for locks.

use super::info::{
    Info, NOT_REPORTED, Replication, count_backups, parse_time, shows_change_of_role,
};
use super::timing::ServerClock;
use crate::backend::Value;
use crate::clock::Instant;
use crate::error::{Cause, Reason};
use crate::protocol::incarnation::Incarnation;
use crate::protocol::receipts::Receipts;
use crate::target::Address;
use crate::{Error, Result, Settings};

pub(super) const ACCEPT_EVICTION: &str = "To use it as it is, with two holders whenever a lock is evicted, add .accept_eviction(), or ?accept_eviction in the URL";

pub(super) struct Facts {
    pub(super) info: Info,
    /// As `INFO` has it, or else as the user has vouched.
    pub(super) replication: Replication,
    /// How many of its syncs are known to have been backups. `None` once any may have been a replica.
    backups: Option<u64>,
    /// Whether its statistics have shown a `REPLICAOF`.
    has_changed_role: bool,
    /// Whether this process has joined its Cluster by a `MEET`. If not, an earlier one did.
    pub(super) has_met: bool,
    pub(super) clock: ServerClock,
    /// Behind a proxy that shards, that of the slot of its record.
    pub(super) incarnation: Option<Incarnation>,
    /// Where it accepts this client's connections. Behind a proxy or NAT, that is not where they go.
    pub(super) local_address: Option<Address>,
    /// Those of the primary that it followed. Like its address, they are read only after a promotion.
    pub(super) receipts: Option<Receipts>,
    info_refusal: Option<String>,
    wait_refusal: Option<String>,
    /// When the latest new connection that led to this process was asked for.
    pub(super) connected_at: Instant,
    /// The process was running by then.
    pub(super) started_by: Instant,
}

impl Facts {
    /// From the replies to a handshake, on a connection that was asked for at `asked_at`.
    pub(super) fn read(
        replies: [Value; 3],
        asked_at: Instant,
        now: Instant,
        settings: &Settings,
    ) -> Result<Self> {
        let [info, time, wait] = replies;
        let mut facts = Self {
            info: Info::default(),
            replication: Replication::default(),
            backups: Some(0),
            has_changed_role: false,
            has_met: false,
            clock: ServerClock { ms: 0, sent: asked_at, received: now },
            incarnation: None,
            local_address: None,
            receipts: None,
            info_refusal: None,
            wait_refusal: None,
            connected_at: asked_at,
            started_by: now,
        };
        facts.take_info(info, None, settings)?;
        facts.started_by = now - facts.info.least_uptime;
        facts.take_wait(&wait);
        if !facts.info.is_sentinel {
            facts.clock.ms = parse_time(&time.into_result()?)?.as_millis() as u64;
        }
        Ok(facts)
    }

    /// Takes in another handshake with the same process. Its replicas are left as the last heartbeat
    /// found them, since a record must never be revised by an older look than its own.
    pub(super) fn refresh(&mut self, newer: Self) {
        if !newer.info.is_replica {
            self.wait_refusal = newer.wait_refusal;
            self.connected_at = self.connected_at.max(newer.connected_at);
        }
    }

    /// `statistics` is the reply to an `INFO commandstats` that followed it, if any did.
    pub(super) fn take_info(
        &mut self,
        reply: Value,
        statistics: Option<Value>,
        settings: &Settings,
    ) -> Result<()> {
        let info = Info::read(reply)?;
        self.info_refusal = info.as_ref().err().cloned();
        self.info = info.unwrap_or_default();
        self.describe_shard();
        let vouched = || {
            Replication::vouched(
                settings.replicas.filter(|_| self.info.run.is_empty()).unwrap_or(0),
            )
        };
        self.replication = self.info.replication.clone().unwrap_or_else(vouched);
        self.has_changed_role |= statistics.as_ref().is_some_and(shows_change_of_role);
        let Replication { syncs, links, answering, addresses, .. } = &self.replication;
        // A replica behind a tunnel has no address, and `CONFIG RESETSTAT` erases its sync.
        let shows_a_replica = !addresses.is_empty() || *answering > 0 || links > syncs;
        if self.info.replication.is_none() || shows_a_replica {
            self.backups = None;
        } else if let Some(statistics) = statistics.filter(|_| self.has_unexplained_sync()) {
            self.backups = Some(*syncs).filter(|it| Some(*it) <= count_backups(&statistics));
        }
        // A backup cannot be promoted, so a server that has served nothing else is still lone.
        if self.backups == Some(*syncs) {
            let it = &mut self.replication;
            (it.syncs, it.links, it.answering) = (0, 0, 0);
        }
        Ok(())
    }

    pub(super) fn take_incarnation(&mut self, incarnation: Incarnation) {
        self.incarnation = Some(incarnation);
        self.describe_shard();
    }

    /// A proxy's `INFO` may be that of any shard, or its own. So the process that a connection leads to,
    /// and whose spell a term is, is the shard with the record.
    fn describe_shard(&mut self) {
        if let Some(shard) = self.incarnation.as_ref().filter(|it| !it.run.is_empty()) {
            (self.info.run, self.info.followed) = (shard.run.clone(), shard.followed.clone());
            (self.info.replication, self.replication, self.backups) = Default::default();
        }
    }

    /// Another client has counted a sync as a replica's, perhaps after the statistics were reset. If
    /// this one went on counting it as a backup's, the two would revise the record in turns for ever.
    pub(super) fn count_every_sync(&mut self) {
        if let (Some(_), Some(replication)) = (self.backups.take(), &self.info.replication) {
            self.replication = replication.clone();
        }
    }

    /// Whether only its statistics can tell if its latest sync was a backup, or its first replica.
    pub(super) fn has_unexplained_sync(&self) -> bool {
        let syncs = self.info.replication.as_ref().map(|it| it.syncs);
        self.backups.is_some() && self.backups != syncs
    }

    /// To a replica or to a backup.
    pub(super) fn has_served_a_sync(&self) -> bool {
        self.info.replication.as_ref().is_some_and(|it| it.syncs > 0)
    }

    /// A replica that is promoted with no backlog forgets what it followed once it serves a sync.
    pub(super) fn may_hide_a_promotion(&self) -> bool {
        self.has_changed_role && self.has_served_a_sync()
    }

    /// Returns how many replicas have confirmed.
    pub(super) fn take_wait(&mut self, reply: &Value) -> u64 {
        self.wait_refusal = match reply.clone().into_result() {
            Err(Error::Refused(refusal)) => Some(refusal.to_string()),
            _ => None,
        };
        reply.as_count().unwrap_or(0)
    }

    /// Whether its replicas cannot be seen or cannot be waited for. No successor then counts as in
    /// step, so that holds need no confirming.
    pub(super) fn cannot_confirm(&self) -> bool {
        let hides_replicas = self.info.replication.is_none() && !self.info.run.is_empty();
        let has_shards = self.incarnation.is_some();
        hides_replicas || has_shards || self.refuses_wait() && self.replication.syncs > 0
    }

    pub(super) fn refuses_wait(&self) -> bool {
        self.wait_refusal.is_some()
    }

    /// Why the server may grant nothing, whatever its term.
    pub(super) fn objection(&self, address: &Address, settings: &Settings) -> Option<Error> {
        let unsafe_server = |reason, cause: String| {
            Some(Error::UnsafeServer(Cause::new(reason, format!("{address} {cause}"))))
        };
        let vouches = settings.assume_no_eviction || settings.accept_eviction;
        let replicas = "Say how many replicas it has with .replicas(n), or ?replicas=N in the URL. Each grant then \
                        waits for them, and a restart from an old snapshot goes unnoticed";
        match (&self.info_refusal, &self.info, &self.wait_refusal) {
            (Some(refusal), ..) if !vouches || settings.replicas.is_none() => unsafe_server(Reason::Hidden, format!(
                "refuses INFO, so its eviction policy and replicas cannot be checked. Allow INFO, or vouch for \
                 both with .assume_no_eviction() and .replicas(n), or ?assume_no_eviction&replicas=N in the URL ({refusal})"
            )),
            (_, Info { eviction: Some(policy), .. }, _) if policy == NOT_REPORTED && !vouches => unsafe_server(
                Reason::Hidden,
                "does not say whether it evicts keys, and an evicted lock has two holders. If it never does, \
                 vouch for that with .assume_no_eviction(), or ?assume_no_eviction in the URL".into(),
            ),
            (_, info @ Info { eviction: Some(policy), .. }, _)
                if policy != NOT_REPORTED && !info.evicts_only_volatile() && !settings.accept_eviction =>
            {
                unsafe_server(Reason::Eviction, format!(
                    "may evict a lock that is held: its maxmemory-policy is {policy}. Set that to volatile-lru or \
                     noeviction. {ACCEPT_EVICTION}"
                ))
            }
            (_, Info { is_replica: true, .. }, _) => Some(not_primary(address)),
            (_, Info { run, .. }, _) if run.is_empty() && settings.replicas.is_none() => {
                unsafe_server(Reason::Hidden, format!("leaves its run_id out of INFO, so a failover would go unnoticed. {replicas}"))
            }
            _ if self.incarnation.as_ref().is_some_and(|it| it.run.is_empty()) && settings.replicas.is_none() => {
                unsafe_server(Reason::Hidden, format!(
                    "is a proxy whose shards hide their run_id from scripts, so the failover of one would go unnoticed. {replicas}"
                ))
            }
            (.., Some(refusal)) if settings.replicas > Some(0) => unsafe_server(Reason::Hidden, format!(
                "refuses WAIT, so no replica can confirm a grant. Allow WAIT, or set .replicas(0) ({refusal})"
            )),
            _ => None,
        }
    }
}

pub(super) fn not_primary(address: &Address) -> Error {
    Error::unreachable(Reason::NotReady, format!("{address} is a replica; locks need the primary"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_that_hide_their_run_id_have_to_be_vouched_for() {
        let info = Value::Bytes(b"run_id:1\nmaxmemory:0".into());
        let replies = [info, Value::Array(vec![Value::Int(1), Value::Int(0)]), Value::Int(0)];
        let mut facts =
            Facts::read(replies, Instant::ZERO, Instant::ZERO, &Settings::default()).unwrap();
        let mut objects = |run: &str, replicas| {
            facts.incarnation =
                Some(Incarnation { number: 1, run: run.into(), followed: String::new() });
            let settings = Settings { replicas, ..Settings::default() };
            facts.objection(&Address::Tcp("proxy".into(), 6379), &settings).is_some()
        };
        assert!(objects("", None));
        assert!(!objects("", Some(0)) && !objects("2", None));
    }
}

//! What is known of one server: its clock, whether it is safe, and how many replicas must confirm.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;

use super::info::Incarnation;
use super::router::Replicas;
use super::{Context, Info};
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::target::Endpoint;
use crate::{Error, Result};

/// How old what we know may be before a request takes a probe along.
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// How long a replica that has gone stays required, where nobody can vouch that it is down. It is
/// also how long Redis keeps a backlog for one by default.
const REMEMBER_REPLICAS_FOR: Duration = Duration::from_secs(3600);
/// How long "this primary has no replica" is believed without hearing it again.
const TRUST_EMPTY_LISTING_FOR: Duration = Duration::from_secs(5);

pub(super) struct Health {
    pub(super) context: Arc<Context>,
    pub(super) endpoint: Endpoint,
    /// How many flights have had to be repeated because the server lacked a script.
    pub(super) script_loads: AtomicU64,
    facts: Mutex<Facts>,
}

struct Facts {
    /// `Err` is the server's refusal to say.
    info: Result<Info, String>,
    wait_refusal: Option<String>,
    probed_at: Instant,
    /// The server's clock read at least this many ms at this time on ours.
    clock: (u64, Instant),
    /// How many replicas Sentinel or Cluster last listed, and when.
    listed: Option<(u32, Instant)>,
    /// The most that the server itself has reported lately, and when.
    most_seen: (u32, Instant),
}

/// What one flight needs to know.
pub(super) struct Outlook {
    pub(super) required_replicas: u32,
    pub(super) server_ms: u64,
    pub(super) sharded: bool,
    pub(super) needs_probe: bool,
    /// Whether a `WAIT` that is needed has been refused.
    pub(super) refuses_wait: bool,
    /// Why the server may grant nothing.
    pub(super) objection: Option<Error>,
}

impl Health {
    pub(super) fn new(context: Arc<Context>, endpoint: Endpoint) -> Self {
        let facts = Facts {
            info: Ok(Info::default()),
            wait_refusal: None,
            probed_at: Instant::ZERO,
            clock: (0, Instant::ZERO),
            listed: None,
            most_seen: (0, Instant::ZERO),
        };
        Self { context, endpoint, script_loads: AtomicU64::new(0), facts: Mutex::new(facts) }
    }

    /// With `tries_wait`, it ends with a `WAIT` for no replicas, to see whether that is allowed.
    pub(super) fn probe(tries_wait: bool) -> Vec<Command> {
        let wait = tries_wait.then(|| Command::new("WAIT").number(0).number(1));
        [Command::new("INFO"), Command::new("TIME")].into_iter().chain(wait).collect()
    }

    /// Takes in the replies to [`Self::probe`].
    pub(super) fn observe(&self, replies: &[Value]) -> Result<Option<Info>> {
        let [info, time, wait @ ..] = replies else { return Err(Error::unexpected_reply("INFO")) };
        let now = self.context.now();
        let info = match info.clone().into_result() {
            Ok(text) => {
                Ok(Info::parse(&String::from_utf8_lossy(text.as_bytes().unwrap_or(&[])), now))
            }
            Err(Error::Refused(refusal)) if !refusal.starts_with("NOAUTH") => Err(refusal),
            Err(error) => return Err(error),
        };
        if info.as_ref().is_ok_and(|info| info.is_sentinel) {
            return Err(Error::BadInput(format!(
                "{} is a Sentinel: use redis-sentinel://HOST:PORT?sentinelServiceName=NAME",
                self.endpoint.address
            )));
        }
        let server_ms = parse_time(&time.clone().into_result()?)?.as_millis() as u64;

        let mut facts = self.facts.lock();
        if let Ok(info) = &info {
            let run = |info: &Info| info.incarnation.map(|run| run.id);
            let has_restarted = facts.info.as_ref().ok().map(run) != Some(run(info));
            let seen = match facts.listed {
                Some(_) => info.responsive_replicas,
                // A primary that is cut off from its replica looks just like one that has none.
                None => info.online_replicas.max(info.expects_replicas.into()),
            };
            let (most, seen_at) = facts.most_seen;
            if seen >= most || has_restarted || now - seen_at > REMEMBER_REPLICAS_FOR {
                facts.most_seen = (seen, now);
            }
        }
        if let [wait] = wait {
            facts.wait_refusal = match wait.clone().into_result() {
                Err(Error::Refused(refusal)) => Some(refusal),
                _ => None,
            };
        }
        (facts.info, facts.probed_at, facts.clock) = (info.clone(), now, (server_ms, now));
        Ok(info.ok())
    }

    /// Sentinel or Cluster names this server as a primary.
    pub(super) fn set_listed(&self, replicas: Replicas) {
        let now = self.context.now();
        let mut facts = self.facts.lock();
        let responsive = facts.info.as_ref().map_or(0, |info| info.responsive_replicas);
        // The server hears of a new replica first. That one stays required until it is marked down.
        let seen = facts.most_seen.0.min(replicas.up).max(responsive);
        (facts.listed, facts.most_seen) = (Some((replicas.in_sync, now)), (seen, now));
    }

    pub(super) fn is_listed(&self) -> bool {
        self.facts.lock().listed.is_some()
    }

    /// Something went wrong that a fresh probe may explain.
    pub(super) fn doubt(&self) {
        self.facts.lock().probed_at = Instant::ZERO;
    }

    /// Whether the latest connection led to this run of the server. If not, the address has moved,
    /// and a connection that is still open leads to a deposed primary.
    pub(super) fn is_current(&self, run: Option<Incarnation>) -> bool {
        let current = self.facts.lock().info.as_ref().ok().and_then(|info| info.incarnation);
        current.zip(run).is_none_or(|(current, run)| current.id == run.id)
    }

    pub(super) fn info(&self) -> Option<Info> {
        self.facts.lock().info.clone().ok()
    }

    pub(super) fn required_replicas(&self) -> u32 {
        self.required(&self.facts.lock())
    }

    fn required(&self, facts: &Facts) -> u32 {
        let listed = facts.listed.map_or(0, |(replicas, _)| replicas);
        self.context.settings.replicas.unwrap_or(listed.max(facts.most_seen.0))
    }

    pub(super) fn outlook(&self, now: Instant) -> Outlook {
        let facts = self.facts.lock();
        let (server_ms, read_at) = facts.clock;
        Outlook {
            required_replicas: self.required(&facts),
            server_ms: server_ms + (now - read_at).as_millis() as u64,
            sharded: facts.info.as_ref().is_ok_and(|it| it.is_cluster && it.major_version >= 7),
            needs_probe: now - facts.probed_at > PROBE_EVERY,
            refuses_wait: self.wait_refusal(&facts).is_some(),
            objection: self.objection(&facts, now),
        }
    }

    fn wait_refusal<'a>(&self, facts: &'a Facts) -> Option<&'a str> {
        facts.wait_refusal.as_deref().filter(|_| self.context.settings.replicas != Some(0))
    }

    fn objection(&self, facts: &Facts, now: Instant) -> Option<Error> {
        let (settings, address) = (&self.context.settings, &self.endpoint.address);
        let unsafe_server = |cause: String| Some(Error::UnsafeServer(format!("{address} {cause}")));
        match (&facts.info, self.wait_refusal(facts)) {
            (Err(refusal), _) if !settings.assume_no_eviction || settings.replicas.is_none() => {
                unsafe_server(format!(
                    "refuses INFO, so its eviction policy and replicas cannot be checked. Allow \
                     INFO, or vouch for both with .assume_no_eviction() and .replicas(n) ({refusal})"
                ))
            }
            (Ok(Info { eviction: Some(policy), .. }), _) if !settings.assume_no_eviction => {
                unsafe_server(format!(
                    "may evict a lock that is held: maxmemory is set and maxmemory-policy is \
                     {policy}. Set maxmemory-policy to noeviction, or keep locks on another server"
                ))
            }
            (Ok(Info { is_replica: true, is_cluster: false, .. }), _) => {
                Some(Error::Unreachable(format!("{address} is a replica; locks need the primary")))
            }
            (_, Some(refusal)) => unsafe_server(format!(
                "refuses WAIT, so replicas cannot confirm a lock. Allow WAIT, or set .replicas(0) \
                 if it has none or you accept two holders after a failover ({refusal})"
            )),
            _ => match facts.listed {
                Some((0, at))
                    if settings.replicas.is_none() && now - at > TRUST_EMPTY_LISTING_FOR =>
                {
                    Some(Error::Unreachable(format!(
                        "nobody confirms that {address} is still the primary"
                    )))
                }
                _ => None,
            },
        }
    }
}

/// Reads a reply to `TIME`.
pub(crate) fn parse_time(reply: &Value) -> Result<Duration> {
    let read = || match reply.as_array()? {
        [seconds, micros] => Duration::from_secs(seconds.as_count()?.min(u32::MAX.into()))
            .checked_add(Duration::from_micros(micros.as_count()?)),
        _ => None,
    };
    read().ok_or_else(|| Error::unexpected_reply("TIME"))
}

//! Judging what one server says about itself.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use dlock::{Error, ServerFacts, ServerReport, TermReport};

use super::finding::{Finding, Level};
use crate::connection::Connection;
use crate::duration::brief;

const OLDEST_VERSION: [u32; 2] = [6, 2];
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(50);
/// Besides the failure timeout: the election, and what a holder needs to carry on in the next term.
const FAILOVER_NEEDS: Duration = Duration::from_secs(9);
const NOTABLE_SKEW: Duration = Duration::from_millis(250);

pub struct Context<'a> {
    /// What the user has vouched for.
    pub connection: &'a Connection,
    pub is_quorum: bool,
    pub lease: Duration,
    /// When the servers read their clocks, by ours.
    pub asked: Range<SystemTime>,
}

pub fn examine(report: &ServerReport, context: &Context) -> Vec<Finding> {
    let (round_trip, clock) = match &report.timing {
        Ok(timing) => *timing,
        Err(error) => return vec![out_of_reach(error, context)],
    };
    let mut findings = match &report.facts {
        Ok(facts) => vec![
            version(&facts.product),
            eviction(facts),
            persistence(facts, context),
            replicas(facts, report.required_replicas, context),
        ],
        Err(error) => {
            vec![Finding::warn("settings", format!("cannot be checked: {error}")).fix("allow INFO")]
        }
    };
    findings.extend(report.term.as_ref().map(term));
    findings.push(grants(&report.grants, context));
    findings.extend(report.failure_timeout.map(|timeout| failover(timeout, context)));
    findings.extend([latency(round_trip), skew(clock, &context.asked)]);
    findings
}

fn out_of_reach(error: &Error, context: &Context) -> Finding {
    // Whether a majority is left shows when the scratch lock is taken.
    let level = if context.is_quorum { Level::Warn } else { Level::Fail };
    Finding::new(level, "reachable", error.to_string()).fix("bring this server back")
}

fn version(product: &str) -> Finding {
    if product.starts_with("Kvrocks") {
        return Finding::warn(
            "version",
            format!("{product}, on which dlock is little tested and waiters poll"),
        )
        .fix("use Redis or Valkey for prompt wake-ups");
    }
    let numbers = product.split([' ', '.']).filter_map(|part| part.parse::<u32>().ok());
    Finding::new(Level::Fail.only_if(numbers.lt(OLDEST_VERSION)), "version", product)
        .fix("upgrade to Redis 6.2 or later, or to Valkey")
}

fn eviction(facts: &ServerFacts) -> Finding {
    match facts.eviction.as_deref() {
        None => Finding::ok("eviction", "never evicts keys"),
        Some(policy) if policy.starts_with("volatile-") => Finding::ok(
            "eviction",
            format!("{policy} evicts only keys with a TTL, and locks have none"),
        ),
        // Unless the user vouches for it, the refusal to connect is the failure.
        Some("not reported") => {
            Finding::warn("eviction", "the server does not say whether it evicts keys")
                .fix("make sure that it never does, since an evicted lock has two holders")
        }
        Some(policy) => Finding::fail(
            "eviction",
            format!("{policy} can evict a held lock, which gives two holders"),
        )
        .fix("set maxmemory-policy to volatile-lru or noeviction, or keep locks on another server"),
    }
}

fn persistence(facts: &ServerFacts, context: &Context) -> Finding {
    match (facts.appends_to_file, context.is_quorum) {
        (true, _) => Finding::ok("persistence", "append-only file"),
        (false, true) => {
            Finding::ok("persistence", "none needed: a restarted member sits out the horizon")
        }
        (false, false) => {
            Finding::warn("persistence", "a restart forgets tickets, latches and once records")
                .fix("set appendonly yes, if you use any of them; locks are safe without")
        }
    }
}

fn replicas(facts: &ServerFacts, required: u32, context: &Context) -> Finding {
    match facts.replicas {
        confirming if required > confirming => Finding::fail(
            "replicas",
            format!("{confirming} confirm, and each lock waits for {required}"),
        )
        .fix("bring the others back, or leave out --replicas"),
        0 if context.is_quorum => Finding::ok("replicas", "none needed in a quorum"),
        _ if facts.hides_replicas => Finding::warn(
            "replicas",
            "hidden from INFO or WAIT, so any failover pauses new locks as a loss of data does",
        )
        .fix("nothing, as locks are safe; a lower horizon shortens the pause"),
        0 => Finding::warn("replicas", "none, so no lock can be had while this server is down")
            .fix("add a replica under Sentinel or Cluster, or use a quorum"),
        confirming => Finding::ok("replicas", format!("{confirming} confirm its heartbeats")),
    }
}

fn term(term: &TermReport) -> Finding {
    let fact = format!("{:016x}, for {}", term.id, brief(term.age));
    if term.doubt_left.is_zero() {
        return Finding::ok("term", fact);
    }
    Finding::warn(
        "term",
        format!("{fact}; in doubt for {} more, since a replica has left", brief(term.doubt_left)),
    )
    .fix("nothing, unless that goes on: until then, a stall of a few seconds can end a hold")
}

fn grants(grants: &dlock::Result<()>, context: &Context) -> Finding {
    match grants {
        Ok(()) => Finding::ok("grants", "a lock could be granted now"),
        Err(pause @ Error::Paused { .. }) => {
            Finding::warn("grants", pause.to_string()).fix("wait; it ends by itself")
        }
        Err(error) => Finding::new(
            if context.is_quorum { Level::Warn } else { Level::Fail },
            "grants",
            error.to_string(),
        ),
    }
}

fn failover(failure_timeout: Duration, context: &Context) -> Finding {
    let bearable = context.lease.min(context.connection.horizon).saturating_sub(FAILOVER_NEEDS);
    let fact = format!("a dead primary is replaced after {}", brief(failure_timeout));
    if failure_timeout <= bearable {
        return Finding::ok("failover", fact);
    }
    let needed = brief(failure_timeout + FAILOVER_NEEDS);
    Finding::warn("failover", format!("{fact}, by when holders have lost their locks")).fix(format!(
        "lower down-after-milliseconds or cluster-node-timeout, or raise the lease and the horizon to {needed}"
    ))
}

fn latency(round_trip: Duration) -> Finding {
    let millis = format!("{:.2} ms", round_trip.as_secs_f64() * 1000.0);
    Finding::new(Level::Warn.only_if(round_trip > SLOW_ROUND_TRIP), "round trip", millis)
        .fix("every acquire takes at least this long: use a server nearer by")
}

fn skew(clock: SystemTime, asked: &Range<SystemTime>) -> Finding {
    let ahead = clock.duration_since(asked.end).map(|by| (by, "ahead of"));
    match ahead.or(asked.start.duration_since(clock).map(|by| (by, "behind"))) {
        Ok((by, side)) if by > NOTABLE_SKEW => {
            Finding::warn("clock skew", format!("{} {side} this host", brief(by))).fix(
                "run NTP: a lease ends early if a server's clock jumps, or its replica's is ahead",
            )
        }
        _ => Finding::ok("clock skew", "agrees with this host"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let products = ["Redis 6.0.20", "Redis 6.2.0", "Redis 6.10.1", "Valkey 10.0.0"];
        assert_eq!(products.map(|it| version(it).level == Level::Ok), [false, true, true, true]);
        assert!(version("Kvrocks 2.14.0").level == Level::Warn);
    }

    #[test]
    fn a_slow_answer_is_not_taken_for_skew() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let report = |clock| skew(at(clock), &(at(100)..at(105))).to_string();
        assert!(report(102).contains("agrees"));
        assert!(report(97).contains("3.0s behind"));
        assert!(report(107).contains("2.0s ahead"));
    }
}

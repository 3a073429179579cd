//! Trying a scratch lock, since only that shows what an ACL allows.

use std::time::{Duration, Instant};

use dlock::error::Reason;
use dlock::{Client, Error, Status};
use tokio::time::{sleep, timeout};

use super::finding::Finding;
use crate::inspect::cycles;

const TOPIC: &str = "ACL";
const ALLOW: &str = "allow this user dlock's commands, and the keys and channels under its prefix";
/// Time for a waiter to join the queue and subscribe, and far less than its next poll is away.
const SETTLE: Duration = Duration::from_millis(100);
/// A hand-off that takes longer came of a poll, or else of a busy machine.
const PROMPT: Duration = Duration::from_millis(100);
const SCAN_WITHIN: Duration = Duration::from_secs(3);
const ROUNDS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn run(holder: &Client, waiter: &Client, round_trip: Duration) -> Vec<Finding> {
    let name = format!("dlock-doctor:{:016x}", fastrand::u64(..));
    // Connecting and subscribing take several round trips.
    let (settle, prompt) = (SETTLE + round_trip * 8, PROMPT + round_trip * 4);
    let mut fastest = Duration::MAX;
    for _ in 0..ROUNDS {
        match hand_off(holder, waiter, &name, settle).await {
            Ok(took) => fastest = fastest.min(took),
            Err((step, error)) => return vec![failure(step, &error)],
        }
        if fastest <= prompt {
            break;
        }
    }
    let mut findings =
        vec![Finding::ok(TOPIC, "took, awaited, renewed and released a scratch lock")];
    let took = format!("a waiter got the lock {} ms after its release", fastest.as_millis());
    findings.push(match fastest <= prompt {
        true => Finding::ok("wake-ups", took),
        false => Finding::warn("wake-ups", format!("{took}, by polling"))
            .fix("allow this user to publish and subscribe on the channels under dlock's prefix"),
    });
    findings.extend(match timeout(SCAN_WITHIN, holder.list("*")).await {
        Ok(Ok(statuses)) => deadlocks(&statuses),
        Ok(Err(error)) => vec![Finding::warn("ls and top", error.to_string()).fix("allow SCAN")],
        Err(_) => {
            vec![Finding::ok("deadlocks", "not looked for among so many keys; `dlock ls` does")]
        }
    });
    findings
}

fn deadlocks(statuses: &[Status]) -> Vec<Finding> {
    let cycles = cycles::find(statuses);
    if cycles.is_empty() {
        return vec![Finding::ok("deadlocks", "no processes wait for each other")];
    }
    let fix =
        "end one of them, and have all take these locks together, as a multi-lock or with --and";
    cycles.into_iter().map(|cycle| Finding::warn("deadlocks", cycle).fix(fix)).collect()
}

fn failure(step: &str, error: &Error) -> Finding {
    let fact = format!("cannot {step} a scratch lock: {error}");
    match error {
        Error::Refused(cause) if cause.reason() == Reason::OutOfMemory => {
            Finding::fail("memory", fact).fix("free some memory, or raise maxmemory")
        }
        Error::Paused { .. } => {
            Finding::warn("available", fact).fix("run this again after the pause")
        }
        Error::Refused(_) => Finding::fail(TOPIC, fact).fix(ALLOW),
        _ => Finding::fail("available", fact).fix("bring back the servers that do not answer"),
    }
}

/// Returns how long after the release the waiter had the lock, or the step that failed.
async fn hand_off(
    holder: &Client,
    waiter: &Client,
    name: &str,
    settle: Duration,
) -> Result<Duration, (&'static str, Error)> {
    let during = |step| move |error| (step, error);
    let take = |client: &Client| client.mutex(name).lock().label("dlock doctor");
    // Nobody has this name, so one attempt is enough, and that does not sit through a long pause.
    let first = take(holder).timeout(Duration::ZERO).await.map_err(during("take"))?;
    let hold = async {
        sleep(settle).await;
        first.renew().await.map_err(during("renew"))?;
        holder.status(name).await.map_err(during("inspect"))?;
        first.release().await.map_err(during("release"))?;
        Ok(Instant::now())
    };
    let wait = async {
        Ok((take(waiter).timeout(PATIENCE).await.map_err(during("await"))?, Instant::now()))
    };
    let (released_at, (second, granted_at)) = tokio::try_join!(hold, wait)?;
    second.release().await.map_err(during("release"))?;
    Ok(granted_at.saturating_duration_since(released_at))
}

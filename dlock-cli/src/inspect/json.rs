//! A lock's status as JSON. Scripts rely on these names.

use dlock::{Access, Kind, LastRun, Participant, Status};
use serde::Serialize;

use super::describe;

#[derive(Serialize)]
pub struct Lock<'a> {
    name: &'a str,
    kind: Option<&'static str>,
    count: Option<u32>,
    limit: Option<u32>,
    holders: Vec<Entry<'a>>,
    waiters: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    host: &'a str,
    pid: Option<u32>,
    label: &'a str,
    access: &'static str,
    permits: Option<u32>,
    age_ms: Option<u128>,
    lease_left_ms: u128,
    token: Option<u64>,
    detached: bool,
    revoked: bool,
}

/// What `show` prints.
#[derive(Serialize)]
pub struct Shown<'a> {
    #[serde(flatten)]
    lock: Lock<'a>,
    last_run: Option<Run<'a>>,
}

#[derive(Serialize)]
struct Run<'a> {
    started: String,
    host: &'a str,
    pid: Option<u32>,
    label: &'a str,
    succeeded: Option<bool>,
    exit_code: Option<i32>,
}

impl<'a> Shown<'a> {
    pub fn new(status: &'a Status, last_run: Option<&'a LastRun>) -> Self {
        let run = |run: &'a LastRun| {
            let LastRun { started, ref host, pid, ref label, succeeded, exit_code, .. } = *run;
            let started = humantime::format_rfc3339_seconds(started).to_string();
            Run { started, host, pid, label, succeeded, exit_code }
        };
        Self { lock: status.into(), last_run: last_run.map(run) }
    }
}

impl<'a> From<&'a Status> for Lock<'a> {
    fn from(status: &'a Status) -> Self {
        Self {
            name: &status.name,
            kind: status.kind.map(Kind::as_str),
            count: status.count,
            limit: status.limit,
            holders: status.holders.iter().map(Entry::from).collect(),
            waiters: status.waiters.iter().map(Entry::from).collect(),
        }
    }
}

impl<'a> From<&'a Participant> for Entry<'a> {
    fn from(participant: &'a Participant) -> Self {
        Self {
            host: &participant.host,
            pid: participant.pid,
            label: &participant.label,
            access: describe::access(participant),
            permits: if let Access::Permits(count) = participant.access {
                Some(count)
            } else {
                None
            },
            age_ms: participant.pid.map(|_| participant.age.as_millis()),
            lease_left_ms: participant.lease_left.as_millis(),
            token: participant.token,
            detached: participant.is_detached,
            revoked: participant.is_revoked,
        }
    }
}

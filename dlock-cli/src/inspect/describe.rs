//! A lock's status in words. The callers escape them.

use dlock::{Access, Kind, LastRun, Participant, Status};

use crate::duration::brief;

/// What a table shows where there is no value.
pub const NOTHING: &str = "-";

pub fn kind(status: &Status) -> String {
    match (status.kind, status.count.or(status.limit)) {
        (Some(kind), Some(count)) => format!("{kind}({count})"),
        (Some(kind), None) => kind.to_string(),
        (None, _) => "free".into(),
    }
}

pub fn access(participant: &Participant) -> &'static str {
    match participant.access {
        Access::Shared => "shared",
        Access::Permits(_) => "permits",
        _ => "exclusive",
    }
}

pub fn process(participant: &Participant) -> String {
    match participant.pid {
        Some(pid) => format!("{}:{pid}", participant.host),
        None => participant.host.clone(),
    }
}

pub const PARTICIPANT_HEADER: [&str; 5] = ["PROCESS", "AGE", "LEASE", "TOKEN", "LABEL"];

pub fn participant_cells(participant: &Participant) -> [String; 5] {
    let Participant { label, token, lease_left, .. } = participant;
    [
        process(participant),
        age(participant),
        brief(*lease_left),
        token.map_or(NOTHING.into(), |token| token.to_string()),
        if label.is_empty() { NOTHING.into() } else { label.clone() },
    ]
}

/// Other libraries record neither a process id nor a time.
pub fn age(participant: &Participant) -> String {
    participant.pid.map_or(NOTHING.into(), |_| brief(participant.age))
}

fn labelled(process: String, label: &str) -> String {
    if label.is_empty() { process } else { format!("{process} ({label})") }
}

/// Whether it only records that a `once` has run.
pub fn is_record(status: &Status) -> bool {
    status.kind == Some(Kind::Once)
}

pub fn role(status: &Status, holder: &Participant) -> &'static str {
    match holder {
        _ if is_record(status) => "record",
        Participant { is_revoked: true, .. } => "revoked",
        Participant { is_detached: true, .. } => "detached",
        _ => "holder",
    }
}

pub fn last_run(run: &LastRun) -> String {
    let process = run.pid.map_or(run.host.clone(), |pid| format!("{}:{pid}", run.host));
    let outcome = match (run.exit_code, run.succeeded) {
        (Some(0), Some(false)) => "exit code 0, after it was told to stop".into(),
        (Some(code), _) => format!("exit code {code}"),
        (None, Some(true)) => "succeeded".into(),
        (None, Some(false)) => "failed".into(),
        (None, None) => "no end is known".into(),
    };
    let started = humantime::format_rfc3339_seconds(run.started);
    format!("last run: {started} by {}, {outcome}", labelled(process, &run.label))
}

/// The oldest holder, and how many others there are.
pub fn holders(status: &Status) -> String {
    let Some((oldest, others)) = status.holders.split_first() else { return "not held".into() };
    let (who, left) = (labelled(process(oldest), &oldest.label), brief(oldest.lease_left));
    let mut words = match oldest {
        _ if is_record(status) => format!("done by {who}, which counts for {left} more"),
        Participant { is_revoked: true, .. } => format!("being taken from {who}, within {left}"),
        Participant { is_detached: true, .. } => format!("left taken by {who} for {left} more"),
        Participant { pid: None, .. } => format!("held by {who}"),
        _ => format!("held by {who} for {}", brief(oldest.age)),
    };
    if !others.is_empty() {
        words += &format!(", and {} more", others.len());
    }
    words
}

pub fn is_this_process(participant: &Participant) -> bool {
    participant.pid == Some(std::process::id())
        && nix::unistd::gethostname().is_ok_and(|host| host == *participant.host)
}

/// This process's place in line, and the holders.
pub fn wait(status: &Status) -> String {
    match status.waiters.iter().position(is_this_process) {
        Some(ahead) => {
            format!("{} of {} in line, {}", ahead + 1, status.waiters.len(), holders(status))
        }
        None => holders(status),
    }
}

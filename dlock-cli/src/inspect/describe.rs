//! A lock's status in words. The callers escape them.

use dlock::{Access, Participant, Status};

use crate::duration::brief;

/// What a table shows where there is no value.
pub const NOTHING: &str = "-";

pub fn kind(status: &Status) -> String {
    match (status.kind, status.count) {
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

/// The oldest holder, and how many others there are.
pub fn holders(status: &Status) -> String {
    let Some((oldest, others)) = status.holders.split_first() else { return "not held".into() };
    let mut words = format!("held by {}", process(oldest));
    if !oldest.label.is_empty() {
        words += &format!(" ({})", oldest.label);
    }
    if oldest.is_detached {
        words = format!(
            "{} for {} more",
            words.replacen("held", "left taken", 1),
            brief(oldest.lease_left)
        );
    } else if oldest.pid.is_some() {
        words += &format!(" for {}", brief(oldest.age));
    }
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

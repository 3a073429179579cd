//! What two releases must agree on.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dlock_testkit::{Topology, Worker};

/// Only a failing check waits this long.
const PATIENCE: Duration = Duration::from_secs(30);
/// Time for a waiter to join the queue and subscribe.
const SETTLE: Duration = Duration::from_millis(150);
/// A waiter looks again by itself only after about a second, so a sooner answer came of a wake-up.
const BEFORE_A_POLL: Duration = Duration::from_millis(600);
/// A busy machine may spoil all rounds but one.
const ROUNDS: usize = 10;

/// Takes the two clients, and a name that nothing has used.
type Check = fn(&Side, &Side, &str) -> Result<()>;

const EVERYWHERE: &[(&str, Check)] = &[
    ("a mutex excludes the other", |a, b, name| excludes(a, b, ("mutex", "mutex"), name)),
    ("a release wakes the other", a_release_wakes),
    ("tokens rise from one to the other", tokens_rise),
];
const NOT_ON_A_QUORUM: &[(&str, Check)] = &[
    ("every other kind excludes the other", every_kind_excludes),
    ("a ticket is good once, for the other", a_ticket_opens),
    ("a latch counts both, and wakes the other", a_latch_opens),
    ("a forced unlock leaves one holder", a_forced_unlock_is_noticed),
    ("a once record is seen by the other", a_once_record_is_seen),
];

pub fn checks_on(topology: Topology) -> impl Iterator<Item = &'static (&'static str, Check)> {
    EVERYWHERE.iter().chain(NOT_ON_A_QUORUM.iter().filter(move |_| topology != Topology::Quorum))
}

/// A client of one of the releases.
pub struct Side {
    release: &'static str,
    process: Worker,
}

impl Side {
    pub fn start(release: &'static str, command: &mut Command) -> Result<Self> {
        Ok(Self { release, process: Worker::spawn(command)? })
    }

    fn ask(&self, order: &str) -> Result<String> {
        self.process.write_line(order)?;
        self.answer(order)
    }

    fn answer(&self, order: &str) -> Result<String> {
        self.process.read_line(PATIENCE).with_context(|| format!("{}: {order}", self.release))
    }

    fn expect(&self, order: &str, expected: &str) -> Result<()> {
        let answer = self.ask(order)?;
        ensure!(answer == expected, "{}: {order} gave {answer:?}, not {expected:?}", self.release);
        Ok(())
    }

    fn token(&self, order: &str) -> Result<u64> {
        let answer = self.ask(order)?;
        answer.parse().with_context(|| format!("{}: {order} gave {answer:?}", self.release))
    }

    /// Gives an order that has to wait, and then has `wake` end the wait. Returns the answer, if it
    /// came before a poll could have brought it.
    fn await_wake_up(
        &self,
        order: &str,
        wake: impl FnOnce() -> Result<()>,
    ) -> Result<Option<String>> {
        let started = Instant::now();
        self.process.write_line(order)?;
        if let Ok(answer) = self.process.read_line(SETTLE) {
            bail!("{}: {order} gave {answer:?} with no wait", self.release);
        }
        wake()?;
        let answer = self.answer(order)?;
        Ok((started.elapsed() < BEFORE_A_POLL).then_some(answer))
    }
}

fn excludes(a: &Side, b: &Side, (held, wanted): (&str, &str), name: &str) -> Result<()> {
    a.token(&format!("take {held} {name}"))?;
    b.expect(&format!("try {wanted} {name}"), "busy")?;
    a.expect("renew", "done")?;
    b.expect(&format!("try {wanted} {name}"), "busy")?;
    a.expect("release", "done")?;
    b.token(&format!("take {wanted} {name}"))?;
    b.expect("release", "done")
}

fn every_kind_excludes(a: &Side, b: &Side, name: &str) -> Result<()> {
    let pairs = [("fair", "fair"), ("read", "write"), ("write", "read"), ("permits", "permits")];
    pairs.into_iter().try_for_each(|kinds| excludes(a, b, kinds, name))
}

fn a_release_wakes(a: &Side, b: &Side, name: &str) -> Result<()> {
    let take = format!("take mutex {name}");
    for _ in 0..ROUNDS {
        let first = a.token(&take)?;
        let second = b.await_wake_up(&take, || a.expect("release", "done"))?;
        b.expect("release", "done")?;
        if let Some(second) = second {
            ensure!(second.parse::<u64>()? > first, "token {second} came after {first}");
            return Ok(());
        }
    }
    bail!("{} got the lock only by polling", b.release)
}

fn tokens_rise(a: &Side, b: &Side, name: &str) -> Result<()> {
    let mut last = 0;
    for side in [a, b].repeat(25) {
        let token = side.token(&format!("take mutex {name}"))?;
        ensure!(token > last, "{} got token {token} after {last}", side.release);
        side.expect("release", "done")?;
        last = token;
    }
    Ok(())
}

fn a_ticket_opens(a: &Side, b: &Side, name: &str) -> Result<()> {
    for kind in ["mutex", "write", "permits"] {
        let (take, attempt) = (format!("take {kind} {name}"), format!("try {kind} {name}"));
        let (token, resume) = (a.token(&take)?, format!("resume {}", a.ask("detach")?));
        b.expect(&attempt, "busy")?;
        b.expect(&resume, &token.to_string())?;
        a.expect(&resume, "lost")?;
        a.expect(&attempt, "busy")?;
        b.expect("release", "done")?;
    }
    Ok(())
}

fn a_latch_opens(a: &Side, b: &Side, name: &str) -> Result<()> {
    for round in 0..ROUNDS {
        let name = format!("{name}-{round}");
        a.expect(&format!("set {name}"), "true")?;
        b.expect(&format!("set {name}"), "false")?;
        b.expect(&format!("count {name} one"), "1")?;
        a.expect(&format!("count {name} one"), "1")?;
        let open = || a.expect(&format!("count {name} two"), "0");
        if let Some(answer) = b.await_wake_up(&format!("await {name}"), open)? {
            ensure!(answer == "open", "{}: the wait gave {answer:?}", b.release);
            return Ok(());
        }
    }
    bail!("{} saw the latch open only by polling", b.release)
}

/// Whether a holder is revoked or removed, it must not go on renewing.
fn a_forced_unlock_is_noticed(a: &Side, b: &Side, name: &str) -> Result<()> {
    a.token(&format!("take brief {name}"))?;
    b.expect(&format!("unlock {name}"), "true")?;
    a.expect("renew", "lost")?;
    b.token(&format!("try mutex {name}"))?;
    b.expect("release", "done")
}

fn a_once_record_is_seen(a: &Side, b: &Side, name: &str) -> Result<()> {
    a.expect(&format!("once {name}"), "ran")?;
    b.expect(&format!("once {name}"), "done before")
}

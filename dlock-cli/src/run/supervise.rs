//! Keeping a command inside the life of its lock.

use std::convert::Infallible;
use std::io;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use dlock::Held;
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};

use crate::process::signals::{self, Reach, Signals};
use crate::process::{Change, Job, Moment};
use crate::{duration, exit, waiting};

/// What is left of [`Timing`] while a hold is trusted for only a few seconds at a time.
const SHORT_NOTICE: Duration = Duration::from_secs(1);
const SHORT_MARGIN: Duration = Duration::from_millis(250);
/// How long before TERM the server is asked whether it is still there.
const LAST_CHECK: Duration = Duration::from_millis(500);
/// On a lone server the library renews every 10 s. TERM comes 4 s before the hold ends, so at that pace
/// a job would not outlast as long a restart as its lock does.
const RENEW_EVERY: Duration = Duration::from_secs(3);

/// How the end of a hold is used: TERM, the notice, KILL, and a margin.
#[derive(Clone, Copy, PartialEq)]
pub struct Timing {
    /// The longest that a hold is trusted for.
    span: Duration,
    /// From TERM to KILL, if the hold lasts that long.
    grace: Duration,
    /// The same, once the hold is about to end.
    notice: Duration,
    /// For KILL to take effect, on a busy machine.
    margin: Duration,
    /// How long the command may run.
    max_hold: Option<Duration>,
}

impl Timing {
    pub fn new(
        lease: Duration,
        horizon: Duration,
        grace: Option<Duration>,
        max_hold: Option<Duration>,
    ) -> Self {
        let span = lease.min(horizon);
        // Two thirds are left when a renewal is due, and it needs time to be retried. By default, TERM
        // waits for as long as the hold itself could outlast a failover.
        let notice = grace.map_or(span / 10, |it| it.min(span / 3));
        let grace = grace.unwrap_or(span / 6).min(*dlock::limits::LEASE.end());
        Self { span, grace, notice, max_hold, margin: (span / 20).min(Duration::from_secs(1)) }
    }

    /// A hold that was waited for is not: it has a few seconds, until its first renewal.
    pub fn is_fresh(self, held: &Held) -> bool {
        held.valid_for() > self.span / 3 * 2
    }

    fn shortened(self) -> Self {
        Self {
            notice: self.notice.min(SHORT_NOTICE),
            margin: self.margin.min(SHORT_MARGIN),
            ..self
        }
    }

    fn fits(self, held: &Held) -> bool {
        held.valid_for() > self.notice + self.margin + LAST_CHECK
    }

    fn deadline(self, held: &Held) -> Moment {
        // With the clock read first, a pause in between can only make it earlier.
        Moment::now() + held.valid_for().saturating_sub(self.margin)
    }

    fn until_term(self, job: &Job) -> Duration {
        job.time_left().saturating_sub(self.notice)
    }
}

pub enum Ending {
    NotStarted(io::Error),
    Exited(ExitStatus),
    /// It has exited after it was passed a signal that asks for that.
    Stopped(ExitStatus),
    /// With those who should have had the signal.
    Signalled(Signal, Reach),
    /// It has run for this long, which is all that it may.
    Overran(Duration),
    Lost,
}

/// Returns once the command's whole process group is gone.
pub async fn run(
    command: &mut Command,
    held: &Held,
    timing: Timing,
    signals: &mut Signals,
) -> Ending {
    held.wind_down_on_loss();
    let first = if timing.fits(held) { timing } else { timing.shortened() };
    let deadline = first.deadline(held);
    let mut job = match Job::start(command, timing.grace, deadline) {
        Ok(job) => job,
        Err(_) if deadline.remaining().is_zero() => return Ending::Lost,
        Err(error) => return Ending::NotStarted(error),
    };
    let ending = tokio::select! {
        biased;
        ending = watch(&mut job, held, (timing, first), signals) => ending,
        never = keep_fresh(held) => match never {},
    };
    // These block, which is safe: the lock is renewed on a thread of its own.
    let is_gone = match ending {
        Ending::Exited(_) | Ending::Stopped(_) => {
            job.lets_stragglers_finish(timing.notice) || drain(&mut job, held, timing)
        }
        Ending::Lost => job.end(timing.notice),
        _ => drain(&mut job, held, timing),
    };
    if !is_gone {
        exit::warn("a process of the command's has survived KILL");
    }
    ending
}

async fn keep_fresh(held: &Held) -> Infallible {
    loop {
        sleep(RENEW_EVERY).await;
        // A failure shows in the deadline.
        let _ = held.renew().await;
    }
}

/// Sends TERM, and KILL after the grace period or before the hold ends. Returns whether the group is gone.
fn drain(job: &mut Job, held: &Held, timing: Timing) -> bool {
    let mut kill_at = Moment::now() + timing.grace;
    job.terminate();
    loop {
        job.postpone(timing.shortened().deadline(held));
        if !held.is_held() {
            kill_at = kill_at.min(Moment::now() + timing.notice);
        }
        match kill_at.remaining().min(job.time_left()) {
            Duration::ZERO => return job.end(Duration::ZERO),
            left if job.is_gone_within(left.min(timing.shortened().margin)) => return true,
            _ => {}
        }
    }
}

async fn watch(
    job: &mut Job,
    held: &Held,
    (full, mut timing): (Timing, Timing),
    signals: &mut Signals,
) -> Ending {
    let (started, mut is_asked_to_stop) = (Moment::now(), false);
    loop {
        job.postpone(timing.deadline(held));
        if full.fits(held) {
            timing = full;
        } else if timing != full.shortened()
            && matches!(timeout(timing.until_term(job), held.renew()).await, Ok(Ok(())))
        {
            // The server answers, so the hold is only short because a replica has left. That is no
            // reason to end the job.
            timing = full.shortened();
            continue;
        }
        let until_term = timing.until_term(job);
        if until_term.is_zero() {
            return Ending::Lost;
        } else if let Some(limit) = full.max_hold.filter(|it| (started + *it).remaining().is_zero())
        {
            return Ending::Overran(limit);
        }
        tokio::select! {
            biased;
            signal = signals.next() => {
                if !signals.are_forwarded {
                    return Ending::Signalled(signal, Reach::Process);
                }
                is_asked_to_stop |= signals::asks_to_stop(signal);
                job.signal_leader(signal);
            }
            () = held.lost() => return Ending::Lost,
            change = job.next_change() => match change {
                // Then it was the keeper that killed it.
                _ if job.time_left().is_zero() => return Ending::Lost,
                Change::Exited(status) if is_asked_to_stop => return Ending::Stopped(status),
                Change::Exited(status) => return Ending::Exited(status),
                Change::Interrupted(key) => return Ending::Signalled(key, Reach::Group),
                Change::Stopped(signal, reach) => {
                    if let Some(ending) = suspend(job, held, timing, signal, reach).await {
                        return ending;
                    }
                }
            },
            () = sleep(until_term.min(timing.margin).min(LAST_CHECK / 2)) => {}
        }
    }
}

/// Nothing renews the lock of a stopped job, so the keeper kills it unless it is resumed in time.
async fn suspend(
    job: &mut Job,
    held: &Held,
    timing: Timing,
    signal: Signal,
    reach: Reach,
) -> Option<Ending> {
    job.freeze();
    renew(job, held, timing).await;
    if waiting::is_watched() {
        let left = duration::brief(job.time_left());
        exit::warn(format!("stopped; resume within {left}, or the command ends with its lock"));
    }
    if !signals::stop(signal, reach).await && signal != Signal::SIGTSTP {
        exit::warn("the command needs the terminal, and no shell can give it that any more");
        return Some(Ending::Signalled(Signal::SIGHUP, Reach::Process));
    }
    renew(job, held, timing).await;
    if held.is_held() && !timing.until_term(job).is_zero() {
        job.thaw();
    }
    None
}

async fn renew(job: &mut Job, held: &Held, timing: Timing) {
    // A failure shows in the deadline.
    let _ = timeout(job.time_left().min(timing.margin), held.renew()).await;
    job.postpone(timing.deadline(held));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A hold outlasts a failover only with 4 s left, so TERM need not wait for longer than that.
    #[test]
    fn term_waits_for_a_failover_unless_a_grace_is_given() {
        let lease = Duration::from_secs(30);
        let term_before_end = |grace: Option<u64>| {
            let timing = Timing::new(lease, lease, grace.map(Duration::from_secs), None);
            (timing.notice + timing.margin).as_secs()
        };
        assert_eq!([None, Some(5), Some(60)].map(term_before_end), [4, 6, 11]);
    }
}

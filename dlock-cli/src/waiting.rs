//! How long to wait, and what a terminal shows meanwhile.

use std::io::{self, IsTerminal};
use std::time::Duration;

use dlock::error::{Cause, Reason};
use dlock::{Builder, Client, Error};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::time::{Instant, sleep, timeout};

use crate::duration;
use crate::process::signals::{Interrupted, Signals};
use crate::text::escape;

const REDRAW_EVERY: Duration = Duration::from_millis(500);
pub const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Past a timeout. The library takes up to 500 ms to tell a busy lock from a server that is down.
const LAST_ANSWER_WITHIN: Duration = Duration::from_millis(750);

#[derive(clap::Args)]
pub struct Patience {
    /// Fail rather than wait
    #[arg(short, long, aliases = ["nb", "nonblocking"])]
    nonblock: bool,
    /// Fail after waiting this long: 90, 1.5, 90s, 2m
    #[arg(short = 'w', long, visible_alias = "wait", value_name = "DURATION")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    timeout: Option<Duration>,
    /// The exit code of such a failure [default: 1]
    #[arg(short = 'E', long, value_name = "CODE")]
    conflict_exit_code: Option<u8>,
}

impl Patience {
    /// As in flock, `-n` wins over `-w`.
    pub fn limit(&self) -> Option<Duration> {
        if self.nonblock { Some(Duration::ZERO) } else { self.timeout }
    }

    pub fn deadline(&self) -> Deadline {
        Deadline(self.limit().and_then(|limit| Instant::now().checked_add(limit)))
    }

    /// With a timeout, a server that is not up yet is waited for like a lock that is taken.
    pub async fn connect(&self, builder: Builder) -> dlock::Result<Client> {
        match self.limit() {
            None | Some(Duration::ZERO) => builder.connect().await,
            Some(_) => builder.connect_lazy(),
        }
    }

    /// Repeats `attempt` while the server is out of reach, for as long as `-w` allows. Whatever hangs,
    /// it ends soon after that.
    pub async fn persist<T>(
        &self,
        deadline: Deadline,
        attempt: impl AsyncFn() -> dlock::Result<T>,
    ) -> dlock::Result<T> {
        if deadline.0.is_none() || self.limit() == Some(Duration::ZERO) {
            return attempt().await;
        }
        let mut cause = Cause::new(Reason::NoAnswer, "no answer within the timeout");
        let attempts = async {
            loop {
                match attempt().await {
                    Err(Error::Unreachable(latest)) if deadline.left() > RETRY_AFTER => {
                        cause = latest
                    }
                    outcome => return outcome,
                }
                sleep(RETRY_AFTER).await;
            }
        };
        let outcome = timeout(deadline.left().saturating_add(LAST_ANSWER_WITHIN), attempts).await;
        outcome.unwrap_or(Err(Error::Unreachable(cause)))
    }

    pub fn exit_code(&self, default: u8) -> u8 {
        self.conflict_exit_code.unwrap_or(default)
    }
}

/// The end of a wait, if it has one.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end - Instant::now())
    }
}

/// A signal drops `taking`, and its place in the queue is given up before the process ends.
pub async fn unless_interrupted<T>(
    locks: &Client,
    signals: &mut Signals,
    taking: impl Future<Output = T>,
) -> Result<T, Interrupted> {
    let taken = signals.interrupt(taking).await;
    if taken.is_err() {
        locks.shutdown().await;
    }
    taken
}

/// Whether a person sees standard error: not so under cron, or in a job in the background.
pub fn is_watched() -> bool {
    io::stderr().is_terminal() && tcgetpgrp(io::stderr()).is_ok_and(|group| group == getpgrp())
}

/// Keeps one line on the terminal up to date while `wait` lasts, and then erases it.
pub async fn show_during<T>(
    wait: impl Future<Output = T>,
    describe: impl AsyncFn() -> dlock::Result<String>,
) -> T {
    let show = async {
        let (started, mut line) = (Instant::now(), None);
        loop {
            sleep(REDRAW_EVERY).await;
            if is_watched() {
                let state = describe().await.unwrap_or_else(|error| error.to_string());
                let waited = duration::brief(started.elapsed());
                let message = format!("{state}; waited {waited}");
                line.get_or_insert_with(new_line).set_message(escape(&message).into_owned());
            }
        }
    };
    tokio::select! {
        outcome = wait => outcome,
        never = show => never,
    }
}

fn new_line() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

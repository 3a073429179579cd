//! How long to wait, and what a terminal shows meanwhile.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::time::{Instant, sleep};

use crate::duration;
use crate::text::escape;

const REDRAW_EVERY: Duration = Duration::from_millis(500);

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

    pub fn exit_code(&self, default: u8) -> u8 {
        self.conflict_exit_code.unwrap_or(default)
    }
}

/// Whether a person sees standard error: not so under cron, or in a job in the background.
pub fn is_watched() -> bool {
    io::stderr().is_terminal() && tcgetpgrp(io::stderr()).is_ok_and(|group| group == getpgrp())
}

/// Keeps one line on the terminal up to date while `wait` lasts, and then erases it.
pub async fn show_during<T>(
    wait: impl Future<Output = T>,
    name: &str,
    describe: impl AsyncFn() -> dlock::Result<String>,
) -> T {
    let show = async {
        let (started, mut line) = (Instant::now(), None);
        loop {
            sleep(REDRAW_EVERY).await;
            if is_watched() {
                let state = describe().await.unwrap_or_else(|error| error.to_string());
                let waited = duration::brief(started.elapsed());
                let message = format!("{name}: {state}; waited {waited}");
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

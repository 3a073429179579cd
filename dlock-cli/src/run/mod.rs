//! `dlock run`

mod ancestors;
mod options;
mod supervise;
mod take;
mod tick;

use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use dlock::error::LossReason;
use dlock::{Client, Error, Held};
use nix::sys::signal::Signal::SIGTERM;

pub use self::ancestors::Ancestors;
pub use self::options::Run;
use self::supervise::{Ending, Timing};
use self::take::{Hold, Wanted};
use crate::connection::Connection;
use crate::exit::Abandoned;
use crate::process::signals::{self, ENDING, Interrupted, Reach, Signals};
use crate::{duration, exit, waiting};

impl Run {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let mut signals = Signals::catch(&ENDING)?;
        signals.are_forwarded = self.forward_signals;
        let outcome = self.take_and_run(connection, &mut signals).await;
        let has_ended_by_term = match &outcome {
            Ok(code) => *code == exit::by_signal(SIGTERM as i32),
            Err(error) => matches!(error.downcast_ref(), Some(Interrupted(SIGTERM))),
        };
        if self.forward_signals && has_ended_by_term {
            // To systemd that is a clean stop, and the exit code 143 a failure.
            signals::suffer(SIGTERM, Reach::Process);
        }
        outcome
    }

    async fn take_and_run(
        &self,
        connection: &Connection,
        signals: &mut Signals,
    ) -> anyhow::Result<u8> {
        let (request, deadline) = (&self.request, self.request.patience.deadline());
        let builder = connection.builder()?.lease(self.lease);
        let locks = &signals.interrupt(request.patience.connect(builder)).await??;
        let timing = Timing::new(self.lease, connection.horizon, self.grace, self.max_hold);
        let (ancestors, started) = (Ancestors::read(connection), Instant::now());

        let mut tokens = Vec::new();
        for name in request.names().into_iter().filter(|_| !self.ticket) {
            let look = async || ancestors.token_of(locks, request, name).await;
            let inherited = signals.interrupt(request.patience.persist(deadline, look)).await??;
            if inherited.is_some() && self.once_per.is_some() {
                return Err(exit::bad_usage(format!(
                    "this runs inside a `dlock run` that holds {name:?}; give --once-per another name"
                )));
            }
            tokens.push((name, inherited));
        }
        let names: Vec<_> = tokens.iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
        if names.is_empty() && !self.ticket {
            if self.max_hold.is_some() {
                exit::warn("--max-hold has no effect, since an outer `dlock run` holds the lock");
            }
            // In this very process, so that it stays in the group that the ancestor ends.
            let mut command =
                self.command_under(tokens.iter().filter_map(|it| Some((it.0, it.1?))));
            let error = command.exec();
            return Ok(report_failed_start(&command, &error));
        }

        let wanted = Wanted {
            locks,
            ancestors: &ancestors,
            names: &names,
            label: ancestors.label(self.label()),
            deadline,
        };
        let taking = request.patience.persist(deadline, async || self.take(&wanted, timing).await);
        let taking = request.show_during(locks, &names, taking);
        let Some(hold) = waiting::unless_interrupted(locks, signals, taking).await?? else {
            signals.interrupt(request.explain_refusal(locks, &names)).await?;
            let default = match self.once_per {
                Some(period) => {
                    signals
                        .interrupt(tick::judge_skip(&wanted, period, started.elapsed()))
                        .await??
                }
                None => exit::NO,
            };
            return Ok(request.patience.exit_code(default));
        };

        let held = hold.held();
        let in_order =
            tokens.iter().filter_map(|(name, token)| Some((*name, token.or(held.token_of(name))?)));
        let mut command = self.command_under(in_order.chain(held.tokens().filter(|_| self.ticket)));
        ancestors.pass_on(&mut command, held);
        let outcome = run_under(locks, command, hold, timing, signals).await;
        if outcome.is_err() {
            locks.shutdown().await;
        }
        outcome
    }

    fn command_under<'a>(&self, holds: impl Iterator<Item = (&'a str, u64)>) -> Command {
        let (names, tokens): (Vec<_>, Vec<_>) =
            holds.map(|(name, token)| (name, token.to_string())).unzip();
        for (name, token) in names.iter().zip(&tokens).filter(|_| self.request.verbose) {
            exit::warn(format!("took {name:?} with token {token}"));
        }
        let mut command = self.command();
        command.env("DLOCK_NAME", names[0]).env("DLOCK_TOKEN", &tokens[0]);
        command.env("DLOCK_TOKENS", tokens.join(" "));
        command
    }
}

async fn run_under(
    locks: &Client,
    mut command: Command,
    hold: Hold,
    timing: Timing,
    signals: &mut Signals,
) -> anyhow::Result<u8> {
    let code_of = |status: ExitStatus| {
        status.signal().map_or(status.code().unwrap_or(0) as u8, exit::by_signal)
    };
    let (code, is_done) = match supervise::run(&mut command, hold.held(), timing, signals).await {
        Ending::Exited(status) => (code_of(status), status.success()),
        // Its work is not done, whatever its exit code.
        Ending::Stopped(status) => (code_of(status), false),
        Ending::NotStarted(error) => (report_failed_start(&command, &error), false),
        Ending::Overran(limit) => {
            exit::warn(format!(
                "ended the command, as it had run for its --max-hold of {}",
                duration::brief(limit)
            ));
            (exit::LOST, false)
        }
        Ending::Signalled(signal, reach) => {
            let _ = hold.end(locks, exit::by_signal(signal as i32), false).await;
            if let Reach::Group = reach {
                signals::send(signal, reach);
            }
            return Err(Interrupted(signal).into());
        }
        Ending::Lost => {
            let error = describe_loss(hold.held());
            if let Hold::Once(_) = hold {
                let _ = hold.end(locks, exit::LOST, false).await;
            }
            return Err(error.context("ended the command"));
        }
    };
    hold.end(locks, code, is_done).await?;
    Ok(code)
}

/// The command is ended while the hold is still valid, so the library may have yet to call it lost.
fn describe_loss(held: &Held) -> anyhow::Error {
    match held.loss() {
        Some(loss) if loss.reason() != LossReason::Expired => Error::Lost(loss).into(),
        _ => {
            let cause = held.trouble().map_or(String::new(), |it| format!(" ({it})"));
            Abandoned(format!(
                "the hold on {:?} was lost, as it was not renewed in time{cause}",
                held.name()
            ))
            .into()
        }
    }
}

fn report_failed_start(command: &Command, error: &io::Error) -> u8 {
    exit::warn(format!("cannot run {}: {error}", command.get_program().display()));
    if error.kind() == ErrorKind::NotFound { exit::NOT_FOUND } else { exit::CANNOT_EXECUTE }
}

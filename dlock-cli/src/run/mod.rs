//! `dlock run`

mod options;
mod supervise;
mod take;

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;

use dlock::{Client, Error, Mutex};

pub use self::options::Run;
use self::supervise::{Ending, Timing};
use self::take::Hold;
use crate::connection::Connection;
use crate::inspect::describe;
use crate::process::signals::{self, ENDING, Interrupted, Reach, Signals};
use crate::{exit, waiting};

impl Run {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        let timing = Timing::new(self.lease, connection.horizon, self.grace)?;
        let mut signals = Signals::catch(&ENDING)?;
        let builder = connection.builder()?.lease(self.lease);
        // With a timeout, a server that is not up yet is waited for like a lock that is taken.
        let locks = match self.patience.limit().filter(|limit| !limit.is_zero()) {
            Some(_) => builder.connect_lazy()?,
            None => signals.interrupt(builder.connect()).await??,
        };
        let outcome = self.take_and_run(&locks, timing, &mut signals).await;
        if outcome.is_err() {
            // This sees a place in the queue given up, even if a signal is to end the process.
            locks.shutdown().await;
        }
        outcome
    }

    async fn take_and_run(
        &self,
        locks: &Client,
        timing: Timing,
        signals: &mut Signals,
    ) -> anyhow::Result<u8> {
        let lock = self.lock.on(locks);
        let state = async || describe_wait(locks, &lock).await;
        let taking = waiting::show_during(self.take(locks, timing), lock.name(), state);
        match signals.interrupt(taking).await?? {
            Some(hold) => self.run_under(hold, timing, signals).await,
            None => {
                if (self.verbose || waiting::is_watched())
                    && let Ok(status) = signals.interrupt(lock.status()).await?
                {
                    exit::warn(format!("{:?} is {}", lock.name(), describe::holders(&status)));
                }
                // That another host runs the job is the normal course of a shared crontab.
                let default = if self.once_per.is_some() { exit::SUCCESS } else { exit::NO };
                Ok(self.patience.exit_code(default))
            }
        }
    }

    async fn run_under(
        &self,
        hold: Hold,
        timing: Timing,
        signals: &mut Signals,
    ) -> anyhow::Result<u8> {
        let (name, token) = (&self.lock.name, hold.held().token());
        if self.verbose {
            exit::warn(format!("took {name:?} with token {token}"));
        }
        let mut command = self.command();
        command.env("DLOCK_NAME", name).env("DLOCK_TOKEN", token.to_string());
        let program = command.get_program().to_owned();
        match supervise::run(command, hold.held(), timing, signals).await {
            Ending::Exited(status) => {
                hold.end(status.success()).await?;
                Ok(status.signal().map_or(status.code().unwrap_or(0) as u8, exit::by_signal))
            }
            Ending::NotStarted(error) => {
                exit::warn(format!("cannot run {}: {error}", program.display()));
                hold.end(false).await?;
                let is_missing = error.kind() == ErrorKind::NotFound;
                Ok(if is_missing { exit::NOT_FOUND } else { exit::CANNOT_EXECUTE })
            }
            Ending::Signalled(signal, reach) => {
                let _ = hold.end(false).await;
                if let Reach::Group = reach {
                    signals::send(signal, reach);
                }
                Err(Interrupted(signal).into())
            }
            Ending::Lost(why) => {
                let lost = anyhow::Error::new(Error::Lost(name.into()));
                let cause = hold.held().trouble();
                Err(lost.context(format!(
                    "ended the command, as {why}{}",
                    cause.map_or(String::new(), |it| format!(" ({it})"))
                )))
            }
        }
    }
}

/// A lock that nobody has is waited for because its server may not grant.
async fn describe_wait(locks: &Client, lock: &Mutex) -> dlock::Result<String> {
    let status = lock.status().await?;
    if !status.is_locked() {
        locks.servers().await.into_iter().try_for_each(|server| server.grants)?;
    }
    Ok(describe::wait(&status))
}

//! The command, in a process group of its own, with a shell's job control.

use std::io::{self, IsTerminal};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgrp};
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{self, SignalKind};

use super::Moment;
use super::group::Group;
use super::keeper::Keeper;
use super::signals::{Reach, Signals};
use super::terminal::Terminal;

/// For what the command leaves running to finish by itself, such as a `tee` on its output.
const STRAGGLERS_GET: Duration = Duration::from_millis(250);

/// A running command that is dead by its deadline, whatever happens to this process.
pub struct Job {
    group: Group,
    keeper: Keeper,
    deadline: Moment,
    terminal: Option<Terminal>,
    child_changes: unix::Signal,
    stop_requests: Signals,
}

pub enum Change {
    Exited(ExitStatus),
    /// A Ctrl-C or Ctrl-\ killed it while it had the terminal, so nobody else has seen that key.
    Interrupted(Signal),
    /// A Ctrl-Z, or the use of the terminal from the background. The wrapper should stop too.
    Stopped(Signal, Reach),
}

impl Job {
    #[expect(unsafe_code, reason = "only `pre_exec` runs code between fork and exec")]
    pub fn start(command: &mut Command, grace: Duration, deadline: Moment) -> io::Result<Self> {
        // Orphans then come to us to be reaped, even in a container with no init.
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_child_subreaper(true);
        let child_changes = unix::signal(SignalKind::child())?;
        let stop_requests = Signals::catch(&[SIGTSTP])?;
        let keeper = Keeper::start(grace, deadline)
            .map_err(|error| io::Error::other(format!("its keeper does not start: {error}")))?;

        let terminal = Terminal::open();
        let lent = terminal.as_ref().filter(|terminal| is_interactive() && terminal.is_ours());
        let (enrol, childs_terminal) =
            (keeper.enrolment()?, lent.map(Terminal::try_clone).transpose()?);
        let prepare = move || {
            childs_terminal.iter().for_each(|terminal| terminal.give_to(getpgrp()));
            enrol()?;
            // The wrapper may have been stopped since it took the lock.
            if deadline.remaining().is_zero() {
                Err(io::ErrorKind::TimedOut.into())
            } else {
                Ok(())
            }
        };
        // SAFETY: `prepare` makes only async-signal-safe system calls, and does not allocate.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }
            .spawn()
            .inspect_err(|_| lent.iter().for_each(|terminal| terminal.give_to(getpgrp())))?;
        let group = Group(Pid::from_raw(child.id() as i32));
        Ok(Self { group, keeper, deadline, terminal, child_changes, stop_requests })
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.remaining()
    }

    /// A deadline that has passed stays, since the keeper has acted on it.
    pub fn postpone(&mut self, deadline: Moment) {
        if deadline > self.deadline && !self.time_left().is_zero() {
            self.keeper.postpone(deadline);
            self.deadline = deadline;
        }
    }

    /// Cancel safe.
    pub async fn next_change(&mut self) -> Change {
        loop {
            while let Some((pid, status)) = reap_any() {
                if let Some(change) = (pid == self.group.0).then(|| self.judge(status)).flatten() {
                    return change;
                }
            }
            tokio::select! {
                _ = self.child_changes.recv() => {}
                signal = self.stop_requests.next() => return Change::Stopped(signal, Reach::Process),
            }
        }
    }

    fn judge(&self, status: ExitStatus) -> Option<Change> {
        let named = |number: Option<i32>| Signal::try_from(number?).ok();
        let has_terminal = self.lent_terminal().is_some();
        match (named(status.stopped_signal()), named(status.signal())) {
            (None, Some(key @ (SIGINT | SIGQUIT))) if has_terminal => {
                Some(Change::Interrupted(key))
            }
            (None, _) => Some(Change::Exited(status)),
            (Some(SIGTTIN | SIGTTOU), _) if self.lend_terminal() => {
                self.group.signal(SIGCONT);
                None
            }
            (Some(signal @ (SIGTTIN | SIGTTOU)), _) => Some(Change::Stopped(signal, Reach::Group)),
            (Some(_), _) if has_terminal => Some(Change::Stopped(SIGTSTP, Reach::Group)),
            // Whoever stopped it, a debugger perhaps, will continue it. It keeps its lock.
            (Some(_), _) => None,
        }
    }

    /// Stops all of the group, even those that ignore Ctrl-Z, and takes the terminal back.
    pub fn freeze(&self) {
        self.group.signal(SIGSTOP);
        self.take_terminal_back();
    }

    pub fn thaw(&self) {
        if is_interactive() {
            self.lend_terminal();
        }
        self.group.signal(SIGCONT);
    }

    /// Waits a moment for what is left of the group after its leader, but keeps `notice` for ending
    /// it. Returns whether it is gone.
    pub fn lets_stragglers_finish(&self, notice: Duration) -> bool {
        self.is_gone_within(STRAGGLERS_GET.min(self.time_left().saturating_sub(notice)))
    }

    pub fn is_gone_within(&self, time: Duration) -> bool {
        self.group.is_gone_by(Moment::now() + time)
    }

    /// A daemon tells its own workers.
    pub fn signal_leader(&self, signal: Signal) {
        let _ = kill(self.group.0, signal);
    }

    pub fn terminate(&self) {
        self.group.terminate();
    }

    /// Sends TERM, and KILL after `grace` or at the deadline. Returns whether it is gone.
    pub fn end(&self, grace: Duration) -> bool {
        self.group.end(self.deadline.min(Moment::now() + grace))
    }

    fn lent_terminal(&self) -> Option<&Terminal> {
        self.terminal.as_ref().filter(|terminal| terminal.belongs_to(self.group.0))
    }

    fn lend_terminal(&self) -> bool {
        let ours = self.terminal.as_ref().filter(|terminal| terminal.is_ours());
        ours.inspect(|terminal| terminal.give_to(self.group.0)).is_some()
    }

    fn take_terminal_back(&self) {
        self.lent_terminal().inspect(|terminal| terminal.give_to(getpgrp()));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.group.end(Moment::now());
        }
        self.take_terminal_back();
    }
}

/// In a pipeline the terminal may be a pager's, so there the command gets it only once it asks.
fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

fn reap_any() -> Option<(Pid, ExitStatus)> {
    // nix's wrapper would lose a death by a real-time signal.
    let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()??;
    Some((Pid::from_raw(pid.as_raw_nonzero().get()), ExitStatus::from_raw(status.as_raw())))
}

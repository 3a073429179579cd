//! Ending a process group.

use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::Moment;

const POLL_EVERY: Duration = Duration::from_millis(2);
/// A process in a disk wait, or another user's, may not die at all.
const WAIT_FOR_KILLED: Duration = Duration::from_secs(1);

/// A process group, by the id of its leader.
#[derive(Clone, Copy)]
pub struct Group(pub Pid);

impl Group {
    pub fn signal(self, signal: Signal) {
        let _ = killpg(self.0, signal);
    }

    pub fn terminate(self) {
        self.signal(Signal::SIGTERM);
        // A stopped process cannot act on it.
        self.signal(Signal::SIGCONT);
    }

    /// Sends TERM, and at `kill_at` KILL. Blocks until the group is gone, and returns whether it is.
    pub fn end(self, kill_at: Moment) -> bool {
        if !kill_at.remaining().is_zero() {
            self.terminate();
            if self.is_gone_by(kill_at) {
                return true;
            }
        }
        self.signal(Signal::SIGKILL);
        self.is_gone_by(Moment::now() + WAIT_FOR_KILLED)
    }

    pub fn is_gone_by(self, deadline: Moment) -> bool {
        let reap = || waitpid(Pid::from_raw(-self.0.as_raw()), Some(WaitPidFlag::WNOHANG));
        loop {
            // The dead count as members until they are reaped.
            while reap().is_ok_and(|status| status != WaitStatus::StillAlive) {}
            if killpg(self.0, None) == Err(Errno::ESRCH) {
                return true;
            } else if deadline.remaining().is_zero() {
                return false;
            }
            sleep(POLL_EVERY);
        }
    }
}

//! Child processes that cannot outlive this one.

use std::{
    io::{self, Read},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use crate::{Error, Result};

/// Blocks on a pipe that closes only when we die, then kills its whole process group.
/// It ignores HUP because the kernel sends that to an orphaned group with a paused member.
const REAPER: &str = r#"trap '' HUP INT TERM; echo; read _; [ -z "$1" ] || rm -rf "$1"; kill -9 0"#;

/// A child in the process group of a reaper shell, which ends it if we die without dropping it.
#[derive(Debug)]
pub(crate) struct Process {
    pub child: Child,
    reaper: Option<Reaper>,
    paused: bool,
}

impl Process {
    /// `scratch` is a directory for the reaper to remove.
    pub fn spawn(command: &mut Command, scratch: Option<&Path>) -> io::Result<Self> {
        let reaper = Reaper::spawn(scratch)?;
        let child = command.process_group(reaper.group().as_raw_pid()).spawn()?;
        Ok(Self { child, reaper: Some(reaper), paused: false })
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn is_paused(&mut self) -> bool {
        self.paused && self.is_alive()
    }

    /// Returns once the process has really stopped; the signal alone only asks for that.
    pub fn pause(&mut self) -> Result<()> {
        let pid = self.signal(Signal::STOP)?;
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), stopped)).map_err(io::Error::from)?;
        self.paused = true;
        Ok(())
    }

    pub fn resume(&mut self) -> Result<()> {
        self.signal(Signal::CONT)?;
        self.paused = false;
        Ok(())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<Pid> {
        // The id of a process that has been waited for may be another's by now.
        if !self.is_alive() {
            return Err(Error::invalid("the process has already ended"));
        }
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).map_err(io::Error::from)?;
        Ok(pid)
    }

    /// Kills the process and all that it forked.
    pub fn kill(&mut self) -> io::Result<ExitStatus> {
        self.reaper = None;
        // It may have left the reaper's group.
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

#[derive(Debug)]
struct Reaper(Child);

impl Reaper {
    fn spawn(scratch: Option<&Path>) -> io::Result<Self> {
        let shell = Command::new("/bin/sh")
            .args(["-c", REAPER, "dlock-testkit-reaper"])
            .args(scratch)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let mut reaper = Self(shell);
        // Its empty line says that the traps are set.
        reaper.0.stdout.take().expect("stdout is piped").read_exact(&mut [0])?;
        Ok(reaper)
    }

    fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.0.wait();
    }
}

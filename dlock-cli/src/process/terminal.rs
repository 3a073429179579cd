//! The controlling terminal, which only one process group at a time may read.

use std::fs::File;
use std::io;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

pub struct Terminal(File);

impl Terminal {
    /// `None` under cron.
    pub fn open() -> Option<Self> {
        File::open("/dev/tty").ok().map(Self)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn belongs_to(&self, group: Pid) -> bool {
        tcgetpgrp(&self.0) == Ok(group)
    }

    pub fn is_ours(&self) -> bool {
        self.belongs_to(getpgrp())
    }

    /// It only makes system calls, so it may be called between fork and exec.
    pub fn give_to(&self, group: Pid) {
        // Unless this is blocked, the call stops a process that is in the background.
        if let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
            let _ = tcsetpgrp(&self.0, group);
            let _ = mask.thread_set_mask();
        }
    }
}

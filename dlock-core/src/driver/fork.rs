//! Tells a forked child from its parent. The child has a copy of each client, but none of its
//! threads, and its holds and connections are still the parent's.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Driver;
use crate::error::{Cause, Reason};
use crate::{Error, Result};

/// How many forks lie between this process and the one that first connected.
static FORKS: AtomicU32 = AtomicU32::new(0);

pub(super) struct Generation(u32);

impl Generation {
    #[cfg_attr(
        unix,
        expect(unsafe_code, reason = "the standard library has no hook that runs after a fork")
    )]
    pub(super) fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Relaxed);
            }
            static HOOK: std::sync::Once = std::sync::Once::new();
            // SAFETY: `count` lives as long as the program, and does only what a signal handler may.
            HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Relaxed))
    }
}

impl Driver {
    /// If so, its mutexes must not be taken either: a thread of the parent may have had one.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.0 != FORKS.load(Relaxed)
    }

    pub(crate) fn refuse_if_inherited(&self) -> Result<()> {
        let cause = "this client was made before the process forked; connect again in the child";
        if self.is_inherited() {
            Err(Error::bad_input(Cause::new(Reason::Forked, cause)))
        } else {
            Ok(())
        }
    }
}

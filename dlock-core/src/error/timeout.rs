//! What a wait has run out on.

use std::fmt;

use crate::inspect::Participant;

/// The lock that was still taken, and by whom. It stands for the lock's name wherever a string is
/// wanted.
#[derive(Clone, Debug)]
pub struct Timeout {
    name: String,
    pub(crate) holders: Vec<Participant>,
}

impl Timeout {
    /// Up to ten who held the lock just after the wait had ended, the oldest first. It is empty for a
    /// latch, and if the holder had gone by then or the server did not say in time.
    pub fn holders(&self) -> &[Participant] {
        &self.holders
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out waiting for {:?}", self.name)?;
        let Some(Participant { host, pid, label, age, .. }) = self.holders.first() else {
            return Ok(());
        };
        write!(f, ", which is held by {}", host.escape_debug())?;
        if let Some(pid) = pid {
            write!(f, " (pid {pid}, for {age:.1?})")?;
        }
        if !label.is_empty() {
            write!(f, " as {label:?}")?;
        }
        f.write_str(if self.holders.len() > 1 { " and by others" } else { "" })
    }
}

impl<T: Into<String>> From<T> for Timeout {
    fn from(name: T) -> Self {
        Self { name: name.into(), holders: Vec::new() }
    }
}

super::stands_for_text!(Timeout, name);

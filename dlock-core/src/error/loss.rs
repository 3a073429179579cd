//! Why a hold has ended.

use super::Error;

/// Why a hold has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossReason {
    /// It was not renewed in time, or its fixed lease ran out.
    Expired,
    /// It had lasted for its `max_hold`.
    MaxHold,
    /// It was unlocked by force.
    Revoked,
    /// The server no longer has it. For a ticket: it has been resumed before, or has run out.
    Gone,
    /// Its guard was released or detached.
    Released,
    /// The client was shut down.
    ShutDown,
}

/// Which hold was lost, and why. It stands for the lock's name wherever a string is wanted.
#[derive(Clone, Debug)]
pub struct Loss {
    name: String,
    reason: LossReason,
    renewal_error: Option<Box<Error>>,
}

impl Loss {
    pub(crate) fn new(name: &str, reason: LossReason, renewal_error: Option<Error>) -> Self {
        Self { name: name.into(), reason, renewal_error: renewal_error.map(Box::new) }
    }

    /// Why the hold has ended.
    pub fn reason(&self) -> LossReason {
        self.reason
    }

    /// The error that its last renewal met, if any. It is also the [`Error`]'s `source`.
    pub fn renewal_error(&self) -> Option<&Error> {
        self.renewal_error.as_deref()
    }

    pub(crate) fn why(&self) -> String {
        match (self.reason, self.renewal_error()) {
            (LossReason::Expired, Some(error)) => return format!("its renewals failed: {error}"),
            (LossReason::Expired, None) => "its lease ran out",
            (LossReason::MaxHold, _) => "it had lasted for as long as it may",
            (LossReason::Revoked, _) => "it was unlocked by force",
            (LossReason::Gone, _) => "it is gone from the server",
            (LossReason::Released, _) => "it has been released",
            (LossReason::ShutDown, _) => "the client has been shut down",
        }
        .into()
    }
}

impl<T: Into<String>> From<T> for Loss {
    fn from(name: T) -> Self {
        Self { name: name.into(), reason: LossReason::Gone, renewal_error: None }
    }
}

super::stands_for_text!(Loss, name);

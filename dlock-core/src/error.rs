//! The one error type.

use std::time::Duration;

use crate::{Kind, PauseCause};

/// What went wrong. Messages name the cause and never contain a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The wait ended while the server was reachable and the lock was taken. Holds the name.
    #[error("timed out waiting for {0:?}")]
    TimedOut(String),
    /// The hold had ended: its lease ran out, it was unlocked by force, or the client was shut
    /// down.
    #[error("the hold on {:?} was lost{}", .0.name, .0.cause.iter().flat_map(|it| [": ", it]).collect::<String>())]
    Lost(Loss),
    /// The server did not answer in time or cannot serve just now. Trying again may work.
    #[error("server unreachable: {0}")]
    Unreachable(String),
    /// The server grants nothing new until earlier holders have claimed their locks back or stopped
    /// trusting them. Whether the lock is busy is not known.
    #[error("new locks are paused for {remaining:.1?} more, since {cause}")]
    Paused {
        /// What has happened to the server.
        cause: PauseCause,
        /// How much longer the pause lasts.
        remaining: Duration,
    },
    /// The replicas did not confirm a write. An unconfirmed grant is undone.
    #[error("not confirmed by the replicas: {0}")]
    Unconfirmed(String),
    /// The server refused: a wrong password, an ACL, a full memory, an error in a script.
    #[error("refused by the server: {0}")]
    Refused(String),
    /// The server is set up so that it could lose a lock, or hides whether it is.
    #[error("unsafe server: {0}")]
    UnsafeServer(String),
    /// An argument or a combination of settings cannot be used.
    #[error("bad input: {0}")]
    BadInput(String),
    /// The name is in use as another kind of lock. It is free for any kind once that has ended.
    #[error("{name:?} is in use as a {found}, so it cannot be a {asked}")]
    WrongKind {
        /// The name.
        name: String,
        /// What it is in use as.
        found: Kind,
        /// What it was asked for as.
        asked: Kind,
    },
    /// The latch was never set, was deleted, or has expired. Holds the name.
    #[error("the latch {0:?} is not set, or has expired")]
    NoLatch(String),
    /// The client has been shut down.
    #[error("the client has been shut down")]
    ShutDown,
}

/// Which hold was lost, and why. It stands for the lock's name wherever a string is wanted, and two
/// losses of one name are equal.
#[derive(Clone, Debug, Eq)]
pub struct Loss {
    name: String,
    cause: Option<String>,
}

impl Loss {
    pub(crate) fn new(name: &str, cause: Option<String>) -> Self {
        Self { name: name.into(), cause }
    }

    /// Why, where that is known: the error that its renewals met, for example.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}

impl<T: Into<String>> From<T> for Loss {
    fn from(name: T) -> Self {
        Self { name: name.into(), cause: None }
    }
}

impl std::ops::Deref for Loss {
    type Target = String;

    fn deref(&self) -> &String {
        &self.name
    }
}

impl AsRef<str> for Loss {
    fn as_ref(&self) -> &str {
        &self.name
    }
}

impl<T: AsRef<str> + ?Sized> PartialEq<T> for Loss {
    fn eq(&self, other: &T) -> bool {
        self.name == other.as_ref()
    }
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.name)
    }
}

/// A result with dlock's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a server answers while it starts, fails over, moves a slot or is busy.
const PASSING_CODES: [&str; 12] = [
    "LOADING",
    "BUSY",
    "READONLY",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "TRYAGAIN",
    "MOVED",
    "ASK",
    "NOREPLICAS",
    "UNBLOCKED",
    "NOSCRIPT",
    "LATE",
];
/// The same states, where a script or `WAIT` reports them with no code.
const PASSING_PHRASES: [&str; 4] =
    ["non local key", "cluster is down", "with replica instances", "max number of clients"];

impl Error {
    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Unconfirmed(_) | Self::Paused { .. })
    }

    /// Classifies the text of a server's error reply. For backends.
    pub fn from_server(text: &str) -> Self {
        // Redis 6.2 puts the code of an error inside a script in the middle, after a dash.
        let has_code = |code: &str| {
            let mut words = text.split_whitespace();
            words.next() == Some(code) || words.any(|word| word.strip_prefix('-') == Some(code))
        };
        if text.contains("NEWER_FORMAT") {
            Self::newer_format()
        } else if PASSING_CODES.into_iter().any(has_code)
            || PASSING_PHRASES.into_iter().any(|phrase| text.contains(phrase))
        {
            Self::Unreachable(text.into())
        } else {
            Self::Refused(text.into())
        }
    }

    /// Classifies a failure of the connection itself. For backends.
    pub fn from_connection(text: String) -> Self {
        // Clients report a TLS handshake that can never succeed as an ordinary I/O error.
        if text.to_lowercase().contains("certificate") {
            Self::Refused(format!("TLS failed: {text}"))
        } else {
            Self::Unreachable(text)
        }
    }

    pub(crate) fn is_about_a_certificate(&self) -> bool {
        matches!(self, Self::Refused(cause) if cause.starts_with("TLS failed"))
    }

    /// What a backend that was built without TLS says when it is asked for it.
    pub fn no_tls() -> Self {
        Self::bad_input("TLS needs dlock's `tls` feature; it never falls back to plain text")
    }

    pub(crate) fn bad_input(cause: impl Into<String>) -> Self {
        Self::BadInput(cause.into())
    }

    pub(crate) fn newer_format() -> Self {
        Self::Refused("a newer version of dlock wrote this lock; upgrade this client".into())
    }

    pub(crate) fn unexpected_reply(command: &str) -> Self {
        Self::Refused(format!("its reply to {command} is not what dlock expects"))
    }

    /// Rewrites the cause of an error that came from a server or a connection.
    pub(crate) fn map_cause(self, rewrite: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Unreachable(cause) => Self::Unreachable(rewrite(cause)),
            Self::Refused(cause) => Self::Refused(rewrite(cause)),
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_point_at_each_other_are_a_passing_state() {
        for redirect in ["MOVED 7 a:6379", "ASK 7 b:6379"] {
            assert!(Error::from_server(redirect).is_transient());
        }
    }
}
